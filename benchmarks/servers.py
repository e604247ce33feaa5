"""Server processes, and a client that is light enough to keep one busy."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


@contextmanager
def server(*arguments: object) -> Iterator[tuple[str, int]]:
    """A Python that prints its URL as JSON. Gives that, and its process id."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())["url"], process.pid
        finally:
            process.terminate()


def our_server(home: Path, workers: int = 1) -> Any:
    return server("-m", "mcp_evalenv", "serve", "--http", "--port", 0, "--json", "--home", home, "--workers", workers)


class BareClient:
    """MCP's `tools/call` over one kept connection."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self._host = address.netloc
        self._socket = socket.create_connection((address.hostname, address.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")

    def call(self, token: str, tool: str, args: dict[str, Any]) -> None:
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": args}}
        body = json.dumps(message)
        self._socket.sendall(
            f"POST /mcp HTTP/1.1\r\nHost: {self._host}\r\nAuthorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        length = 0
        while (line := self._replies.readline()).strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        reply = json.loads(self._replies.read(length))
        assert not reply["result"].get("isError"), reply
