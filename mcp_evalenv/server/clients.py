"""What each MCP client needs to reach an attempt: its configuration, and a command that gives it nothing else."""

import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.runtime.attempt import Attempt

SERVER_NAME = "env"
REPLY_FILE = "reply.txt"
CLIENT_HEADER, CLIENT_VARIABLE = "EvalEnv-Client", "EVALENV_CLIENT"
"""Over HTTP and on stdio. `codex` says that this is Codex, and that it has the policy as its instructions."""

# The server has limits of its own, so a client needs none.
_CALL_SECONDS = 86_400
_NO_LIMIT = 100_000_000
_ON_FAILURE = "If it ends with an error, the attempt is finished already, and only the audit is left to do."

NO_POLICY = "Do what the user asks, with the tools that you are given."
CLAUDE_ISOLATION = ("--strict-mcp-config", "--tools", "", "--setting-sources", "", "--disable-slash-commands")
CLAUDE_PERMISSIONS = ("--permission-mode", "dontAsk", "--allowedTools", f"mcp__{SERVER_NAME}")
CLAUDE_SWITCHES = {
    "ENABLE_TOOL_SEARCH": "false",
    # With attachments on, `@name` in a task would put that file before the model.
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
    # The real date would contradict the environment's clock.
    "CLAUDE_CODE_DISABLE_CURRENT_DATE": "1",
    "CLAUDE_CODE_DISABLE_ENVIRONMENT_INFO": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
    "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": str(_NO_LIMIT),
    "MCP_TOOL_TIMEOUT": str(_CALL_SECONDS * 1000),
    "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": str(_CALL_SECONDS * 1000),
}
# Only its log tells that Codex dropped a message which it could not read, as it does with a refusal.
CODEX_SWITCHES = {CLIENT_VARIABLE: "codex", "RUST_LOG": "error,codex_api::sse::responses=debug"}
CLAUDE_EVENTS = ("--output-format", "stream-json", "--verbose", "--include-partial-messages")
# Claude Code would pass them on to a server on stdio, and so to the handlers.
_WITHOUT_KEYS = dict.fromkeys(("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"), "")
CODEX_FLAGS = ("--skip-git-repo-check", "--ignore-rules")
_CODEX_FEATURES_OFF = (
    "shell_tool unified_exec view_image image_generation goals sleep_tool tool_suggest hooks browser_use computer_use "
    "model_catalog_lookup apps plugins remote_plugin daemon_auto_start daemon_updates api_key_model_discovery "
    "unbounded_connection_retries"
)
CODEX_SETTINGS = {
    "approval_policy": "never",
    "sandbox_mode": "read-only",
    "web_search": "disabled",
    "project_doc_max_bytes": 0,
    "tool_output_token_limit": _NO_LIMIT,
    "include_environment_context": False,
    "include_permissions_instructions": False,
    "check_for_update_on_startup": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "otel": {"exporter": "none", "metrics_exporter": "none"},
    "agents": {"enabled": False},
    "skills": {"include_instructions": False, "bundled": {"enabled": False}},
    "tools": {"experimental_request_user_input": {"enabled": False}, "update_plan": {"enabled": False}},
    "features": dict.fromkeys(_CODEX_FEATURES_OFF.split(), False),
}


class ClientSetup(NamedTuple):
    """One MCP client's configuration, and the command that launches it."""

    config: str
    config_file: str
    """The name under which `launch` expects the configuration, in the working folder."""
    launch: str | None
    """Shell commands that run the task and leave the last message in `REPLY_FILE`."""
    note: str


@dataclass(frozen=True)
class ClientTarget:
    """The attempt that a client is to reach, with its address and its files."""

    attempt: Attempt
    home: Path
    url: str | None
    """The base of a running HTTP server. Without one, the client starts its own server on stdio."""

    @property
    def stdio(self) -> dict[str, Any]:
        arguments = ["-m", "mcp_evalenv", "serve", "--attempt", self.attempt.id, "--home", str(self.home)]
        return {"command": sys.executable, "args": arguments}

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.attempt.token}"}

    def write(self, name: str, text: str) -> str:
        """Keep a file that the launch command reads, and give its path. None of them holds the token."""
        path = self.home / "briefings" / self.attempt.id / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}\n  Choose another home with --home.") from None
        return str(path)

    def policy_file(self) -> str:
        return self.write("policy.md", self.attempt.policy or NO_POLICY)

    def task_file(self) -> str:
        return self.write("task.md", self.attempt.task)

    def task_and_reply(self, client: str) -> str:
        """The end of a launch command: the task goes in, and the client's events are read for the reply."""
        reader = shlex.join(
            [sys.executable, "-m", "mcp_evalenv.agents.connected", client, self.attempt.id, str(self.home)]
        )
        return f"< {shlex.quote(self.task_file())} 2>&1 |\n  {reader} > {REPLY_FILE}"


def _mcp_servers_json(to: ClientTarget, **on_stdio: Any) -> str:
    server = {"type": "http", "url": f"{to.url}/mcp", "headers": to.headers} if to.url else to.stdio | on_stdio
    return json.dumps({"mcpServers": {SERVER_NAME: server}}, indent=2)


def _generic(to: ClientTarget) -> ClientSetup:
    note = f"Give your client that configuration, and this as its system prompt: {to.policy_file()}"
    return ClientSetup(_mcp_servers_json(to), "mcp.json", None, note)


def _assignments(variables: dict[str, str]) -> str:
    return "".join(f"{name}={value} \\\n  " for name, value in variables.items())


def _claude(to: ClientTarget) -> ClientSetup:
    launch = (
        f"{_assignments(CLAUDE_SWITCHES)}claude -p --mcp-config mcp.json \\\n"
        f"  {shlex.join(CLAUDE_ISOLATION)} \\\n"
        f"  {shlex.join(CLAUDE_PERMISSIONS)} \\\n"
        f"  {shlex.join(CLAUDE_EVENTS)} \\\n"
        f"  --system-prompt-file {shlex.quote(to.policy_file())} \\\n"
        f"  {to.task_and_reply('claude')}"
    )
    return ClientSetup(_mcp_servers_json(to, env=_WITHOUT_KEYS), "mcp.json", launch, _ON_FAILURE)


def codex_server_settings(*, over_http: bool) -> dict[str, Any]:
    # Otherwise Codex silently goes on without a slow server, refuses each tool that writes, and hides the tool list.
    server = {"required": True, "default_tools_approval_mode": "approve", "omit_tools_from": ["deferred", "code_mode"]}
    server |= {"startup_timeout_sec": 60, "tool_timeout_sec": _CALL_SECONDS, "tool_input_schema_max_bytes": _NO_LIMIT}
    named = {"env_http_headers": {CLIENT_HEADER: CLIENT_VARIABLE}} if over_http else {"env_vars": [CLIENT_VARIABLE]}
    return server | named


def _codex(to: ClientTarget) -> ClientSetup:
    server: dict[str, Any] = {"url": f"{to.url}/mcp", "http_headers": to.headers} if to.url else to.stdio
    server |= codex_server_settings(over_http=bool(to.url))
    settings = {"model_instructions_file": to.policy_file(), **CODEX_SETTINGS}
    launch = (
        "mkdir -p codex-home\n"
        f"cat {shlex.quote(to.write('codex-settings.toml', toml_lines(settings)))} codex.toml \\\n"
        "  > codex-home/config.toml\n"
        f"{_assignments(CODEX_SWITCHES)}"
        f'CODEX_HOME="$PWD/codex-home" codex exec --json {shlex.join(CODEX_FLAGS)} - \\\n'
        f"  {to.task_and_reply('codex')}"
    )
    note = (
        'That home needs a login of its own, once: CODEX_HOME="$PWD/codex-home" codex login\n'
        "Codex gets no shell, but keeps a few built-in tools that no setting removes.\n" + _ON_FAILURE
    )
    return ClientSetup(f"[mcp_servers.{SERVER_NAME}]\n{toml_lines(server)}".rstrip(), "codex.toml", launch, note)


def toml_lines(table: dict[str, Any]) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    # JSON's strings, numbers and lists are TOML's too, but for this one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


_CLIENTS = {"claude": _claude, "codex": _codex, "generic": _generic}


def client_named(name: str) -> Callable[[ClientTarget], ClientSetup]:
    if name not in _CLIENTS:
        raise EvalEnvError(f"there is no client {show(name)}\n  {suggestion(name, _CLIENTS, 'Clients')}")
    return _CLIENTS[name]


def base_url(given: str) -> str:
    """Takes a server's base URL, or that of its /mcp route."""
    try:
        parts = urlsplit(given)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not given.isprintable() or set(given) & set("?# "):
        raise EvalEnvError(
            f"--url {show(given)} is not a server's URL\n"
            "  Give the one that `serve --http` printed, such as http://127.0.0.1:8700"
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/mcp")).geturl()
