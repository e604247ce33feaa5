"""Keeps an event loop from waiting for one attempt, which would make all the others wait."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from evalenv_common.deadlines import WouldBlock, before_waiting, quickly

T = TypeVar("T")

_QUICK_SECONDS = 0.025


async def without_blocking(work: Callable[[], T]) -> T:
    """Do the work here if it is quick, as most is, and else start it again on a thread of its own.

    The work must bear being started twice, as a call does. Once on the thread it runs to its end, even if this is
    cancelled.
    """
    try:
        return quickly(work, _QUICK_SECONDS)
    except WouldBlock:
        pass
    return await on_a_thread(work)


async def on_a_thread(work: Callable[[], T]) -> T:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    # No pool: attempts would wait for its threads, and so would the end of the process.
    threading.Thread(target=run, name="mcp-evalenv attempt", daemon=True).start()
    return await asyncio.wrap_future(future)


class AttemptLock:
    """Gives an attempt to one thread at a time. Take locks in this order: an attempt's, `HOME_LOCK`, `ENGINE_LOCK`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.cancelled = threading.Event()
        """While it is set, the attempt's calls are out of time."""

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            before_waiting()
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Take it, and cut off a call that has not ended after this long."""
        if not self._lock.acquire(blocking=False):
            before_waiting()
            if not self._lock.acquire(timeout=seconds):
                self.cancelled.set()
                self._lock.acquire()
                self.cancelled.clear()
        try:
            yield
        finally:
            self._lock.release()
