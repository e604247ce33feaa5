"""A server's process and its private folder, neither of which outlives this process."""

import json
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_SUPERVISOR = Path(__file__).parents[2] / "sandbox" / "supervisor.py"
# The folder goes once the lifeline has closed, which it also does if this process is killed.
_SUPERVISE_AND_REMOVE = """
import os, sys
lifeline = os.dup(int(sys.argv[1]))
try:
    with open(sys.argv[2], encoding="utf-8") as file: exec(file.read())
    os.close(0); os.close(1); os.read(lifeline, 1)
finally:
    import shutil; shutil.rmtree(sys.argv[3], ignore_errors=True)
"""
_EXIT_SECONDS = 2.0
_STDERR_BYTES = 2000


class ServerProcess:
    """Runs a command under the supervisor that agents have, which ends all that the command started."""

    def __init__(self, working_folder: Path) -> None:
        # Sandboxes hide temporary folders with this prefix, whatever their `read` says.
        self.folder = Path(tempfile.mkdtemp(prefix="mcp-evalenv-server-"))
        self._lifeline, theirs = socket.socketpair()
        self._is_started = False
        self._ending: str | None = None
        arguments = [str(theirs.fileno()), str(_SUPERVISOR), str(self.folder)]
        try:
            with theirs, (self.folder / "stderr").open("ab") as stderr:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _SUPERVISE_AND_REMOVE, *arguments],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    cwd=working_folder,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError:
            self._lifeline.close()
            shutil.rmtree(self.folder)
            raise
        assert self._supervisor.stdin and self._supervisor.stdout
        self.stdin, self.stdout = self._supervisor.stdin, self._supervisor.stdout

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        order = {"command": command, "env": variables, "ruleset": None, "seccomp": ""}
        self._lifeline.sendall(json.dumps(order).encode() + b"\n")
        self._is_started = True

    def ending(self, seconds: float | None = 0) -> str | None:
        """How it ended, if it does within this time."""
        if self._ending is None and is_ready(self._lifeline.fileno(), select.POLLIN, seconds):
            told = json.loads(self._lifeline.recv(4096) or '{"error": "it was killed"}')
            self._ending = told.get("error") or f"it exited with code {told['code']}"
        return self._ending

    def stderr(self) -> str:
        """Its end."""
        with suppress(OSError), (path := self.folder / "stderr").open("rb") as file:
            file.seek(max(path.stat().st_size - _STDERR_BYTES, 0))
            return file.read().decode(errors="replace").strip()
        return ""

    def stop(self, *, gently: bool) -> None:
        """End it and its descendants. `gently` gives it time to exit by itself once its stdin has closed."""
        self.stdin.close()
        if self._is_started and not self.ending(_EXIT_SECONDS if gently else 0):
            self._supervisor.terminate()
            self.ending(None)

    def close(self) -> None:
        # A fork of this process may hold the socket too, so closing it is not enough.
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)
        for end in (self._lifeline, self.stdin, self.stdout):
            end.close()
        self._supervisor.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def is_ready(descriptor: int, event: int, seconds: float | None) -> bool:
    """`select` takes only low numbers, and a busy runner has high ones."""
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(None if seconds is None else seconds * 1000))
