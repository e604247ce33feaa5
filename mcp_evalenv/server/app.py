"""The HTTP server's routes."""

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_evalenv.server.access import Gate, HostCheck, admitted
from mcp_evalenv.server.bodies import read_body, replaying
from mcp_evalenv.server.messages import REQUEST_BYTES
from mcp_evalenv.server.plain import plain_routes
from mcp_evalenv.server.protocol import mcp_server
from mcp_evalenv.server.rejections import EXCEPTION_HANDLERS
from mcp_evalenv.server.sse import SseSessions


class HttpApp(Starlette):
    def __init__(self, gate: Gate, host_names: frozenset[str] | None) -> None:
        server = mcp_server(admitted)
        self._gate = gate
        self.sse_sessions = SseSessions(server, gate)
        # Stateless, so that a restart goes unnoticed. JSON, because a streamed reply is cancelled with its client.
        self._streamable = StreamableHTTPSessionManager(
            server, stateless=True, json_response=True, max_request_body_size=REQUEST_BYTES
        )
        # Any method, so that a bad token gets 401 before the SDK says 405.
        any_method = ["POST", "GET", "DELETE"]
        super().__init__(
            routes=[
                Route("/mcp", self._mcp, methods=any_method),
                Route("/t/{token}/mcp", self._mcp, methods=any_method),
                *plain_routes(gate),
                *self.sse_sessions.routes,
                Route("/healthz", _health),
            ],
            middleware=[Middleware(HostCheck, host_names)],
            exception_handlers=EXCEPTION_HANDLERS,
            lifespan=lambda _: self._streamable.run(),
        )

    async def _mcp(self, request: Request) -> ASGIApp:
        self._gate.admit(request)
        body = await read_body(request)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            await self._streamable.handle_request(scope, replaying(body, receive), send)

        return answer


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})
