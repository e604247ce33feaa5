"""Claude Code, with the policy as its system prompt and the business tools as its only ones."""

import json
import os
import re
import sys
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic

from evalenv_common.llm.chat import ending_of, says_overflow
from evalenv_common.text import listing
from mcp_evalenv.agents.base import AgentError, AgentStopped, Briefing, Turn, cut_off, overflow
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
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.spellings import lost_in_respelling
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.paths import entries
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.server.addresses import TOKEN_VARIABLE
from mcp_evalenv.server.clients import CLAUDE_EVENTS, CLAUDE_ISOLATION, CLAUDE_PERMISSIONS, CLAUDE_SWITCHES, SERVER_NAME

_PREFIX = f"mcp__{SERVER_NAME}__"
_LIMITS = {"error_max_turns": "max_turns", "error_max_budget_usd": "max_budget_usd"}
# How a result begins that Claude Code made itself, for a call that it did not send.
_REJECTED = "<tool_use_error>"
_SERVERS_ERROR = '{"error":'
_SHORTENED = re.compile(r"<persisted-output>|Error: result \(.{0,80}exceeds maximum")
# Each count's name in a message's usage, and in a result's.
_COUNTS = {
    "input_tokens": ("input_tokens", "inputTokens"),
    "output_tokens": ("output_tokens", "outputTokens"),
    "cache_read_tokens": ("cache_read_input_tokens", "cacheReadInputTokens"),
    "cache_write_tokens": ("cache_creation_input_tokens", "cacheCreationInputTokens"),
}

_KEYS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN")
_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_ENDPOINT = ("ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS")
_LOGIN_FOLDER = "CLAUDE_SECURESTORAGE_CONFIG_DIR"
_LOGIN_FILE = ".credentials.json"
_OF_THE_LOGIN = re.compile(rf"^{_LOGIN_FILE}|^\..*\.lock")
# Claude Code only warns of any other, and goes on with its default.
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_STREAMS = ("--input-format", "stream-json", *CLAUDE_EVENTS)
_SWITCHED_ON = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
_CONNECT_MILLISECONDS = "60000"


class ClaudeEvents(EventReader):
    """Reads Claude Code's events. It exits 0, and says `success`, after many a failure."""

    name = "Claude Code"
    signs_of_life = ("stream_event", "assistant", "user")

    def __init__(self, briefing: Briefing, patience: float) -> None:
        super().__init__(briefing, patience)
        self._wanted = {_PREFIX + tool["name"] for tool in briefing.tools}
        self._called: dict[str, tuple[str, Any]] = {}
        self._result: dict[str, Any] | None = None
        self._connected = self._answered = False
        self._model = ""
        self._ending: str | None = None
        self._goes_on = False
        self._message: Counter[str] = Counter()

    def take(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "system", "subtype": "init"}:
                self._check_tools(event)
            case {"type": "system", "subtype": "model_fallback"}:
                raise AgentError(f"Claude Code turned to another model: {event.get('content')}")
            case {"type": "system", "subtype": "api_retry"}:
                self.trace.event("log", f"the provider failed ({event.get('error_status') or 'no answer'}); retrying")
            case {"type": "stream_event", "event": {"type": "message_start", "message": message}}:
                self._ending = None
                self._model, self._message = message.get("model", ""), Counter()
                self._count(message.get("usage") or {})
            case {"type": "stream_event", "event": {"type": "message_delta"} as delta}:
                self._ending = (delta.get("delta") or {}).get("stop_reason")
                self._count(delta.get("usage") or {})
            case {"type": "assistant", "message": {"model": "<synthetic>", "content": content}}:
                self.trace.event("log", text_of(content))
            case {"type": "user", "isSynthetic": True}:
                self._take_prompting()
            case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
                self._answered |= event["type"] == "assistant"
                for block in blocks:
                    self._take_block(event, block)
            case {"type": "result"}:
                self._result = event
                self._settle(event)

    def reply(self, done: Finished) -> str:
        result, connected, answered = self._result, self._connected, self._answered
        self._result, self._connected, self._answered, self._goes_on = None, False, False, False
        if result is None:
            raise AgentError(done.complaint(self.name))
        if denied := self._wanted & {denial.get("tool_name") for denial in result.get("permission_denials") or ()}:
            raise _denial(denied)
        if limit := _LIMITS.get(result.get("subtype", "")):
            raise AgentStopped(f"it reached its limit of {limit}")
        if result.get("is_error") or result.get("subtype") != "success":
            raise self._failure(result)
        if done.code:
            raise AgentError(done.complaint(self.name))
        if not connected:
            raise AgentError("Claude Code did not say which tools it had")
        if not answered:
            raise AgentError("no model answered: Claude Code may have taken the message for a command of its own")
        return self.last_words()

    def _failure(self, result: dict[str, Any]) -> Exception:
        cause = result.get("result") or "; ".join(map(str, result.get("errors") or [result.get("subtype")]))
        if result.get("terminal_reason") in ("prompt_too_long", "blocking_limit") or says_overflow(cause):
            return overflow(has_answered=bool(self._model))
        if result.get("api_error") == "max_output_tokens":
            return overflow(has_answered=True) if "context window" in cause else cut_off()
        is_final = result.get("api_error_status") in FINAL_STATUSES or result.get("stop_reason") == "refusal"
        return AgentError(f"Claude Code failed: {cause}", retry=not is_final)

    def _take_prompting(self) -> None:
        """After an answer that was cut or broke off, Claude Code tells its model to go on where it stopped."""
        self._goes_on = self._ending is None or ending_of(self._ending) == "cut"
        if ending_of(self._ending) == "filtered":
            self.set_aside()

    def _check_tools(self, init: dict[str, Any]) -> None:
        offered = set(init.get("tools", ()))
        self.trace.tools_offered = sorted(name.removeprefix(_PREFIX) for name in offered)
        self.trace.details["model"] = init.get("model")
        status = {server["name"]: server["status"] for server in init.get("mcp_servers", ())}.get(SERVER_NAME, "absent")
        if status != "connected":
            raise AgentError(f"Claude Code did not connect to the server: its status is {status}")
        if missing := self._wanted - offered:
            raise AgentError(f"Claude Code did not offer the model {_names(missing)}", retry=False)
        # With its built-in tools a model could read the case's answer from the disk.
        if extra := {name for name in offered if not name.startswith(_PREFIX)}:
            raise AgentError(f"Claude Code offered the model tools of its own: {_names(extra)}", retry=False)
        self._connected = True

    def _take_block(self, event: dict[str, Any], block: dict[str, Any]) -> None:
        match block:
            case {"type": "thinking", "thinking": thinking} if thinking:
                self.trace.event("thinking", thinking)
            case {"type": "text", "text": text} if event["type"] == "assistant":
                self.say(text, goes_on=self._goes_on)
                self._goes_on = False
            case {"type": "tool_use", "id": call, "name": name}:
                self._called[call] = name, block.get("input")
                self.note_call(name.removeprefix(_PREFIX), block.get("input"))
            case {"type": "tool_result", "tool_use_id": call}:
                self._take_result(*self._called.pop(call, ("", None)), block, event.get("tool_result_meta") or ())

    def _take_result(self, name: str, args: Any, result: dict[str, Any], notes: Iterable[dict[str, Any]]) -> None:
        """Claude Code hands the model its own errors as results. One that tried again might write twice."""
        tool, text = name.removeprefix(_PREFIX), text_of(result.get("content"))
        self.trace.event("tool_result", text, tool or None)
        if name not in self._wanted:
            return
        if _SHORTENED.match(text):
            raise self.altered_result(tool)
        if result.get("is_error") and not text.startswith((_SERVERS_ERROR, _REJECTED)) and can_be_sent(args):
            if any(note.get("permission_decision", {}).get("decision", "accept") != "accept" for note in notes):
                raise _denial({name})
            raise AgentError(f"Claude Code could not make a call of {tool}: {text}")

    def _count(self, usage: dict[str, Any]) -> None:
        """A message's counts come several times, each time as its total. They matter if the turn is cut off."""
        more = Counter({ours: usage.get(theirs) or 0 for ours, (theirs, _) in _COUNTS.items()}) - self._message
        self._message += more
        self.trace.add_usage(f"anthropic:{self._model}", **more)
        self.trace.cost_usd = None

    def _settle(self, result: dict[str, Any]) -> None:
        """A result has the totals of the whole conversation."""
        if not (models := result.get("modelUsage")):
            return
        self.trace.usage_by_model.clear()
        for model, usage in models.items():
            counts = {ours: usage.get(theirs) or 0 for ours, (_, theirs) in _COUNTS.items()}
            self.trace.add_usage(f"anthropic:{usage.get('canonicalModel', model)}", **counts)
        # For a model that it does not know, it charges the price of its default one.
        is_priced = all(usage.get("costBasis") != "unknown" for usage in models.values())
        self.trace.cost_usd = result.get("total_cost_usd") if is_priced else None


def _denial(tools: set[str]) -> AgentError:
    return AgentError(f"Claude Code denied the use of {_names(tools)}: is it a managed setting?", retry=False)


def _names(tools: set[str]) -> str:
    return listing(sorted(tool.removeprefix(_PREFIX) for tool in tools))


class _Options(CliOptions):
    max_turns: pydantic.PositiveInt | None = None
    max_budget_usd: pydantic.PositiveFloat | None = None


class Claude(CliAgent[_Options]):
    """The agent `claude`, which runs Claude Code."""

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings, _Options, "@anthropic-ai/claude-code")
        self._credential = first_set(*(name for name in _CLOUDS if name in settings.env), *_KEYS)

    async def check(self) -> str:
        check_effort("claude", self._settings.reasoning_effort, _EFFORTS)
        with fresh_home() as home:
            env = self._environment(home)
            version = (await self._ask("--version", home, env)).stdout.partition(" ")[0].strip()
            if not self._credential and (await self._ask("auth status", home, env, may_fail=True)).code:
                raise EvalEnvError(
                    "claude has no key and no login\n"
                    "  Set ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN, or run `claude auth login`."
                )
        return f"claude {version}"

    def access(self) -> Access:
        login = () if self._credential else _login_folders()
        # Beside the login lie the user's own sessions, which may quote the spec.
        others = (path for folder in login[:1] for path in entries(folder) if not _OF_THE_LOGIN.search(path.name))
        return self._access(login, closed=tuple(path for path in others if not path.is_symlink()))

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        for tool in briefing.tools:
            if loss := lost_in_respelling(tool.get("input_schema", {})):
                raise AgentError(f"Claude Code rewrites the schema of {tool['name']}, so that {loss}", retry=False)
        briefing.trace.details["credential"] = self._credential or "login"
        events, conversation = ClaudeEvents(briefing, self._options.patience), str(uuid.uuid4())
        home = briefing.sandbox.workspace.home
        command, env = self._command(briefing, home), self._environment(home) | {TOKEN_VARIABLE: briefing.token}
        ways_in = iter(["--session-id"])

        async def turn(message: str) -> str:
            # `client_composed` keeps a message such as "/clear" from being taken for a command.
            line = {"type": "user", "client_composed": True, "message": {"role": "user", "content": message}}
            words = [*command, next(ways_in, "--resume"), conversation]
            began = time.time()
            try:
                return await events.turn(words, env, json.dumps(line) + "\n")
            except AgentError as error:
                # Landlock keeps a login that was replaced from the processes that were running.
                with suppress(OSError):
                    error.retry |= not self._credential and (_login_folders()[0] / _LOGIN_FILE).stat().st_mtime > began
                raise

        yield turn

    def _command(self, briefing: Briefing, home: Path) -> list[str]:
        headers = {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"}
        server = {"type": "http", "url": briefing.mcp_url, "headers": headers}
        (home / "mcp.json").write_text(json.dumps({"mcpServers": {SERVER_NAME: server}}))
        given = {
            "--mcp-config": home / "mcp.json",
            "--system-prompt-file": write_policy(home, briefing),
            "--model": self._settings.argument,
            "--effort": self._settings.reasoning_effort,
            "--max-turns": self._options.max_turns,
            "--max-budget-usd": self._options.max_budget_usd,
        }
        flags = [f"{flag}={value}" for flag, value in given.items() if value]
        return [self._program, "-p", *_STREAMS, *CLAUDE_ISOLATION, *CLAUDE_PERMISSIONS, *flags]

    def _environment(self, home: Path) -> dict[str, str]:
        env = dict.fromkeys(_SWITCHED_ON.split(), "1") | {"MCP_TIMEOUT": _CONNECT_MILLISECONDS}
        env |= allowed_environment([*filter(first_set, (*_KEYS, *_ENDPOINT)), *self._settings.env])
        env |= CLAUDE_SWITCHES | {"HOME": str(home), "CLAUDE_CONFIG_DIR": str(home / ".claude")}
        env["CLAUDE_CODE_MAX_RETRIES"] = str(self._options.request_retries)
        return env if self._credential else env | _login()


def _login_folders() -> tuple[Path, ...]:
    """A refresh replaces the login's file, so its folder must be open."""
    folder = Path(_login()[_LOGIN_FOLDER] or Path.home() / ".claude").absolute()
    return (folder, Path.home() / "Library/Keychains") if sys.platform == "darwin" else (folder,)


def _login() -> dict[str, str]:
    """The login is used where it lies. A refresh ends the old token, so one made in a copy would log the user out."""
    chosen = os.environ.get(_LOGIN_FOLDER, os.environ.get("CLAUDE_CONFIG_DIR", ""))
    if sys.platform == "darwin":
        # The keychain is found through the real home, and its entry is named after the folder as it was spelled.
        return {"HOME": str(Path.home()), _LOGIN_FOLDER: chosen}
    return {_LOGIN_FOLDER: str(Path(chosen).absolute() if chosen else Path.home() / ".claude")}
