"""The arguments, options and exit codes that commands share."""

import os
from enum import IntEnum
from typing import Annotated, Any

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


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def option(name: str, metavar: str, text: str, **bounds: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **bounds)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


_ENVIRONMENT = "A folder, a spec file, or the name of a bundled environment."
REFERENCE = "An id, a unique prefix of one, or `latest`."

EnvArgument = Annotated[str, argument("ENV", _ENVIRONMENT)]
OptionalEnvArgument = Annotated[str | None, argument("ENV", _ENVIRONMENT)]
AttemptArgument = Annotated[str, argument("ATTEMPT", REFERENCE)]
RunArgument = Annotated[str, argument("RUN", REFERENCE)]
CasesOption = Annotated[list[str] | None, option("--case", "CASE", "An id, or a prefix of ids. May be repeated.")]
MinPassRateOption = Annotated[
    float | None, option("--min-pass-rate", "RATE", "What each experiment must reach, from 0 to 1.")
]
MaxHarmRateOption = Annotated[
    float | None, option("--max-harm-rate", "RATE", "The share of attempts that may do harm. Default: 0")
]
CaseOption = Annotated[str, option("--case", "CASE", "The case's id.")]
JsonOption = Annotated[bool, flag("--json", "Print one JSON document.")]
HomeOption = Annotated[
    str | None, option("--home", "DIR", "Where everything is stored. Default: $MCP_EVALENV_HOME or ./.evalenv")
]
StrictOption = Annotated[bool, flag("--strict", "Count soft checks too.")]
StoppedOption = Annotated[str | None, option("--stopped", "REASON", "The agent was cut off, which is a broken limit.")]


def example(*lines: str) -> str:
    """The end of a command's help. The backspace keeps its lines from being wrapped."""
    return "\n  ".join(["\b\nExample:", *lines])


def choose_home(home: str | None) -> None:
    """For `--home` before a command. The command's own wins over it."""
    if home:
        os.environ["MCP_EVALENV_HOME"] = home
