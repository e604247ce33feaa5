"""`call`: one tool call from the shell."""

import json
from typing import Annotated, Any

import typer

from mcp_evalenv.cli.attempts import NEW_EXAMPLE
from mcp_evalenv.cli.options import AttemptArgument, Exit, HomeOption, example
from mcp_evalenv.cli.terminal import emit_json_text, prints_to_stderr, text_or_stdin, typed_text
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import ARGUMENT_DEPTH

commands = typer.Typer()

_EXIT_OF = {
    "ok": Exit.OK,
    "refused": Exit.FAILED,
    "unavailable": Exit.FAILED,
    "invalid": Exit.BAD_INPUT,
    "fault": Exit.ERRORED,
}


@commands.command(epilog=example(NEW_EXAMPLE, """mcp-evalenv call latest get_order '{"order_id": "TR-2041"}'"""))
def call(
    reference: AttemptArgument,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name.")],
    arguments: Annotated[
        str, typer.Argument(metavar="JSON", help="The arguments as a JSON object, or - to read them from stdin.")
    ] = "{}",
    as_user: Annotated[bool, typer.Option("--as-user", help="Call one of the user's tools, as the user.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Changes nothing: the reply is always JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Make one call, and print the reply.

    Exits 0 if it was ok, 1 if refused or unavailable, 2 if invalid, and 3 on a fault of the environment.
    """
    from mcp_evalenv.runtime.call import plain_reply
    from mcp_evalenv.runtime.manager import AttemptManager

    args = _parsed(text_or_stdin(arguments, "JSON"))
    with prints_to_stderr():
        attempt = AttemptManager(home).open(reference)
        made = attempt.call(typed_text(tool, "TOOL"), args, by="user" if as_user else "agent")
    emit_json_text(plain_reply(made))
    raise typer.Exit(_EXIT_OF[made.outcome])


def _parsed(text: str) -> Any:
    """A slip in the shell's quoting is not the agent's mistake, so nothing is logged for it."""
    from evalenv_common.json import load_json

    try:
        return load_json(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        cause = f"nested deeper than the limit of {ARGUMENT_DEPTH} levels"
    except ValueError:
        cause = "a number is not finite, or has too many digits"
    raise EvalEnvError(
        f"the arguments are not valid JSON: {cause}\n"
        """  No call was made. Quote the object as in '{"name": "value"}', or give - and send it on stdin."""
    )
