"""A plugin of OpenClaw's. No setting replaces its system prompt, and its CLI prints nothing until a turn is over."""

import json
from pathlib import Path

PLUGIN = "evalenv"
EVENT_START = '{"evalenv":'

_SOURCE = r"""
import { readFileSync, writeSync } from "node:fs";

// Straight to the descriptor, because OpenClaw sends the console to stderr, and it may be ended at any moment.
function emit(type, fields) {
  const line = Buffer.from(JSON.stringify({ evalenv: 1, type, ...fields }) + "\n");
  for (let sent = 0; sent < line.length; ) {
    try {
      sent += writeSync(1, line, sent);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
    }
  }
}

export default {
  id: "evalenv",
  register(api) {
    const policy = readFileSync(api.pluginConfig.policy, "utf8");
    // OpenClaw stamps each message with the real date, which would contradict the environment's clock.
    const stamp = /^\[\w{3} \d{4}-\d\d-\d\d \d\d:\d\d UTC\] /;
    // After a silence it asks the model once more, with no system prompt, and no hook hears of that.
    const askingAgain = /^(?=The previous assistant turn completed its tool calls)/;
    const remind = () => {
      emit("reminded");
      return `${policy}\n\n`;
    };
    api.registerTextTransforms({ input: [{ from: stamp, to: "" }, { from: askingAgain, to: remind }] });
    api.on("llm_input", ({ historyMessages }) => {
      for (const { role, content } of historyMessages) {
        emit("recalled", { role, content: typeof content === "string" ? content.replace(stamp, "") : content });
      }
    });
    api.on("before_prompt_build", () => {
      emit("instructed");
      return { systemPrompt: policy };
    });
    api.on("before_tool_call", ({ toolCallId }) => emit("sending", { toolCallId }));
    api.on("after_tool_call", ({ toolCallId, toolName, params }) => emit("called", { toolCallId, toolName, params }));
    // Only here is a result as the server gave it, before OpenClaw masks or shortens it.
    api.registerAgentToolResultMiddleware(({ toolCallId, result }) => emit("received", { toolCallId, result }), {
      runtimes: ["openclaw"],
    });
    api.on("before_message_write", ({ message }) => emit(message.role, { message }));
  },
};
"""
_PACKAGE = {"name": PLUGIN, "version": "1.0.0", "type": "module", "openclaw": {"extensions": ["./index.mjs"]}}
_MANIFEST = {
    "id": PLUGIN,
    "activation": {"onStartup": True},
    "contracts": {"agentToolResultMiddleware": ["openclaw"]},
    "configSchema": {"type": "object", "properties": {"policy": {"type": "string"}}},
}


def write_plugin(folder: Path) -> str:
    # OpenClaw refuses a plugin that others can write to, which a lax umask would allow.
    folder.mkdir(mode=0o700)
    files = {"index.mjs": _SOURCE, "package.json": json.dumps(_PACKAGE), "openclaw.plugin.json": json.dumps(_MANIFEST)}
    for name, text in files.items():
        (folder / name).touch(mode=0o600)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)
