"""The HTTP server's routes."""

from collections.abc import Sequence

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_evalenv.server.auth import HostCheck, TokenAuth, admitted
from mcp_evalenv.server.rejections import EXCEPTION_HANDLERS, read_body, replaying
from mcp_evalenv.server.relay import Relay
from mcp_evalenv.server.transports.batches import answer_batch
from mcp_evalenv.server.transports.messages import BATCH_REVISION, REQUEST_BYTES, split_batch
from mcp_evalenv.server.transports.plain import plain_routes
from mcp_evalenv.server.transports.protocol import mcp_server
from mcp_evalenv.server.transports.shortcut import answer_plain_call
from mcp_evalenv.server.transports.sse import SseSessions


class HttpApp(Starlette):
    """The ASGI app that serves attempts over every HTTP transport."""

    def __init__(
        self,
        auth: TokenAuth,
        host_names: frozenset[str] | None,
        prefix: str = "",
        more: Sequence[Route] = (),
        relay: Relay | None = None,
    ) -> None:
        server = mcp_server(admitted)
        self._auth = auth
        self.sse_sessions = SseSessions(server, auth, relay)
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
            exception_handlers=EXCEPTION_HANDLERS,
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
