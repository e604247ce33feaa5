"""Decides whether one more attempt can be afforded, counting those in flight."""

from collections import Counter, defaultdict
from typing import Literal

from mcp_evalenv.results.records import Result

_ROUNDING = 1e-9


def cost_in_all(result: Result) -> float:
    """What is known to have gone on a trial: the agent, its retries, the simulated user and the judge."""
    judge = result.judgment.cost_usd if result.judgment else None
    return (result.cost_usd or 0) + result.overhead_usd + (judge or 0)


class Budget:
    """A run's spending limit, which decides whether one more attempt may start.

    An attempt is expected to cost what its experiment's have on average. Carried results were paid for before.
    """

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.spent = 0.0
        self._in_flight: Counter[str] = Counter()
        self._finished: Counter[str] = Counter()
        self._spent_on: dict[str, float] = defaultdict(float)

    def decide(self, experiment: str) -> Literal["start", "wait", "skip"]:
        if self.limit is None:
            return "start"
        if self.spent >= self.limit - _ROUNDING:
            return "skip"
        # Until an experiment has shown what it costs, it runs one attempt at a time.
        if any(count and not self._finished[name] for name, count in self._in_flight.items()):
            return "wait"
        committed = self.spent + sum(count * self._expected(name) for name, count in self._in_flight.items())
        if committed + self._expected(experiment) <= self.limit + _ROUNDING and committed < self.limit - _ROUNDING:
            return "start"
        return "wait" if self._in_flight.total() else "skip"

    def started(self, experiment: str) -> None:
        self._in_flight[experiment] += 1

    def finished(self, result: Result) -> None:
        self.paid(result.experiment, cost_in_all(result), errored=result.verdict == "errored")

    def paid(self, experiment: str, cost: float, *, errored: bool) -> None:
        self.spent += cost
        self._in_flight[experiment] -= 1
        # One that broke before it spent anything says nothing of what the others will cost.
        if cost or not errored:
            self._finished[experiment] += 1
            self._spent_on[experiment] += cost

    def _expected(self, experiment: str) -> float:
        return self._spent_on[experiment] / (self._finished[experiment] or 1)
