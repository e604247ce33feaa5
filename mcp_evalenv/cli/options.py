"""The arguments, options and exit codes that commands share."""

from enum import IntEnum
from typing import Annotated

import typer


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    ERRORED = 3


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
