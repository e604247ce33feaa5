"""`attempt …`: the life of an attempt whose agent is connected by hand."""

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

if TYPE_CHECKING:
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.harness import Harness

NEW_EXAMPLE = "mcp-evalenv attempt new refunds --case damaged-item"

TtlOption = Annotated[float | None, typer.Option("--ttl", metavar="SECONDS", help="Make the token expire.")]
TextArgument = Annotated[str, typer.Argument(metavar="TEXT", help="The message, or - to read it from stdin.")]

commands = typer.Typer()
attempt_commands = typer.Typer(no_args_is_help=True, epilog=example(NEW_EXAMPLE))
commands.add_typer(attempt_commands, name="attempt")


@attempt_commands.callback()
def _group_options(home: HomeOption = None) -> None:
    """Start, finish, list and fork attempts, and record their messages."""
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
    harness = _harness(home)
    with prints_to_stderr():
        attempt = harness.start_by_hand(harness.load(environment), typed_text(case, "--case"), ttl)
    _introduce(attempt, harness, as_json)


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt finish latest --reply "All done."'))
def finish(
    reference: AttemptArgument,
    reply: Annotated[str | None, typer.Option("--reply", metavar="TEXT", help="The agent's final reply.")] = None,
    stopped: StoppedOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Record the final reply, close the attempt and end its token.

    If no message of the agent's was recorded, --reply works once more on the finished attempt.
    """
    harness = _harness(home)
    attempt = harness.open(reference)
    attempt.finish(reply and typed_text(reply, "--reply"), stopped and typed_text(stopped, "--stopped"))
    if as_json:
        emit_json({"id": attempt.id, "open": False})
    else:
        emit(f"Finished attempt {attempt.id}. Its verdict: {command_line(harness.home.path, 'audit', attempt.id)}")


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
    harness = _harness(home)
    _introduce(harness.fork_by_hand(harness.open(reference), at, ttl), harness, as_json)


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt say latest "Shall I refund it?"'))
def say(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the agent's."""
    attempt = _harness(home).open(reference)
    attempt.say(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "agent"})


@attempt_commands.command(epilog=example(NEW_EXAMPLE, 'mcp-evalenv attempt hear latest "Yes, please."'))
def hear(reference: AttemptArgument, text: TextArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Record a message of the user's."""
    attempt = _harness(home).open(reference)
    attempt.hear(text_or_stdin(text, "TEXT"))
    if as_json:
        emit_json({"id": attempt.id, "role": "user"})


def _harness(home: str | None) -> "Harness":
    from mcp_evalenv.runtime.harness import Harness

    return Harness(home)


def _introduce(attempt: "Attempt", harness: "Harness", as_json: bool) -> None:
    if as_json:
        emit_json({"id": attempt.id, "token": attempt.token, "task": attempt.task, "policy": attempt.policy})
        return
    sections = {
        "Policy": attempt.policy,
        "Task": attempt.task,
        "Serve it over stdio": command_line(harness.home.path, "serve", "--attempt", attempt.id),
    }
    lines = [f"attempt  {attempt.id}   {attempt.environment} / {attempt.case}", f"token    {attempt.token}"]
    for heading, text in sections.items():
        if text.strip():
            lines += ["", heading, *(f"  {line}".rstrip() for line in text.strip().split("\n"))]
    emit(harmless("\n".join(lines)))
