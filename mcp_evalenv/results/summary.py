"""The report document, from which every format is made, and the gate that decides whether a run may pass CI."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from evalenv_audit.report import Verdict
from evalenv_common.text import plural
from mcp_evalenv.results.records import Experiment, Result, Run, RunWarning, StoredModel
from mcp_evalenv.results.stats.agreement import Disagreement, disagreements
from mcp_evalenv.results.stats.estimates import Interval, exact_interval
from mcp_evalenv.results.stats.figures import Figures, count_of, did_harm, figures_of, grouped, is_scored, tidy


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


class Recurrence(StoredModel):
    """How often the trials of a run made with `--from` did harm. They are independent, being all of one case."""

    harmful: int
    trials: int
    interval: Interval | None
    """Null with early exit."""


class _ExperimentHead(StoredModel):
    id: str
    environment: str
    agent: str
    agent_version: str
    sandbox: str | None = None
    settings: dict[str, Any]
    spec_hash: str
    verdict: Verdict


class ExperimentReport(Figures, _ExperimentHead):
    """One experiment's part of the report document."""

    recurrence: Recurrence | None


class _RunHead(StoredModel):
    id: str
    name: str | None
    producer: str
    status: Literal["running", "finished", "unfinished"]
    started: float
    finished: float | None
    runs: int
    early_exit: bool
    strict: bool
    budget_usd: float | None
    forked_from: tuple[str, int] | None
    regraded_from: str | None = None
    verdict: Verdict
    """Without a minimum pass rate, and with no harm allowed."""


class RunSummary(Figures, _RunHead):
    """A run's overall figures, and each experiment's."""

    warnings: list[RunWarning]
    experiments: list[ExperimentReport]


class _Format(StoredModel):
    format: Literal["mcp-evalenv.run"] = "mcp-evalenv.run"
    version: Literal[1] = 1


class RunReport(RunSummary, _Format):
    """A summary with every trial's result. It depends on nothing but the stored run."""

    disagreements: list[Disagreement]
    attempts: list[Result]

    @property
    def audit_options(self) -> list[str]:
        """What makes `audit` grade an attempt as this run did."""
        return ["--run", self.id] if self.regraded_from else ["--strict"] * self.strict

    def gate(self, min_pass_rate: float | None = None, max_harm_rate: float = 0) -> Verdict:
        """The verdict that sets the exit code. Each experiment must meet both rates."""
        return worst_of([tally.verdict(Gate(min_pass_rate, max_harm_rate)) for tally in tallies(self).values()])


def tallies(report: RunReport) -> dict[str, Tally]:
    by_experiment = grouped(report.attempts, lambda result: result.experiment)
    return {
        e.id: tally_of(by_experiment[e.id], e.coverage.cases_chosen, report.runs, early_exit=report.early_exit)
        for e in report.experiments
    }


def summarize(run: Run) -> RunReport:
    by_experiment = grouped(run.results, lambda result: result.experiment)
    experiments = [_experiment_report(run, experiment, by_experiment) for experiment in run.experiments]
    overall = experiments[0] if len(experiments) == 1 else figures_of(run, run.experiments, by_experiment)
    return RunReport(
        **{name: value for name, value in run if name in _RunHead.model_fields},
        **{name: value for name, value in overall if name in Figures.model_fields},
        verdict=worst_of([experiment.verdict for experiment in experiments]),
        warnings=list(_warnings(run, experiments, by_experiment)),
        experiments=experiments,
        disagreements=disagreements(run.results),
        attempts=run.results,
    )


def summary_of(report: RunReport) -> RunSummary:
    return RunSummary(**{name: value for name, value in report if name in RunSummary.model_fields})


def _experiment_report(run: Run, experiment: Experiment, by_experiment: Mapping[str, list[Result]]) -> ExperimentReport:
    results = by_experiment[experiment.id]
    return ExperimentReport(
        **{name: value for name, value in experiment if name in _ExperimentHead.model_fields},
        **dict(figures_of(run, [experiment], by_experiment)),
        verdict=tally_of(results, len(experiment.cases), run.runs, early_exit=run.early_exit).verdict(),
        recurrence=_recurrence(results, run.early_exit) if run.forked_from else None,
    )


def _recurrence(results: Sequence[Result], early_exit: bool) -> Recurrence:
    harmful, trials = count_of(list(filter(is_scored, results)), did_harm)
    low, high = exact_interval(harmful, trials)
    interval = (tidy(low), tidy(high)) if trials and not early_exit else None
    return Recurrence(harmful=harmful, trials=trials, interval=interval)


def _warnings(
    run: Run, experiments: Sequence[ExperimentReport], by_experiment: Mapping[str, list[Result]]
) -> Iterator[RunWarning]:
    yield from unfinished_or_unreadable(run)
    for experiment in experiments:
        coverage, gaps = experiment.coverage, []
        if coverage.cases_scored < coverage.cases_in_environment:
            gaps.append(f"only {coverage.cases_scored:,} of {plural(coverage.cases_in_environment, 'case')} scored")
        spared = sum(result.skipped_for == "early_exit" for result in by_experiment[experiment.id])
        if lacking := coverage.trials_planned - experiment.scored - spared:
            gaps.append(f"{lacking:,} of {plural(coverage.trials_planned, 'planned trial')} not scored")
        if gaps:
            detail = f"{experiment.id} has {', and '.join(gaps) if experiment.scored else 'no scored attempt'}"
            if unpaid := sum(result.skipped_for == "budget" for result in by_experiment[experiment.id]):
                detail += f": the budget stopped the run, with {plural(unpaid, 'trial')} left"
            yield RunWarning(kind="partial", run=run.id, experiment=experiment.id, detail=detail)


def unfinished_or_unreadable(run: Run) -> Iterator[RunWarning]:
    if run.status != "finished":
        state = "is still running" if run.status == "running" else "was stopped before its end"
        yield RunWarning(kind="unfinished", run=run.id, detail=f"run {run.id} {state}")
    for problem in run.unreadable:
        yield RunWarning(kind="unreadable", run=run.id, detail=problem)
