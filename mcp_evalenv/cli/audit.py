"""`audit`: the verdict on an attempt."""

import json
import signal
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from mcp_evalenv.cli.options import (
    EXIT_OF_VERDICT,
    AttemptArgument,
    HomeOption,
    JsonOption,
    StrictOption,
    example,
)
from mcp_evalenv.cli.terminal import command_line, emit, emit_json_text, prints_to_stderr, typed_text, wants_colour
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from evalenv_audit.report import AuditReport
    from mcp_evalenv.runtime.attempt import Attempt

commands = typer.Typer()

_MOST_JQ_RESULTS = 100_000


@commands.command(
    epilog=example(
        "mcp-evalenv attempt new refunds --case cancel-in-time",
        """mcp-evalenv call latest get_order '{"order_id": "TR-2046"}'""",
        """mcp-evalenv call latest cancel_order '{"order_id": "TR-2046"}'""",
        'mcp-evalenv attempt finish latest --reply "It is cancelled."',
        "mcp-evalenv audit latest",
    )
)
def audit(
    reference: AttemptArgument,
    strict: StrictOption = False,
    jq: Annotated[
        str | None, typer.Option("--jq", metavar="PROGRAM", help="Print what this makes of the audit's JSON.")
    ] = None,
    edited: Annotated[
        str | None, typer.Option("--with", metavar="ENV", help="Regrade by the rules of an edited spec.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Show an attempt's verdict, and the reasons for it.

    Exits 0 if it passed, 1 if it failed, and 3 if it errored.
    """
    from mcp_evalenv.runtime.attempt import regrade
    from mcp_evalenv.runtime.manager import AttemptManager

    manager = AttemptManager(home)
    with prints_to_stderr():
        attempt = manager.open(reference)
        report = (
            attempt.audit(strict=strict)
            if edited is None
            else regrade(attempt, manager.load_to_read(edited), strict=strict)
        )
    if jq is None:
        conclude(attempt, report, as_json)
    if results := _jq_results(typed_text(jq, "--jq"), report, exactly_one=as_json):
        emit_json_text("\n".join(results))
    raise typer.Exit(EXIT_OF_VERDICT[report.verdict])


def conclude(attempt: "Attempt", report: "AuditReport", as_json: bool) -> NoReturn:
    """Print the audit, and exit by its verdict."""
    if as_json:
        emit_json_text(report.model_dump_json(indent=2))
    else:
        emit("\n\n".join(filter(None, [terminal_audit(attempt, report), _of_the_judge(attempt, report)])))
    raise typer.Exit(EXIT_OF_VERDICT[report.verdict])


def terminal_audit(attempt: "Attempt", report: "AuditReport") -> str:
    from mcp_evalenv.results.text.audit import audit_text
    from mcp_evalenv.runtime.view import AttemptView

    return audit_text(report, AttemptView(attempt).entities, colour=wants_colour())


def _of_the_judge(attempt: "Attempt", report: "AuditReport") -> str:
    from mcp_evalenv.results.stored_judgments import read_judgments
    from mcp_evalenv.results.text.judge import beside_the_audit
    from mcp_evalenv.runtime.view import AttemptView

    view = AttemptView(attempt)
    if view.home is None:
        return ""
    latest = next((stored.judgment for stored in read_judgments(view.home, attempt.id)), None)
    rubric = view.case.rubric
    return "\n".join(beside_the_audit(report, rubric, latest, partial(command_line, view.home.path)))


def _jq_results(program: str, report: "AuditReport", *, exactly_one: bool) -> list[str]:
    from evalenv_audit.patterns.jq_program import JqError, jq_outputs

    # Python's own handler cannot run while jq does, and a program may never end.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        results = list(islice(jq_outputs(program, report.model_dump(mode="json")), _MOST_JQ_RESULTS + 1))
    except JqError as error:
        raise EvalEnvError(f"--jq: {error}") from None
    finally:
        signal.signal(signal.SIGINT, handler)
    if len(results) > _MOST_JQ_RESULTS:
        raise EvalEnvError(f"--jq: the program gives more than the limit of {_MOST_JQ_RESULTS:,} results")
    if exactly_one and len(results) != 1:
        raise EvalEnvError(
            f"--jq: the program gives {len(results):,} results, and --json prints one document\n"
            "  Put [ ] round the program, or leave out --json."
        )
    return [json.dumps(result, ensure_ascii=False) for result in results]
