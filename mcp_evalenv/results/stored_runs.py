"""Reads and writes the runs, results, reviews and traces in the store."""

from collections.abc import Mapping
from contextlib import suppress

from pydantic import ValidationError

from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.from_attempts import interrupted_results
from mcp_evalenv.results.records import AgentTrace, Result, Review, Run, RunPlan
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.reviews import ReviewRow, ReviewTable
from mcp_evalenv.store.runs import RunRow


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
