"""The HTTP server: its routes, and running it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.admin.routes import Admin, AdminRoutes
from mcp_evalenv.server.auth import HostCheck, TokenAuth, TokenLimits, admitted
from mcp_evalenv.server.cleanup import Cleanup, PeriodicCleanup
from mcp_evalenv.server.listening import STOP_SECONDS, Server, listen, local_url
from mcp_evalenv.server.rejections import EXCEPTION_HANDLERS, read_body, replaying
from mcp_evalenv.server.relay import HeldElsewhere, pass_on
from mcp_evalenv.server.toolbox import OnFailure, log_lost_calls
from mcp_evalenv.server.transports.batches import answer_batch
from mcp_evalenv.server.transports.messages import BATCH_REVISION, REQUEST_BYTES, split_batch
from mcp_evalenv.server.transports.plain import plain_routes
from mcp_evalenv.server.transports.protocol import mcp_server
from mcp_evalenv.server.transports.shortcut import answer_plain_call
from mcp_evalenv.server.transports.sse import SseSessions


class HttpApp(Starlette):
    """The ASGI app that serves attempts over every HTTP transport."""

    def __init__(
        self, auth: TokenAuth, host_names: frozenset[str] | None, prefix: str = "", more: Sequence[Route] = ()
    ) -> None:
        server = mcp_server(admitted)
        self._auth = auth
        self.sse_sessions = SseSessions(server, auth)
        # Stateless, so that a restart goes unnoticed. JSON, because a streamed reply is cancelled with its client.
        self._streamable = StreamableHTTPSessionManager(
            server, stateless=True, json_response=True, max_request_body_size=REQUEST_BYTES
        )
        # Any method, so that a bad token gets 401 before the SDK says 405.
        any_method = ["POST", "GET", "DELETE"]
        routes = [
            Route("/mcp", self._mcp, methods=any_method),
            Route("/t/{token}/mcp", self._mcp, methods=any_method),
            *plain_routes(auth),
            *self.sse_sessions.routes,
            Route("/healthz", _health),
            *more,
        ]
        super().__init__(
            routes=routes,
            middleware=[Middleware(HostCheck, host_names), Middleware(_UnderPrefix, prefix, routes)],
            exception_handlers={**EXCEPTION_HANDLERS, HeldElsewhere: pass_on},
            lifespan=lambda _: self._streamable.run(),
        )
        # Behind a proxy that ends TLS, a redirect would send the token on to http://.
        self.router.redirect_slashes = False

    async def _mcp(self, request: Request) -> ASGIApp:
        toolbox = self._auth.admit(request)
        body = await read_body(request)
        if response := await answer_plain_call(toolbox, request, body):
            return response
        # That revision's clients send no such header.
        if request.headers.get("mcp-protocol-version", BATCH_REVISION) == BATCH_REVISION and (
            parts := split_batch(body)
        ):
            return await answer_batch(request, parts, self._mcp)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            await self._streamable.handle_request(scope, replaying(body, receive), send)

        return answer


class _UnderPrefix:
    """Finds a route whether or not a proxy has stripped the prefix, and has the SSE stream announce the prefix."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[Route]) -> None:
        self._app, self._prefix, self._routes = app, prefix, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "root_path": self._prefix, "path": self._prefix + self._own_part(scope["path"])}
        await self._app(scope, receive, send)

    def _own_part(self, path: str) -> str:
        stripped = path.removeprefix(self._prefix)
        for candidate in (path, stripped, path.rstrip("/"), stripped.rstrip("/")):
            if any(route.path_regex.match(candidate) for route in self._routes):
                return candidate
        return path


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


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
async def serving_on(listener: socket.socket, host: str, auth: TokenAuth, options: HttpOptions) -> AsyncIterator[None]:
    manager, public = auth.manager, urlsplit(options.public_url or "")
    named = options.hosts | ({public.hostname} if public.hostname else set())
    host_names = named | {host.lower()} if named or is_loopback(listener.getsockname()[0]) else None
    admin = AdminRoutes(manager, auth, options.admin, options.public_url).routes if options.admin else ()
    app = HttpApp(auth, host_names, unquote(public.path), admin)
    tidying = asyncio.create_task(PeriodicCleanup(manager, auth, options.cleanup).run())
    try:
        async with _DrainingServer(app, options).running([listener, *([auth.relay.listener] if auth.relay else [])]):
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
