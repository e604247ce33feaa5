"""Judges a run's results in the driver, whichever executor made them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from evalenv_common.tasks import first_error
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.results.judgments import as_audited, brief_of, with_judgment
from mcp_evalenv.results.records import Result
from mcp_evalenv.runner.budget import Budget
from mcp_evalenv.runner.judging.judges import Judges
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.regrader import Regrader

T = TypeVar("T")
Source = Literal["paid", "cached", "unaffordable"]

UNKNOWN_COST = "warning: the judge's cost is unknown, so the budget cannot count it."
# No experiment has this id, as it lacks a slash.
_JUDGE = "judge"


class TrialToJudge(NamedTuple):
    """A result that waits for its judgment, with its case."""

    result: Result
    case: Case
    """As the run has it. A carried attempt may have pinned an older rubric."""
    regrader: Regrader | None = None


class RunJudging:
    """Judges the results of a run as they come in."""

    def __init__(
        self, run: str, strict: bool, judges: Judges, manager: AttemptManager, notice: Callable[[str], None]
    ) -> None:
        self._run, self._strict, self._judges, self._manager, self._notice = run, strict, judges, manager, notice

    def wants(self, trial: TrialToJudge) -> bool:
        """No judge can score what the audit could not, so none is paid to try."""
        return as_audited(trial.result).verdict in ("passed", "failed") and self._judges.hears(trial.case)

    async def judged(
        self, trial: TrialToJudge, judge_budget: "JudgeBudget | None" = None, *, force: bool = False
    ) -> tuple[Result, Source]:
        result, case, regrader = trial
        with self._manager.open(result.id or "") as attempt:
            judge_evidence = judge_evidence_of(attempt, strict=self._strict, regrader=regrader)
        judgment = None if force else self._judges.reuse(judge_evidence, case)
        source: Source = "cached" if judgment else "paid"
        if judgment is None:
            if judge_budget and not await judge_budget.take():
                return result, "unaffordable"
            judgment = await self._judges.judge_and_store(judge_evidence, case)
            if judge_budget:
                judge_budget.pay(judgment.cost_usd, errored=judgment.status == "errored")
            for warning in judgment.warnings:
                self._notice(f"warning: {warning}")
        return with_judgment(result, case.rubric, brief_of(judgment), self._run), source

    async def judge_all(
        self,
        trials: Sequence[TrialToJudge],
        concurrency: int,
        budget: Budget,
        keep: Callable[[Result, Source], None],
        *,
        force: bool = False,
    ) -> Counter[Source]:
        judge_budget, sources = JudgeBudget(budget), Counter[Source]()

        async def judge_one(trial: TrialToJudge) -> None:
            result, source = await self.judged(trial, judge_budget, force=force)
            sources[source] += 1
            keep(result, source)

        await each_of(trials, judge_one, concurrency)
        if judge_budget.has_unknown_costs and budget.limit is not None:
            self._notice(UNKNOWN_COST)
        return sources


class JudgeBudget:
    """Lets judgments start as a budget allows."""

    def __init__(self, budget: Budget) -> None:
        self.has_unknown_costs = False
        self._budget = budget
        self._paid = asyncio.Event()

    async def take(self) -> bool:
        while (decision := self._budget.decide(_JUDGE)) == "wait":
            self._paid.clear()
            await self._paid.wait()
        if decision == "start":
            self._budget.started(_JUDGE)
        return decision == "start"

    def pay(self, cost: float | None, *, errored: bool) -> None:
        self.has_unknown_costs |= cost is None and not errored
        self._budget.paid(_JUDGE, cost or 0, errored=errored)
        self._paid.set()


async def each_of(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    waiting = list(items)[::-1]

    async def worker() -> None:
        while waiting:
            await work(waiting.pop())
            # Cached work never waits, and would keep a signal from being heard.
            await asyncio.sleep(0)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(concurrency, len(waiting))):
                tasks.create_task(worker())
    except ExceptionGroup as group:
        raise first_error(group) from None
