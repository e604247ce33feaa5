"""Child processes for an author's code that only a kill is sure to stop."""

import json
import os
import signal
import sys
import time
import weakref
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from evalenv_common.deadlines import before_waiting, check_deadline, current_deadline

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from subprocess import Popen

HAS_CHILD_PROCESSES = sys.platform != "win32"

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import main; main(*sys.argv[2:])"
_MOST_IDLE = 32
_POLL_SECONDS = 0.05


class ChildEnded(Exception):
    """A child process ended while it owed an answer."""

    def __init__(self, code: int) -> None:
        super().__init__(f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}")
        self.code = code


class ChildProcess:
    """A Python process that runs a module's `serve(connection)`. It ends with this object, or with this process."""

    def __init__(self, module: str) -> None:
        import subprocess
        from multiprocessing.connection import Pipe

        self.surroundings = _surroundings()
        self.known: set[object] = set()
        """What its user has noted that it has loaded."""
        self._connection, theirs = Pipe()
        their_lifeline, lifeline = Pipe(duplex=False)
        with theirs, their_lifeline:
            descriptors = theirs.fileno(), their_lifeline.fileno()
            path = json.dumps(sys.path, default=os.fspath)
            command = [sys.executable, "-P", "-c", _START, path, module, *map(str, descriptors)]
            # Stdout may be carrying a protocol, or a command's JSON.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=descriptors, start_new_session=True
            )
        self.kill = weakref.finalize(self, _kill, self._process, os.getpid(), self._connection, lifeline)

    @property
    def is_usable(self) -> bool:
        return self.kill.alive and self.surroundings.owner == os.getpid() and self._process.poll() is None

    def ask(self, message: object, *, timed: bool = True) -> Any:
        """Send a message, and wait for the next one. If that fails, the child is killed.

        With `timed`, the wait counts against this thread's deadline.
        """
        deadline = current_deadline() if timed else None
        try:
            self._connection.send(message)
            while True:
                began = time.monotonic()
                is_ready = self._connection.poll(_POLL_SECONDS)
                if deadline:
                    deadline.spent += time.monotonic() - began
                if is_ready:
                    return self._connection.recv()
                check_deadline()
        except BaseException as error:
            self.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise ChildEnded(self._process.returncode) from None
            raise


class ChildPool:
    """Idle child processes of one kind. Nobody waits for one: if none is idle, another starts."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._idle: list[ChildProcess] = []

    def take(self) -> ChildProcess:
        before_waiting()
        with suppress(IndexError):
            while True:
                if (child := self._idle.pop()).is_usable and child.surroundings == _surroundings():
                    return child
        return ChildProcess(self._module)

    def give_back(self, child: ChildProcess) -> None:
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(child)


class _Surroundings(NamedTuple):
    """What a child inherits. One that started in other surroundings would not act as this process does."""

    owner: int
    folder: int
    variables: dict[bytes, bytes]
    path: list[str]


def _surroundings() -> _Surroundings:
    return _Surroundings(os.getpid(), os.stat(".").st_ino, dict(os.environb), list(sys.path))  # noqa: PTH116


def _kill(process: "Popen[bytes]", owner: int, *connections: "Connection") -> None:
    if os.getpid() == owner and process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for connection in connections:
        connection.close()


def main(module: str, descriptor: str, lifeline: str) -> None:
    """The child's side."""
    from multiprocessing.connection import Connection

    die_with_owner(int(lifeline))
    os.set_inheritable(int(descriptor), False)
    with suppress(EOFError, ConnectionError):
        import_module(module).serve(Connection(int(descriptor)))
    os.kill(os.getpid(), signal.SIGKILL)


def die_with_owner(lifeline: int) -> None:
    """When the owner's end of the pipe closes, Linux sends a fatal signal. No thread could act while jq runs."""
    if sys.platform != "win32":
        import fcntl

        signal.signal(signal.SIGIO, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
