"""`list` and `compile`."""

from typing import Annotated

import typer

from mcp_evalenv.cli.options import EnvArgument, HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import emit, emit_json, harmless, note, prints_to_stderr, table
from mcp_evalenv.errors import Problem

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
    from evalenv_audit.wording import plural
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
    from mcp_evalenv.runtime.harness import Harness

    with prints_to_stderr():
        compiled = Harness(home).load(environment).compiled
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


@commands.command("compile", epilog=example("mcp-evalenv compile refunds"))
def compile_(environment: EnvArgument, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Validate and build an environment, and show its warnings."""
    from evalenv_audit.wording import plural
    from mcp_evalenv.runtime.harness import Harness

    with prints_to_stderr():
        manifest = Harness(home).load(environment).manifest
    warnings = [Problem(*warning) for warning in manifest.warnings]
    for warning in warnings:
        note(f"warning: {warning}")
    parts = {"entities": list(manifest.entities), "tools": list(manifest.tools), "cases": list(manifest.cases)}
    if as_json:
        identity = {"environment": manifest.name, "spec_hash": manifest.spec_hash}
        emit_json(identity | parts | {"warnings": [warning._asdict() for warning in warnings]})
        return
    counts = [
        f"{len(manifest.entities):,} {'entity' if len(manifest.entities) == 1 else 'entities'}",
        plural(len(manifest.tools), "tool"),
        plural(len(manifest.cases), "case"),
        *([plural(len(warnings), "warning")] if warnings else []),
    ]
    emit(harmless(f"Compiled {manifest.name}: {', '.join(counts)}"))
