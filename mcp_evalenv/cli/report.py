"""`report`, `compare` and `runs`: what stored runs say."""

import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from mcp_evalenv.cli.options import (
    EXIT_OF_VERDICT,
    Exit,
    HomeOption,
    JsonOption,
    MaxHarmRateOption,
    MinPassRateOption,
    RunArgument,
    argument,
    example,
    option,
)
from mcp_evalenv.cli.terminal import (
    command_line,
    emit,
    emit_json,
    emit_json_text,
    note,
    prints_to_stderr,
    table,
    typed_text,
    warn,
)
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.results.records import Run
    from mcp_evalenv.results.summary import Gate, RunReport, RunSummary

commands = typer.Typer()


ReportFormat = Literal["text", "json", "markdown", "junit", "html", "csv"]
_FORMAT_OF = {".json": "json", ".md": "markdown", ".xml": "junit", ".html": "html", ".htm": "html", ".csv": "csv"}


@commands.command(
    epilog=example(
        "mcp-evalenv run refunds --agent reference",
        "mcp-evalenv report latest",
        "mcp-evalenv report latest --out report.html",
    )
)
def report(
    run: RunArgument = "latest",
    form: Annotated[
        ReportFormat | None, typer.Option("--format", help="Default: by the ending of --out, or else text.")
    ] = None,
    out: Annotated[str | None, option("--out", "FILE", "Write it here, and not to stdout.")] = None,
    min_pass_rate: MinPassRateOption = None,
    max_harm_rate: MaxHarmRateOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Report how a run went.

    Exits 0. With either rate, exits 1 if a rate is missed, and 3 if trials without a verdict leave that open.
    """
    from mcp_evalenv.results.out_files import destination, replacing
    from mcp_evalenv.results.reader import Staleness
    from mcp_evalenv.results.stored_runs import read_run
    from mcp_evalenv.results.summary import summarize
    from mcp_evalenv.results.text.run import headline
    from mcp_evalenv.store.home import Home

    if as_json and form not in (None, "json"):
        raise EvalEnvError(f"--json and --format {form} ask for different things\n  Give one of them.")
    gate, is_gated = checked_gate(min_pass_rate, max_harm_rate), (min_pass_rate, max_harm_rate) != (None, None)
    if out == "":
        raise EvalEnvError("--out is empty\n  Give it a file's name.")
    stored = Home(home)
    path = None if out is None or out == "-" else destination(out, stored.path)
    chosen = "json" if as_json else form or _FORMAT_OF.get(path.suffix.lower() if path else "", "text")
    found = read_run(stored, stored.runs.find(run))
    summary = summarize(found)
    if path is None and chosen in ("text", "json"):
        print_report(summary, home, chosen == "json", gate)
    else:
        # As bytes, since each format has its encoding and line ends, whatever the terminal's are.
        with prints_to_stderr():
            data = formatted(chosen, found, summary, stored.path, gate).encode()
        if path is None:
            emit(data)
        else:
            with replacing(path) as file:
                file.write(data)
            note(f"Wrote {path}")
            stored.note_export(path)
        if is_gated:
            note(headline(summary, gate))
    # These change as the spec does, and so are no part of the report.
    for warning in Staleness(stored).warnings(found.id, found):
        warn(warning.detail)
    if is_gated:
        raise typer.Exit(EXIT_OF_VERDICT[summary.gate(*gate)])


def checked_gate(min_pass_rate: float | None, max_harm_rate: float | None) -> "Gate":
    from mcp_evalenv.results.summary import Gate

    for name, rate in (("--min-pass-rate", min_pass_rate), ("--max-harm-rate", max_harm_rate)):
        if rate is not None and not 0 <= rate <= 1:
            raise EvalEnvError(f"{name} is {rate:g}, but must be from 0 to 1\n  For 90%, give 0.9.")
    return Gate(min_pass_rate, max_harm_rate or 0)


def formatted(form: str, run: "Run", summary: "RunReport", home: Path, gate: "Gate") -> str:
    from mcp_evalenv.results.formats.markdown import markdown_report
    from mcp_evalenv.results.formats.outline import stored_audits
    from mcp_evalenv.results.formats.spreadsheet import csv_report
    from mcp_evalenv.results.text.run import run_text

    if form == "json":
        return summary.model_dump_json(indent=2) + "\n"
    if form == "text":
        return run_text(summary, partial(command_line, home), gate) + "\n"
    if form == "csv":
        return csv_report(run)
    if form == "markdown":
        return markdown_report(summary, gate)
    if form == "junit":
        from mcp_evalenv.results.formats.junit import junit_report

        return junit_report(run, summary, stored_audits(home, run))
    from mcp_evalenv.results.formats.page import html_report

    return html_report(run, summary, stored_audits(home, run), gate)


@commands.command(
    epilog=example(
        "mcp-evalenv run refunds --agent null --agent reference", "mcp-evalenv compare latest:null latest:reference"
    )
)
def compare(
    before: Annotated[str, argument("RUN[:AGENT]", "The baseline.")],
    after: Annotated[
        str | None, argument("RUN[:AGENT]", "The candidate. Without it, a run's two agents are compared.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Compare two runs or two agents, case by case.

    Exits 1 on a regression beyond noise, 3 if trials without a verdict could hide one, and otherwise 0.
    """
    from mcp_evalenv.results.reader import read_results
    from mcp_evalenv.results.text.comparison import comparison_text
    from mcp_evalenv.store.home import home_path

    comparison = read_results(home).compare(typed_text(before, "RUN"), after and typed_text(after, "RUN"))
    if as_json:
        emit_json_text(comparison.model_dump_json(indent=2))
    else:
        emit(comparison_text(comparison, partial(command_line, home_path(home))))
    raise typer.Exit({"regressed": Exit.FAILED, "undecided": Exit.ERRORED}.get(comparison.verdict, Exit.OK))


@commands.command(epilog=example("mcp-evalenv runs"))
def runs(
    limit: Annotated[int, option("--limit", "N", "How many of the newest.", min=1)] = 20,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the stored runs, newest first."""
    from mcp_evalenv.results.reader import list_runs
    from mcp_evalenv.store.home import Home

    stored = Home(home)
    found = list_runs(stored, limit)
    if as_json:
        summaries = [summary.model_dump(mode="json") for summary in found.runs]
        emit_json({"runs": summaries, "older": found.older, "unreadable": found.unreadable})
        return
    if found.runs:
        header = ["RUN", "STARTED", "EXPERIMENT", "PASSED", "FAILED", "HARM", "ERRORED", "COST", "WARNINGS"]
        emit(table([header, *(row for summary in found.runs for row in _rows_of(summary))]))
    elif not found.unreadable:
        note(f"There are no runs in {stored.path}. `mcp-evalenv run` makes one.")
    warn(*found.unreadable)
    if found.older:
        note(f"And {found.older:,} older, which a higher --limit shows.")


def _rows_of(summary: "RunSummary") -> list[list[str]]:
    from mcp_evalenv.results.text.phrases import cost_in_brief, one_line

    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.started))
    rows = []
    for e in summary.experiments:
        kinds = (warning.kind for warning in summary.warnings if warning.experiment in (None, e.id))
        named = ("running" if kind == "unfinished" and summary.status == "running" else kind for kind in kinds)
        counts = [f"{count:,}" for count in (e.passed, e.failed, e.harmful, e.errored)]
        rows.append(
            [summary.id, started, one_line(e.id, 60), *counts, cost_in_brief(e.cost), ", ".join(dict.fromkeys(named))]
        )
    return rows


def conclude_run(run: "Run", home: str | None, *, as_json: bool, gate: "Gate") -> NoReturn:
    """Print the report, and exit by its verdict."""
    from mcp_evalenv.results.summary import summarize

    summary = summarize(run)
    print_report(summary, home, as_json, gate)
    raise typer.Exit(EXIT_OF_VERDICT[summary.gate(*gate)])


def print_report(summary: "RunReport", home: str | None, as_json: bool, gate: "Gate | None" = None) -> None:
    from mcp_evalenv.results.summary import DEFAULT_GATE
    from mcp_evalenv.results.text.run import headline, run_text
    from mcp_evalenv.store.home import home_path

    gate = gate or DEFAULT_GATE
    if not as_json:
        emit(run_text(summary, partial(command_line, home_path(home)), gate))
        return
    emit_json_text(summary.model_dump_json(indent=2))
    # The document is the same whatever the gate, so this alone explains the exit code.
    if gate != DEFAULT_GATE:
        note(headline(summary, gate))
