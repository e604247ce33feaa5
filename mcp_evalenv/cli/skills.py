"""`skill …`: the skills that teach an agent to use mcp-evalenv."""

from typing import Annotated, Literal

import typer

from mcp_evalenv.cli.options import JsonOption, argument, example, flag, option
from mcp_evalenv.cli.terminal import emit, emit_result, table
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()
_skill = typer.Typer(no_args_is_help=True, epilog=example("mcp-evalenv skill install"))
commands.add_typer(_skill, name="skill", help="Teach an agent to write environments, or to run them.")

_AUTHORING = "evalenv-authoring"

_NameArgument = Annotated[str, argument("[NAME]", "A name from `skill list`.")]


@_skill.command("list", epilog=example("mcp-evalenv skill list"))
def list_skills(as_json: JsonOption = False) -> None:
    """List the skills that ship with mcp-evalenv."""
    from mcp_evalenv.authoring.skills import bundled_skills

    skills = bundled_skills().values()
    emit_result(
        as_json,
        {"skills": [{"name": s.name, "description": s.description, "path": str(s.folder)} for s in skills]},
        table([[skill.name, skill.description.split(". ")[0]] for skill in skills]),
    )


@_skill.command(epilog=example("mcp-evalenv skill show"))
def show(name: _NameArgument = _AUTHORING) -> None:
    """Print a skill's SKILL.md."""
    from mcp_evalenv.authoring.skills import find_skill

    emit(find_skill(name).text.rstrip("\n"))


@_skill.command(epilog=example("mcp-evalenv skill install --client codex"))
def install(
    name: _NameArgument = _AUTHORING,
    client: Annotated[
        Literal["claude", "codex", "openclaw"] | None,
        typer.Option("--client", help="Whose folder to use. Default: claude"),
    ] = None,
    for_user: Annotated[bool, flag("--user", "For all your projects, not only this one.")] = False,
    folder: Annotated[str | None, option("--dir", "DIR", "Any other folder of skills. It gets DIR/NAME/.")] = None,
    force: Annotated[bool, flag("--force", "Replace a copy that has been edited.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a skill to where Claude Code, Codex or OpenClaw finds it."""
    from mcp_evalenv.authoring.owned_folder import given_folder
    from mcp_evalenv.authoring.skills import client_folder, find_skill

    if folder is not None and (client or for_user):
        raise EvalEnvError("--dir names the folder outright\n  Leave out --client and --user, or leave out --dir.")
    skill = find_skill(name)
    target = client_folder(client or "claude", for_user=for_user) if folder is None else given_folder(folder, "--dir")
    changed = skill.install(target, force=force)
    emit_result(
        as_json,
        {"name": name, "path": str((target / name).absolute()), "changed": changed},
        f"{'Installed' if changed else 'Already up to date:'} {target / name}",
    )
