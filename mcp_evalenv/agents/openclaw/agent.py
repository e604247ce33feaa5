"""OpenClaw, with the policy as its instructions and the business tools as its only ones."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from evalenv_common.text import printable, show, suggestion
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
from mcp_evalenv.agents.openclaw.events import TOOL_PREFIX, OpenClawEvents
from mcp_evalenv.agents.openclaw.plugin import PLUGIN, write_plugin
from mcp_evalenv.agents.sandboxing import write_afresh
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.sandbox.toolchains import program_paths
from mcp_evalenv.server.clients import SERVER_NAME

_PROVIDERS = ("openai", "anthropic")
_EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "adaptive", "max", "ultra")
_QUIET = dict.fromkeys(("CI", "DO_NOT_TRACK", "NO_COLOR", "OPENCLAW_NO_AUTO_UPDATE", "OPENCLAW_DISABLE_BONJOUR"), "1")
# The server has limits of its own, and the run a timeout.
_PATIENT_SERVER = {"connectionTimeoutMs": 60_000, "requestTimeoutMs": 86_400_000}
_BARE_AGENT = {"skipBootstrap": True, "contextInjection": "never", "skills": [], "userTimezone": "UTC"}


def _lock_folder() -> Path:
    """OpenClaw locks its databases there, whatever TMPDIR says. A sandbox can open only what exists."""
    folder = Path(f"/tmp/openclaw-state-locks-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise EvalEnvError(f"openclaw needs {folder}, which is a link or another user's\n  Have it removed.")
    return folder


class OpenClaw:
    """The agent `openclaw`, which runs the OpenClaw CLI."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._options = read_options(CliOptions, settings)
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
        if (effort := settings.reasoning_effort) and effort not in _EFFORTS:
            raise EvalEnvError(f"openclaw has no reasoning effort {show(effort)}\n  {suggestion(effort, _EFFORTS)}")
        self._key = f"{self._provider.upper()}_API_KEY"
        self._program = find_program(settings, self._options, "openclaw")

    async def check(self) -> str:
        if not first_set(self._key):
            raise EvalEnvError(
                f"openclaw has no key for {self._provider}\n"
                f"  Set {self._key}, or choose another provider with openclaw:PROVIDER/MODEL."
            )
        with fresh_home() as home:
            env = self._furnish(home, self._config(home, home / "workspace", os.devnull))
            version = re.search(r"\d[\w.-]*", (await ask([self._program, "--version"], home, env)).stdout)
            # Without the plugin it would run all the same, and be blamed for breaking a policy that it never saw.
            done = await ask([self._program, "plugins", "inspect", PLUGIN, "--runtime", "--json"], home, env)
        with suppress(ValueError, LookupError, TypeError):
            if version and "before_prompt_build" in [hook["name"] for hook in json.loads(done.stdout)["typedHooks"]]:
                return f"openclaw {version[0]}"
        complaint = printable(done.complaint("it"))
        raise EvalEnvError(f"openclaw did not load the plugin with the policy: {complaint}\n  Install another version.")

    def access(self) -> Access:
        return Access(read=tuple(program_paths(Path(self._program))), write=(_lock_folder(),))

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
