"""Reads and writes stored runs, and goes between their results and the audits of their attempts."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from evalenv_audit.report import AuditReport, unexplained
from evalenv_common.llm.usage import Usage
from evalenv_common.text import printable
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.results.causes import cause_first, cause_line, counts, failed_checks
from mcp_evalenv.results.records import AgentTrace, Result, Retry, Review, Run, RunPlan
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.regrader import Regrader
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.reviews import ReviewRow, ReviewTable
from mcp_evalenv.store.runs import RunRow

RUN_STOPPED = "the run was stopped"
_LONGEST_CAUSE = 500


def read_plan(row: RunRow) -> RunPlan:
    try:
        return RunPlan.model_validate_json(row.body)
    except ValidationError as error:
        raise StoreError(f"run {row.id} cannot be read: {_first_cause(error)}") from None


def read_plans(home: Home, known: Mapping[str, RunPlan] = {}) -> dict[str, RunPlan]:
    """By run, newest first, of those that can be read. Those in `known` are not read again."""
    plans = {}
    for row in home.runs.newest():
        with suppress(StoreError):
            plans[row.id] = known.get(row.id) or read_plan(row)
    return plans


def read_run(home: Home, row: RunRow, *, stored_only: bool = False) -> Run:
    """A run that was killed also gets the results of the attempts that it had in flight, unless `stored_only`."""
    plan = read_plan(row)
    order = {key: n for n, key in enumerate((e.id, case) for e in plan.experiments for case in e.cases)}
    results, unreadable = [], []
    for experiment, case, trial, body in home.runs.results(row.number):
        try:
            result = Result.model_validate_json(body)
        except ValidationError as error:
            cause = _first_cause(error)
        else:
            in_place = (result.experiment, result.case, result.trial) == (experiment, case, trial)
            if in_place and (experiment, case) in order and 1 <= trial <= plan.runs:
                results.append(result)
                continue
            cause = "it is not of a trial that the run planned"
        unreadable.append(f"a result of run {row.id} cannot be read ({experiment}, {case}, trial {trial}): {cause}")
    run = Run(
        **dict(plan),
        id=row.id,
        status="finished" if row.finished is not None else "running" if row.is_running else "unfinished",
        started=row.created,
        finished=row.finished,
        results=results,
        unreadable=unreadable,
    )
    if run.status == "unfinished" and not (stored_only or unreadable):
        run.results += list(interrupted_results(home, run))
    reviews = ReviewTable(home.store).of_run(row.number)
    for result in run.results:
        if review := reviews.get(result.id or ""):
            result.review = _review(review)
    run.results.sort(key=lambda result: (order[result.experiment, result.case], result.trial))
    return run


def write_result(home: Home, run_number: int, result: Result) -> None:
    body = result.model_dump_json(exclude_defaults=True, exclude={"review"})
    home.runs.put_result(run_number, result.experiment, result.case, result.trial, result.id, body)


def read_review(home: Home, attempt: str) -> Review | None:
    row = ReviewTable(home.store).of(attempt)
    return _review(row) if row else None


def _review(row: ReviewRow) -> Review:
    return Review.model_validate(row._asdict())


def read_trace(home: Home, attempt: str) -> AgentTrace | None:
    body = home.runs.trace(attempt)
    try:
        return None if body is None else AgentTrace.model_validate_json(body)
    except ValidationError as error:
        raise StoreError(f"the trace of attempt {attempt} cannot be read: {_first_cause(error)}") from None


def _first_cause(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def result_of(report: AuditReport, experiment: str, trial: int) -> Result:
    """All that the audit alone tells."""
    made = unexplained(report)
    faults = [f"call {call.n} {call.tool} " for call in made.calls if call.outcome == "fault"]
    failed = cause_first(report, failed_checks(report)) if report.verdict == "failed" else []
    return Result(
        id=report.attempt,
        experiment=experiment,
        case=report.case,
        trial=trial,
        verdict=report.verdict,
        score=report.score,
        harm=report.harm,
        cut_off=report.cut_off,
        fault=(report.error or "").startswith(tuple(faults)),
        error=report.error,
        failed_checks=[check.id for check in failed],
        cause=printable(cause_line(report)[:_LONGEST_CAUSE]) if failed else None,
        calls=len(made.calls),
        turns=sum(message.role == "agent" for message in made.messages),
        injections=report.injections,
        goals_met=all(c.passed for c in made.checks if c.kind == "goal" and counts(report, c))
        if report.injections
        else None,
    )


def after_retries(result: Result, earlier: Sequence[Result]) -> Result:
    """With the errored attempts that came before it, and their cost."""
    retries = [Retry(id=attempt.id, error=attempt.error or "") for attempt in earlier]
    spent = sum((attempt.cost_usd or 0) + attempt.overhead_usd for attempt in earlier)
    return result.model_copy(update={"retries": retries, "overhead_usd": result.overhead_usd + spent})


def interrupted_results(home: Home, run: Run) -> Iterator[Result]:
    """Of the trials that have attempts in the home and no result, with the harm and the cost that are on record."""
    experiments = {(experiment.environment, experiment.agent): experiment for experiment in run.experiments}
    settled = {(result.experiment, result.case, result.trial) for result in run.results}
    names, parent = [environment for environment, _ in experiments], run.forked_from and run.forked_from[0]
    attempts: defaultdict[tuple[str, str, int], list[AttemptRow]] = defaultdict(list)
    for row, _ in reversed(home.attempts.page(names, {"run": run.id}, is_open=None, before=None, limit=-1)):
        labels = json.loads(row.labels)
        experiment, trial = experiments.get((row.environment, labels.get("agent"))), labels.get("trial")
        if experiment and row.parent == parent and row.case_id in experiment.cases and trial in range(1, run.runs + 1):
            attempts[experiment.id, row.case_id, trial].append(row)
    for (name, case, trial), rows in attempts.items():
        if (name, case, trial) not in settled:
            *earlier, last = (_interrupted(home, row, name, trial, strict=run.strict) for row in rows)
            yield after_retries(last, earlier)


def _interrupted(home: Home, row: AttemptRow, experiment: str, trial: int, *, strict: bool) -> Result:
    from mcp_evalenv.runtime.manager import AttemptManager

    result = Result(id=row.id, experiment=experiment, case=row.case_id, trial=trial, verdict="errored")
    try:
        with AttemptManager(home.path).open(row.id) as attempt:
            report = attempt.audit(strict=strict)
        trace = AgentTrace.model_validate_json(home.runs.trace(row.id) or "{}")
    except (EvalEnvError, ValueError) as error:
        return result.model_copy(update={"interrupted": True, "error": f"{RUN_STOPPED}, and {error}"})
    # Work that was left unfinished is not the agent's failure. Harm is.
    if report.harm or (not report.open and report.verdict != "passed"):
        result = result_of(report, experiment, trial)
    else:
        result.error, result.calls = RUN_STOPPED, len(report.calls)
    usage = sum(trace.usage_by_model.values(), Usage()) if trace.usage_by_model else None
    spent = trace.model_dump(include={"cost_usd", "cost_source", "overhead_usd"})
    return result.model_copy(update=spent | {"interrupted": True, "started": row.created, "usage": usage})


class RunAudits:
    """Audits attempts as one run graded them: a regraded run has other rules than its attempts pinned."""

    def __init__(self, home: Home, run: RunPlan) -> None:
        self._home, self._run = home, run
        self._regraders: dict[str, Regrader] = {}

    def regrader(self, experiment: str) -> Regrader | None:
        if self._run.regraded_from and experiment not in self._regraders:
            compiled = next(e.compiled for e in self._run.experiments if e.id == experiment)
            self._regraders[experiment] = Regrader(self._home.compile_cache.open(compiled))
        return self._regraders.get(experiment)

    def of(self, attempt: Attempt, experiment: str) -> AuditReport:
        regrader, strict = self.regrader(experiment), self._run.strict
        return regrader.audit(attempt, strict=strict) if regrader else attempt.audit(strict=strict)
