"""Carries an SSE session's messages to the worker that holds its stream. Any worker may get a post."""

import socket
from collections.abc import Sequence
from functools import cache

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from mcp_evalenv.server.bodies import read_body
from mcp_evalenv.server.rejections import Rejected

_PARAMETER = "worker"
_OF_THE_CONNECTION = ("connection", "content-length", "transfer-encoding", "expect", "date")
_WAIT_SECONDS = 3600


class Relay:
    def __init__(self, inner_listeners: Sequence[socket.socket], number: int, *, secure: bool) -> None:
        """Each worker also listens on a Unix socket in a private folder. This one is `number`."""
        self.listener = inner_listeners[number]
        self.mark = f"&{_PARAMETER}={number}".encode()
        """Follows the session's id in the address that a stream announces."""
        self._others = {str(n): inner.getsockname() for n, inner in enumerate(inner_listeners) if n != number}
        self._scheme = "https" if secure else "http"

    def is_anothers(self, request: Request) -> bool:
        return request.query_params.get(_PARAMETER) in self._others

    async def pass_on(self, request: Request) -> Response:
        client = _client(self._others[request.query_params[_PARAMETER]])
        headers = [(name, value) for name, value in request.headers.raw if name.decode() not in _OF_THE_CONNECTION]
        url = httpx2.URL(f"{self._scheme}://localhost/messages", query=request.scope["query_string"])
        try:
            reply = await client.post(url, content=await read_body(request), headers=headers)
        except httpx2.HTTPError:
            raise Rejected(404, "unknown_session", "The session has ended. Open a new one with GET /sse.") from None
        kept = {name: value for name, value in reply.headers.items() if name not in _OF_THE_CONNECTION}
        return Response(reply.content, reply.status_code, kept)


@cache
def _client(path: str) -> httpx2.AsyncClient:
    # Under TLS the certificate is for the public name. The private folder is what vouches for this socket.
    transport = httpx2.AsyncHTTPTransport(uds=path, verify=False)
    return httpx2.AsyncClient(transport=transport, timeout=_WAIT_SECONDS, trust_env=False)
