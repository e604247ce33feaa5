"""`attempt …`: the life of an attempt whose agent is connected by hand."""

import os
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import (
    AttemptArgument,
    CaseOption,
    EnvArgument,
    HomeOption,
    JsonOption,
    StoppedOption,
    choose_home,
    example,
)
from mcp_evalenv.cli.terminal import (
    command_line,
    emit,
    emit_json,
    harmless,
    note,
    prints_to_stderr,
    table,
    text_or_stdin,
    typed_text,
)
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.manager import AttemptManager

NEW_EXAMPLE = "mcp-evalenv attempt new refunds --case damaged-item"

TtlOption = Annotated[float | None, typer.Option("--ttl", metavar="SECONDS", help="Make the token expire.")]
TextArgument = Annotated[str, typer.Argument(metavar="TEXT", help="The message, or - to read it from stdin.")]

commands = typer.Typer()
attempt_commands = typer.Typer(no_args_is_help=True, epilog=example(NEW_EXAMPLE))
commands.add_typer(attempt_commands, name="attempt")


@attempt_commands.callback()
def _group_options(home: HomeOption = None) -> None:
    """Start, finish, list, fork and package attempts, and record their messages."""
    choose_home(home)


@attempt_commands.command(epilog=example(NEW_EXAMPLE))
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


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt finish latest --reply "All done."'))
def finish(
    reference: AttemptArgument,
    reply: Annotated[str | None, typer.Option("--reply", metavar="TEXT", help="The agent's final reply.")] = None,
    stopped: StoppedOption = None,
    outputs: Annotated[
        str | None, typer.Option("--outputs", metavar="DIR", help="Keep the files in this folder as evidence.")
    ] = None,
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
    if as_json:
        emit_json({"id": attempt.id, "open": False})
    else:
        emit(f"Finished attempt {attempt.id}. Its verdict: {command_line(manager.home.path, 'audit', attempt.id)}")


@attempt_commands.command(epilog=example(NEW_EXAMPLE, "mcp-evalenv attempt wait latest 20m"))
def wait(
    reference: AttemptArgument,
    duration: Annotated[str, typer.Argument(metavar="DURATION", help="As in 20m or 1h30m.")],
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
    limit: Annotated[
        int | None, typer.Option("--limit", metavar="N", min=1, max=10**9, help="Only the newest N.")
    ] = None,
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


@attempt_commands.command(epilog=example(NEW_EXAMPLE, "mcp-evalenv attempt fork latest --at 0"))
def fork(
    reference: AttemptArgument,
    at: Annotated[
        int | None, typer.Option("--at", metavar="N", help="Keep all that came before call N+1. Default: everything.")
    ] = None,
    ttl: TtlOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Start a new attempt from a point in another."""
    manager = _manager(home)
    _introduce(manager.fork_by_hand(manager.open(reference), at, ttl), manager, as_json)


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt say latest "Shall I refund it?"'))
def say(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the agent's."""
    attempt = _manager(home).open(reference)
    attempt.say(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "agent"})


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt hear latest "Yes, please."'))
def hear(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the user's."""
    attempt = _manager(home).open(reference)
    attempt.hear(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "user"})


@attempt_commands.command(
    epilog=example(NEW_EXAMPLE, "mcp-evalenv attempt package latest --url http://127.0.0.1:8700 --out worker.zip")
)
def package(
    reference: AttemptArgument,
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The server's base, as the worker reaches it.")],
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="A new or empty folder, or a name ending in .zip.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write the worker package: the task, the policy, the tools and a way to call them from another sandbox.

    It holds EVALENV_TOKEN if that opens the attempt, and else a further token. Earlier tokens go on working.
    """
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.cli.workers import package_attempt
    from mcp_evalenv.server.clients import base_url

    base, place, manager = base_url(typed_text(url, "--url")), given_folder(out, "--out"), _manager(home)
    attempt = manager.open(reference)
    files = package_attempt(attempt, manager.home, base, place)
    if as_json:
        emit_json({"id": attempt.id, "out": str(place.absolute()), "files": files})
    else:
        emit(harmless(f"Wrote the package of attempt {attempt.id} to {place}. It holds a token, so keep it private."))


@attempt_commands.command("outputs", epilog=example(NEW_EXAMPLE, "mcp-evalenv attempt outputs latest --out saved"))
def outputs_(
    reference: AttemptArgument,
    out: Annotated[str | None, typer.Option("--out", metavar="DIR", help="Save them in a new or empty folder.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the files that an attempt's worker left, and save them if asked."""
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


def _introduce(attempt: "Attempt", manager: "AttemptManager", as_json: bool) -> None:
    if as_json:
        emit_json({"id": attempt.id, "token": attempt.token, "task": attempt.task, "policy": attempt.policy})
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
