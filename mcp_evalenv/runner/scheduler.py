"""Decides which trial starts next, within the limits on concurrency and money."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Literal

from mcp_evalenv.results.records import Result
from mcp_evalenv.runner.budget import Budget
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial


class Scheduler:
    """Decides which trial starts next.

    Experiments take turns, and each has its trials in the order given, so that a run cut short is cut evenly.
    """

    def __init__(
        self, concurrency: int, budget: Budget, *, early_exit: bool, on_result: Callable[[Result], None]
    ) -> None:
        self._concurrency, self._budget, self._early_exit, self._on_result = concurrency, budget, early_exit, on_result
        self._queues: deque[tuple[PlannedExperiment, deque[PlannedTrial]]] = deque()
        self._running: dict[asyncio.Task[Result], PlannedTrial] = {}
        self._busy: Counter[Hashable] = Counter()
        self._passed: set[tuple[str, str]] = set()
        self._later_trials: dict[tuple[str, str], deque[PlannedTrial]] = {}
        """With early exit, a case's trials wait here for the one before."""

    def note_carried(self, result: Result) -> None:
        if result.verdict == "passed":
            self._passed.add((result.experiment, result.case))

    async def run(
        self, planned_trials: Iterable[PlannedTrial], play: Callable[[PlannedTrial], Awaitable[Result]]
    ) -> None:
        self._queue(planned_trials)
        try:
            while True:
                while len(self._running) < self._concurrency and (planned := self._next()):
                    self._busy[planned.experiment.ready_agent.lane] += 1
                    self._budget.started(planned.experiment.record.id)
                    self._running[asyncio.ensure_future(play(planned))] = planned
                if not self._running:
                    return
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in self._running if task.done()]:
                    self._settle(self._running.pop(task), task.result())
        finally:
            await self._stop()

    def _queue(self, planned_trials: Iterable[PlannedTrial]) -> None:
        queues: dict[PlannedExperiment, deque[PlannedTrial]] = {}
        for planned in planned_trials:
            if self._early_exit and _case(planned) in self._later_trials:
                self._later_trials[_case(planned)].append(planned)
            else:
                self._later_trials.setdefault(_case(planned), deque())
                queues.setdefault(planned.experiment, deque()).append(planned)
        self._queues.extend(queues.items())

    def _next(self) -> PlannedTrial | None:
        for _ in range(len(self._queues)):
            experiment, queue = self._queues[0]
            self._queues.rotate(-1)
            agent = experiment.ready_agent
            while queue and self._busy[agent.lane] < (agent.settings.concurrency or self._concurrency):
                if self._early_exit and _case(queue[0]) in self._passed:
                    self._skip(queue.popleft(), "early_exit")
                elif (decision := self._budget.decide(experiment.record.id)) == "skip":
                    self._skip(queue.popleft(), "budget")
                elif decision == "start":
                    return queue.popleft()
                else:
                    break
        return None

    def _settle(self, planned: PlannedTrial, result: Result) -> None:
        self._busy[planned.experiment.ready_agent.lane] -= 1
        self._budget.finished(result)
        self.note_carried(result)
        self._on_result(result)
        if later := self._later_trials[_case(planned)]:
            queue = next(queue for experiment, queue in self._queues if experiment is planned.experiment)
            queue.append(later.popleft())

    def _skip(self, planned: PlannedTrial, reason: Literal["budget", "early_exit"]) -> None:
        for skipped in (planned, *self._later_trials[_case(planned)]):
            experiment, case, trial = skipped.key
            result = Result(experiment=experiment, case=case, trial=trial, verdict="skipped", skipped_for=reason)
            self._on_result(result)

    async def _stop(self) -> None:
        """What finishes meanwhile is kept."""
        for task in self._running:
            task.cancel()
        for outcome in await asyncio.gather(*self._running, return_exceptions=True):
            if isinstance(outcome, Result):
                self._on_result(outcome)


def _case(planned: PlannedTrial) -> tuple[str, str]:
    return planned.experiment.record.id, planned.case
