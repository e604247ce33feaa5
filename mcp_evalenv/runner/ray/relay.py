"""The Ray actor: it starts one worker process, and passes messages to it and back.

The attempts get a process of their own because a handler's time limit needs the main thread, which an actor that takes
many calls at once does not give. This module is sent by value and needs only the standard library, so that a node with
another version of mcp-evalenv, or with none, can still say so.
"""

import asyncio
import shutil
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

Files = dict[str, bytes]
"""By their paths in a home."""

_HEADER = "!QQ"
_CLOSING_SECONDS = 15
_START = """
import os, sys
try:
    from mcp_evalenv import __version__ as version
except ImportError:
    version = ""
os.write(int(sys.argv[1]), version.encode() + b"\\n")
if version == sys.argv[2]:
    from mcp_evalenv.runner.ray.worker import main
    main(int(sys.argv[1]), *sys.argv[3:])
"""


def send(writer: asyncio.StreamWriter, number: int, body: bytes) -> None:
    writer.write(struct.pack(_HEADER, number, len(body)) + body)


async def receive(reader: asyncio.StreamReader) -> tuple[int, bytes] | None:
    """None once the other end is gone."""
    try:
        number, size = struct.unpack(_HEADER, await reader.readexactly(struct.calcsize(_HEADER)))
        return number, await reader.readexactly(size)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class RelayActor:
    """The Ray actor that owns one worker process."""

    def __init__(self) -> None:
        self._waiting: dict[int, asyncio.Future[bytes | None]] = {}
        self._asked = 0
        self._listening: asyncio.Task[None] | None = None

    async def start(self, version: str) -> tuple[str, str]:
        """The node's name, and the version that it has."""
        self._home = tempfile.mkdtemp(prefix="mcp-evalenv-worker-")
        # Apart from the home, which holds the answers.
        self._agents_files = tempfile.mkdtemp(prefix="mcp-evalenv-files-")
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-c", _START, str(theirs.fileno()), version, self._home, self._agents_files,
                pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL, start_new_session=True,
            )  # fmt: skip
        reader, self._writer = await asyncio.open_connection(sock=ours)
        found = (await reader.readline()).decode().strip()
        self._listening = asyncio.create_task(self._listen(reader))
        return socket.gethostname(), found

    async def store_files(self, files: Files) -> None:
        for name, content in files.items():
            Path(self._home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self._home, name).write_bytes(content)

    async def ask(self, question: bytes) -> bytes | None:
        """None if the process is gone."""
        if self._writer.is_closing():
            return None
        self._asked += 1
        self._waiting[self._asked] = asyncio.get_running_loop().create_future()
        send(self._writer, self._asked, question)
        return await self._waiting[self._asked]

    async def until_ended(self) -> None:
        if self._listening:
            await self._listening

    async def close(self) -> None:
        """On return, the process and its agents have ended."""
        if self._listening:
            self._writer.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _CLOSING_SECONDS)
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._listening

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while message := await receive(reader):
            self._waiting.pop(message[0]).set_result(message[1])
        self._writer.close()
        for answer in self._waiting.values():
            answer.set_result(None)
        await self._process.wait()
        for folder in (self._home, self._agents_files):
            shutil.rmtree(folder, ignore_errors=True)
