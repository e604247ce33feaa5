"""The child processes in which an environment's code runs, which it never does in the viewer's own."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, ParamSpec, TypeVar, cast

from evalenv_common.child_processes import ChildEnded, ChildProcess
from evalenv_common.deadlines import Deadline, DeadlineExceeded
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.store.home import Home

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_MESSAGE = 20_000
_ANSWER_SECONDS = 600.0


class Child:
    """A running `mcp-evalenv` command that the viewer started."""

    def __init__(
        self, home: Home, arguments: Sequence[str], keep: Callable[[bytes], None] | None = None, *, apart: bool = False
    ) -> None:
        """`keep` is given what it printed on stdout, before it counts as ended. Ctrl-C does not reach one `apart`."""
        self.started = time.time()
        self.code: int | None = None
        self.message = ""
        """The end of its stderr, once it has ended."""
        # -P, so that no file in the working folder stands in for a module.
        command = [sys.executable, "-P", "-m", "mcp_evalenv", *arguments, f"--home={home.path}"]
        try:
            # Files, as it would die of a broken pipe if the viewer ended first.
            output, errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | {"PYTHONUTF8": "1"},
                start_new_session=apart,
            )
        except OSError as error:
            raise EvalEnvError(f"cannot start mcp-evalenv {arguments[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        threading.Thread(target=self._wait, args=(output, errors, keep), daemon=True).start()

    def stop(self) -> None:
        self._process.terminate()

    def _wait(self, output: IO[bytes], errors: IO[bytes], keep: Callable[[bytes], None] | None) -> None:
        code = self._process.wait()
        with output, errors:
            try:
                errors.seek(0)
                self.message = without_keys(errors.read().decode(errors="replace")).strip()[-_LONGEST_MESSAGE:]
                if keep:
                    output.seek(0)
                    keep(output.read())
            except (OSError, EvalEnvError) as error:
                self.message = f"its result could not be kept: {error}"
            finally:
                self.code = code


def in_child(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a module's function in a new process, as whatever compiles must be."""
    child = new_process()
    try:
        return call_in(child, partial(function, *args, **kwargs), "compiles")
    finally:
        child.kill()


def new_process() -> ChildProcess:
    return ChildProcess(__name__)


def call_in(child: ChildProcess, call: Callable[[], T], job: str, mend: str = "") -> T:
    """Make the call in a `new_process`. Its `EvalEnvError` is raised here."""
    try:
        with Deadline(_ANSWER_SECONDS):
            answer = child.ask(call)
    except DeadlineExceeded:
        raise EvalEnvError(f"the process that {job} had not answered after {_ANSWER_SECONDS:g} s") from None
    except ChildEnded as ending:
        raise EvalEnvError(f"the process that {job} ended with {ending}\n  {mend}".rstrip()) from None
    if isinstance(answer, EvalEnvError):
        raise answer
    return cast(T, answer)


def serve(connection: "Connection") -> None:
    """The child's side of `call_in`. None ends it."""
    while call := connection.recv():
        try:
            connection.send(call())
        except EvalEnvError as error:
            connection.send(error)
    # The viewer kills this process once the pipe closes, which must not be before the exit handlers have run.
    os.dup(connection.fileno())
    sys.exit()
