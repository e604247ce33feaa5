"""`report`, `compare` and `runs`: what stored runs say."""

from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from mcp_evalenv.cli.options import Exit, HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import command_line, emit, emit_json_text, note
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.results.records import Run
    from mcp_evalenv.results.summary import RunReport

commands = typer.Typer()

_EXIT_OF = {"passed": Exit.OK, "failed": Exit.FAILED, "errored": Exit.ERRORED}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


@commands.command(epilog=example("mcp-evalenv run refunds --agent reference", "mcp-evalenv report latest"))
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="An id, a unique prefix of one, or `latest`.")] = "latest",
    form: Annotated[Format | None, typer.Option("--format", help="Default: text")] = None,
    min_pass_rate: Annotated[
        float | None,
        typer.Option("--min-pass-rate", metavar="RATE", help="What each experiment must reach, from 0 to 1."),
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Report how a run went.

    Exits 0. With --min-pass-rate, exits 1 below it, and 3 if trials without a verdict leave it open.
    """
    from mcp_evalenv.results.stored_runs import read_run
    from mcp_evalenv.results.summary import summarize
    from mcp_evalenv.store.home import Home

    if as_json and form not in (None, Format.JSON):
        raise EvalEnvError(f"--json and --format {form} ask for different things\n  Give one of them.")
    if min_pass_rate is not None and not 0 <= min_pass_rate <= 1:
        raise EvalEnvError(f"--min-pass-rate is {min_pass_rate:g}, but must be from 0 to 1\n  For 90%, give 0.9.")
    stored = Home(home)
    summary = summarize(read_run(stored, stored.runs.find(run)))
    _print_report(summary, home, as_json or form == Format.JSON, min_pass_rate)
    if min_pass_rate is not None:
        raise typer.Exit(_EXIT_OF[summary.gate(min_pass_rate)])


def conclude_run(run: "Run", home: str | None, *, as_json: bool, min_pass_rate: float | None) -> NoReturn:
    """Print the report, and exit by its verdict."""
    from mcp_evalenv.results.summary import summarize

    summary = summarize(run)
    _print_report(summary, home, as_json, min_pass_rate)
    raise typer.Exit(_EXIT_OF[summary.gate(min_pass_rate)])


def _print_report(summary: "RunReport", home: str | None, as_json: bool, min_pass_rate: float | None) -> None:
    from mcp_evalenv.results.run_text import headline, run_text
    from mcp_evalenv.store.home import home_path

    if not as_json:
        emit(run_text(summary, partial(command_line, home_path(home)), min_pass_rate))
        return
    emit_json_text(summary.model_dump_json(indent=2))
    # The document is the same whatever the minimum, so this alone explains the exit code.
    if min_pass_rate is not None:
        note(headline(summary, min_pass_rate))
