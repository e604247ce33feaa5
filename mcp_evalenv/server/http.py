"""Runs the HTTP server."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.admin.routes import Admin, AdminRoutes
from mcp_evalenv.server.app import HttpApp
from mcp_evalenv.server.auth import TokenAuth, TokenLimits
from mcp_evalenv.server.cleanup import Cleanup, PeriodicCleanup
from mcp_evalenv.server.listening import STOP_SECONDS, Server, listen, local_url
from mcp_evalenv.server.relay import Relay
from mcp_evalenv.server.toolbox import OnFailure, log_lost_calls


@dataclass(frozen=True)
class HttpOptions:
    """The HTTP server's address, TLS, limits and admin settings."""

    public_url: str | None = None
    """As `addresses.public_base` gives it."""
    hosts: frozenset[str] = frozenset()
    """Further names to answer to."""
    tls: ssl.SSLContext | None = None
    limits: TokenLimits = field(default_factory=TokenLimits)
    admin: Admin | None = None
    cleanup: Cleanup | None = None
    grace: float = STOP_SECONDS
    """How long replies under way may take once the server is stopping."""


@asynccontextmanager
async def serving(
    manager: AttemptManager,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    on_failure: OnFailure | None = None,
    options: HttpOptions | None = None,
) -> AsyncIterator[str]:
    """Serve every open attempt in the home from the running event loop, and yield the base URL on this machine.

        async with serving(manager) as url:
            ...  # MCP is at f"{url}/mcp"

    Port 0 takes a free one. Signals are left to the caller.
    """
    options = options or HttpOptions()
    check_writable(manager)
    with listen(host, port) as listener:
        async with serving_on(listener, host, TokenAuth(manager, on_failure, options.limits), options):
            yield local_url(listener, host, secure=bool(options.tls))


def check_writable(manager: AttemptManager) -> None:
    """A home that can only be read must fail at the start, not at an agent's first call."""
    manager.home.prepare()
    with manager.home.store.transaction():
        pass


@asynccontextmanager
async def serving_on(
    listener: socket.socket, host: str, auth: TokenAuth, options: HttpOptions, relay: Relay | None = None
) -> AsyncIterator[None]:
    """`relay` joins this process to the other workers of the same server."""
    manager, public = auth.manager, urlsplit(options.public_url or "")
    named = options.hosts | ({public.hostname} if public.hostname else set())
    host_names = named | {host.lower()} if named or is_loopback(listener.getsockname()[0]) else None
    admin = AdminRoutes(manager, auth, options.admin, options.public_url, relay).routes if options.admin else ()
    app = HttpApp(auth, host_names, unquote(public.path), admin, relay)
    tidying = asyncio.create_task(PeriodicCleanup(manager, auth, options.cleanup).run())
    try:
        async with _DrainingServer(app, options).running([listener, *([relay.listener] if relay else [])]):
            yield
    finally:
        tidying.cancel()
        auth.place_lost_calls()
        log_lost_calls(manager)


class _DrainingServer(Server):
    def __init__(self, app: HttpApp, options: HttpOptions) -> None:
        super().__init__(app, options.tls, options.grace)
        self._sessions = app.sse_sessions

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(self._sessions.end_as_answered())
        await super().shutdown(sockets)
        draining.cancel()

    def hang_up(self) -> None:
        self._sessions.end_all()
        super().hang_up()
