"""The arguments, options and exit codes that commands share."""

import os
from enum import IntEnum
from typing import Annotated

import typer


class Exit(IntEnum):
    """The exit codes of every command."""

    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    ERRORED = 3
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


EXIT_OF_VERDICT = {"passed": Exit.OK, "failed": Exit.FAILED, "errored": Exit.ERRORED}

EnvArgument = Annotated[
    str, typer.Argument(metavar="ENV", help="A folder, a spec file, or the name of a bundled environment.")
]
AttemptArgument = Annotated[str, typer.Argument(metavar="ATTEMPT", help="An id, a unique prefix of one, or `latest`.")]
CaseOption = Annotated[str, typer.Option("--case", metavar="CASE", help="The case's id.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
HomeOption = Annotated[
    str | None,
    typer.Option("--home", metavar="DIR", help="Where everything is stored. Default: $MCP_EVALENV_HOME or ./.evalenv"),
]
StrictOption = Annotated[bool, typer.Option("--strict", help="Count soft checks too.")]
StoppedOption = Annotated[
    str | None,
    typer.Option("--stopped", metavar="REASON", help="The agent was cut off, which is a broken limit."),
]


def example(*lines: str) -> str:
    """The end of a command's help. The backspace keeps its lines from being wrapped."""
    return "\n  ".join(["\b\nExample:", *lines])


def choose_home(home: str | None) -> None:
    """For `--home` before a command. The command's own wins over it."""
    if home:
        os.environ["MCP_EVALENV_HOME"] = home
