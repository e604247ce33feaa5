"""`list`, `compile` and `schema`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import EnvArgument, HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import emit, emit_json, harmless, note, prints_to_stderr, table
from mcp_evalenv.errors import Problem

if TYPE_CHECKING:
    from mcp_evalenv.runtime.loaded import LoadedEnvironment

commands = typer.Typer()

_LONGEST_SUMMARY = 90


@commands.command("list", epilog=example("mcp-evalenv list refunds"))
def list_(
    environment: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A folder, a spec file, or the name of a bundled environment.")
    ] = None,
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
    out: Annotated[
        str | None, typer.Option("--out", metavar="DIR", help="Also write env_runtime/, work/ and judge/ there.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Validate and build an environment, and show its warnings."""
    from evalenv_common.text import plural
    from mcp_evalenv.runtime.manager import AttemptManager

    with prints_to_stderr():
        loaded_env = (manager := AttemptManager(home)).load(environment)
    manifest = loaded_env.manifest
    warnings = [Problem(*warning) for warning in manifest.warnings]
    for warning in warnings:
        note(f"warning: {warning}")
    written = {} if out is None else _write_out(loaded_env, environment, out)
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


def _write_out(loaded_env: "LoadedEnvironment", environment: str, out: str) -> dict[str, Path]:
    from mcp_evalenv.authoring.out_folders import write_out
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.spec.folder import find_spec

    return write_out(loaded_env, find_spec(environment), given_folder(out, "--out"))


@commands.command(epilog=example("mcp-evalenv schema > env_spec.schema.json"))
def schema(_as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of env_spec.yaml, for completion and checks in an editor."""
    from mcp_evalenv.authoring.json_schema import spec_schema

    emit_json(spec_schema())
