"""One run: its figures, its grid, and the button that cancels it."""

from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.stats.judge_figures import audit_verdict
from mcp_evalenv.viewer.grid import filters_of, grid_of, judge_objects
from mcp_evalenv.viewer.run_cache import RunCache
from mcp_evalenv.viewer.views import Data, Visit, action, page

_MOST_OBJECTIONS = 10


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
