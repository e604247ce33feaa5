"""Codex, with the policy as its instructions and the business tools as its only ones."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.base import Briefing, Turn
from mcp_evalenv.agents.cli_agent import (
    TOKEN_VARIABLE,
    CliOptions,
    ask,
    find_program,
    first_set,
    fresh_home,
    write_policy,
)
from mcp_evalenv.agents.codex.events import CodexEvents
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.sandbox.toolchains import program_paths
from mcp_evalenv.server.clients import (
    CODEX_FLAGS,
    CODEX_SETTINGS,
    CODEX_SWITCHES,
    SERVER_NAME,
    codex_server_settings,
    toml_lines,
)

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


class _Options(CliOptions):
    direct_tools: bool = True
    reasoning_summary: Literal["auto", "concise", "detailed", "none"] = "auto"


class Codex:
    """The agent `codex`, which runs the Codex CLI."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._options = read_options(_Options, settings)
        self._program = find_program(settings, self._options, "@openai/codex")
        self._key = first_set(*_KEYS)
        self._login = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex", "auth.json").absolute()

    async def check(self) -> str:
        with fresh_home() as home:
            env = self._furnish(home)
            if not self._key and (await ask([self._program, "login", "status"], home, env, may_fail=True)).code:
                raise EvalEnvError(
                    f"codex has no key, and no login in {self._login}\n"
                    "  Set OPENAI_API_KEY or CODEX_API_KEY, or run `codex login`. A login in a keyring cannot be used."
                )
            version = (await ask([self._program, "--version"], home, env)).stdout.strip().rpartition(" ")[2]
            catalog = (await ask([self._program, "debug", "models", "--bundled"], home, env)).stdout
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
        if (effort := self._settings.reasoning_effort) and efforts and effort not in efforts:
            raise EvalEnvError(f"{self._model} has no reasoning effort {show(effort)}\n  {suggestion(effort, efforts)}")

    def access(self) -> Access:
        return Access(read=tuple(program_paths(Path(self._program))), write=() if self._key else (self._login,))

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
