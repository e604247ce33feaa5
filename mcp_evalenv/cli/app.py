"""Joins the commands, and turns whatever goes wrong into a message and an exit code."""

import atexit
import gc
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from mcp_evalenv.cli.options import Exit, HomeOption, choose_home, example
from mcp_evalenv.cli.terminal import discard, emit, note, tolerate_any_encoding
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.version import PRODUCER

# Each has a `commands` Typer. This is their order in the help.
_COMMAND_MODULES = (
    "demo",
    "environments",
    "attempts",
    "serve",
    "audit",
    "run",
    "judge",
    "report",
    "archives",
    "verify",
    "agents",
    "skills",
)
_DEBUG_VARIABLE = "MCP_EVALENV_DEBUG"
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LONGEST_CAUSE = 300

app = typer.Typer(
    name="mcp-evalenv",
    epilog=example("mcp-evalenv demo"),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
# A client waits for `serve` to start, and Typer builds every command that it has before it runs one.
for _module in ["serve"] if sys.argv[1:2] == ["serve"] else _COMMAND_MODULES:
    app.add_typer(import_module(f"mcp_evalenv.cli.{_module}").commands)


def _print_version(asked: bool) -> None:
    if asked:
        emit(PRODUCER)
        raise typer.Exit


@app.callback()
def _global_options(
    home: HomeOption = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a simulated business as MCP tools, and audit what an agent really did to it."""
    choose_home(home)


def main() -> None:
    """Run the command, and end the process even if a thread that a handler started is still running."""
    try:
        _run_command()
    except SystemExit as ending:
        is_the_program = getattr(sys.modules["__main__"], "main", None) is main
        if is_the_program and isinstance(ending.code, int) and any(map(_holds_exit_up, threading.enumerate())):
            atexit._run_exitfuncs()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            os._exit(ending.code)
        raise


def _holds_exit_up(thread: threading.Thread) -> bool:
    return not thread.daemon and thread is not threading.main_thread()


def _run_command() -> None:
    """Exit code 1 means that the agent failed, so no trouble of ours may end in it."""
    tolerate_any_encoding()
    # Looking for garbage among the imported modules, and again at the exit, takes a fifth of a short command.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app(prog_name="mcp-evalenv")
    except SystemExit as ending:
        # Typer answers these two with exit code 1.
        if isinstance(ending.__context__, BrokenPipeError):
            discard(sys.stdout)
            sys.exit(Exit.PIPE_CLOSED)
        if isinstance(ending.__context__, typer.Abort):
            sys.exit(_report(ending.__context__.__cause__ or KeyboardInterrupt()))
        raise
    except BaseException as error:
        sys.exit(_report(error))


def _report(error: BaseException) -> Exit:
    from evalenv_common.tasks import first_error

    cause = first_error(error)
    if isinstance(cause, KeyboardInterrupt):
        return Exit.INTERRUPTED
    if isinstance(cause, EvalEnvError):
        note(cause)
        return Exit.BAD_INPUT
    if os.environ.get(_DEBUG_VARIABLE) == "1":
        import traceback

        note("".join(traceback.format_exception(error)).rstrip())
    else:
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())[:_LONGEST_CAUSE]
        note(f"mcp-evalenv broke: {summary}\n  This says nothing of the agent. {_DEBUG_VARIABLE}=1 shows where.")
    return Exit.ERRORED
