"""Helpers for asynchronous work: exception groups, pauses between retries, and cancellation."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def first_error(error: BaseException, prefer: tuple[type[BaseException], ...] = ()) -> BaseException:
    """Unwrap exception groups: the first error of a preferred type, or else the first of all."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(prefer) or error).exceptions[0]
    return error


def backoff(retries: int, first: float, longest: float, asked: float | None = None) -> float:
    """The seconds to wait after so many retries. They double each time, unless the server `asked` for a pause."""
    return min(first * 2.0**retries if asked is None else asked, longest)


async def until_one_ends(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def unless_stopped(work: Coroutine[Any, Any, None], stop: asyncio.Event) -> None:
    """Await the work, or cancel it once `stop` is set."""
    working, stopped = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await until_one_ends(working, stopped)
    finally:
        await cancel_and_wait(working, stopped)
    if not working.cancelled():
        working.result()


async def cancel_and_wait(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    await despite_cancellation(asyncio.gather(*tasks, return_exceptions=True))


async def despite_cancellation(work: Awaitable[T]) -> T:
    """Await the work, and let a cancellation take effect only once it is done."""
    task, cancelled = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from None if task.cancelled() else task.exception()
    return task.result()
