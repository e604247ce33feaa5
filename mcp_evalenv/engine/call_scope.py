"""What surrounds an author's code while it runs: a deadline and seeded randomness."""

import math
import signal
import threading
import time
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from random import Random
from typing import TypeVar

from evalenv_common.deadlines import Deadline, DeadlineExceeded, current_deadline

T = TypeVar("T")

_REPEAT_SECONDS = 0.05
# `signal.signal` is this with a conversion to enums, which costs more than the system call.
_set_handler = import_module("_signal").signal


class CallScope(Deadline):
    """A deadline with the random numbers and the time of the work that it bounds. SQL finds it through the thread."""

    def __init__(
        self, seconds: float, seed: Callable[[], str] = str, cancelled: threading.Event | None = None, waited: int = 0
    ) -> None:
        super().__init__(seconds, cancelled)
        self.waited = waited
        """The seconds that the attempt's clock has moved."""
        self.clock_was_read = False
        self._seed = seed
        self._armed = False

    @cached_property
    def random(self) -> Random:
        return Random(self._seed())

    def beside(self, seconds: float) -> "CallScope":
        """A deadline of its own for work that must not count against this one, and is cancelled with it."""
        return CallScope(seconds, cancelled=self.cancelled, waited=self.waited)

    def run_python(self, work: Callable[[], T]) -> T:
        """Like `run`, for code that may sleep or block. On the main thread a signal interrupts it."""
        if not has_signals():
            return self.run(work, time.monotonic)

        def interrupt(*_: object) -> None:
            if self._armed:
                raise DeadlineExceeded

        def armed() -> T:
            try:
                self._armed = True
                return work()
            finally:
                self._armed = False

        began = time.monotonic()
        outer_handler = _set_handler(signal.SIGALRM, interrupt)
        outer_delay, outer_interval = signal.setitimer(signal.ITIMER_REAL, self.seconds, _REPEAT_SECONDS)
        try:
            return self.run(armed, time.monotonic)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _set_handler(signal.SIGALRM, int(signal.SIG_DFL) if outer_handler is None else outer_handler)
            if outer_delay:
                left = outer_delay - (time.monotonic() - began)
                signal.setitimer(signal.ITIMER_REAL, max(left, 0.001), outer_interval)


def has_signals() -> bool:
    return hasattr(signal, "setitimer") and threading.get_ident() == threading.main_thread().ident


def seeded_randomness(seed: str) -> CallScope:
    """A context with no deadline, for loading rows, which takes as long as there are rows."""
    return CallScope(math.inf, lambda: seed)


def current_random() -> Random:
    scope = current_deadline()
    return scope.random if isinstance(scope, CallScope) else Random(0)


def current_wait() -> int:
    scope = current_deadline()
    if not isinstance(scope, CallScope):
        return 0
    scope.clock_was_read = True
    return scope.waited
