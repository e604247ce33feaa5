"""`init`: starts a new environment."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mcp_evalenv.cli.options import HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import emit, emit_json, harmless, note
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()


@commands.command(
    epilog=example(
        "mcp-evalenv init shop",
        "mcp-evalenv init shop --from shop.db",
        "mcp-evalenv init shop --from shop.db -- python server.py --db shop.db",
    )
)
def init(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The new environment's folder.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Starts an MCP server that works on DB.")
    ] = None,
    database: Annotated[
        str | None,
        typer.Option("--from", metavar="DB", help="Draft it from a SQLite file, a .sql script or a pg_dump."),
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
    for warning in warnings:
        note(f"warning: {warning}")
    # So that a name which starts with a dash is not taken for an option.
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    at_home = ["--home", home] if home else []
    steps = [shlex.join(["mcp-evalenv", *words, *at_home]) for words in (["check", place, "--strict"], ["list", place])]
    if as_json:
        emit_json({"spec": str(files[0]), "files": list(map(str, files)), "next": steps, "warnings": warnings})
    else:
        emit(harmless("\n".join([*(f"Wrote {file}" for file in files), "", "Next:", *(f"  {s}" for s in steps)])))
