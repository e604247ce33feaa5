"""`audit` and `replay`: the verdict on an attempt, or on a script that is run as one."""

import json
import signal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from mcp_evalenv.cli.options import (
    EXIT_OF_VERDICT,
    AttemptArgument,
    CaseOption,
    EnvArgument,
    HomeOption,
    JsonOption,
    StoppedOption,
    StrictOption,
    argument,
    example,
    option,
)
from mcp_evalenv.cli.terminal import (
    command_line,
    emit,
    emit_json_text,
    prints_to_stderr,
    typed_text,
    wants_colour,
    warn,
)
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from evalenv_audit.report import AuditReport
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.store.home import Home

commands = typer.Typer()

_MOST_JQ_RESULTS = 100_000

_MOST_WARNINGS = 20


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
    jq: Annotated[str | None, option("--jq", "PROGRAM", "Print what this makes of the audit's JSON.")] = None,
    edited: Annotated[str | None, option("--with", "ENV", "Regrade by the rules of an edited spec.")] = None,
    run: Annotated[str | None, option("--run", "RUN", "Grade it as this run did, such as a regraded one.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Show an attempt's verdict, and the reasons for it.

    Exits 0 if it passed, 1 if it failed, and 3 if it errored.
    """
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.runtime.regrader import Regrader

    if run is not None and (edited is not None or strict):
        raise EvalEnvError("--run goes without --with and --strict, as the run has its own rules")
    manager = AttemptManager(home)
    with prints_to_stderr():
        attempt = manager.open(reference)
        if run is not None:
            report = _audit_in_run(manager.home, attempt, run)
        elif edited is not None:
            report = Regrader(manager.load_to_read(edited).compiled).audit(attempt, strict=strict)
        else:
            report = attempt.audit(strict=strict)
    if jq is None:
        _conclude(attempt, report, as_json)
    if results := _jq_results(typed_text(jq, "--jq"), report, exactly_one=as_json):
        emit_json_text("\n".join(results))
    raise typer.Exit(EXIT_OF_VERDICT[report.verdict])


def _audit_in_run(home: "Home", attempt: "Attempt", reference: str) -> "AuditReport":
    from mcp_evalenv.results.stored_runs import RunAudits, read_run

    run = read_run(home, home.runs.find(reference))
    if (result := next((result for result in run.results if result.id == attempt.id), None)) is None:
        raise EvalEnvError(f"attempt {attempt.id} is no result of run {run.id}")
    return RunAudits(home, run).of(attempt, result.experiment)


def _conclude(attempt: "Attempt", report: "AuditReport", as_json: bool) -> NoReturn:
    """Print the audit, and exit by its verdict."""
    if as_json:
        emit_json_text(report.model_dump_json(indent=2))
    else:
        emit("\n\n".join(filter(None, [terminal_audit(attempt, report), _of_others(attempt, report)])))
    raise typer.Exit(EXIT_OF_VERDICT[report.verdict])


def terminal_audit(attempt: "Attempt", report: "AuditReport") -> str:
    from mcp_evalenv.results.text.audit import audit_text
    from mcp_evalenv.runtime.view import AttemptView

    return audit_text(report, AttemptView(attempt).entities, colour=wants_colour())


def _of_others(attempt: "Attempt", report: "AuditReport") -> str:
    """What the judge and a reviewer said."""
    from mcp_evalenv.results.judgments import read_judgments
    from mcp_evalenv.results.stored_runs import read_review
    from mcp_evalenv.results.text.judge import beside_the_audit
    from mcp_evalenv.results.text.run import review_text
    from mcp_evalenv.runtime.view import AttemptView

    view = AttemptView(attempt)
    if view.home is None:
        return ""
    latest = next((stored.judgment for stored in read_judgments(view.home, attempt.id)), None)
    lines = beside_the_audit(report, view.case.rubric, latest, partial(command_line, view.home.path))
    review = read_review(view.home, attempt.id)
    return "\n".join([*lines, review_text(review)] if review else lines)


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


@commands.command(
    epilog=example(
        "echo '- {call: get_order, args: {order_id: TR-2046}}' > script.yaml",
        "echo '- {call: cancel_order, args: {order_id: TR-2046}}' >> script.yaml",
        "mcp-evalenv replay refunds script.yaml --case cancel-in-time",
    )
)
def replay(
    environment: EnvArgument,
    file: Annotated[str, argument("FILE", "A script, a recorded chat or a trace, or many of them.")],
    case: CaseOption,
    chat: Annotated[int | None, option("--chat", "N", "Of a file of many chats, only this one, from 1.")] = None,
    stopped: StoppedOption = None,
    strict: StrictOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Audit a script or a recorded chat, as a new attempt.

    Each chat of a file of many is an attempt. Exits 0 if all passed, 1 if one failed, and otherwise 3.
    """
    from mcp_evalenv.results.summary import worst_of
    from mcp_evalenv.runtime import replaying
    from mcp_evalenv.runtime.attempt import start_attempt
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.runtime.starting import AttemptOptions
    from mcp_evalenv.runtime.transcripts import read_scripts

    manager, reason = AttemptManager(home), stopped and typed_text(stopped, "--stopped")
    with prints_to_stderr():
        loaded_env = manager.load(environment)
        scripts = read_scripts(Path(file), loaded_env.manifest.tools, chat)
    verdicts = set()
    for number, script in enumerate(scripts, 1):
        with prints_to_stderr():
            attempt = start_attempt(loaded_env, typed_text(case, "--case"), AttemptOptions(manager.home))
            surprises = replaying.replay(attempt, script, reason)
            report = attempt.audit(strict=strict)
        warn(*surprises[:_MOST_WARNINGS])
        if len(surprises) > _MOST_WARNINGS:
            warn(f"and {len(surprises) - _MOST_WARNINGS:,} more")
        if len(scripts) == 1:
            _conclude(attempt, report, as_json)
        elif as_json:
            emit_json_text(report.model_dump_json())
        else:
            emit(f"Chat {number} of {len(scripts)}\n{terminal_audit(attempt, report)}\n")
        verdicts.add(report.verdict)
        attempt.close()
    raise typer.Exit(EXIT_OF_VERDICT[worst_of(verdicts)])
