"""Reads a home's runs, for the Python API and for `runs`, and finds which of them are stale."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evalenv_common.text import listing
from evalenv_judge.judgment import Judgment, Transcript
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.results.comparison import Comparison, Side, agents_of, compare, side_of
from mcp_evalenv.results.judgments import StoredJudgment, read_judgments, read_transcript
from mcp_evalenv.results.records import AgentTrace, Experiment, Run, RunPlan, RunWarning, StoredModel
from mcp_evalenv.results.stored_runs import read_plans, read_run, read_trace
from mcp_evalenv.results.summary import ExperimentReport, RunReport, RunSummary, summarize, summary_of
from mcp_evalenv.store.home import Home


class ExperimentRun(ExperimentReport):
    """An experiment's figures in one run."""

    run: str
    started: float
    warnings: list[RunWarning]


class ExperimentHistory(StoredModel):
    """One experiment over time."""

    id: str
    runs: list[ExperimentRun]
    """Newest first."""

    @property
    def latest(self) -> ExperimentRun:
        return self.runs[0]


class Listing(NamedTuple):
    """A home's runs, and those that were left out as unreadable or older."""

    runs: list[RunSummary]
    unreadable: list[str]
    older: int
    """How many runs are past the limit."""


class Results:
    """A home's stored runs, for reading from Python.

    Made by `read_results`. Its attributes are read once, on first use.
    """

    def __init__(self, home: Home) -> None:
        self._home = home

    @property
    def runs(self) -> list[RunSummary]:
        """Newest first."""
        return self._everything.runs

    @property
    def unreadable(self) -> list[str]:
        """Each stored run or result that is left out of the figures, and why."""
        return self._everything.unreadable

    @cached_property
    def experiments(self) -> dict[str, ExperimentHistory]:
        runs = defaultdict(list)
        for run in self.runs:
            for e in run.experiments:
                warnings = [warning for warning in run.warnings if warning.experiment in (None, e.id)]
                runs[e.id].append(ExperimentRun(**dict(e), run=run.id, started=run.started, warnings=warnings))
        return {name: ExperimentHistory(id=name, runs=runs[name]) for name in sorted(runs)}

    @property
    def warnings(self) -> list[RunWarning]:
        """Those on each experiment's latest run."""
        found = (warning for history in self.experiments.values() for warning in history.latest.warnings)
        return list({(warning.run, warning.detail): warning for warning in found}.values())

    def run(self, reference: str = "latest") -> Run:
        """By its id, a unique prefix of it, or `latest`."""
        return read_run(self._home, self._home.runs.find(reference))

    def report(self, reference: str = "latest") -> RunReport:
        """The document that `report --json` prints."""
        return summarize(self.run(reference))

    def summary(self, reference: str = "latest") -> RunSummary:
        """The report without its attempts, and with warnings of staleness."""
        return _summary(self.run(reference), Staleness(self._home))

    def compare(self, before: str, after: str | None = None) -> Comparison:
        """Each is `RUN` or `RUN:AGENT`. A run alone compares its two agents."""
        if after is not None:
            return compare(self._side(before), self._side(after))
        side = self._side(before)
        if len(agents := agents_of(side.run)) != 2 or side.experiments != side.run.experiments:
            raise EvalEnvError(
                f"compare needs two runs, or one run of two agents; run {side.run.id} has {listing(agents)}\n"
                "  Give both sides, each as RUN or RUN:AGENT."
            )
        return compare(side_of(side.run, agents[0]), side_of(side.run, agents[1]))

    def trace(self, attempt: str) -> AgentTrace | None:
        """How the agent worked. None for an attempt that no adapter drove."""
        return read_trace(self._home, self._home.attempts.find(attempt).id)

    def judgment(self, attempt: str) -> Judgment | None:
        """The latest that was made of an attempt."""
        stored = self._latest_judgment(attempt)
        return stored.judgment if stored else None

    def judge_transcript(self, attempt: str) -> Transcript | None:
        """How the judge came to the latest judgment."""
        stored = self._latest_judgment(attempt)
        return read_transcript(self._home, stored) if stored else None

    def __repr__(self) -> str:
        return f"<Results in {self._home.path}>"

    @cached_property
    def _everything(self) -> Listing:
        return list_runs(self._home)

    def _latest_judgment(self, attempt: str) -> StoredJudgment | None:
        return next(read_judgments(self._home, self._home.attempts.find(attempt).id), None)

    def _side(self, name: str) -> Side:
        reference, colon, agent = name.partition(":")
        return side_of(self.run(reference), agent if colon else None)


def read_results(home: str | os.PathLike[str] | None = None) -> Results:
    """The runs in a home. Reading runs no handler, and makes no home where there is none."""
    return Results(Home(home))


def list_runs(home: Home, limit: int | None = None) -> Listing:
    rows, staleness = home.runs.newest(), Staleness(home)
    runs, unreadable = [], []
    for row in rows[:limit]:
        try:
            run = read_run(home, row)
        except StoreError as error:
            unreadable.append(str(error))
        else:
            runs.append(_summary(run, staleness))
            unreadable += run.unreadable
    return Listing(runs, unreadable, len(rows) - len(rows[:limit]))


class _Spec(NamedTuple):
    hash: str
    cases: list[str] | None


class Staleness:
    """Finds what has changed in an environment since a run was made.

    Specs are read and hashed, but never compiled, which runs handlers.
    """

    def __init__(self, home: Home, known_plans: Mapping[str, RunPlan] = {}) -> None:
        self._home = home
        self._specs: dict[str, _Spec | str] = {}
        self._newest: dict[str, tuple[str, Experiment]] = {}
        # A run made with --from uses its attempt's spec, however old that is.
        for run, plan in reversed(read_plans(home, known_plans).items()):
            if plan.forked_from is None:
                self._newest |= {experiment.environment: (run, experiment) for experiment in plan.experiments}

    def warnings(self, run: str, plan: RunPlan) -> Iterator[RunWarning]:
        for experiment in plan.experiments:
            spec = self._spec_at(experiment.source) if experiment.source else None
            if isinstance(spec, str):
                detail = f"cannot tell whether {experiment.id} is stale: {spec}"
                yield RunWarning(kind="unreadable", run=run, experiment=experiment.id, detail=detail)
            if change := self._change(experiment, spec if isinstance(spec, _Spec) else None):
                detail = f"{experiment.id} is stale: {change}"
                yield RunWarning(kind="stale", run=run, experiment=experiment.id, detail=detail)

    def _change(self, experiment: Experiment, spec: _Spec | None) -> str | None:
        if spec and spec.hash != experiment.spec_hash:
            return f"{experiment.source} or its files have changed{self._other_cases(experiment, spec.cases)}"
        if spec and (file := self._changed_in_backend(experiment)):
            return f"its backend's {file} has changed"
        run, newest = self._newest.get(experiment.environment, ("", experiment))
        changed_back = spec is not None and newest.source == experiment.source
        if newest.spec_hash == experiment.spec_hash or changed_back:
            return None
        return f"run {run} has another version of its spec{self._other_cases(experiment, self._cases_of(newest))}"

    def _other_cases(self, experiment: Experiment, now: Collection[str] | None) -> str:
        then = self._cases_of(experiment)
        if then is None or now is None:
            return ""
        differences = {"new cases": set(now) - set(then), "cases gone": set(then) - set(now)}
        return "".join(f"; {label}: {listing(sorted(cases))}" for label, cases in differences.items() if cases)

    def _changed_in_backend(self, experiment: Experiment) -> str | None:
        with suppress(StoreError):
            if backend := self._home.compile_cache.open(experiment.compiled).manifest.backend:
                return changed_file(backend)
        return None

    def _cases_of(self, experiment: Experiment) -> Collection[str] | None:
        with suppress(StoreError):
            return self._home.compile_cache.open(experiment.compiled).manifest.cases
        return None

    def _spec_at(self, source: str) -> _Spec | str:
        """Or why it cannot be had."""
        if source not in self._specs:
            self._specs[source] = _read_spec(source)
        return self._specs[source]


def _read_spec(source: str) -> _Spec | str:
    from mcp_evalenv.spec.loader import load_spec

    if not os.path.isfile(source):  # noqa: PTH113 - unlike Path's, this answers no where it may not look
        return f"{source} is gone"
    try:
        loaded = load_spec(Path(source))
        # Only compiling tells which cases a template or an injection gives.
        has_template = any((loaded.node / "cases" / case / "for_each").value for case in loaded.declared("cases"))
        cases = None if has_template or loaded.spec.injections else [str(case) for case in loaded.declared("cases")]
        return _Spec(loaded.folder.digest(), cases)
    except EvalEnvError:
        # It loaded when it ran, so it has changed.
        return _Spec("", None)


def _summary(run: Run, staleness: Staleness) -> RunSummary:
    report = summarize(run)
    report.warnings += staleness.warnings(run.id, run)
    return summary_of(report)
