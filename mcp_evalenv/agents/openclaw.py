"""OpenClaw, with the policy as its instructions and the business tools as its only ones."""

import json
import os
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from evalenv_common.llm.chat import says_overflow
from evalenv_common.text import printable, show, suggestion
from mcp_evalenv.agents.base import AgentError, Briefing, Turn, cut_off, overflow
from mcp_evalenv.agents.cli_agent import (
    FINAL_STATUSES,
    CliAgent,
    CliOptions,
    EventReader,
    can_be_sent,
    check_effort,
    first_set,
    fresh_home,
    text_of,
    write_policy,
)
from mcp_evalenv.agents.sandboxing import write_afresh
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.server.addresses import TOKEN_VARIABLE
from mcp_evalenv.server.clients import SERVER_NAME

PLUGIN = "evalenv"
EVENT_START = '{"evalenv":'

# Our plugin. No setting replaces OpenClaw's system prompt, and its CLI prints nothing until a turn is over.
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

TOOL_PREFIX = f"{SERVER_NAME}__"

_STATUS = re.compile(r"(?:^|HTTP |error \()(\d{3})\b")
_NO_TOOLS = "No callable tools remain"
_MASK = re.compile(r"\*\*\*|…")
_TOKENS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cacheRead": "cache_read_tokens",
    "cacheWrite": "cache_write_tokens",
}

_PROVIDERS = ("openai", "anthropic")
_EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "adaptive", "max", "ultra")
_QUIET = dict.fromkeys(("CI", "DO_NOT_TRACK", "NO_COLOR", "OPENCLAW_NO_AUTO_UPDATE", "OPENCLAW_DISABLE_BONJOUR"), "1")
# The server has limits of its own, and the run a timeout.
_PATIENT_SERVER = {"connectionTimeoutMs": 60_000, "requestTimeoutMs": 86_400_000}
_BARE_AGENT = {"skipBootstrap": True, "contextInjection": "never", "skills": [], "userTimezone": "UTC"}


def write_plugin(folder: Path) -> str:
    # OpenClaw refuses a plugin that others can write to, which a lax umask would allow.
    folder.mkdir(mode=0o700)
    files = {"index.mjs": _SOURCE, "package.json": json.dumps(_PACKAGE), "openclaw.plugin.json": json.dumps(_MANIFEST)}
    for name, text in files.items():
        (folder / name).touch(mode=0o600)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)


class OpenClawEvents(EventReader):
    """Reads the events of our plugin, and the summary that OpenClaw prints after them."""

    name = "OpenClaw"
    signs_of_life = ("assistant", "toolResult")

    def __init__(self, briefing: Briefing, patience: float) -> None:
        super().__init__(briefing, patience)
        self._printed: list[str] = []
        self._instructed = self._reminded = self._has_answered = False
        self._last: dict[str, Any] = {}
        self._arguments: dict[str, Any] = {}
        self._sent: set[str] = set()
        self._received: dict[str, str] = {}
        self._told: set[str] = set()
        self._counted: Counter[str] = Counter()

    def take_line(self, line: str) -> None:
        if line.startswith(EVENT_START):
            super().take_line(line)
        else:
            self._printed.append(line)

    def take(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "instructed"}:
                self._instructed = True
            case {"type": "reminded"}:
                self._reminded = True
            case {"type": "user", "message": message}:
                self._told.add(text_of(message.get("content")))
            case {"type": "received", "toolCallId": call, "result": result}:
                self._received[call] = text_of(result.get("content"))
            case {"type": "recalled", "role": "user" | "toolResult"}:
                # It masks more in the transcript, from which each later turn starts, than at first.
                if _MASK.search(text := text_of(event.get("content"))) and text not in self._told:
                    raise AgentError("OpenClaw masked a part of an earlier turn for its model", retry=False)
            case {"type": "sending", "toolCallId": call}:
                self._sent.add(call)
            case {"type": "called", "toolCallId": call, "toolName": tool} if call not in self._arguments:
                # It leaves a call of a tool that it does not have out of the model's message.
                self.note_call(tool.removeprefix(TOOL_PREFIX), event.get("params"))
            case {"type": "assistant", "message": message}:
                self._take_answer(message)
            case {"type": "toolResult", "message": message}:
                self._take_result(message)

    def reply(self, done: Finished) -> str:
        summary, last, instructed, reminded = self._summary(), self._last, self._instructed, self._reminded
        self._printed, self._last, self._instructed, self._reminded = [], {}, False, False
        meta = summary.get("meta") or {}
        error = meta.get("error") or summary.get("error") or {}
        self._count_the_rest(meta.get("agentMeta") or {})
        if error.get("kind") == "context_overflow" or says_overflow(last.get("errorMessage") or ""):
            raise overflow(has_answered=self._has_answered)
        if "length" in (last.get("stopReason"), meta.get("stopReason")):
            raise cut_off()
        if last.get("stopReason") == "error":
            failure = str(last.get("errorMessage"))
            status = _STATUS.search(failure)
            raise AgentError(f"OpenClaw failed: {failure}", retry=not (status and int(status[1]) in FINAL_STATUSES))
        if not last and _NO_TOOLS in f"{summary}{done.stderr}":
            raise AgentError(f"OpenClaw could not connect to the server: {done.complaint('it')}")
        # A model that ends its turn with no words has replied, though OpenClaw calls that an error.
        is_silent = error.get("kind") == "incomplete_turn"
        if last.get("stopReason") != "stop" or not meta or (done.code and not is_silent):
            raise AgentError(
                f"OpenClaw failed: {error['message']}" if "message" in error else done.complaint(self.name)
            )
        if not instructed:
            raise AgentError("OpenClaw did not give its model the policy", retry=False)
        self._take_tools(meta)
        if reply := self.last_words():
            return reply
        # Only the summary has what the model said when it was asked again, after a silence.
        shown = [payload.get("text") or "" for payload in summary.get("payloads") or () if not payload.get("isError")]
        if (reply := "".join(shown[-1:])) and not reminded:
            raise AgentError("OpenClaw's reply was written without the policy", retry=False)
        return reply

    def _summary(self) -> dict[str, Any]:
        """It is indented, so only its own brace has a line to itself."""
        try:
            text = "\n".join(self._printed[self._printed.index("{") :])
            return dict(json.JSONDecoder().raw_decode(text)[0])
        except ValueError:
            return {}

    def _count(self, source: dict[str, Any], usage: dict[str, Any]) -> None:
        """Zeros mean that the provider told nothing."""
        if tokens := {name: usage[name] for name in _TOKENS if usage.get(name)}:
            self._counted.update(tokens)
            model = f"{source.get('provider')}:{source.get('model')}"
            self.trace.add_usage(model, **{_TOKENS[name]: count for name, count in tokens.items()})

    def _count_the_rest(self, turn: dict[str, Any]) -> None:
        """The turn's total may have requests that left no message."""
        total = Counter({name: (turn.get("usage") or {}).get(name, 0) for name in _TOKENS})
        self._count(turn, total - self._counted)
        self._counted.clear()

    def _take_answer(self, message: dict[str, Any]) -> None:
        self._last = message
        self._count(message, message.get("usage") or {})
        if message.get("stopReason") == "error":
            self.trace.event("log", str(message.get("errorMessage")))
            return
        self._has_answered = True
        for block in message.get("content") or ():
            match block:
                case {"type": "thinking", "thinking": text} if text:
                    self.trace.event("thinking", text)
                case {"type": "text", "text": text} if text:
                    self.say(text)
                case {"type": "toolCall", "id": call, "name": tool}:
                    self._arguments[call] = block.get("arguments")
                    self.note_call(tool.removeprefix(TOOL_PREFIX), block.get("arguments"))

    def _take_result(self, message: dict[str, Any]) -> None:
        call, tool = message.get("toolCallId", ""), message.get("toolName", "")
        text = text_of(message.get("content"))
        self.trace.event("tool_result", text, tool.removeprefix(TOOL_PREFIX))
        self._told.add(text)
        is_servers = "mcpServer" in (message.get("details") or {})
        if self._received.pop(call, text) != text and is_servers:
            raise self.altered_result(tool.removeprefix(TOOL_PREFIX))
        is_lost = message.get("isError") and not is_servers
        if is_lost and call in self._sent and tool.startswith(TOOL_PREFIX) and can_be_sent(self._arguments.get(call)):
            raise AgentError(f"OpenClaw could not make a call of {tool.removeprefix(TOOL_PREFIX)}: {text}")

    def _take_tools(self, meta: dict[str, Any]) -> None:
        entries = meta.get("systemPromptReport", {}).get("tools", {}).get("entries")
        if entries is None:
            return
        names = [entry["name"] for entry in entries]
        self.trace.tools_offered = sorted(name.removeprefix(TOOL_PREFIX) for name in names)
        # By count, because it shortens long names.
        offered, served = sum(name.startswith(TOOL_PREFIX) for name in names), len(self.briefing.tools)
        if offered < served:
            raise AgentError(f"OpenClaw offered its model only {offered} of the {served} tools")


def _lock_folder() -> Path:
    """OpenClaw locks its databases there, whatever TMPDIR says. A sandbox can open only what exists."""
    folder = Path(f"/tmp/openclaw-state-locks-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise EvalEnvError(f"openclaw needs {folder}, which is a link or another user's\n  Have it removed.")
    return folder


class OpenClaw(CliAgent[CliOptions]):
    """The agent `openclaw`, which runs the OpenClaw CLI."""

    def __init__(self, settings: AgentSettings) -> None:
        self._provider, _, self._model = (settings.argument or _PROVIDERS[0]).partition("/")
        if settings.argument and not self._model:
            raise EvalEnvError(
                f"{show(settings.use)} does not name a provider and a model\n"
                "  Write openclaw:openai/MODEL or openclaw:anthropic/MODEL."
            )
        if self._provider not in _PROVIDERS:
            raise EvalEnvError(
                f"the agent openclaw has no provider {show(self._provider)}\n  "
                f"{suggestion(self._provider, _PROVIDERS, 'Providers')} OPENAI_BASE_URL reaches a compatible service."
            )
        check_effort("openclaw", settings.reasoning_effort, _EFFORTS)
        self._key = f"{self._provider.upper()}_API_KEY"
        super().__init__(settings, CliOptions, "openclaw")

    async def check(self) -> str:
        if not first_set(self._key):
            raise EvalEnvError(
                f"openclaw has no key for {self._provider}\n"
                f"  Set {self._key}, or choose another provider with openclaw:PROVIDER/MODEL."
            )
        with fresh_home() as home:
            env = self._furnish(home, self._config(home, home / "workspace", os.devnull))
            version = re.search(r"\d[\w.-]*", (await self._ask("--version", home, env)).stdout)
            # Without the plugin it would run all the same, and be blamed for breaking a policy that it never saw.
            done = await self._ask(f"plugins inspect {PLUGIN} --runtime --json", home, env)
        with suppress(ValueError, LookupError, TypeError):
            if version and "before_prompt_build" in [hook["name"] for hook in json.loads(done.stdout)["typedHooks"]]:
                return f"openclaw {version[0]}"
        complaint = printable(done.complaint("it"))
        raise EvalEnvError(f"openclaw did not load the plugin with the policy: {complaint}\n  Install another version.")

    def access(self) -> Access:
        return self._access(write=(_lock_folder(),))

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        briefing.trace.details["credential"] = self._key
        events = OpenClawEvents(briefing, self._options.patience)
        home = briefing.sandbox.workspace.home
        config = self._config(home, briefing.folder, write_policy(home, briefing))
        if briefing.tools:
            # Were none of these to be had, it would stop before it asked the model.
            config["tools"] |= {"allow": [f"{TOOL_PREFIX}*"], "deny": []}
            server = {"url": briefing.mcp_url, "transport": "streamable-http", **_PATIENT_SERVER}
            headers = {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"}
            config["mcp"] = {"servers": {SERVER_NAME: server | {"headers": headers}}}
        env = self._furnish(home, config) | {TOKEN_VARIABLE: briefing.token}
        command = [self._program, "agent", "--local", "--json", "--session-id", "evalenv", "--timeout", "0"]
        command += ["--message-file", str(home / "message.md")]
        if self._settings.reasoning_effort:
            command += ["--thinking", self._settings.reasoning_effort]

        async def turn(message: str) -> str:
            write_afresh(home / "message.md", message)
            return await events.turn(command, env, "")

        yield turn

    def _furnish(self, home: Path, config: dict[str, Any]) -> dict[str, str]:
        """Gives the environment in which OpenClaw lives there."""
        state = home / "state"
        (agent := state / "agents/main/agent").mkdir(parents=True)
        (home / "tmp").mkdir(exist_ok=True)
        (state / "openclaw.json").write_text(json.dumps(config))
        retries = {"retry": {"provider": {"maxRetries": self._options.request_retries}}}
        (agent / "settings.json").write_text(json.dumps(retries))
        places = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "OPENCLAW_STATE_DIR": str(state)}
        return allowed_environment([self._key, *self._settings.env]) | _QUIET | places

    def _config(self, home: Path, workspace: Path, policy: str) -> dict[str, Any]:
        model = {"model": {"primary": self._settings.argument}} if self._model else {}
        plugin = {"enabled": True, "hooks": {"allowConversationAccess": True}, "config": {"policy": policy}}
        return {
            "update": {"checkOnStart": False},
            "telemetry": {"enabled": False},
            "logging": {"file": str(home / "openclaw.log")},
            "models": {"catalogRefresh": {"enabled": False}, "providers": {self._provider: self._endpoint()}},
            "agents": {"defaults": {"workspace": str(workspace), **model, **_BARE_AGENT}},
            "tools": {"deny": ["*"], "toolSearch": False, "codeMode": {"enabled": False}},
            "plugins": {
                "allow": [PLUGIN, self._provider],
                "slots": {"memory": "none"},
                "load": {"paths": [write_plugin(home / "plugin")]},
                "entries": {PLUGIN: plugin},
            },
        }

    def _endpoint(self) -> dict[str, Any]:
        # It would hand OpenAI's models to Codex where it finds that.
        endpoint: dict[str, Any] = {"agentRuntime": {"id": "openclaw"}}
        if base_url := os.environ.get(f"{self._provider.upper()}_BASE_URL", "").strip():
            endpoint["baseUrl"] = base_url
        return endpoint
