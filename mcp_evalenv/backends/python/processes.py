"""Starts, asks and ends the processes of a Python backend. `guest` is their side."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from evalenv_common.child_processes import HAS_CHILD_PROCESSES, ChildEnded
from evalenv_common.deadlines import check_deadline
from mcp_evalenv.backends.python.guest import ORDER
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.limits import BACKEND_START_SECONDS
from mcp_evalenv.spec.models import BackendSpec

# Only our package is loaded by its path. The folder that holds it has libraries built for our interpreter.
_START = """
import importlib.util, sys
if sys.version_info < (3, 10):
    sys.exit("a backend needs Python 3.10 or later, and this is " + sys.version)
spec = importlib.util.spec_from_file_location("mcp_evalenv", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
sys.path[:] = [entry for entry in sys.path if entry]
spec.loader.exec_module(sys.modules[spec.name])
from mcp_evalenv.backends.python.guest import main
descriptors, sys.argv[1:] = sys.argv[2:], []
main(*map(int, descriptors))
"""
_OUTPUT_BYTES = 2000
_POLL_SECONDS = 0.05
_ENDING_SECONDS = 5


class PythonFailure(Fault):
    """The author's code raised, or its process ended or hung."""

    def __init__(self, cause: str, place: tuple[str, int] | None = None, output: str = "") -> None:
        where = f"{Path(place[0]).name}:{place[1]}: " if place else ""
        super().__init__(where + cause + (f"\nIts output ends:\n{output}" if output else ""))
        self.cause, self.place, self.output = cause, place, output


class _Process:
    """A process that answers requests, and whose output is kept."""

    _connection: Connection
    _output: IO[bytes]
    end: Callable[[], int | None]
    """End it with all that it started. The first time, this gives its exit code."""

    def output(self) -> str:
        start = max(os.fstat(self._output.fileno()).st_size - _OUTPUT_BYTES, 0)
        return os.pread(self._output.fileno(), _OUTPUT_BYTES, start).decode(errors="replace").strip()

    def _exchange(self, request: object, seconds: float) -> Any:
        """It is ended if it does not answer in time, or by this thread's deadline."""
        try:
            if request is not None:
                self._connection.send_bytes(json.dumps(request).encode())
            give_up, waiting = time.monotonic() + seconds, select.poll()
            waiting.register(self._connection, select.POLLIN)
            while not waiting.poll(_POLL_SECONDS * 1000):
                check_deadline()
                if time.monotonic() > give_up:
                    raise PythonFailure(f"the backend gave no answer in {seconds:g} s", output=self.output())
            answer = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            how = "" if (code := self.end()) is None else f" with {ChildEnded(code)}"
            raise PythonFailure(f"the backend's process ended{how}", output=self.output()) from None
        except BaseException:
            self.end()
            raise
        if "failure" in answer:
            raise PythonFailure(answer["failure"], answer["place"], self.output())
        return answer["value"]


class ImportProcess(_Process):
    """Has done a backend's imports, and forks a process for each attempt. It ends with this object, or with us."""

    def __init__(self, spec: BackendSpec, folder: Path, *, note_files: bool = False) -> None:
        if not HAS_CHILD_PROCESSES:
            raise PythonFailure("a Python backend needs fork, which Windows lacks; use WSL")
        program = spec.interpreter or sys.executable
        if (interpreter := shutil.which(folder / Path(program).expanduser() if "/" in program else program)) is None:
            raise PythonFailure(f"there is no interpreter {program}")
        self.owner, self._output = os.getpid(), tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self.control.fileno()))
        their_lifeline, lifeline = Pipe(duplex=False)
        with theirs, their_lifeline:
            descriptors = theirs.fileno(), their_lifeline.fileno()
            package = Path(__file__).parents[2] / "__init__.py"
            # Without bytecode, as an edit within a second that keeps a file's size would go unseen.
            command = [interpreter, "-B", "-u", "-c", _START, str(package), *map(str, descriptors)]
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=os.environ | {"PYTHONHASHSEED": "0"} | spec.env,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise PythonFailure(f"the backend cannot be started: {error}") from None
        self.end = weakref.finalize(self, _end_imports, self._process, self.owner, self.control, lifeline)
        weakref.finalize(self, self._output.close)
        settings = {"python": spec.python, "refusals": spec.refusals, "path": spec.path, "note_files": note_files}
        with self._connection:
            self._exchange(settings, BACKEND_START_SECONDS)

    @property
    def is_usable(self) -> bool:
        return self.owner == os.getpid() and self._process.poll() is None


class AttemptProcess(_Process):
    """One attempt's fork of an `ImportProcess`."""

    def __init__(self, parent: ImportProcess) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._output.close)
        self._connection, theirs = Pipe()
        with theirs, suppress(OSError):
            socket.send_fds(parent.control, [ORDER.pack(0)], [theirs.fileno(), self._output.fileno()])
        self.end = lambda: None
        self.pid: int = self._exchange(None, BACKEND_START_SECONDS)
        self.end = weakref.finalize(self, _end_attempt, parent, self.pid, self._connection)

    def ask(self, request: str, *arguments: Any, seconds: float = BACKEND_START_SECONDS) -> Any:
        """Raises `PythonFailure`."""
        return self._exchange([request, arguments], seconds)


def _end_imports(process: "subprocess.Popen[bytes]", owner: int, control: socket.socket, lifeline: Connection) -> Any:
    if os.getpid() != owner:
        return None
    with suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)
    control.close()
    lifeline.close()
    try:
        return process.wait(_ENDING_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


def _end_attempt(parent: ImportProcess, pid: int, connection: Connection) -> int | None:
    """It takes no lock, as the garbage collector may call it at any point."""
    if os.getpid() != parent.owner:
        return None
    ours, theirs = socket.socketpair()
    with ours, connection:
        ours.settimeout(_ENDING_SECONDS)
        with suppress(OSError):
            with theirs:
                socket.send_fds(parent.control, [ORDER.pack(pid)], [theirs.fileno()])
            if answer := ours.recv(ORDER.size):
                return int(ORDER.unpack(answer)[0])
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    return None
