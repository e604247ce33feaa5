"""Runs the HTTP server."""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyio
import uvicorn

from evalenv_audit.wording import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.harness import Harness
from mcp_evalenv.server.access import Gate, TokenLimits, is_loopback
from mcp_evalenv.server.addresses import CannotListen
from mcp_evalenv.server.admin import Admin, AdminRoutes
from mcp_evalenv.server.app import HttpApp
from mcp_evalenv.server.cleanup import Cleanup, Housekeeper
from mcp_evalenv.server.toolbox import OnFailure, log_lost_calls

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that no call is sent into one that is just being closed.
_KEEP_ALIVE_SECONDS = 620
_STOP_SECONDS = 2
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class HttpOptions:
    public_url: str | None = None
    """As `addresses.public_base` gives it."""
    hosts: frozenset[str] = frozenset()
    """Further names to answer to."""
    tls: ssl.SSLContext | None = None
    limits: TokenLimits = field(default_factory=TokenLimits)
    admin: Admin | None = None
    cleanup: Cleanup | None = None
    grace: float = _STOP_SECONDS
    """How long replies under way may take once the server is stopping."""


@asynccontextmanager
async def serving(
    harness: Harness,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    on_failure: OnFailure | None = None,
    options: HttpOptions | None = None,
) -> AsyncIterator[str]:
    """Serve every open attempt in the home from the running event loop, and yield the base URL on this machine.

        async with serving(harness) as url:
            ...  # MCP is at f"{url}/mcp"

    Port 0 takes a free one. Signals are left to the caller.
    """
    options = options or HttpOptions()
    harness.home.prepare()
    # A home that can only be read must fail now, not at an agent's first call.
    with harness.home.store.transaction():
        pass
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        name = _LOOPBACK_FOR.get(address, host)
        url = f"{'https' if options.tls else 'http'}://{f'[{name}]' if ':' in name else name}:{port}"
        public = urlsplit(options.public_url or "")
        named = options.hosts | ({public.hostname} if public.hostname else set())
        host_names = named | {host.lower()} if named or is_loopback(address) else None
        gate = Gate(harness, on_failure, options.limits)
        admin = AdminRoutes(harness, gate, options.admin, options.public_url).routes if options.admin else ()
        server = _Server(HttpApp(gate, host_names, unquote(public.path), admin), options.tls, options.grace)
        running = asyncio.create_task(server.serve([listener]))
        tidying = asyncio.create_task(Housekeeper(harness, gate, options.cleanup).run())
        try:
            while not (server.started or running.done()):
                await asyncio.sleep(0.001)
            if running.done():
                running.result()
            yield url
        finally:
            server.should_exit = True
            tidying.cancel()
            with anyio.CancelScope(shield=True):
                await running
            gate.place_lost_calls()
            log_lost_calls(harness)


class _Server(uvicorn.Server):
    def __init__(self, app: HttpApp, tls: ssl.SSLContext | None = None, grace: float = _STOP_SECONDS) -> None:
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
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self._app, self._grace = app, grace

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies under way are finished. Uvicorn's own time limit would log a traceback for each straggler."""
        draining = asyncio.create_task(self._app.sse_sessions.end_as_answered())
        hang_up = asyncio.get_running_loop().call_later(self._grace, self._hang_up)
        await super().shutdown(sockets)
        hang_up.cancel()
        draining.cancel()

    def _hang_up(self) -> None:
        self._app.sse_sessions.end_all()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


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


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, where a name has both kinds of address.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError):
        raise CannotListen(
            f"cannot listen on {show(host)}: no such host", "Give --host an address of this machine, without a port."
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
        raise CannotListen(f"cannot listen on {host}:{port}: {cause}", mend) from None
