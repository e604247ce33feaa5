"""The inside of a worker process: it loads what it needs, gives up all else, and answers requests.

Requests are pickles from its owner. Replies are lines of text, so nothing that happens here can run code there.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evalenv_audit.evidence_tools.items import Data, NoAnswer
from evalenv_common.child_processes import die_with_owner
from evalenv_common.json import dump_json

MEMORY_BYTES = 512 * 1024 * 1024
"""What a query may take, on top of the evidence itself."""
ANSWER, ERROR = b"+", b"-"
ASK_FOR_LESS = "Ask for less: filter early, and avoid endless recursion, nested repeats and joins with no condition."

_GRACE_SECONDS = 5


def main(lifeline: int) -> None:
    os.environ.clear()
    die_with_owner(lifeline)
    requests = sys.stdin.buffer
    try:
        tools = pickle.load(requests).open()
        _confine()
    except Exception as error:
        _reply(ERROR, _broke(error).text)
        return
    _reply(ANSWER, "")
    with suppress(EOFError):
        while True:
            name, arguments, seconds = pickle.load(requests)
            _end_after(seconds + _GRACE_SECONDS)
            _reply(*_answer(tools[name], arguments))
            _end_after(0)


def _answer(tool: Callable[..., Data], arguments: Data) -> tuple[bytes, str]:
    try:
        return ANSWER, dump_json(tool(**arguments))
    except NoAnswer as problem:
        return ERROR, problem.text
    except (MemoryError, RecursionError):
        return ERROR, too_large().text
    except Exception as error:
        return ERROR, _broke(error).text


def too_large() -> NoAnswer:
    cause = f"This needed more than {MEMORY_BYTES // 2**20} MB of memory, or nested too deeply, and was stopped."
    return NoAnswer("too_large", cause, ASK_FOR_LESS)


def _broke(error: Exception) -> NoAnswer:
    return NoAnswer("internal_error", f"The tool broke: {type(error).__name__}: {error}", kind="fault")


def _reply(mark: bytes, text: str) -> None:
    sys.stdout.buffer.write(mark + text.encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def _end_after(seconds: float) -> None:
    """For where that signal is not fatal. An owner that is alive kills sooner."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _confine() -> None:
    """From here on no file or socket can be opened, whatever a program finds to call."""
    if sys.platform != "win32":
        import resource

        # Only Linux tells the size so, and only Linux enforces the limit.
        with suppress(OSError, ValueError):
            held = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY_BYTES,) * 2)
        for limit in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE):
            resource.setrlimit(limit, (0, 0))
