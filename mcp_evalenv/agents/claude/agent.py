"""Claude Code, with the policy as its system prompt and the business tools as its only ones."""

import json
import os
import re
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pydantic

from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.base import AgentError, Briefing, Turn
from mcp_evalenv.agents.claude.events import ClaudeEvents
from mcp_evalenv.agents.cli_agent import (
    TOKEN_VARIABLE,
    CliOptions,
    ask,
    find_program,
    first_set,
    fresh_home,
    write_policy,
)
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.spellings import lost_in_respelling
from mcp_evalenv.sandbox.base import Access
from mcp_evalenv.sandbox.paths import entries
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.sandbox.toolchains import program_paths
from mcp_evalenv.server.clients import CLAUDE_EVENTS, CLAUDE_ISOLATION, CLAUDE_PERMISSIONS, CLAUDE_SWITCHES, SERVER_NAME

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


class _Options(CliOptions):
    max_turns: pydantic.PositiveInt | None = None
    max_budget_usd: pydantic.PositiveFloat | None = None


class Claude:
    """The agent `claude`, which runs Claude Code."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._options = read_options(_Options, settings)
        self._program = find_program(settings, self._options, "@anthropic-ai/claude-code")
        self._credential = first_set(*(name for name in _CLOUDS if name in settings.env), *_KEYS)

    async def check(self) -> str:
        if (effort := self._settings.reasoning_effort) and effort not in _EFFORTS:
            raise EvalEnvError(f"claude has no reasoning effort {show(effort)}\n  {suggestion(effort, _EFFORTS)}")
        with fresh_home() as home:
            env = self._environment(home)
            version = (await ask([self._program, "--version"], home, env)).stdout.partition(" ")[0].strip()
            if not self._credential and (await ask([self._program, "auth", "status"], home, env, may_fail=True)).code:
                raise EvalEnvError(
                    "claude has no key and no login\n"
                    "  Set ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN, or run `claude auth login`."
                )
        return f"claude {version}"

    def access(self) -> Access:
        login = () if self._credential else _login_folders()
        # Beside the login lie the user's own sessions, which may quote the spec.
        others = (path for folder in login[:1] for path in entries(folder) if not _OF_THE_LOGIN.search(path.name))
        closed = tuple(path for path in others if not path.is_symlink())
        return Access(read=tuple(program_paths(Path(self._program))), write=login, closed=closed)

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
        server = {
            "type": "http",
            "url": briefing.mcp_url,
            "headers": {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"},
        }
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
