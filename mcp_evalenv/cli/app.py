"""Joins the commands, and turns bad input into a message and an exit code."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from mcp_evalenv.cli.options import Exit, HomeOption
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.version import PRODUCER

# Each has a `commands` Typer. This is their order in the help.
_COMMAND_MODULES = ("demo", "environments", "attempts", "connect", "serve", "call", "audit", "replay")

app = typer.Typer(
    name="mcp-evalenv",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _module in _COMMAND_MODULES:
    app.add_typer(import_module(f"mcp_evalenv.cli.{_module}").commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(PRODUCER)
        raise typer.Exit


@app.callback()
def _global_options(
    home: HomeOption = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve a simulated business as MCP tools, and audit what an agent really did to it."""
    if home is not None:
        os.environ["MCP_EVALENV_HOME"] = home


def main() -> None:
    try:
        app(prog_name="mcp-evalenv")
    except EvalEnvError as error:
        print(error, file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
