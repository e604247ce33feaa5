"""MCP's legacy transport: a stream of events down, and messages posted up."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.sse import SseServerTransport
from mcp.shared.message import SessionMessage
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcp_evalenv.server.auth import TokenAuth, admitted
from mcp_evalenv.server.rejections import Rejected, read_body, replaying, too_many, unauthorized
from mcp_evalenv.server.toolbox import HarnessFailed
from mcp_evalenv.server.transports.batches import answer_batch
from mcp_evalenv.server.transports.messages import (
    REQUEST_BYTES,
    Malformed,
    asks_for_batches,
    message_text,
    read_message,
    split_batch,
)

_SESSION_ID = re.compile(rb"session_id=([0-9a-f]{32})")
_TOKEN_CHECK_SECONDS = 15
# Each holds a file descriptor, of which one token must not use up all.
MOST_STREAMS_FOR_A_TOKEN = 100


@dataclass
class _Session:
    opener: Request
    lifetime: anyio.CancelScope
    outgoing: Any = None
    replies_owed: int = 0
    takes_batches: bool = False


class SseSessions:
    """The open sessions of the SSE transport.

    A session belongs to the token that opened it, and ends with that token.
    """

    def __init__(self, server: Server[Any], auth: TokenAuth) -> None:
        self._server, self._auth, self._relay = server, auth, auth.relay
        self._transport = SseServerTransport("/messages", max_request_body_size=REQUEST_BYTES)
        self._sessions: dict[str, _Session] = {}
        self._streams: Counter[str] = Counter()
        self.routes = [Route("/sse", self._open, methods=["GET"]), Route("/messages", self._post, methods=["POST"])]

    def end_all(self) -> None:
        for session in self._sessions.values():
            session.lifetime.cancel()

    async def end_as_answered(self) -> None:
        """End each session once it owes no reply. Runs until it is cancelled."""
        while True:
            for session in self._sessions.values():
                if session.replies_owed <= 0:
                    session.lifetime.cancel()
            await anyio.sleep(0.01)

    async def _open(self, request: Request) -> ASGIApp:
        if self._streams[self._auth.admit(request).attempt.id] >= MOST_STREAMS_FOR_A_TOKEN:
            raise too_many(f"A token has at most {MOST_STREAMS_FOR_A_TOKEN} streams open.", 1)
        return Response(media_type="text/event-stream") if request.method == "HEAD" else self._stream

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        session, session_id = _Session(Request(scope), anyio.CancelScope()), ""
        streaming = False

        async def send_and_watch(message: Message) -> None:
            nonlocal session_id, streaming
            # The SDK tells the session's id to nobody but the client, in the first event.
            if not session_id and (found := _SESSION_ID.search(message.get("body", b""))):
                session_id = found[1].decode()
                self._sessions[session_id] = session
                if self._relay:
                    message = {**message, "body": message["body"].replace(found[0], found[0] + self._relay.mark, 1)}
            streaming = message.get("more_body", message["type"] == "http.response.start")
            await send(message)
            session.replies_owed -= message.get("body", b"").startswith(b"event: message")

        own = Counter([admitted(session.opener).attempt.id])
        self._streams += own
        try:
            with session.lifetime:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._end_with_token, session)
                    async with self._transport.connect_sse(scope, receive, send_and_watch) as (incoming, outgoing):
                        session.outgoing = outgoing
                        await self._server.run(incoming, outgoing, self._server.create_initialization_options())
                    tasks.cancel_scope.cancel()
        finally:
            self._sessions.pop(session_id, None)
            self._streams -= own
        if streaming:
            await send({"type": "http.response.body"})

    async def _post(self, request: Request) -> ASGIApp:
        if self._relay:
            self._relay.require_stream(request)
        session = self._sessions.get(request.query_params.get("session_id", ""))
        try:
            toolbox = self._auth.identify(request)
        except HarnessFailed:
            if session:
                session.lifetime.cancel()
            raise
        except Rejected:
            # Clients wait on the stream and overlook the status of a post, so the stream has to tell them.
            if session:
                self._end_if_token_ended(session)
            raise
        if session is None:
            raise Rejected(404, "unknown_session", "There is no such session. Open a new one with GET /sse.")
        if admitted(session.opener).attempt.id != toolbox.attempt.id:
            raise unauthorized()
        # While its body is arriving, any message may turn out to be a request.
        session.replies_owed += 1
        try:
            body = await read_body(request)
            if session.takes_batches and (parts := split_batch(body)):
                return await answer_batch(request, parts, self._post)
            message = read_message(body)
        except Malformed as malformed:
            return Response(message_text(malformed.reply), 400, media_type="application/json")
        finally:
            session.replies_owed -= 1
        session.takes_batches |= asks_for_batches(message)
        session.replies_owed += isinstance(message, types.JSONRPCRequest)
        try:
            self._auth.count(toolbox.attempt.id)
        except Rejected as rejected:
            if isinstance(message, types.JSONRPCRequest):
                error = types.ErrorData(code=types.INVALID_REQUEST, message=rejected.message)
                reply = types.JSONRPCError(jsonrpc="2.0", id=message.id, error=error)
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await session.outgoing.send(SessionMessage(reply))
            raise

        async def deliver(scope: Scope, receive: Receive, send: Send) -> None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # The stream closed meanwhile.
                await self._transport.handle_post_message(scope, replaying(body, receive), send)

        return deliver

    async def _end_with_token(self, session: _Session) -> None:
        while True:
            await anyio.sleep(_TOKEN_CHECK_SECONDS)
            self._end_if_token_ended(session)

    def _end_if_token_ended(self, session: _Session) -> None:
        if not self._auth.is_open_to(session.opener):
            session.lifetime.cancel()
