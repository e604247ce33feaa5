"""Airline episodes a second from one process and from two, which is what sizes a machine."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.airline import Airline
from benchmarks.figures import ROUNDS, Figure, Rounds, timed

_PASSES = 3


def _play(airline: Airline, home: Path | None) -> None:
    for _ in range(_PASSES):
        airline.play_all(home)


def figures(scratch: Path) -> Iterator[Figure]:
    airline, rounds_each = Airline(scratch), ROUNDS
    homes: dict[str, list[Path | None]] = {
        "one process, in memory": [None],
        "one process, stored": [scratch / "alone"],
        "two processes, one home": [scratch / "both"] * 2,
        "two processes, a home each": [scratch / "first", scratch / "second"],
    }
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ways = {
            name: timed(lambda own=own: list(pool.map(_play, [airline] * len(own), own))) for name, own in homes.items()
        }
        rounds = Rounds(ways, rounds_each)
    scaling = 2 * rounds.ratio("one process, stored", "two processes, one home")
    yield Figure("Two processes on one home, against one", scaling, "x", "", at_least=1.85)
    episodes = _PASSES * len(airline.runs)
    for name, own in homes.items():
        yield Figure(f"Airline episodes: {name}", episodes * len(own) / rounds.median(name), " a second", "")
    stored = (scratch / "alone" / "store.db").stat().st_size / (episodes * (rounds_each + 1))
    yield Figure("Disk for each stored airline episode", stored / 1000, " KB", "")
