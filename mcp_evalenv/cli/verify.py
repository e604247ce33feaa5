"""`verify`: checks a home."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from mcp_evalenv.cli.options import Exit, HomeOption, JsonOption, argument, example, flag
from mcp_evalenv.cli.terminal import emit_result, harmless, note, prints_to_stderr

if TYPE_CHECKING:
    from mcp_evalenv.runtime.verify.home import Verification, Verifier
    from mcp_evalenv.store.runs import RunRow

T = TypeVar("T")

commands = typer.Typer()

_QUIET_SECONDS = 2
_SECONDS_BETWEEN_LINES = 10
_NOUNS = {"environment": "environment", "run": "run"} | dict.fromkeys(
    ("log", "state", "replay", "judgment", "review"), "attempt"
)


@commands.command(epilog=example("mcp-evalenv verify latest --replay"))
def verify(
    attempt: Annotated[
        str | None, argument("[ATTEMPT]", "Only this attempt: an id, a unique prefix of one, or `latest`.")
    ] = None,
    replay: Annotated[bool, flag("--replay", "Also run the calls again in memory, handlers too, and compare.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check that a home has lost nothing. It changes nothing, and works beside a live server.

    Exits 0 if all is sound, and 1 if not.
    """
    with prints_to_stderr():
        report = verified(home, attempt, replay=replay)
    emit_result(as_json, report.model_dump(), _text(report, replay=replay))
    raise typer.Exit(Exit.OK if report.ok else Exit.FAILED)


def verified(home: str | Path | None, attempt: str | None, *, replay: bool) -> "Verification":
    from mcp_evalenv.results.stored_runs import read_review
    from mcp_evalenv.runtime.verify.home import Verifier

    verifier = Verifier(home, replay=replay)
    with closing(verifier.home.store):
        if attempt is None:
            verifier.check_store()
        for row in _with_progress(verifier.attempts(attempt), "attempts"):
            verifier.check_attempt(row)
            _check_judgments(verifier, row.id)
            with verifier.noting("review", row.id):
                read_review(verifier.home, row.id)
        if attempt is None:
            _check_runs(verifier)
    return verifier.report


def _check_judgments(verifier: "Verifier", attempt: str) -> None:
    from mcp_evalenv.results.judgments import read_judgments, read_transcript
    from mcp_evalenv.store.judgments import JudgmentTable

    with verifier.noting("judgment", attempt):
        # Other readers pass over a damaged one in silence.
        made = len(JudgmentTable(verifier.home.store).of(attempt))
        readable = list(read_judgments(verifier.home, attempt)) if made else []
        if len(readable) < made:
            verifier.note("judgment", attempt, "a judgment of it cannot be read")
        for stored in readable:
            read_transcript(verifier.home, stored)


def _check_runs(verifier: "Verifier") -> None:
    with verifier.noting("store", str(verifier.home.store.path)):
        for row in _with_progress(verifier.home.runs.newest(), "runs"):
            verifier.report.checked.runs += 1
            with verifier.noting("run", row.id):
                _check_run(verifier, row)


def _check_run(verifier: "Verifier", row: "RunRow") -> None:
    from mcp_evalenv.results.stored_runs import read_run, read_trace

    home = verifier.home
    run = read_run(home, row)
    for cause in run.unreadable:
        verifier.note("run", row.id, cause)
    # A run of recorded attempts need not have every trial.
    if run.status == "finished" and all(experiment.agent_version != "recorded" for experiment in run.experiments):
        planned = run.runs * sum(len(experiment.cases) for experiment in run.experiments)
        if (lost := planned - len(run.results) - len(run.unreadable)) > 0:
            verifier.note("run", row.id, f"it was finished, but lacks {lost:,} of its {planned:,} results")
    for result in run.results:
        if result.id is not None:
            with verifier.noting("run", row.id):
                if home.attempts.with_id(result.id) is None:
                    trial = f"{result.experiment}, {result.case}, trial {result.trial}"
                    verifier.note("run", row.id, f"attempt {result.id} ({trial}) is not in the home")
                read_trace(home, result.id)


def _with_progress(items: Sequence[T], noun: str) -> Iterator[T]:
    """A line now and then, and none if it is quick."""
    due = time.monotonic() + _QUIET_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > due:
            note(f"{done:,} of {len(items):,} {noun} checked")
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
        yield item


def _text(report: "Verification", *, replay: bool) -> str:
    from evalenv_common.text import plural

    lines = []
    for problem in report.problems:
        subject = f"{_NOUNS[problem.kind]} {problem.subject}: " if problem.kind in _NOUNS else ""
        lines.append(f"✗ {subject}{problem.cause}\n  {problem.mend}")
    counts = report.checked
    if counts.unreplayed_attempts:
        left_out = plural(counts.unreplayed_attempts, "attempt")
        lines.append(f"Not replayed: {left_out} on an MCP server, whose ids and times would differ.")
    calls = plural(counts.calls, "call") + (f" ({counts.replayed_calls:,} confirmed by replay)" if replay else "")
    checked = f"{plural(counts.environments, 'environment')}, {plural(counts.attempts, 'attempt')}, {calls}"
    verdict = "✓ No problems" if report.ok else plural(len(report.problems), "problem")
    return harmless("\n".join([*lines, f"{verdict} in {checked} and {plural(counts.runs, 'run')}."]))
