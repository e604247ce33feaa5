"""`connect`: a new attempt, and a client's configuration for it."""

import json
import shlex
import sys
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import CaseOption, EnvArgument, HomeOption, JsonOption
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.server.clients import ClientSetup, ClientTarget

commands = typer.Typer()


@commands.command()
def connect(
    environment: EnvArgument,
    case: CaseOption,
    client: Annotated[
        str, typer.Option("--client", metavar="CLIENT", help="claude, codex, or generic for `mcpServers` JSON.")
    ] = "generic",
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Connect to this running `serve --http`, and not over stdio."),
    ] = None,
    ttl: Annotated[
        float | None, typer.Option("--ttl", metavar="SECONDS", help="With --url: make the token expire.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Start an attempt, and print an MCP client's configuration for it.

    The task, the command that launches the client, and the way to the audit go to stderr.

    \b
    Example:
      mcp-evalenv connect refunds --case damaged-item --client claude > mcp.json
    """
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.clients import ClientTarget, base_url, client_named

    set_up, base = client_named(client), None if url is None else base_url(url)
    if ttl is not None and base is None:
        raise EvalEnvError("--ttl needs --url: a client on stdio holds no token")
    manager = AttemptManager(home)
    attempt = manager.start_by_hand(manager.load(environment), case, ttl)
    connection = ClientTarget(attempt, manager.home.path, base)
    setup = set_up(connection)
    if as_json:
        made = {"id": attempt.id, "token": attempt.token, "task": attempt.task, "policy": attempt.policy}
        how = {"client": client, "config": setup.config, "config_file": setup.config_file, "launch": setup.launch}
        print(json.dumps(made | how, indent=2))
    else:
        print(setup.config, flush=True)
        print(_guide(connection, setup), file=sys.stderr)


def _guide(connection: "ClientTarget", setup: "ClientSetup") -> str:
    from evalenv_common.text import printable
    from mcp_evalenv.server.clients import REPLY_FILE

    attempt, home = connection.attempt, f"--home {shlex.quote(str(connection.home))}"
    task = "\n".join(map(printable, attempt.task.splitlines()))
    parts = [f"\nStarted attempt {attempt.id} ({attempt.environment} / {attempt.case}). Its task:", indent(task, "  ")]
    if connection.url:
        parts += ["The configuration holds the attempt's token, so keep it private. The server must use this home:"]
        parts += [f"  mcp-evalenv serve --http {home}"]
    if setup.launch:
        parts += [f"Save the configuration as {setup.config_file}. This runs the task with these tools and the policy:"]
        parts += [indent(setup.launch, "  ")]
    reply = f'"$(cat {REPLY_FILE})"' if setup.launch else "'its last message'"
    parts += [
        setup.note,
        "Then record the agent's reply, and audit what it did:",
        f"  mcp-evalenv attempt finish {attempt.id} {home} --reply {reply}\n  mcp-evalenv audit {attempt.id} {home}",
    ]
    return "\n\n".join(parts)
