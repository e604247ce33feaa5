"""`init`, `list`, `compile`, `schema` and `check`: writing an environment, and proving its cases."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mcp_evalenv.cli.options import (
    CasesOption,
    EnvArgument,
    Exit,
    HomeOption,
    JsonOption,
    OptionalEnvArgument,
    argument,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.terminal import (
    emit,
    emit_json,
    emit_result,
    harmless,
    note,
    prints_to_stderr,
    table,
    typed_text,
    warn,
)
from mcp_evalenv.errors import EvalEnvError, Problem

commands = typer.Typer()

_LONGEST_SUMMARY = 90

_QUIET_SECONDS = 1
_SECONDS_BETWEEN_LINES = 10


@commands.command(
    epilog=example(
        "mcp-evalenv init shop",
        "mcp-evalenv init shop --from shop.db",
        "mcp-evalenv init shop --from shop.db -- python server.py --db shop.db",
    )
)
def init(
    directory: Annotated[str, argument("DIR", "The new environment's folder.")],
    command: Annotated[list[str] | None, argument("[-- COMMAND...]", "Starts an MCP server that works on DB.")] = None,
    database: Annotated[
        str | None, option("--from", "DB", "Draft it from a SQLite file, a .sql script or a pg_dump.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write a working environment to start from. It overwrites nothing."""
    folder = Path(directory)
    warnings: list[str] = []
    if database and "://" in database:
        raise EvalEnvError("--from takes a file, and no URL\n  Make one with `pg_dump --file dump.sql`.")
    if command:
        from mcp_evalenv.authoring.server_draft import write_server_draft

        if database is None:
            raise EvalEnvError("a server's command needs its database\n  Write: init DIR --from DB -- COMMAND")
        files, warnings = write_server_draft(folder, Path(database), command)
    elif database is None:
        from mcp_evalenv.authoring.starter import write_starter

        files = write_starter(folder)
    else:
        from mcp_evalenv.authoring.draft import write_draft

        files, warnings = write_draft(folder, Path(database))
    warn(*warnings)
    # So that a name which starts with a dash is not taken for an option.
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    at_home = ["--home", home] if home else []
    steps = [shlex.join(["mcp-evalenv", *words, *at_home]) for words in (["check", place, "--strict"], ["list", place])]
    emit_result(
        as_json,
        {"spec": str(files[0]), "files": list(map(str, files)), "next": steps, "warnings": warnings},
        "\n".join([*(f"Wrote {file}" for file in files), "", "Next:", *(f"  {s}" for s in steps)]),
    )


@commands.command("list", epilog=example("mcp-evalenv list refunds"))
def list_(
    environment: OptionalEnvArgument = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """List the bundled environments, or the cases of one."""
    if environment is None:
        _list_bundled(as_json)
    else:
        _list_cases(environment, home, as_json)


def _list_bundled(as_json: bool) -> None:
    from evalenv_common.text import plural
    from mcp_evalenv.runtime.environment import load
    from mcp_evalenv.spec.folder import bundled_environments

    with prints_to_stderr():
        found = [(name, spec.parent, load(spec)) for name, spec in bundled_environments().items()]
    if as_json:
        listed = [
            {"name": name, "description": env.description, "cases": env.cases, "path": str(folder)}
            for name, folder, env in found
        ]
        emit_json({"environments": listed})
    else:
        emit(table([[name, plural(len(env.cases), "case"), _summary(env.description)] for name, _, env in found]))


def _list_cases(environment: str, home: str | None, as_json: bool) -> None:
    from mcp_evalenv.runtime.manager import AttemptManager

    with prints_to_stderr():
        compiled = AttemptManager(home).load_to_read(environment).compiled
    cases = {name: compiled.case(name) for name in compiled.manifest.cases}
    if as_json:
        listed = [
            {"id": name, "description": case.description, "task": case.task, "tags": case.tags}
            for name, case in cases.items()
        ]
        emit_json({"environment": compiled.manifest.name, "cases": listed})
    else:
        emit(table([[name, _summary(case.description or case.task)] for name, case in cases.items()]))


def _summary(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_SUMMARY else line[: _LONGEST_SUMMARY - 1] + "…"


@commands.command("compile", epilog=example("mcp-evalenv compile refunds", "mcp-evalenv compile refunds --out build"))
def compile_(
    environment: EnvArgument,
    out: Annotated[str | None, option("--out", "DIR", "Also write env_runtime/, work/ and judge/ there.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Validate and build an environment, and show its warnings."""
    from evalenv_common.text import plural
    from mcp_evalenv.authoring.out_folders import write_out
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.spec.folder import find_spec

    with prints_to_stderr():
        loaded_env = (manager := AttemptManager(home)).load(environment)
    manifest = loaded_env.manifest
    warnings = [Problem(*warning) for warning in manifest.warnings]
    warn(*warnings)
    written = {} if out is None else write_out(loaded_env, find_spec(environment), given_folder(out, "--out"))
    for name in written.keys() - {"work"}:
        manager.home.note_export(written[name])
    parts = {"entities": list(manifest.entities), "tools": list(manifest.tools), "cases": list(manifest.cases)}
    if as_json:
        identity = {"environment": manifest.name, "spec_hash": manifest.spec_hash}
        folders = {name: str(path.absolute()) for name, path in written.items()} or None
        emit_json(identity | parts | {"warnings": [warning._asdict() for warning in warnings], "out": folders})
        return
    counts = [
        f"{len(manifest.entities):,} {'entity' if len(manifest.entities) == 1 else 'entities'}",
        plural(len(manifest.tools), "tool"),
        plural(len(manifest.cases), "case"),
        *([plural(len(warnings), "warning")] if warnings else []),
    ]
    emit(harmless(f"Compiled {manifest.name}: {', '.join(counts)}"))
    for path in written.values():
        emit(harmless(f"Wrote {path}"))


@commands.command(epilog=example("mcp-evalenv schema > env_spec.schema.json"))
def schema(_as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of env_spec.yaml, for editors."""
    from mcp_evalenv.authoring.json_schema import spec_schema

    emit_json(spec_schema())


@commands.command(epilog=example("mcp-evalenv check refunds --case cancel-in-time --strict"))
def check(
    environment: EnvArgument,
    cases: CasesOption = None,
    strict: Annotated[bool, flag("--strict", "Fail on warnings too.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Prove that cases pass right solutions and fail wrong ones. It needs no model.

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
            warn(warning._replace(file=str(folder / warning.file)))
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

    from evalenv_common.text import plural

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
            note(f"{bar.tasks[0].completed:.0f} of {plural(total, 'case')} done")

    try:
        yield advance
    finally:
        if on_terminal:
            bar.stop()
