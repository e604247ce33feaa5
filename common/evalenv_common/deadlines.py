"""Deadlines for an author's code, and a way to try work on an event loop without holding the loop up."""

import math
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

REGEX_SECONDS = 2.0


class DeadlineExceeded(BaseException):
    """Work ran out of time. It is no `Exception`, so that a handler's `except Exception` does not swallow it."""


class WouldBlock(BaseException):
    """Work that was to be quick is not. Whoever asked runs it again, on a thread that may wait."""


class _ThisThread(threading.local):
    deadline: "Deadline | None" = None
    quick_until = math.inf


_thread = _ThisThread()


class Deadline:
    """The time that one piece of work may take. The work finds it through its thread.

    By default it counts the thread's processor time, so that neither other attempts nor a busy machine use it up.
    """

    def __init__(self, seconds: float, cancelled: threading.Event | None = None) -> None:
        self.seconds = seconds
        self.spent = 0.0
        """Seconds used by its earlier runs, and by waits for the author's code in another process."""
        self.cancelled = cancelled
        self._clock, self._began = time.thread_time, 0.0
        self._outer: Deadline | None = None

    def __enter__(self) -> None:
        self._outer, self._began = _thread.deadline, self._clock()
        _thread.deadline = self

    def __exit__(self, *_: object) -> None:
        _thread.deadline = self._outer
        self.spent += self._clock() - self._began

    def run(self, work: Callable[[], T], clock: Callable[[], float] = time.thread_time) -> T:
        """Do the work, or raise `DeadlineExceeded`. Long work must call `check_deadline`."""
        self._clock = clock
        try:
            with self:
                result = work()
        except Exception as error:
            # Work that swallowed the interruption must not pass it off as something else, such as a refusal.
            if self.spent > self.seconds:
                raise DeadlineExceeded().with_traceback(error.__traceback__) from None
            raise
        if self.spent > self.seconds:
            raise DeadlineExceeded
        return result

    def left(self) -> float:
        """Seconds, while it runs."""
        if self.cancelled and self.cancelled.is_set():
            return -1
        return self.seconds - self.spent - (self._clock() - self._began)


def current_deadline() -> Deadline | None:
    return _thread.deadline


def check_deadline() -> bool:
    """Raise if this thread's work must stop. It gives False, as SQLite wants of a progress handler."""
    if time.monotonic() > _thread.quick_until:
        raise WouldBlock
    if (deadline := _thread.deadline) and deadline.left() < 0:
        raise DeadlineExceeded
    return False


def quickly(work: Callable[[], T], seconds: float) -> T:
    """Do the work, or raise `WouldBlock` once it has taken this long or is about to wait."""
    outer = _thread.quick_until
    try:
        _thread.quick_until = time.monotonic() + seconds
        return work()
    finally:
        _thread.quick_until = outer


def before_waiting() -> None:
    """Call this before waiting for a lock or a process."""
    if _thread.quick_until < math.inf:
        raise WouldBlock


def search(pattern: str, text: str) -> bool:
    """Whether an author's regex finds a match. Raises `TimeoutError`, as backtracking can take for ever."""
    seconds = min(REGEX_SECONDS, _thread.deadline.left()) if _thread.deadline else REGEX_SECONDS
    timeout = max(min(seconds, _thread.quick_until - time.monotonic()), 0.001)
    try:
        return _compiled(pattern).search(text, timeout=timeout) is not None
    except TimeoutError:
        before_waiting()
        if seconds < REGEX_SECONDS:
            raise DeadlineExceeded from None
        raise TimeoutError(
            f"regex {pattern!r} did not finish in {seconds:g} s on {len(text):,} characters; "
            "take out repeats that nest or overlap, as in (a|a)+"
        ) from None


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
