"""`replay`: a script or a recorded chat, run as a new attempt."""

from typing import Annotated

import typer

from mcp_evalenv.cli.audit import conclude
from mcp_evalenv.cli.options import (
    CaseOption,
    EnvArgument,
    HomeOption,
    JsonOption,
    StoppedOption,
    StrictOption,
    example,
)
from mcp_evalenv.cli.terminal import note, prints_to_stderr, typed_text

commands = typer.Typer()

_MOST_WARNINGS = 20


@commands.command(
    epilog=example(
        "echo '- {call: get_order, args: {order_id: TR-2046}}' > script.yaml",
        "echo '- {call: cancel_order, args: {order_id: TR-2046}}' >> script.yaml",
        "mcp-evalenv replay refunds script.yaml --case cancel-in-time",
    )
)
def replay(
    environment: EnvArgument,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A script, or a chat in OpenAI's or Anthropic's format: YAML, JSON or JSON Lines."
        ),
    ],
    case: CaseOption,
    stopped: StoppedOption = None,
    strict: StrictOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Run a script or a recorded chat as a new attempt, and audit it.

    Exits 0 if it passed, 1 if it failed, and 3 if it errored.
    """
    from mcp_evalenv.runtime import replaying
    from mcp_evalenv.runtime.attempt import start_attempt
    from mcp_evalenv.runtime.log_writer import AttemptOptions
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.runtime.transcripts import read_script

    manager, reason = AttemptManager(home), stopped and typed_text(stopped, "--stopped")
    with prints_to_stderr():
        loaded_env = manager.load(environment)
        script = read_script(file, loaded_env.manifest.tools)
        attempt = start_attempt(loaded_env, typed_text(case, "--case"), AttemptOptions(manager.home))
        surprises = replaying.replay(attempt, script, reason)
        report = attempt.audit(strict=strict)
    for surprise in surprises[:_MOST_WARNINGS]:
        note(f"warning: {surprise}")
    if len(surprises) > _MOST_WARNINGS:
        note(f"warning: and {len(surprises) - _MOST_WARNINGS:,} more")
    conclude(attempt, report, as_json)
