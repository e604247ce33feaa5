"""`replay`: a script or a recorded chat, run as a new attempt."""

from pathlib import Path
from typing import Annotated

import typer

from mcp_evalenv.cli.audit import conclude, terminal_audit
from mcp_evalenv.cli.options import (
    EXIT_OF_VERDICT,
    CaseOption,
    EnvArgument,
    HomeOption,
    JsonOption,
    StoppedOption,
    StrictOption,
    example,
)
from mcp_evalenv.cli.terminal import emit, emit_json_text, note, prints_to_stderr, typed_text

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
        typer.Argument(metavar="FILE", help="A script, a recorded chat or a trace, or many of them."),
    ],
    case: CaseOption,
    chat: Annotated[
        int | None, typer.Option("--chat", metavar="N", help="Of a file of many chats, only this one, from 1.")
    ] = None,
    stopped: StoppedOption = None,
    strict: StrictOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Run a script or a recorded chat as a new attempt, and audit it.

    Each chat of a file of many is an attempt. Exits 0 if all passed, 1 if one failed, and otherwise 3.
    """
    from mcp_evalenv.runtime import replaying
    from mcp_evalenv.runtime.attempt import start_attempt
    from mcp_evalenv.runtime.log_writer import AttemptOptions
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.runtime.transcripts import read_scripts

    manager, reason = AttemptManager(home), stopped and typed_text(stopped, "--stopped")
    with prints_to_stderr():
        loaded_env = manager.load(environment)
        scripts = read_scripts(Path(file), loaded_env.manifest.tools, chat)
    verdicts = set()
    for number, script in enumerate(scripts, 1):
        with prints_to_stderr():
            attempt = start_attempt(loaded_env, typed_text(case, "--case"), AttemptOptions(manager.home))
            surprises = replaying.replay(attempt, script, reason)
            report = attempt.audit(strict=strict)
        for surprise in surprises[:_MOST_WARNINGS]:
            note(f"warning: {surprise}")
        if len(surprises) > _MOST_WARNINGS:
            note(f"warning: and {len(surprises) - _MOST_WARNINGS:,} more")
        if len(scripts) == 1:
            conclude(attempt, report, as_json)
        elif as_json:
            emit_json_text(report.model_dump_json())
        else:
            emit(f"Chat {number} of {len(scripts)}\n{terminal_audit(attempt, report)}\n")
        verdicts.add(report.verdict)
        attempt.close()
    raise typer.Exit(EXIT_OF_VERDICT[next(worst for worst in ("failed", "errored", "passed") if worst in verdicts)])
