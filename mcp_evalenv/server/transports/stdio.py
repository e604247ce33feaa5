"""MCP on standard input and output.

Unlike the SDK's transport, this one answers every malformed line, bounds a line's length, and at the end of its input
still answers the requests that it has read.
"""

import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.to_thread import run_sync
from mcp import MCPError, types
from mcp.server import Server
from mcp.shared.message import SessionMessage

from mcp_evalenv.server.transports.messages import (
    REQUEST_BYTES,
    TOO_LARGE,
    Malformed,
    asks_for_batches,
    id_at_either_end,
    message_text,
    read_message,
    split_batch,
)
from mcp_evalenv.server.transports.protocol import Toolbox, mcp_server
from mcp_evalenv.server.transports.shortcut import WITHOUT_HANDSHAKE, PlainCall, plain_call

# A cancelled request is never answered, so the wait for the last replies needs an end.
_MOST_IDLE_SLEEPS = 200
_INTERNAL_ERROR = types.ErrorData(code=types.INTERNAL_ERROR, message="Internal error")


def serve_stdio(toolbox: Toolbox) -> None:
    """Take over this process's standard streams, and serve until the input ends."""
    # A call is stored whole or not at all, so there is nothing to tidy, and a blocked read cannot delay the exit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(_Wire(*_take_standard_streams(), toolbox).serve, mcp_server(lambda _: toolbox))


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """From here on a handler that prints, or starts a program, cannot disturb the protocol."""
    sys.stdout.flush()
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return source, sink


class _Wire:
    def __init__(self, source: BinaryIO, sink: BinaryIO, toolbox: Toolbox) -> None:
        self._source, self._sink, self._toolbox = source, sink, toolbox
        self._revision: str | None = None
        """The one that the SDK has agreed on."""
        self._unanswered: list[PlainCall] = []
        self._writing = anyio.Lock(fast_acquire=True)
        self._replies_owed = 0
        self._takes_batches = False
        self._rest_of_batch: list[bytes] = []

    async def serve(self, server: Server[Any]) -> None:
        to_server, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, to_client = anyio.create_memory_object_stream[SessionMessage]()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read, to_server, outgoing.clone())
            tasks.start_soon(self._write, to_client)
            await server.run(incoming, outgoing, server.create_initialization_options())

    async def _read(
        self, to_server: ObjectSendStream[SessionMessage | Exception], outgoing: ObjectSendStream[SessionMessage]
    ) -> None:
        async with to_server, outgoing, anyio.create_task_group() as plain_calls:
            while True:
                try:
                    message = await run_sync(self._next_message)
                except Malformed as malformed:
                    self._replies_owed += 1
                    await outgoing.send(SessionMessage(malformed.reply))
                    continue
                if message is None:
                    break
                if isinstance(message, PlainCall):
                    self._unanswered.append(message)
                    plain_calls.start_soon(self._answer, message)
                    continue
                if isinstance(message, types.JSONRPCNotification) and message.method == "notifications/cancelled":
                    cancelled = (message.params or {}).get("requestId")
                    self._unanswered = [call for call in self._unanswered if call.id != cancelled]
                self._takes_batches |= asks_for_batches(message)
                self._replies_owed += isinstance(message, types.JSONRPCRequest)
                await to_server.send(SessionMessage(message))
            await self._wait_for_last_replies()

    async def _answer(self, call: PlainCall) -> None:
        try:
            text = await call.answer(self._toolbox)
        except Exception as error:
            cause = error.error if isinstance(error, MCPError) else _INTERNAL_ERROR
            text = message_text(types.JSONRPCError(jsonrpc="2.0", id=call.id, error=cause))
        if call in self._unanswered:
            self._unanswered.remove(call)
            await self._send(text)

    def _next_message(self) -> types.JSONRPCMessage | PlainCall | None:
        if self._rest_of_batch:
            return read_message(self._rest_of_batch.pop(0))
        while line := self._source.readline(REQUEST_BYTES + 1):
            if len(line) > REQUEST_BYTES and not line.endswith(b"\n"):
                start, end = line, line
                while line and not line.endswith(b"\n"):
                    line = self._source.readline(REQUEST_BYTES)
                    end = end[-1000:] + line
                raise Malformed(types.INVALID_REQUEST, TOO_LARGE, id_at_either_end(start, end))
            if self._takes_batches and (parts := split_batch(line)):
                line, *self._rest_of_batch = parts
            if not line.isspace():
                # It would overtake a call that the SDK is still reading.
                may_skip_sdk = self._revision and not self._replies_owed
                return (may_skip_sdk and plain_call(line, self._revision)) or read_message(line)
        return None

    async def _wait_for_last_replies(self) -> None:
        """Waits in short sleeps, so that the time in which a call blocks the loop does not count."""
        idle_sleeps = 0
        while (owed := self._replies_owed) > 0 and idle_sleeps < _MOST_IDLE_SLEEPS:
            await anyio.sleep(0.01)
            idle_sleeps = idle_sleeps + 1 if self._replies_owed == owed else 0

    async def _write(self, to_client: ObjectReceiveStream[SessionMessage]) -> None:
        async with to_client:
            async for item in to_client:
                message = item.message
                if isinstance(message, types.JSONRPCResponse) and not self._revision:
                    modern = WITHOUT_HANDSHAKE if "resultType" in message.result else None
                    self._revision = message.result.get("protocolVersion", modern)
                await self._send(message_text(message))
                self._replies_owed -= isinstance(message, types.JSONRPCResponse | types.JSONRPCError)

    async def _send(self, text: str) -> None:
        """A thread is needed only if the write may block."""
        line = f"{text}\n".encode()
        async with self._writing:
            if os.name == "posix" and len(line) <= select.PIPE_BUF and select.select([], [self._sink], [], 0)[1]:
                self._write_line(line)
            else:
                await run_sync(self._write_line, line)

    def _write_line(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._sink.write(line)
            self._sink.flush()
