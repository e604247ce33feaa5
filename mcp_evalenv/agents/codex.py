"""Codex, with the policy as its instructions and the business tools as its only ones."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from evalenv_common.llm.chat import says_overflow
from evalenv_common.llm.usage import Usage
from evalenv_common.text import show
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
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.server.addresses import TOKEN_VARIABLE
from mcp_evalenv.server.clients import (
    CODEX_FLAGS,
    CODEX_SETTINGS,
    CODEX_SWITCHES,
    SERVER_NAME,
    codex_server_settings,
    toml_lines,
)

_STATUS = re.compile(r"status:? (\d{3})\b")
# It names no status for these. Of a 400 it gives the bare body.
_FINAL = re.compile(r"^\s*\{|quota exceeded|usage limit|content_filter", re.IGNORECASE)
_REROUTED = re.compile(r"model rerouted: (\S+) -> (\S+)")
_SNAPSHOT_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")
_SHORTENED = "Truncated tool output:"
_DROPPED = "failed to parse ResponseItem from output_item.done"

_KEYS = ("CODEX_API_KEY", "OPENAI_API_KEY")
_HEADERS = {"OpenAI-Organization": "OPENAI_ORGANIZATION", "OpenAI-Project": "OPENAI_PROJECT"}
_OPENAI = "https://api.openai.com/v1"
# Its catalog of models, and no setting, is what gives them `exec`, `apply_patch` and the like.
_DIRECT_TOOLS: dict[str, Any] = {
    "tool_mode": None,
    "apply_patch_tool_type": None,
    "supports_search_tool": False,
    "experimental_supported_tools": [],
    "multi_agent_version": None,
}
# No setting removes these. They reach only MCP servers, and ours has no resources.
_KEPT_TOOLS = ("list_mcp_resource_templates", "list_mcp_resources", "read_mcp_resource")


class CodexEvents(EventReader):
    """Reads Codex's events."""

    name = "Codex"
    signs_of_life = ("item.started", "item.completed")

    def __init__(self, briefing: Briefing, patience: float, model: str) -> None:
        super().__init__(briefing, patience)
        self.thread: str | None = None
        self._model = model
        self._tools = {tool["name"] for tool in briefing.tools}
        self._completed = self._has_answered = False
        self._counted = True
        self._failure: str | None = None

    def take(self, event: dict[str, Any]) -> None:
        self._has_answered |= event.get("item", {}).get("type") in ("mcp_tool_call", "agent_message", "reasoning")
        match event:
            case {"type": "thread.started", "thread_id": thread}:
                if self.thread not in (None, thread):
                    raise AgentError("Codex lost the conversation, and began another")
                self.thread, self._counted = thread, False
            case {"type": "item.started", "item": {"type": "mcp_tool_call", "tool": tool} as call}:
                self.note_call(tool, call.get("arguments"))
            case {"type": "item.completed", "item": {"type": "mcp_tool_call"} as call}:
                self._take_result(call)
            case {"type": "item.completed", "item": {"type": "agent_message", "text": text}}:
                self.say(text)
            case {"type": "item.completed", "item": {"type": "reasoning", "text": text}}:
                self.trace.event("thinking", text)
            case {"type": "error", "message": text} | {"item": {"type": "error", "message": text}}:
                self._take_error(text)
            case {"type": "turn.completed"}:
                self._completed = self._counted = self._has_answered = True
                self._count(event.get("usage") or {})
            case {"type": "turn.failed"}:
                self._failure = str((event.get("error") or {}).get("message"))

    def reply(self, done: Finished) -> str:
        completed, self._completed = self._completed, False
        if self._failure:
            raise self._blame(self._failure)
        if done.code or not completed:
            raise AgentError(done.complaint(self.name))
        if not (reply := self.last_words()) and _DROPPED in done.stderr:
            raise AgentError("Codex dropped its model's answer, as it does with a refusal", retry=False)
        return reply

    def count_unfinished_turn(self, sessions: Path) -> None:
        """No event has the usage of a turn that was cut off, but the session's own record does."""
        for path in () if self._counted else sessions.rglob("*.jsonl"):
            with suppress(OSError), path.open("rb") as record:
                for line in (line for line in record if b'"token_count"' in line):
                    with suppress(ValueError, LookupError, TypeError):
                        self._count(json.loads(line)["payload"]["info"]["total_token_usage"])

    def _blame(self, failure: str) -> Exception:
        if "ran out of room" in failure or says_overflow(failure):
            return overflow(has_answered=self._has_answered)
        if "reason: max_output_tokens" in failure:
            return cut_off()
        status = _STATUS.search(failure)
        is_final = int(status[1]) in FINAL_STATUSES if status else bool(_FINAL.search(failure))
        return AgentError(f"Codex failed: {failure}", retry=not is_final)

    def _take_error(self, text: str) -> None:
        self.trace.event("log", text)
        if (models := _REROUTED.match(text)) and models[1] != _SNAPSHOT_DATE.sub("", models[2]):
            raise AgentError(f"Codex was answered by another model: {models[2]} in place of {models[1]}")
        if "reason: content_filter" in text:
            self.set_aside()

    def _take_result(self, call: dict[str, Any]) -> None:
        tool, args, error = call.get("tool"), call.get("arguments"), (call.get("error") or {}).get("message")
        text = error or text_of((call.get("result") or {}).get("content"))
        self.trace.event("tool_result", text, tool)
        if text.startswith(_SHORTENED):
            raise self.altered_result(tool)
        if error and isinstance(args, dict) and can_be_sent(args) and tool in self._tools:
            raise AgentError(f"Codex could not make a call of {tool}: {error}")

    def _count(self, total: dict[str, Any]) -> None:
        """These are the totals of the whole conversation, and the input includes what was cached."""
        read, written = total.get("cached_input_tokens", 0), total.get("cache_write_input_tokens", 0)
        usage = Usage(
            input_tokens=max(total.get("input_tokens", 0) - read - written, 0),
            output_tokens=total.get("output_tokens", 0),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
        # Zeros mean that the provider told nothing.
        if usage != Usage():
            self.trace.usage_by_model[self._model] = usage


class _Options(CliOptions):
    direct_tools: bool = True
    reasoning_summary: Literal["auto", "concise", "detailed", "none"] = "auto"


class Codex(CliAgent[_Options]):
    """The agent `codex`, which runs the Codex CLI."""

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings, _Options, "@openai/codex")
        self._key = first_set(*_KEYS)
        self._login = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex", "auth.json").absolute()

    async def check(self) -> str:
        with fresh_home() as home:
            env = self._furnish(home)
            if not self._key and (await self._ask("login status", home, env, may_fail=True)).code:
                raise EvalEnvError(
                    f"codex has no key, and no login in {self._login}\n"
                    "  Set OPENAI_API_KEY or CODEX_API_KEY, or run `codex login`. A login in a keyring cannot be used."
                )
            version = (await self._ask("--version", home, env)).stdout.strip().rpartition(" ")[2]
            catalog = (await self._ask("debug models --bundled", home, env)).stdout
        try:
            self._read_catalog(json.loads(catalog)["models"])
        except (ValueError, LookupError, TypeError):
            raise EvalEnvError(f"cannot read the models of codex {show(version)}\n  Install another version.") from None
        return f"codex {version}"

    def _read_catalog(self, models: list[dict[str, Any]]) -> None:
        self._catalog = json.dumps({"models": [model | _DIRECT_TOOLS for model in models]})
        self._model = self._settings.argument or min(models, key=lambda model: model["priority"])["slug"]
        entries = (model for model in models if model["slug"] == self._model)
        efforts = [level["effort"] for model in entries for level in model["supported_reasoning_levels"]]
        check_effort(self._model, self._settings.reasoning_effort, efforts)

    def access(self) -> Access:
        return self._access(write=() if self._key else (self._login,))

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        trace, direct = briefing.trace, self._options.direct_tools
        trace.details |= {"credential": self._key or "login", "model": self._model, "direct_tools": direct}
        # Codex does not list its tools. It does not start without the server's, and in direct mode the rest are known.
        trace.tools_offered = sorted([*(tool["name"] for tool in briefing.tools), *_KEPT_TOOLS]) if direct else None
        events = CodexEvents(briefing, self._options.patience, f"openai:{self._model}")
        home = briefing.sandbox.workspace.home
        env = self._furnish(home) | CODEX_SWITCHES | {TOKEN_VARIABLE: briefing.token}
        (home / ".codex/config.toml").write_text(toml_lines(self._config(briefing, home)), encoding="utf-8")

        async def turn(message: str) -> str:
            resume = ["resume", events.thread] if events.thread else []
            command = [self._program, "exec", "--json", "--strict-config", *CODEX_FLAGS, *resume, "-"]
            return await events.turn(command, env, message)

        try:
            yield turn
        finally:
            events.count_unfinished_turn(home / ".codex/sessions")

    def _furnish(self, home: Path) -> dict[str, str]:
        """Gives the environment in which Codex lives there."""
        (home / ".codex").mkdir(exist_ok=True)
        if not self._key and self._login.is_file():
            # Codex locks and writes the link's target, so a refreshed token outlives this home.
            (home / ".codex/auth.json").symlink_to(self._login)
        names = [*([self._key] if self._key else []), *_HEADERS.values(), "CODEX_CA_CERTIFICATE", *self._settings.env]
        return allowed_environment(names) | {"HOME": str(home), "CODEX_HOME": str(home / ".codex")}

    def _config(self, briefing: Briefing, home: Path) -> dict[str, Any]:
        server = {"url": briefing.mcp_url, "bearer_token_env_var": TOKEN_VARIABLE}
        server |= codex_server_settings(over_http=True)
        config = CODEX_SETTINGS | {
            "model": self._model,
            "model_instructions_file": write_policy(home, briefing),
            "model_reasoning_summary": self._options.reasoning_summary,
            "show_raw_agent_reasoning": True,
            "model_provider": "evalenv",
            "model_providers": {"evalenv": self._provider()},
            "mcp_servers": {SERVER_NAME: server},
        }
        if self._settings.reasoning_effort:
            config["model_reasoning_effort"] = self._settings.reasoning_effort
        if self._options.direct_tools:
            (home / "models.json").write_text(self._catalog)
            config["model_catalog_json"] = str(home / "models.json")
        return config

    def _provider(self) -> dict[str, Any]:
        """The built-in provider's retries cannot be bounded."""
        provider = {"name": "evalenv", "wire_api": "responses", "env_http_headers": _HEADERS}
        retries = {"request_max_retries": 0, "stream_max_retries": self._options.request_retries}
        way_in = {"env_key": self._key, "base_url": _OPENAI} if self._key else {"requires_openai_auth": True}
        base_url = os.environ.get("OPENAI_BASE_URL", "").strip()
        return {**provider, **retries, **way_in, **({"base_url": base_url} if base_url else {})}
