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
    api.registerTextTransforms({ input: [{ from: /^\[\w{3} \d{4}-\d\d-\d\d \d\d:\d\d UTC\] /, to: "" }] });
    api.on("before_prompt_build", () => {
      emit("instructed");
      return { systemPrompt: policy };
    });
    api.on("before_tool_call", ({ toolCallId }) => emit("sending", { toolCallId }));
    api.on("after_tool_call", ({ toolCallId, toolName, params }) => emit("called", { toolCallId, toolName, params }));
    api.on("before_message_write", ({ message }) => emit(message.role, { message }));
  },
};
"""
_PACKAGE = {"name": PLUGIN, "version": "1.0.0", "type": "module", "openclaw": {"extensions": ["./index.mjs"]}}
_MANIFEST = {
    "id": PLUGIN,
    "activation": {"onStartup": True},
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
