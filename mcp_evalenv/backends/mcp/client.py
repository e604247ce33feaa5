"""A blocking MCP client that leaves results as the server sent them. The SDK's would convert and validate them."""

import json
import os
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from evalenv_common.deadlines import check_deadline, current_deadline
from mcp_evalenv.backends.mcp.process import ServerProcess, is_ready
from mcp_evalenv.version import __version__

Message = dict[str, Any]

_GREETING = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "mcp-evalenv", "version": __version__},
}
_METHOD_NOT_FOUND = -32601
_POLL_SECONDS = 0.05
_READ_BYTES = 1 << 16


class ServerGone(Exception):
    """The server cannot be talked to."""


class RpcError(Exception):
    """The server answered with a JSON-RPC error."""

    def __init__(self, error: Message) -> None:
        super().__init__(str(error.get("message", "")))
        self.code = error.get("code")


class ServerClient(ABC):
    """One connection to a server. Each request runs under its thread's deadline."""

    def __init__(self, process: ServerProcess) -> None:
        self._process, self._ids = process, count(1)
        self._greeting: Message = {}

    def greet(self) -> Message:
        self._greeting = self.ask("initialize", _GREETING)
        self._send({"method": "notifications/initialized"})
        return self._greeting

    def tools(self) -> list[Message]:
        page = self.ask("tools/list", {})
        tools = list(page["tools"])
        while cursor := page.get("nextCursor"):
            check_deadline()
            page = self.ask("tools/list", {"cursor": cursor})
            tools += page["tools"]
        return tools

    def ask(self, method: str, params: Message) -> Message:
        number = next(self._ids)
        for text in self._exchange({"id": number, "method": method, "params": params}):
            try:
                message = json.loads(text)
            except ValueError:
                # Servers print to stdout by mistake, and other clients let that pass.
                continue
            if not isinstance(message, dict) or "id" not in message:
                continue
            if "method" in message:
                refusal = {"error": {"code": _METHOD_NOT_FOUND, "message": "This client offers no capabilities."}}
                self._send({"id": message["id"]} | ({"result": {}} if message["method"] == "ping" else refusal))
            elif message["id"] == number:
                if "error" in message:
                    raise RpcError(message["error"])
                return dict(message["result"])
        raise ServerGone(self._process.ending(1) or "it closed the connection without an answer")

    def close(self) -> None:  # noqa: B027 - a pipe belongs to the process
        pass

    @abstractmethod
    def _send(self, message: Message) -> None:
        """For a message that gets no answer."""

    @abstractmethod
    def _exchange(self, request: Message) -> Iterator[bytes | str]:
        """Send it, and give each message that follows."""


def _encoded(message: Message) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}).encode()


class StdioClient(ServerClient):
    """Talks to a server on its stdin and stdout."""

    def __init__(self, process: ServerProcess) -> None:
        super().__init__(process)
        self._unread = bytearray()
        os.set_blocking(process.stdin.fileno(), False)

    def _send(self, message: Message) -> None:
        rest, pipe = memoryview(_encoded(message) + b"\n"), self._process.stdin.fileno()
        with suppress(BrokenPipeError):
            while rest:
                self._wait(pipe, select.POLLOUT)
                rest = rest[os.write(pipe, rest) :]

    def _exchange(self, request: Message) -> Iterator[bytes]:
        self._send(request)
        searched, pipe = 0, self._process.stdout.fileno()
        while True:
            if (end := self._unread.find(b"\n", searched)) >= 0:
                line, searched = bytes(self._unread[:end]), 0
                del self._unread[: end + 1]
                yield line
                continue
            searched = len(self._unread)
            self._wait(pipe, select.POLLIN)
            if not (more := os.read(pipe, _READ_BYTES)):
                return
            self._unread += more

    def _wait(self, pipe: int, event: int) -> None:
        while not check_deadline() and not is_ready(pipe, event, _POLL_SECONDS):
            pass


class HttpClient(ServerClient):
    """Talks to a server over Streamable HTTP."""

    def __init__(self, process: ServerProcess, url: str) -> None:
        import httpx2

        super().__init__(process)
        self._url = url
        accepted = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        self._http = httpx2.Client(headers=accepted, trust_env=False, follow_redirects=True)

    def close(self) -> None:
        self._http.close()

    def _send(self, message: Message) -> None:
        list(self._exchange(message))

    def _exchange(self, request: Message) -> Iterator[bytes | str]:
        import httpx2

        if revision := self._greeting.get("protocolVersion"):
            self._http.headers["MCP-Protocol-Version"] = revision
        while not check_deadline():
            try:
                yield from self._post(request)
                return
            except httpx2.HTTPError as error:
                is_starting = isinstance(error, httpx2.ConnectError) and not self._greeting
                check_deadline()
                if (ending := self._process.ending(0 if is_starting else 1)) or not is_starting:
                    raise ServerGone(ending or f"{self._url} gave no answer ({error})") from None
                time.sleep(_POLL_SECONDS)

    def _post(self, message: Message) -> Iterator[bytes | str]:
        import httpx2

        deadline = current_deadline()
        seconds = max(deadline.left(), 0) + _POLL_SECONDS if deadline else None
        with self._http.stream("POST", self._url, content=_encoded(message), timeout=seconds) as response:
            if session := response.headers.get("Mcp-Session-Id"):
                self._http.headers["Mcp-Session-Id"] = session
            if response.headers.get("Content-Type", "").startswith("text/event-stream"):
                for event in httpx2.EventSource(response, max_event_size=None):
                    check_deadline()
                    yield event.data
                return
            yield response.read()
            if response.is_error:
                raise ServerGone(f"{self._url} answered with HTTP {response.status_code}")
