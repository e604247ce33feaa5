"""`check`: proves an environment's cases."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from mcp_evalenv.cli.options import EnvArgument, Exit, HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import emit, emit_json, note, prints_to_stderr, typed_text
from mcp_evalenv.errors import EvalEnvError, Problem

commands = typer.Typer()

_QUIET_SECONDS = 1
_SECONDS_BETWEEN_LINES = 10


@commands.command(epilog=example("mcp-evalenv check refunds --case cancel-in-time --strict"))
def check(
    environment: EnvArgument,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="CASE", help="An id, or a prefix of ids. May be repeated.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Prove that each case passes right solutions and fails wrong ones. It needs no model.

    Exits 0 if all are proven, and 1 if not.
    """
    from mcp_evalenv.check.command import check as prove
    from mcp_evalenv.check.command import chosen_cases
    from mcp_evalenv.results.text.check import proof_text
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.spec.folder import find_spec

    chosen, folder = [typed_text(case, "--case") for case in cases or ()], find_spec(environment).parent
    with prints_to_stderr():
        loaded_env = AttemptManager(home).load_to_read(environment)
        if not loaded_env.manifest.cases:
            raise EvalEnvError(f"{loaded_env.manifest.name} has no case to prove\n  Add one under `cases`.")
        for warning in (Problem(*warning) for warning in loaded_env.manifest.warnings):
            note(f"warning: {warning._replace(file=str(folder / warning.file))}")
        with _progress(len(chosen_cases(loaded_env, chosen))) as advance:
            proof = prove(loaded_env, chosen, strict=strict, on_case=advance)
    if as_json:
        emit_json(proof.model_dump())
    else:
        emit(proof_text(proof, folder))
    raise typer.Exit(Exit.OK if proof.ok else Exit.FAILED)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and a line now and then elsewhere. A quick check shows neither."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No thread to refresh it: a second busy one would slow SQLite.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, disable=not on_terminal)
    task = bar.add_task("Proving cases", total=total)
    shown = time.monotonic()

    def advance(_: str) -> None:
        nonlocal shown
        bar.advance(task)
        if on_terminal and time.monotonic() - shown > _QUIET_SECONDS:
            bar.start()
            bar.refresh()
        elif not on_terminal and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            note(f"{bar.tasks[0].completed:.0f} of {total} cases done")

    try:
        yield advance
    finally:
        if on_terminal:
            bar.stop()
