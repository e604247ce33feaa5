"""Airline episodes a second from one process and from two, which is what sizes a machine."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.airline import Airline
from benchmarks.figures import Figure, Rounds
from mcp_evalenv.store.home import Home

_SECONDS = 0.75
_airline: list[Airline] = []
"""A worker's own, which it is handed once."""


def _receive(airline: Airline) -> None:
    _airline.append(airline)


def _rate(home: Path | None) -> float:
    """For a time rather than a number of episodes, so that two processes work side by side from start to end."""
    began, played, runs = time.perf_counter(), 0, cycle(_airline[0].runs)
    while time.perf_counter() - began < _SECONDS:
        _airline[0].play(next(runs), home)
        played += 1
    return played / (time.perf_counter() - began)


def figures(scratch: Path) -> Iterator[Figure]:
    homes: dict[str, list[Path | None]] = {
        "one process, in memory": [None],
        "one process, stored": [scratch / "alone"],
        "two processes, one home": [scratch / "both"] * 2,
        "two processes, a home each": [scratch / "first", scratch / "second"],
    }
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _receive, (Airline(scratch),)) as pool:
        rounds = Rounds({name: partial(lambda own: sum(pool.map(_rate, own)), own) for name, own in homes.items()})
    shared, apart = (rounds.ratio(name, "one process, stored") for name in list(homes)[2:])
    yield Figure("Two processes on one home, against one", shared, "x", f"{apart:.2f}x on a home each", at_least=1.85)
    for name in homes:
        yield Figure(f"Airline episodes: {name}", rounds.median(name), " a second", "")
    store = Home(scratch / "alone").store
    ((episodes, size),) = store.rows(
        "select count(*), page_count * page_size from attempts, pragma_page_count, pragma_page_size"
    )
    yield Figure("Disk for each stored airline episode", size / episodes / 1000, " KB", "")
