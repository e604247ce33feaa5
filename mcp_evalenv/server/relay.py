"""Any worker may get a request. This carries it to the one that holds its SSE stream, its key or its backend."""

import socket
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import cache
from urllib.parse import quote

import anyio
import httpx2
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive

from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.server.rejections import Rejected, read_body, unauthorized

_PARAMETER = "worker"
_OF_THE_CONNECTION = ("connection", "content-length", "transfer-encoding", "expect", "date")
_WAIT_SECONDS = 3600
_GONE = Rejected(503, "worker_gone", "One of the server's processes ended before it answered.")


class HeldElsewhere(Exception):
    """A request is for another worker. Raise it before the body is read, and `pass_on` answers."""

    def __init__(self, holder: httpx2.AsyncClient, if_gone: Rejected) -> None:
        self.holder, self.if_gone = holder, if_gone


class Relay:
    """Knows which server worker must handle a request. Each method raises `HeldElsewhere` if that is another."""

    def __init__(self, inner_listeners: Sequence[socket.socket], number: int) -> None:
        """Each worker also listens on a Unix socket in a private folder. This one is `number`."""
        self.listener = inner_listeners[number]
        self.mark = f"&{_PARAMETER}={number}".encode()
        """Follows the session's id in the address that a stream announces."""
        self._others = {str(n): inner.getsockname() for n, inner in enumerate(inner_listeners) if n != number}

    def require_stream(self, request: Request) -> None:
        ended = Rejected(404, "unknown_session", "The session has ended. Open a new one with GET /sse.")
        self._require(request.query_params.get(_PARAMETER, ""), ended)

    def require_key(self, key: str) -> None:
        """The first reply to a key may hold a token, and so stays in one worker's memory and off the disk."""
        self._require(str(zlib.crc32(key.encode()) % (len(self._others) + 1)), _GONE)

    def require_backend(self, attempt: Attempt) -> None:
        """An outside backend keeps the attempt's state in a process that one worker started."""
        if not AttemptView(attempt).loaded_env.backend.rewindable:
            self.require_key(attempt.id)

    def _require(self, number: str, if_gone: Rejected) -> None:
        if number in self._others:
            raise HeldElsewhere(_client(self._others[number]), if_gone)


async def pass_on(request: Request, held: Exception) -> Response:
    assert isinstance(held, HeldElsewhere)
    scope = request.scope
    # Only a post with one attempt's token to another's stream has two holders, and it must not go to and fro.
    if scope["server"][1] is None:
        raise unauthorized()
    headers = [(name, value) for name, value in request.headers.raw if name.decode() not in _OF_THE_CONNECTION]
    url = httpx2.URL(f"{scope['scheme']}://localhost{quote(scope['path'])}", query=scope["query_string"])
    asked = held.holder.build_request(request.method, url, content=await read_body(request), headers=headers)
    try:
        reply = await held.holder.send(asked, stream=True)
        kept = {name: value for name, value in reply.headers.items() if name not in _OF_THE_CONNECTION}
        if kept.get("content-type", "").startswith("text/event-stream"):
            return _PassedStream(reply, kept)
        return Response(await reply.aread(), reply.status_code, kept)
    except httpx2.HTTPError:
        return held.if_gone.response()


class _PassedStream(StreamingResponse):
    def __init__(self, reply: httpx2.Response, headers: dict[str, str]) -> None:
        super().__init__(self._events(reply), reply.status_code, headers)
        self._socket: socket.socket = reply.extensions["network_stream"].get_extra_info("socket")

    async def _events(self, reply: httpx2.Response) -> AsyncIterator[bytes]:
        with suppress(httpx2.HTTPError):
            async for chunk in reply.aiter_raw():
                yield chunk

    async def listen_for_disconnect(self, receive: Receive) -> None:
        """Let the read end by itself, as anyio may log a traceback when one on a Unix socket is cancelled."""
        await super().listen_for_disconnect(receive)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        await anyio.sleep_forever()


@cache
def _client(path: str) -> httpx2.AsyncClient:
    # Under TLS the certificate is for the public name. The private folder is what vouches for this socket.
    transport = httpx2.AsyncHTTPTransport(uds=path, verify=False, limits=httpx2.Limits(max_keepalive_connections=20))
    return httpx2.AsyncClient(transport=transport, timeout=_WAIT_SECONDS, trust_env=False)
