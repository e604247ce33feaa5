"""`attempt …`, `connect` and `call`: an attempt whose agent is connected by hand."""

import json
import os
import shlex
import sys
from datetime import UTC, datetime
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcp_evalenv.cli.options import (
    AttemptArgument,
    CaseOption,
    EnvArgument,
    Exit,
    HomeOption,
    JsonOption,
    StoppedOption,
    argument,
    choose_home,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.terminal import (
    command_line,
    emit,
    emit_json,
    emit_json_text,
    emit_result,
    harmless,
    note,
    prints_to_stderr,
    table,
    text_or_stdin,
    typed_text,
)
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import ARGUMENT_DEPTH

if TYPE_CHECKING:
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.clients import ClientSetup, ClientTarget

_NEW_EXAMPLE = "mcp-evalenv attempt new refunds --case damaged-item"

TtlOption = Annotated[float | None, option("--ttl", "SECONDS", "Make the token expire.")]
TextArgument = Annotated[str, argument("TEXT", "The message, or - to read it from stdin.")]

commands = typer.Typer()
attempt_commands = typer.Typer(no_args_is_help=True, epilog=example(_NEW_EXAMPLE))
commands.add_typer(attempt_commands, name="attempt")

_EXIT_OF = {
    "ok": Exit.OK,
    "refused": Exit.FAILED,
    "unavailable": Exit.FAILED,
    "invalid": Exit.BAD_INPUT,
    "fault": Exit.ERRORED,
}


@attempt_commands.callback()
def _group_options(home: HomeOption = None) -> None:
    """Start, finish and fork attempts, and record their messages."""
    choose_home(home)


@attempt_commands.command(epilog=example(_NEW_EXAMPLE))
def new(
    environment: EnvArgument,
    case: CaseOption,
    ttl: TtlOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Start an attempt, and print its id, token, task and policy."""
    manager = _manager(home)
    with prints_to_stderr():
        attempt = manager.start_by_hand(manager.load(environment), typed_text(case, "--case"), ttl)
    _introduce(attempt, manager, as_json)


@attempt_commands.command(epilog=example(_NEW_EXAMPLE, 'mcp-evalenv attempt finish latest --reply "All done."'))
def finish(
    reference: AttemptArgument,
    reply: Annotated[str | None, option("--reply", "TEXT", "The agent's final reply.")] = None,
    stopped: StoppedOption = None,
    outputs: Annotated[str | None, option("--outputs", "DIR", "Keep the files in this folder as evidence.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Record the final reply, close the attempt and end its token.

    If no message of the agent's was recorded, --reply works once more on the finished attempt.
    """
    manager = _manager(home)
    attempt = manager.open(reference)
    collected = []
    if outputs is not None:
        from mcp_evalenv.authoring.owned_folder import given_folder
        from mcp_evalenv.cli.workers import read_outputs

        folder = given_folder(outputs, "--outputs")
        # It holds the answers, and reading its store as a file would drop this process's locks.
        if manager.home.path.resolve().is_relative_to(os.path.realpath(folder)):
            raise EvalEnvError(f"{folder} holds the home\n  Give --outputs a folder that has only the worker's files.")
        collected = read_outputs(attempt, manager.home, folder)
    with manager.home.store.transaction():
        attempt.finish(reply and typed_text(reply, "--reply"), stopped and typed_text(stopped, "--stopped"))
        manager.home.outputs.put(attempt.id, collected)
    emit_result(
        as_json,
        {"id": attempt.id, "open": False},
        f"Finished attempt {attempt.id}. Its verdict: {command_line(manager.home.path, 'audit', attempt.id)}",
    )


@attempt_commands.command(epilog=example(_NEW_EXAMPLE, "mcp-evalenv attempt wait latest 20m"))
def wait(
    reference: AttemptArgument,
    duration: Annotated[str, argument("DURATION", "As in 20m or 1h30m.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Move an attempt's clock on. Nothing sleeps."""
    attempt = _manager(home).open(reference)
    attempt.wait(duration)
    if as_json:
        emit_json({"id": attempt.id})


@attempt_commands.command("list", epilog=example("mcp-evalenv attempt list --limit 10"))
def list_(
    limit: Annotated[int | None, option("--limit", "N", "Only the newest N.", min=1, max=10**9)] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the attempts in the home, newest first."""
    from mcp_evalenv.store.home import Home

    store = Home(home)
    attempts = [
        {
            "id": row.id,
            "environment": row.environment,
            "case": row.case_id,
            "open": row.finished is None,
            "calls": calls,
            "created": f"{datetime.fromtimestamp(row.created, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "parent": row.parent,
        }
        for row, calls in store.attempts.newest(limit or -1)
    ]
    if as_json:
        emit_json({"attempts": attempts})
    elif attempts:
        shown = [attempt | {"open": "open" if attempt["open"] else "finished"} for attempt in attempts]
        rows = [["" if value is None else str(value) for value in attempt.values()] for attempt in shown]
        emit(table([["ID", "ENVIRONMENT", "CASE", "STATE", "CALLS", "CREATED", "FORK OF"], *rows]))
    else:
        note(f"There are no attempts in {store.path}")


@attempt_commands.command(epilog=example(_NEW_EXAMPLE, "mcp-evalenv attempt fork latest --at 0"))
def fork(
    reference: AttemptArgument,
    at: Annotated[int | None, option("--at", "N", "Keep all that came before call N+1. Default: everything.")] = None,
    ttl: TtlOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Start a new attempt from a point in another."""
    manager = _manager(home)
    _introduce(manager.fork_by_hand(manager.open(reference), at, ttl), manager, as_json)


@attempt_commands.command(epilog=example(_NEW_EXAMPLE, 'mcp-evalenv attempt say latest "Shall I refund it?"'))
def say(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the agent's."""
    attempt = _manager(home).open(reference)
    attempt.say(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "agent"})


@attempt_commands.command(epilog=example(_NEW_EXAMPLE, 'mcp-evalenv attempt hear latest "Yes, please."'))
def hear(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the user's."""
    attempt = _manager(home).open(reference)
    attempt.hear(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "user"})


@attempt_commands.command(
    epilog=example(_NEW_EXAMPLE, "mcp-evalenv attempt package latest --url http://127.0.0.1:8700 --out worker.zip")
)
def package(
    reference: AttemptArgument,
    url: Annotated[str, option("--url", "URL", "The server's base, as the worker reaches it.")],
    out: Annotated[str, option("--out", "DIR", "A new or empty folder, or a name ending in .zip.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write the worker package, for an agent in another sandbox.

    It has the task, the policy, the tools and a way to call them. It holds EVALENV_TOKEN if that opens the attempt, and
    else a further token. Earlier tokens go on working.
    """
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.cli.workers import package_attempt
    from mcp_evalenv.server.clients import base_url

    base, place, manager = base_url(typed_text(url, "--url")), given_folder(out, "--out"), _manager(home)
    attempt = manager.open(reference)
    files = package_attempt(attempt, manager.home, base, place)
    emit_result(
        as_json,
        {"id": attempt.id, "out": str(place.absolute()), "files": files},
        f"Wrote the package of attempt {attempt.id} to {place}. It holds a token, so keep it private.",
    )


@attempt_commands.command("outputs", epilog=example(_NEW_EXAMPLE, "mcp-evalenv attempt outputs latest --out saved"))
def outputs_(
    reference: AttemptArgument,
    out: Annotated[str | None, option("--out", "DIR", "Save them in a new or empty folder.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List or save the files that an attempt's worker left."""
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.cli.workers import save_outputs
    from mcp_evalenv.store.home import Home

    store = Home(home)
    attempt = store.attempts.find(reference).id
    outputs = store.outputs.of(attempt)
    if out is not None:
        save_outputs(outputs, given_folder(out, "--out"))
    if as_json:
        listed = [{"path": path, "size": size, "kept": content is not None} for path, size, content in outputs]
        emit_json({"id": attempt, "outputs": listed})
    elif outputs:
        rows = [[path, str(size), "no: too large" if content is None else "yes"] for path, size, content in outputs]
        emit(table([["PATH", "BYTES", "KEPT"], *rows]))
    else:
        note(f"Attempt {attempt} has no outputs")


def _manager(home: str | None) -> "AttemptManager":
    from mcp_evalenv.runtime.manager import AttemptManager

    return AttemptManager(home)


def _introduction(attempt: "Attempt") -> dict[str, str | None]:
    return {"id": attempt.id, "token": attempt.token, "task": attempt.task, "policy": attempt.policy}


def _introduce(attempt: "Attempt", manager: "AttemptManager", as_json: bool) -> None:
    if as_json:
        emit_json(_introduction(attempt))
        return
    sections = {
        "Policy": attempt.policy,
        "Task": attempt.task,
        "Serve it over stdio": command_line(manager.home.path, "serve", "--attempt", attempt.id),
    }
    lines = [f"attempt  {attempt.id}   {attempt.environment} / {attempt.case}", f"token    {attempt.token}"]
    for heading, text in sections.items():
        if text.strip():
            lines += ["", heading, *(f"  {line}".rstrip() for line in text.strip().split("\n"))]
    emit(harmless("\n".join(lines)))


@commands.command(epilog=example("mcp-evalenv connect refunds --case damaged-item --client claude > mcp.json"))
def connect(
    environment: EnvArgument,
    case: CaseOption,
    client: Annotated[
        str, option("--client", "CLIENT", "claude, codex, or generic for `mcpServers` JSON.")
    ] = "generic",
    url: Annotated[
        str | None, option("--url", "URL", "Connect to this running `serve --http`, and not over stdio.")
    ] = None,
    ttl: Annotated[float | None, option("--ttl", "SECONDS", "With --url: make the token expire.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Start an attempt, and print an MCP client's configuration.

    The task, the command that launches the client, and the way to the audit go to stderr.
    """
    from mcp_evalenv.server.clients import ClientTarget, base_url, client_named

    set_up, base = client_named(client), None if url is None else base_url(url)
    if ttl is not None and base is None:
        raise EvalEnvError("--ttl needs --url: a client on stdio holds no token")
    manager = _manager(home)
    attempt = manager.start_by_hand(manager.load(environment), case, ttl)
    connection = ClientTarget(attempt, manager.home.path, base)
    setup = set_up(connection)
    if as_json:
        how = {"client": client, "config": setup.config, "config_file": setup.config_file, "launch": setup.launch}
        print(json.dumps(_introduction(attempt) | how, indent=2))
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


@commands.command(epilog=example(_NEW_EXAMPLE, """mcp-evalenv call latest get_order '{"order_id": "TR-2041"}'"""))
def call(
    reference: AttemptArgument,
    tool: Annotated[str, argument("TOOL", "The tool's name.")],
    arguments: Annotated[str, argument("JSON", "The arguments as a JSON object, or - to read them from stdin.")] = "{}",
    as_user: Annotated[bool, flag("--as-user", "Call one of the user's tools, as the user.")] = False,
    as_json: Annotated[bool, flag("--json", "Changes nothing: the reply is always JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Make one call, and print the reply.

    Exits 0 if it was ok, 1 if refused or unavailable, 2 if invalid, and 3 on a fault of the environment.
    """
    from mcp_evalenv.runtime.call import plain_reply

    args = _parsed(text_or_stdin(arguments, "JSON"))
    with prints_to_stderr():
        attempt = _manager(home).open(reference)
        made = attempt.call(typed_text(tool, "TOOL"), args, by="user" if as_user else "agent")
    emit_json_text(plain_reply(made))
    raise typer.Exit(_EXIT_OF[made.outcome])


def _parsed(text: str) -> Any:
    """A slip in the shell's quoting is not the agent's mistake, so nothing is logged for it."""
    from evalenv_common.json import load_json

    try:
        return load_json(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        cause = f"nested deeper than the limit of {ARGUMENT_DEPTH} levels"
    except ValueError:
        cause = "a number is not finite, or has too many digits"
    raise EvalEnvError(
        f"the arguments are not valid JSON: {cause}\n"
        """  No call was made. Quote the object as in '{"name": "value"}', or give - and send it on stdin."""
    )
