"""What the benchmarks share: rounds that take turns, and the figure that comes of them."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

DESK = Path(__file__).parent / "desk"
# Many short rounds, as a shared machine changes its speed from one second to the next.
ROUNDS = 21


class Unavailable(Exception):
    """A benchmark lacks what it needs. The message says how to get that."""


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float
    unit: str
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    @property
    def target(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{words} {bound:g}{self.unit}" for words, bound in bounds.items() if bound is not None)


def measure(name: str) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-bench-") as scratch:
        return list(import_module(f"benchmarks.{name}").figures(Path(scratch)))


def timed(work: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """A contender that gives the wall-clock seconds for one piece of work."""

    def contender() -> float:
        gc.collect()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - began) / repeats

    return contender


class Rounds:
    """Each contender runs once to warm up, and then all take turns, so that a slow spell hits them alike."""

    def __init__(self, contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> None:
        for contender in contenders.values():
            contender()
        self._rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds)]

    def median(self, name: str) -> float:
        return statistics.median(taken[name] for taken in self._rounds)

    def ratio(self, over: str, under: str) -> float:
        """The median of the rounds' own ratios."""
        return statistics.median(taken[over] / taken[under] for taken in self._rounds)
