"""`view`: the web pages."""

import json
import signal
import time
from contextlib import suppress
from typing import Annotated

import typer

from mcp_evalenv.cli.options import HomeOption, example
from mcp_evalenv.cli.terminal import note

commands = typer.Typer()


@commands.command(epilog=example("mcp-evalenv view", "mcp-evalenv view --port 0 --json"))
def view(
    port: Annotated[int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes a free one.")] = 8702,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="Where to listen.")] = "127.0.0.1",
    as_json: Annotated[bool, typer.Option("--json", help="Print the address as one line of JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Browse runs, attempts and environments, until Ctrl-C.

    The pages show the answers. The link that is printed holds their token, so keep it from agents.
    """
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.addresses import is_loopback
    from mcp_evalenv.viewer.serving import viewing

    manager = AttemptManager(home)
    # Under nohup, the viewer is meant to outlive its terminal.
    hangup = [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    for stop_signal in (signal.SIGINT, signal.SIGTERM, *hangup):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), viewing(manager, host, port, note) as viewer:
        note(f"Showing {manager.home.path}. Open this link; Ctrl-C stops the viewer.")
        if not is_loopback(host):
            note(f"warning: other machines may reach {host}, and the token and the answers travel unencrypted.")
        print(json.dumps(viewer._asdict() | {"link": viewer.link()}) if as_json else viewer.link(), flush=True)
        while True:
            time.sleep(3600)
