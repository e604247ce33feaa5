"""Whether a run may pass CI."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evalenv_audit.report import Verdict
from mcp_evalenv.results.figures import grouped
from mcp_evalenv.results.records import Result


class Standing(NamedTuple):
    """Counts an experiment's trials, or with early exit its cases."""

    passed: int
    failed: int
    faults: int
    planned: int

    @property
    def scored(self) -> int:
        return self.passed + self.failed + self.faults

    def verdict(self, min_pass_rate: float | None = None) -> Verdict:
        if min_pass_rate is None:
            return "failed" if self.failed else "passed" if 0 < self.passed == self.planned else "errored"
        if self.scored and self.passed / self.scored < min_pass_rate:
            return "failed"
        return "passed" if self.planned and self.passed / self.planned >= min_pass_rate else "errored"


def standing_of(results: Sequence[Result], cases: int, runs: int, *, early_exit: bool) -> Standing:
    if early_exit:
        by_case = grouped(results, lambda result: result.case).values()
        seen = Counter(_best({_kind(result) for result in trials}) for trials in by_case)
    else:
        seen = Counter(map(_kind, results))
    return Standing(seen["passed"], seen["failed"], seen["fault"], cases if early_exit else cases * runs)


def worst_of(verdicts: Collection[Verdict]) -> Verdict:
    return "failed" if "failed" in verdicts else "errored" if "errored" in verdicts or not verdicts else "passed"


def _kind(result: Result) -> str:
    return "fault" if result.fault else result.verdict


def _best(kinds: set[str]) -> str:
    return next((kind for kind in ("passed", "failed", "fault") if kind in kinds), "unscored")
