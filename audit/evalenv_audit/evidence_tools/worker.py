"""A process that runs a judge's programs. It is started when needed, and killed when one runs too long."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evalenv_audit.evidence_tools import confined
from evalenv_audit.evidence_tools.items import Data, NoAnswer

_START_SECONDS = 120
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {confined.__name__} import main; main(int(sys.argv[1]))"
# Some builds of Python cannot start without these. The worker drops them once it has.
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")


class Worker:
    """The child process that runs a judge's queries."""

    def __init__(self, load: Callable[[], object], seconds: float) -> None:
        """`load` gives what is pickled to the process: an object whose `open()` returns its tools by name."""
        self._load, self._seconds = load, seconds
        self._turn = threading.Lock()
        self._process: _Process | None = None
        self._closed = False

    def ask(self, tool: str, arguments: Data) -> tuple[str, bool]:
        """The text, and whether it is an error. Raises `NoAnswer` if the process gave none."""
        with self._turn:
            try:
                return self._ask(tool, arguments)
            except BaseException:
                self._end()
                if self._closed:
                    raise closed() from None
                raise

    def close(self) -> None:
        """Also cuts short a request under way."""
        self._closed = True
        if process := self._process:
            process.kill()
        with self._turn:
            self._end()

    def _ask(self, tool: str, arguments: Data) -> tuple[str, bool]:
        process = self._process if self._process and self._process.alive else self._start()
        if reply := process.exchange((tool, arguments, self._seconds), self._seconds):
            return reply[1:].decode(), reply[:1] == confined.ERROR
        if process.timed_out:
            raise NoAnswer("too_slow", f"This ran for {self._seconds:g} s, and was stopped.", confined.ASK_FOR_LESS)
        # jq aborts when its memory runs out, and crashes when its stack does.
        raise confined.too_large()

    def _start(self) -> "_Process":
        self._end()
        try:
            process = self._process = _Process()
        except OSError as error:
            raise _cannot_start(str(error)) from None
        if self._closed:
            raise closed()
        if (reply := process.exchange(self._load(), _START_SECONDS)) != confined.ANSWER:
            raise _cannot_start(reply[1:].decode() or "it gave no answer")
        return process

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            process.end()


def closed() -> NoAnswer:
    return NoAnswer("closed", "The evidence tools are closed.", kind="unavailable")


def _cannot_start(cause: str) -> NoAnswer:
    return NoAnswer("internal_error", f"The tool's process did not start: {cause}", "Use overview and read.", "fault")


class _Process:
    def __init__(self) -> None:
        theirs, ours = os.pipe()
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-I", "-c", _BOOTSTRAP, str(theirs), *(str(Path(p).absolute()) for p in sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ},
                pass_fds=() if sys.platform == "win32" else (theirs,),
                start_new_session=True,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self.timed_out = False
        self.end = weakref.finalize(self, _end, self._popen, ours)

    @property
    def alive(self) -> bool:
        return not self.timed_out and self._popen.poll() is None

    def kill(self) -> None:
        self._popen.kill()

    def exchange(self, request: object, seconds: float) -> bytes:
        """The reply, which is empty if the process died first."""
        assert self._popen.stdin and self._popen.stdout
        timer = threading.Timer(seconds, self._time_out)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump(request, self._popen.stdin)
            self._popen.stdin.flush()
            line: bytes = self._popen.stdout.readline()
        except OSError:
            return b""
        finally:
            timer.cancel()
        return line[:-1] if line.endswith(b"\n") else b""

    def _time_out(self) -> None:
        self.timed_out = True
        self.kill()


def _end(popen: "subprocess.Popen[bytes]", lifeline: int) -> None:
    popen.kill()
    popen.wait()
    os.close(lifeline)
    for pipe in filter(None, (popen.stdin, popen.stdout)):
        with suppress(OSError):
            pipe.close()
