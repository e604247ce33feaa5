"""Any worker may get a post. This carries it to the one that holds its SSE stream, or remembers its key."""

import socket
import zlib
from collections.abc import Sequence
from functools import cache
from urllib.parse import quote

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from mcp_evalenv.server.rejections import Rejected, read_body

_PARAMETER = "worker"
_OF_THE_CONNECTION = ("connection", "content-length", "transfer-encoding", "expect", "date")
_WAIT_SECONDS = 3600


class Relay:
    """Forwards a request to the server worker that must handle it."""

    def __init__(self, inner_listeners: Sequence[socket.socket], number: int, *, secure: bool) -> None:
        """Each worker also listens on a Unix socket in a private folder. This one is `number`."""
        self.listener = inner_listeners[number]
        self.mark = f"&{_PARAMETER}={number}".encode()
        """Follows the session's id in the address that a stream announces."""
        self._others = {str(n): inner.getsockname() for n, inner in enumerate(inner_listeners) if n != number}
        self._scheme = "https" if secure else "http"

    def holder_of_stream(self, request: Request) -> str | None:
        """The other worker's socket. None if it is this worker."""
        return self._others.get(request.query_params.get(_PARAMETER, ""))

    def holder_of_key(self, idempotency_key: str) -> str | None:
        """Likewise. The first reply may hold a token, and so stays in one worker's memory and off the disk."""
        return self._others.get(str(zlib.crc32(idempotency_key.encode()) % (len(self._others) + 1)))

    async def pass_on(self, request: Request, holder: str, if_gone: Rejected) -> Response:
        headers = [(name, value) for name, value in request.headers.raw if name.decode() not in _OF_THE_CONNECTION]
        url = httpx2.URL(
            f"{self._scheme}://localhost{quote(request.scope['path'])}", query=request.scope["query_string"]
        )
        try:
            reply = await _client(holder).post(url, content=await read_body(request), headers=headers)
        except httpx2.HTTPError:
            raise if_gone from None
        kept = {name: value for name, value in reply.headers.items() if name not in _OF_THE_CONNECTION}
        return Response(reply.content, reply.status_code, kept)


@cache
def _client(path: str) -> httpx2.AsyncClient:
    # Under TLS the certificate is for the public name. The private folder is what vouches for this socket.
    transport = httpx2.AsyncHTTPTransport(uds=path, verify=False)
    return httpx2.AsyncClient(transport=transport, timeout=_WAIT_SECONDS, trust_env=False)
