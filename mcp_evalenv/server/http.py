"""Runs the HTTP server."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn

from evalenv_audit.wording import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.harness import Harness
from mcp_evalenv.server.access import Gate, is_loopback
from mcp_evalenv.server.app import HttpApp
from mcp_evalenv.server.toolbox import OnFailure

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that no call is sent into one that is just being closed.
_KEEP_ALIVE_SECONDS = 620
_STOP_SECONDS = 2
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@asynccontextmanager
async def serving(
    harness: Harness, host: str = "127.0.0.1", port: int = 0, *, on_failure: OnFailure | None = None
) -> AsyncIterator[str]:
    """Serve every open attempt in the home from the running event loop, and yield the base URL.

        async with serving(harness) as url:
            ...  # MCP is at f"{url}/mcp"

    Port 0 takes a free one. Signals are left to the caller.
    """
    harness.home.prepare()
    # A home that can only be read must fail now, not at an agent's first call.
    with harness.home.store.transaction():
        pass
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        app = HttpApp(Gate(harness, on_failure), frozenset([host.lower()]) if is_loopback(address) else None)
        server = _Server(app)
        running = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or running.done()):
                await asyncio.sleep(0.001)
            if running.done():
                running.result()
            name = _LOOPBACK_FOR.get(address, host)
            yield f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
        finally:
            server.should_exit = True
            with anyio.CancelScope(shield=True):
                await running


class _Server(uvicorn.Server):
    def __init__(self, app: HttpApp) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,  # A path may hold a token.
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._app = app

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies under way get a moment. Uvicorn's own time limit would log a traceback for each straggler."""
        self._app.sse_sessions.end_all()
        hang_up = asyncio.get_running_loop().call_later(_STOP_SECONDS, self._hang_up)
        await super().shutdown(sockets)
        hang_up.cancel()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, where a name has both kinds of address.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError):
        raise EvalEnvError(
            f"cannot listen on {show(host)}: no such host\n  Give --host an address of this machine, without a port."
        ) from None
    try:
        # asyncio turns off Nagle's algorithm, which costs 40 ms a call, only on a socket that names its protocol.
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        return socket.socket(family, kind, protocol, listener.detach())
    except OSError as error:
        cause, mend = {
            errno.EADDRINUSE: ("the port is in use", "Choose another with --port; --port 0 takes a free one."),
            errno.EACCES: ("permission denied", "Choose a --port of 1024 or more."),
        }.get(error.errno or 0, (error.strerror, "Give --host an address of this machine."))
        raise EvalEnvError(f"cannot listen on {host}:{port}: {cause}\n  {mend}") from None
