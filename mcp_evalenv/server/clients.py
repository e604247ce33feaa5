"""What each MCP client needs to reach an attempt: its configuration, and a command that gives it nothing else."""

import json
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evalenv_audit.values import dump_json
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.limits import INPUT_SCHEMA_BYTES, RESULT_CHARACTERS
from mcp_evalenv.runtime.attempt import Attempt, journal_of

SERVER_NAME = "env"
REPLY_FILE = "reply.txt"

NO_POLICY = "Do what the user asks, with the tools that you are given."
CLAUDE_ISOLATION = ("--strict-mcp-config", "--tools", "", "--setting-sources", "", "--disable-slash-commands")
CLAUDE_PERMISSIONS = ("--permission-mode", "dontAsk", "--allowedTools", f"mcp__{SERVER_NAME}")
# With attachments on, `@name` in a task would put that file before the model.
CLAUDE_SWITCHES = {"ENABLE_TOOL_SEARCH": "false", "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}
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


class Setup(NamedTuple):
    config: str
    config_file: str
    """The name under which `launch` expects the configuration, in the working folder."""
    launch: str | None
    """Shell commands that run the task and leave the last message in `REPLY_FILE`."""
    note: str


@dataclass(frozen=True)
class Connection:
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


def _mcp_servers_json(to: Connection) -> str:
    server = {"type": "http", "url": f"{to.url}/mcp", "headers": to.headers} if to.url else to.stdio
    return json.dumps({"mcpServers": {SERVER_NAME: server}}, indent=2)


def _generic(to: Connection) -> Setup:
    note = f"Give your client that configuration, and this as its system prompt: {to.policy_file()}"
    return Setup(_mcp_servers_json(to), "mcp.json", None, note)


def _claude(to: Connection) -> Setup:
    switches = " ".join(f"{name}={value}" for name, value in CLAUDE_SWITCHES.items())
    launch = (
        f"{switches} claude -p --mcp-config mcp.json \\\n"
        f"  {shlex.join(CLAUDE_ISOLATION)} \\\n"
        f"  {shlex.join(CLAUDE_PERMISSIONS)} \\\n"
        f"  --system-prompt-file {shlex.quote(to.policy_file())} \\\n"
        f"  < {shlex.quote(to.task_file())} > {REPLY_FILE}"
    )
    note = "If it cannot reach the server, Claude Code answers without tools, and the audit shows 0 calls."
    return Setup(_mcp_servers_json(to), "mcp.json", launch, note)


def codex_server_settings(input_schemas: Iterable[Any]) -> dict[str, Any]:
    # Otherwise Codex silently goes on without a slow server, refuses each tool that writes, and hides the tool list.
    server = {"required": True, "default_tools_approval_mode": "approve", "omit_tools_from": ["deferred", "code_mode"]}
    largest = max((len(dump_json(schema).encode()) for schema in input_schemas), default=0)
    return server | ({"tool_input_schema_max_bytes": 2 * largest} if largest > INPUT_SCHEMA_BYTES else {})


def _codex(to: Connection) -> Setup:
    server: dict[str, Any] = {"url": f"{to.url}/mcp", "http_headers": to.headers} if to.url else to.stdio
    tools = journal_of(to.attempt).stage.manifest.tools.values()
    server |= codex_server_settings(tool.offered_schema for tool in tools)
    settings = {"model_instructions_file": to.policy_file(), **CODEX_SETTINGS}
    if (longest := max((t.max_result_chars for t in tools), default=0)) > RESULT_CHARACTERS:
        settings["tool_output_token_limit"] = longest
    launch = (
        "mkdir -p codex-home\n"
        f"cat {shlex.quote(to.write('codex-settings.toml', toml_lines(settings)))} codex.toml \\\n"
        "  > codex-home/config.toml\n"
        f'CODEX_HOME="$PWD/codex-home" codex exec {shlex.join(CODEX_FLAGS)} -o {REPLY_FILE} - \\\n'
        f"  < {shlex.quote(to.task_file())}"
    )
    note = (
        'That home needs a login of its own, once: CODEX_HOME="$PWD/codex-home" codex login\n'
        "Codex gets no shell, but keeps a few built-in tools that no setting removes."
    )
    return Setup(f"[mcp_servers.{SERVER_NAME}]\n{toml_lines(server)}".rstrip(), "codex.toml", launch, note)


def toml_lines(table: dict[str, Any]) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    # JSON's strings, numbers and lists are TOML's too, but for this one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


_CLIENTS = {"claude": _claude, "codex": _codex, "generic": _generic}


def client_named(name: str) -> Callable[[Connection], Setup]:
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
