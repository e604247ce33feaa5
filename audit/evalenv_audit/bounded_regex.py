"""An author's regex on an agent's text, under a deadline: backtracking can take for ever.

Only a signal stops `re`, and only a main thread gets signals. Other threads ask a child process that runs this file,
so it imports nothing but the standard library.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache

CPU_SECONDS = 2.0
_REPEATS = re.compile(r"[*+{]")
_CHILD_LOCK = threading.Lock()


def search(pattern: str, text: str) -> bool | None:
    """Whether the text has a match. None if that could not be found out in time."""
    if not _REPEATS.search(pattern) or not hasattr(signal, "setitimer"):
        return re.search(pattern, text) is not None
    if threading.current_thread() is threading.main_thread():
        return _search_here(pattern, text, CPU_SECONDS)
    return _search_in_child(pattern, text)


def _search_here(pattern: str, text: str, seconds: float) -> bool | None:
    def interrupt(*_: object) -> None:
        raise TimeoutError

    # This timer counts processor time, so a busy machine changes no verdict.
    outer = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            return re.search(pattern, text) is not None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TimeoutError:
        return None
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if outer is None else outer)


def _search_in_child(pattern: str, text: str) -> bool | None:
    with _CHILD_LOCK:
        try:
            child = _child_of(os.getpid())
            assert child.stdin and child.stdout
            print(json.dumps([pattern, text, CPU_SECONDS]), file=child.stdin, flush=True)
            found: bool | None = json.loads(child.stdout.readline())
        except (OSError, ValueError):
            _child_of.cache_clear()
            return None
        return found


@cache
def _child_of(process_id: int) -> "subprocess.Popen[str]":
    """One for each process, so that a fork does not share its parent's. It ends when its input closes."""
    command = [sys.executable, "-I", "-S", __file__]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    atexit.register(child.terminate)
    return child


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_search_here(*json.loads(line))), flush=True)
