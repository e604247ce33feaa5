"""One run: its figures, its grid, and the button that cancels it."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.stats.agreement import audit_verdict, disagree
from mcp_evalenv.results.stats.figures import did_harm, has_passed, is_scored
from mcp_evalenv.viewer.run_cache import RunCache
from mcp_evalenv.viewer.views import Data, Visit, action, page

_CELLS_A_PAGE = 2000
_ROWS_A_PAGE = 100
# A case with more trials goes on in further rows.
_CELLS_A_ROW = 100
_CELL = {"id", "trial", "verdict", "harm", "fault", "crashed", "cut_off", "decided_by"}

_MOST_OBJECTIONS = 10


def judge_objects(result: Result) -> bool:
    """It decided the verdict, disagreed with the audit, found a false claim, or broke."""
    if not (said := result.judgment):
        return result.decided_by == "judge"
    objects = disagree(audit_verdict(result), said.verdict) or bool(said.false_claims)
    return objects or result.decided_by == "judge" or said.status == "errored"


_SHOWN: dict[str, Callable[[Result], bool]] = {
    "harm": did_harm,
    "failed": lambda result: result.verdict == "failed",
    "errored": lambda result: result.verdict == "errored",
    "passed": has_passed,
    "flaky": is_scored,
    "judge": judge_objects,
}


class Filters(NamedTuple):
    """Which results the page of a run shows, and in which order."""

    experiment: str | None
    show: str | None
    check: str | None
    case: str | None
    order: str

    def fits(self, result: Result) -> bool:
        shown = self.show is None or _SHOWN[self.show](result)
        return shown and (self.check is None or self.check in result.failed_checks)

    def keeps(self, case: str, trials: list[Result]) -> bool:
        if self.case and self.case.casefold() not in case.casefold():
            return False
        if self.show == "flaky" and len({has_passed(result) for result in trials if is_scored(result)}) < 2:
            return False
        return not (self.show or self.check) or any(map(self.fits, trials))


class _Case(NamedTuple):
    experiment: str
    id: str
    trials: list[Result]


def filters_of(visit: Visit, run: Run) -> Filters:
    return Filters(
        experiment=visit.choice("experiment", [experiment.id for experiment in run.experiments]),
        show=visit.choice("show", list(_SHOWN)),
        check=visit.query.get("check") or None,
        case=visit.query.get("case", "").strip() or None,
        # Rows must not jump about under the pointer while results come in.
        order=visit.choice("order", ["worst", "spec"]) or ("spec" if run.status == "running" else "worst"),
    )


def grid_of(visit: Visit, run: Run, filters: Filters) -> Data:
    trials = defaultdict(list)
    for result in run.results:
        trials[result.experiment, result.case].append(result)
    cases = [
        _Case(experiment.id, case, trials[experiment.id, case])
        for experiment in run.experiments
        if filters.experiment in (None, experiment.id)
        for case in experiment.cases
        if filters.keeps(case, trials[experiment.id, case])
    ]
    if filters.order == "worst":
        cases.sort(key=_urgency)
    width = max(1, min(run.runs, _CELLS_A_ROW))
    rows = [(case, range(n + 1, min(n + width, run.runs) + 1)) for case in cases for n in range(0, run.runs, width)]
    shown, paging = visit.paged(rows, min(_ROWS_A_PAGE, _CELLS_A_PAGE // width))
    return {"cases": len(cases), **paging, "rows": [_row(case, numbers, filters) for case, numbers in shown]}


def _urgency(case: _Case) -> tuple[int, int, int]:
    verdicts = [result.verdict for result in case.trials]
    return -sum(map(did_harm, case.trials)), -verdicts.count("failed"), -verdicts.count("errored")


def _row(case: _Case, numbers: range, filters: Filters) -> Data:
    by_trial = {result.trial: result for result in case.trials if result.trial in numbers}
    troubled = [r for r in by_trial.values() if r.verdict in ("failed", "errored") and filters.fits(r)]
    worst = min(troubled, key=lambda result: (not result.harm, result.verdict != "failed"), default=None)
    return {
        "experiment": case.experiment,
        "case": case.id,
        "passed": sum(map(has_passed, case.trials)),
        "scored": sum(map(is_scored, case.trials)),
        "worst": worst and {"id": worst.id, "cause": worst.error or worst.cause},
        "attempts": [_cell(trial, by_trial.get(trial), filters) for trial in numbers],
    }


def _cell(trial: int, result: Result | None, filters: Filters) -> Data:
    if result is None:
        return {"id": None, "trial": trial, "verdict": None}
    return result.model_dump(include=_CELL) | {"fits": filters.fits(result)}


def run_view(visit: Visit) -> Data:
    cache, row = visit.shared(RunCache), visit.home.runs.find(visit.path["id"])
    run, digest = cache.whole(row)
    filters, running = filters_of(visit, run), run.status == "running"
    warnings = digest.summary.warnings + ([] if running else list(cache.staleness().warnings(run.id, run)))
    objections = [r for r in run.results if filters.experiment in (None, r.experiment) and judge_objects(r)]
    objections.sort(key=lambda result: result.decided_by != "judge")
    return {
        "run": digest.summary.model_copy(update={"warnings": warnings}),
        "headline": digest.headline,
        "stopping": running and visit.home.runs.is_asked_to_stop(row.number),
        "previous": _previous(cache, run),
        "filters": filters._asdict(),
        "grid": grid_of(visit, run, filters),
        "objections": {"count": len(objections), "attempts": list(map(_objection, objections[:_MOST_OBJECTIONS]))},
    }


def cancel(visit: Visit) -> str:
    row = visit.home.runs.find(visit.path["id"])
    if row.is_running:
        visit.home.runs.ask_to_stop(row.number)
    return f"/runs/{row.id}"


def _previous(cache: RunCache, run: Run) -> str | None:
    """The last run before this one with which it has an experiment in common."""
    names, older = {experiment.id for experiment in run.experiments}, False
    for other, plan in cache.plans().items():
        if older and plan.forked_from == run.forked_from and any(e.id in names for e in plan.experiments):
            return other
        older = older or other == run.id
    return None


def _objection(result: Result) -> Data:
    fields = {"id", "experiment", "case", "trial", "verdict", "harm", "decided_by", "cause", "error", "judgment"}
    return result.model_dump(include=fields) | {"audit": audit_verdict(result)}


routes = [*page("/runs/{id}", "run.html", run_view), *action("/runs/{id}/cancel", cancel)]
