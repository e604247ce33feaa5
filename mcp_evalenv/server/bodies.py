"""Request bodies, within their limit."""

from starlette.requests import Request
from starlette.types import Message, Receive

from mcp_evalenv.server.rejections import Rejected
from mcp_evalenv.server.transports.messages import REQUEST_BYTES, TOO_LARGE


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
