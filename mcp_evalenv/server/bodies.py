"""Request bodies, within their limit."""

from starlette.requests import Request
from starlette.types import Message, Receive

from mcp_evalenv.server.messages import REQUEST_BYTES, TOO_LARGE
from mcp_evalenv.server.rejections import Rejected


async def read_body(request: Request) -> bytes:
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= REQUEST_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > REQUEST_BYTES:
                break
    if max(declared, len(body)) > REQUEST_BYTES:
        raise Rejected(413, "too_large", TOO_LARGE)
    return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Lets the SDK read a body that has been read already."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
