"""Sockets, and uvicorn on them, for every HTTP server of ours."""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import uvicorn
from starlette.types import ASGIApp

from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.server.addresses import CannotListen

STOP_SECONDS = 2

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that no call is sent into one that is just being closed.
_KEEP_ALIVE_SECONDS = 620
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server(uvicorn.Server):
    """The uvicorn server that runs our ASGI apps.

    Leaves signals to its caller, and logs no path, as one may hold a token.
    """

    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None = None, grace: float = STOP_SECONDS) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self._grace = grace

    @asynccontextmanager
    async def running(self, listeners: Sequence[socket.socket]) -> AsyncIterator[None]:
        serving = asyncio.create_task(self.serve(list(listeners)))
        try:
            while not (self.started or serving.done()):
                await asyncio.sleep(0.001)
            if serving.done():
                serving.result()
            yield
        finally:
            self.should_exit = True
            with anyio.CancelScope(shield=True):
                await serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies under way are finished. Uvicorn's own time limit would log a traceback for each straggler."""
        hang_up = asyncio.get_running_loop().call_later(self._grace, self.hang_up)
        await super().shutdown(sockets)
        hang_up.cancel()

    def hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def local_url(listener: socket.socket, host: str, *, secure: bool = False) -> str:
    """The base at which this machine reaches a listener."""
    address, port = listener.getsockname()[:2]
    name = _LOOPBACK_FOR.get(address, host)
    return f"{'https' if secure else 'http'}://{f'[{name}]' if ':' in name else name}:{port}"


def tls_context(certificate: str, key: str) -> ssl.SSLContext:
    def refuse_password() -> str:
        raise EvalEnvError(f"the key {key} is encrypted\n  Decrypt it: openssl pkey -in KEY -out PLAIN_KEY")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        for path in (certificate, key):
            Path(path).open("rb").close()
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        cause = "the key is another certificate's" if "MISMATCH" in str(error) else "one is not what it should be"
        mend = "--tls-cert takes the certificate and then its chain, and --tls-key its private key, both as PEM."
        raise EvalEnvError(f"cannot use {certificate} with {key}: {cause}\n  {mend}") from None
    except OSError as error:
        raise EvalEnvError(f"cannot read {error.filename}: {error.strerror}") from None
    return context


def listen(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """With `shared`, further such sockets may take the same port, and the kernel deals connections out among them."""
    try:
        # IPv4 first, where a name has both kinds of address.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError):
        raise CannotListen(
            f"cannot listen on {show(host)}: no such host", "Give --host an address of this machine, without a port."
        ) from None
    try:
        # asyncio turns off Nagle's algorithm, which costs 40 ms a call, only on a socket that names its protocol.
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=shared)
        return socket.socket(family, kind, protocol, listener.detach())
    except OSError as error:
        cause, mend = {
            errno.EADDRINUSE: ("the port is in use", "Choose another with --port; --port 0 takes a free one."),
            errno.EACCES: ("permission denied", "Choose a --port of 1024 or more."),
        }.get(error.errno or 0, (error.strerror, "Give --host an address of this machine."))
        raise CannotListen(f"cannot listen on {host}:{port}: {cause}", mend) from None
