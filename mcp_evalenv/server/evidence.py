"""Serves the evidence tools over HTTP, behind a token of their own."""

import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from evalenv_audit.evidence_tools.items import NoAnswer
from evalenv_audit.evidence_tools.tools import EvidenceTools
from evalenv_common.json import load_json
from mcp_evalenv.runtime.arguments import Unreadable
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.auth import HostCheck, token_of
from mcp_evalenv.server.evidence_toolbox import EvidenceToolbox
from mcp_evalenv.server.listening import Server, listen, local_url
from mcp_evalenv.server.rejections import EXCEPTION_HANDLERS, Rejected, read_body, replaying
from mcp_evalenv.server.transports.messages import REQUEST_BYTES
from mcp_evalenv.server.transports.plain import arguments_in
from mcp_evalenv.server.transports.protocol import mcp_server

_UNAUTHORIZED = (
    "The token is missing, wrong or another attempt's. A worker's token does not open the evidence. "
    "Send the evidence server's own as `Authorization: Bearer TOKEN`."
)
_ROUTES = "The routes are /mcp, /attempts/{id}/tools, /attempts/{id}/tools/{tool} and /healthz."


def evidence_app(tools: EvidenceTools, token: str, host_names: frozenset[str] | None) -> Starlette:
    """The evidence server's routes: MCP, and the plain ones that the worker package's shim calls."""
    toolbox, attempt = EvidenceToolbox(tools), tools.judge_evidence.document["attempt"]
    streamable = StreamableHTTPSessionManager(
        mcp_server(lambda _: toolbox), stateless=True, json_response=True, max_request_body_size=REQUEST_BYTES
    )

    def admit(request: Request) -> None:
        right = secrets.compare_digest(token_of(request).encode(errors="replace"), token.encode())
        if not right or request.path_params.get("id", attempt) != attempt:
            raise Rejected(401, "unauthorized", _UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})

    async def mcp(request: Request) -> ASGIApp:
        admit(request)
        body = await read_body(request)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            await streamable.handle_request(scope, replaying(body, receive), send)

        return answer

    async def list_tools(request: Request) -> Response:
        admit(request)
        return JSONResponse({"tools": tools.definitions})

    async def call_tool(request: Request) -> Response:
        """Nothing here changes, so an `Idempotency-Key` needs no memory."""
        admit(request)
        args = arguments_in(await read_body(request))
        if isinstance(args, Unreadable):
            return _plain_error(NoAnswer("bad_arguments", "The body is not JSON.", "Send a JSON object.").text)
        text, is_error = await toolbox.call(request.path_params["tool"], args)
        if is_error:
            return _plain_error(text)
        return Response(f'{{"outcome":"ok","result":{text}}}', media_type="application/json")

    # Any method, so that a bad token gets 401 before the SDK says 405.
    any_method = ["POST", "GET", "DELETE"]
    return Starlette(
        routes=[
            Route("/mcp", mcp, methods=any_method),
            Route("/t/{token}/mcp", mcp, methods=any_method),
            Route("/attempts/{id}/tools", list_tools),
            Route("/attempts/{id}/tools/{tool:path}", call_tool, methods=["POST"]),
            Route("/healthz", _health),
        ],
        middleware=[Middleware(HostCheck, host_names)],
        exception_handlers={**EXCEPTION_HANDLERS, 404: _not_found},
        lifespan=lambda _: streamable.run(),
    )


def _plain_error(text: str) -> Response:
    error = load_json(text)["error"]
    return JSONResponse({"outcome": error.pop("kind"), "error": error})


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _not_found(_: Request, __: Exception) -> Response:
    return Rejected(404, "not_found", f"There is no such route. {_ROUTES}").response()


class EvidenceAddress(NamedTuple):
    """The URL and the token of the served evidence tools."""

    url: str
    """The base: MCP is at /mcp."""
    token: str


@asynccontextmanager
async def serving_evidence(
    tools: EvidenceTools,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    token: str | None = None,
    hosts: Collection[str] = (),
) -> AsyncIterator[EvidenceAddress]:
    """Serve from the running event loop. The token is never stored, so it opens no attempt's own tools.

        async with serving_evidence(tools) as (url, token):
            ...

    Port 0 takes a free one. `hosts` are further names to answer to, such as a proxy's. Signals, and closing the tools,
    are left to the caller.
    """
    token = token or f"evj_{secrets.token_urlsafe(24)}"
    with listen(host, port) as listener:
        is_private = hosts or is_loopback(listener.getsockname()[0])
        app = evidence_app(tools, token, frozenset([host.lower(), *hosts]) if is_private else None)
        async with Server(app).running([listener]):
            yield EvidenceAddress(local_url(listener, host), token)
