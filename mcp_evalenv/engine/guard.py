"""What surrounds an author's code while it runs: the lock, a deadline and seeded randomness."""

import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from random import Random
from typing import TypeVar

T = TypeVar("T")

# Every page read calls Python, so a second busy thread would slow SQLite a hundredfold. Scale by processes.
ENGINE_LOCK = threading.RLock()
_REPEAT_SECONDS = 0.05
# `signal.signal` is this with a conversion to enums, which costs more than the system call.
_set_handler = import_module("_signal").signal


class DeadlineExceeded(BaseException):
    """Not an `Exception`, so that a handler's `except Exception` does not swallow it."""


class Guard:
    """One piece of work. There is one at a time, which is how SQL functions find it."""

    current: "Guard | None" = None

    def __init__(self, seconds: float, seed: Callable[[], str] = str) -> None:
        self.deadline = math.inf
        self.seconds = seconds
        self.armed = False
        self._seed = seed

    @cached_property
    def random(self) -> Random:
        return Random(self._seed())

    def run(self, work: Callable[[], T]) -> T:
        """Do the work, or raise `DeadlineExceeded`."""
        with ENGINE_LOCK:
            outer, Guard.current = Guard.current, self
            self.deadline = time.monotonic() + self.seconds
            disarm = self._arm_signal() if has_signals() else self._arm_watchdog()
            try:
                try:
                    self.armed = True
                    result = work()
                finally:
                    self.armed = False
            except Exception as error:
                # Work that swallowed the interruption must not pass it off as something else, such as a refusal.
                if time.monotonic() > self.deadline:
                    raise DeadlineExceeded().with_traceback(error.__traceback__) from None
                raise
            finally:
                Guard.current = outer
                try:
                    disarm()
                except DeadlineExceeded:
                    disarm()
        if time.monotonic() > self.deadline:
            raise DeadlineExceeded
        return result

    def _arm_signal(self) -> Callable[[], None]:
        def interrupt(*_: object) -> None:
            if self.armed:
                raise DeadlineExceeded

        outer_handler = _set_handler(signal.SIGALRM, interrupt)
        outer_delay, outer_interval = signal.setitimer(signal.ITIMER_REAL, self.seconds, _REPEAT_SECONDS)

        def disarm() -> None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _set_handler(signal.SIGALRM, int(signal.SIG_DFL) if outer_handler is None else outer_handler)
            if outer_delay:
                spent = time.monotonic() - (self.deadline - self.seconds)
                signal.setitimer(signal.ITIMER_REAL, max(outer_delay - spent, 0.001), outer_interval)

        return disarm

    def _arm_watchdog(self) -> Callable[[], None]:
        """Off the main thread there are no signals. This stops Python code, but not a blocked system call."""
        thread = ctypes.c_ulong(threading.get_ident())
        outer = _Watchdog.watched
        _Watchdog.watch(self, thread)

        def disarm() -> None:
            with _Watchdog.lock:
                _Watchdog.watched = outer
            if time.monotonic() > self.deadline:
                # One may still be on its way. Withdrawing it would leave CPython 3.11 checking for it for ever.
                with suppress(DeadlineExceeded):
                    _interrupt(thread)
                    time.sleep(0)

        return disarm


class _Watchdog:
    lock = threading.Lock()
    watched: tuple[Guard, ctypes.c_ulong] | None = None
    _thread: threading.Thread | None = None

    @classmethod
    def watch(cls, guard: Guard, thread: ctypes.c_ulong) -> None:
        cls.watched = guard, thread
        if cls._thread is None or not cls._thread.is_alive():
            cls._thread = threading.Thread(target=cls._patrol, name="mcp-evalenv deadlines", daemon=True)
            cls._thread.start()

    @classmethod
    def _patrol(cls) -> None:
        while True:
            time.sleep(_REPEAT_SECONDS)
            with cls.lock:
                if (watched := cls.watched) and watched[0].armed and time.monotonic() > watched[0].deadline:
                    _interrupt(watched[1])


def _interrupt(thread: ctypes.c_ulong) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(DeadlineExceeded))


def has_signals() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def check_deadline() -> bool:
    """SQLite's progress handler."""
    if Guard.current and time.monotonic() > Guard.current.deadline:
        raise DeadlineExceeded
    return False


@contextmanager
def seeded_randomness(seed: str) -> Iterator[None]:
    """Seeded randomness with no deadline, for loading rows, which takes as long as there are rows."""
    with ENGINE_LOCK:
        outer, Guard.current = Guard.current, Guard(math.inf, lambda: seed)
        try:
            yield
        finally:
            Guard.current = outer


def current_random() -> Random:
    return Guard.current.random if Guard.current else Random(0)


if hasattr(os, "register_at_fork"):
    # A child would otherwise inherit a lock that a thread which it does not have will never release.
    for _lock in (_Watchdog.lock, ENGINE_LOCK):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
