"""Serves a JSON-RPC batch over HTTP, as if each of its messages had come in a request of its own."""

from collections.abc import Awaitable, Callable, Sequence

from mcp import types
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message

from mcp_evalenv.server.rejections import Rejected, replaying
from mcp_evalenv.server.transports.messages import Malformed, message_text, read_message

Endpoint = Callable[[Request], Awaitable[ASGIApp]]


async def answer_batch(request: Request, parts: Sequence[bytes], endpoint: Endpoint) -> Response:
    """In order. Where none has a reply, as with notifications or on SSE, the status is 202."""
    replies = []
    for place, part in enumerate(parts):
        try:
            status, reply = await _answer(_part_of(request, place, part), endpoint)
        except Rejected as rejected:
            # Earlier ones have run, so the batch as a whole cannot be refused.
            if isinstance(message := read_message(part), types.JSONRPCRequest):
                error = Malformed(types.INVALID_REQUEST, rejected.message, message.id)
                replies.append(message_text(error.reply).encode())
            continue
        if status != 202:
            replies.append(reply)
    if not replies:
        return Response(status_code=202)
    return Response(b"[" + b",".join(replies) + b"]", media_type="application/json")


def _part_of(request: Request, place: int, body: bytes) -> Request:
    headers = [
        (name, b"%s/%d" % (value, place) if name == b"idempotency-key" and value else value)
        for name, value in request.headers.raw
        if name != b"content-length"
    ]
    return Request({**request.scope, "headers": headers}, replaying(body, request.receive))


async def _answer(request: Request, endpoint: Endpoint) -> tuple[int, bytes]:
    sent: list[Message] = []

    async def keep(message: Message) -> None:
        sent.append(message)

    await (await endpoint(request))(request.scope, request.receive, keep)
    return sent[0]["status"] if sent else 202, b"".join(message.get("body", b"") for message in sent)
