"""How the HTTP server refuses a request, and reads a body within its limit."""

import math
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive

from mcp_evalenv.errors import AttemptFinished
from mcp_evalenv.server.toolbox import NEUTRAL_ERROR, HarnessFailed
from mcp_evalenv.server.transports.messages import REQUEST_BYTES, TOO_LARGE

_ROUTES = "The routes are /mcp, /sse, /messages, /attempts/{id}/tools, /attempts/{id}/tools/{tool} and /healthz."


class Rejected(Exception):
    """A request that is refused, with its HTTP response."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.code, self.message, self.headers = status, code, message, headers

    def response(self) -> Response:
        return JSONResponse({"error": {"code": self.code, "message": self.message}}, self.status, self.headers)


def unauthorized() -> Rejected:
    """The same for every cause, so that it tells nothing of other attempts."""
    message = (
        "The token is missing, wrong, expired or another attempt's, or its attempt is finished. "
        "Send it as `Authorization: Bearer TOKEN`."
    )
    return Rejected(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})


def too_many(message: str, seconds: float) -> Rejected:
    wait = max(1, math.ceil(seconds))
    message = f"{message} Nothing was done. Try again in {wait} s."
    return Rejected(429, "too_many_requests", message, {"Retry-After": str(wait)})


async def _respond(_: Request, error: Exception) -> Response:
    match error:
        case Rejected():
            return error.response()
        case AttemptFinished():
            return unauthorized().response()
        case HarnessFailed():
            return JSONResponse({"outcome": "fault", "error": NEUTRAL_ERROR}, 503)
        case HTTPException(status_code=405, headers=headers):
            message = f"This route takes {(headers or {}).get('Allow')}."
            return Rejected(405, "method_not_allowed", message, headers).response()
        case HTTPException():
            return Rejected(404, "not_found", f"There is no such route. {_ROUTES}").response()
    return Rejected(400, "incomplete_request", "The request broke off.").response()


EXCEPTION_HANDLERS = dict.fromkeys(
    [Rejected, AttemptFinished, HarnessFailed, HTTPException, ClientDisconnect], _respond
)


def limit_body(request: Request, most_bytes: int) -> None:
    request.scope["most_bytes"] = most_bytes


async def read_body(request: Request) -> bytes:
    most = request.scope.get("most_bytes", REQUEST_BYTES)
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= most:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                break
    if max(declared, len(body)) > most:
        message = TOO_LARGE if most == REQUEST_BYTES else f"The request is larger than the limit of {most:,} bytes."
        raise Rejected(413, "too_large", message)
    return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Lets the SDK read a body that has been read already."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
