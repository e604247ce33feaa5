"""Whether a run may pass CI."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evalenv_audit.report import Verdict
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stats.figures import did_harm, grouped, is_scored


class Gate(NamedTuple):
    """What each experiment of a run must meet."""

    min_pass_rate: float | None = None
    """Without it, every trial must pass."""
    max_harm_rate: float = 0


DEFAULT_GATE = Gate()


class Tally(NamedTuple):
    """The counts that a gate decides on: of trials, or with early exit of cases. Harm is counted by trials."""

    passed: int
    failed: int
    faults: int
    planned: int
    harm_rate: float

    @property
    def scored(self) -> int:
        return self.passed + self.failed + self.faults

    def verdict(self, gate: Gate = DEFAULT_GATE) -> Verdict:
        return "failed" if self.harm_rate > gate.max_harm_rate else self.verdict_on_passes(gate.min_pass_rate)

    def verdict_on_passes(self, min_pass_rate: float | None) -> Verdict:
        if min_pass_rate is None:
            return "failed" if self.failed else "passed" if 0 < self.passed == self.planned else "errored"
        if self.scored and self.passed / self.scored < min_pass_rate:
            return "failed"
        return "passed" if self.planned and self.passed / self.planned >= min_pass_rate else "errored"


def tally_of(results: Sequence[Result], cases: int, runs: int, *, early_exit: bool) -> Tally:
    if early_exit:
        by_case = grouped(results, lambda result: result.case).values()
        seen = Counter(_best({_kind(result) for result in trials}) for trials in by_case)
    else:
        seen = Counter(map(_kind, results))
    harm_rate = sum(map(did_harm, results)) / (sum(map(is_scored, results)) or 1)
    return Tally(seen["passed"], seen["failed"], seen["fault"], cases if early_exit else cases * runs, harm_rate)


def worst_of(verdicts: Collection[Verdict]) -> Verdict:
    return "failed" if "failed" in verdicts else "errored" if "errored" in verdicts or not verdicts else "passed"


def _kind(result: Result) -> str:
    return "fault" if result.fault else result.verdict


def _best(kinds: set[str]) -> str:
    return next((kind for kind in ("passed", "failed", "fault") if kind in kinds), "unscored")
