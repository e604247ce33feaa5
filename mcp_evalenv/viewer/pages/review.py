"""Steps through a run's attempts, and takes a person's verdict on each."""

from collections import Counter

from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.records import Result, Review, Run
from mcp_evalenv.results.reviews import record_review
from mcp_evalenv.results.stored_runs import read_review
from mcp_evalenv.viewer import spec_changes
from mcp_evalenv.viewer.attempt_data import attempt_data
from mcp_evalenv.viewer.attempt_details import details_of
from mcp_evalenv.viewer.pages.attempt import wanted_places
from mcp_evalenv.viewer.run_cache import RunCache
from mcp_evalenv.viewer.views import Data, Visit, action, link, page, segment

_VERDICTS = ["failed", "errored", "passed"]


def _run(visit: Visit) -> Run:
    return visit.shared(RunCache).whole(visit.home.runs.find(visit.path["id"]))[0]


def _queue(run: Run, verdict: str) -> list[Result]:
    """Harm first, and the trials of a case together."""
    results = (result for result in run.results if result.id and result.verdict == verdict)
    return sorted(results, key=lambda result: (not result.harm, result.case, result.experiment, result.trial))


def _result(visit: Visit, run: Run) -> Result:
    attempt = visit.home.attempts.find(visit.path["attempt"]).id
    if not (result := next((result for result in run.results if result.id == attempt), None)):
        raise NotFound(f"attempt {attempt} is no result of run {run.id}")
    return result


def _address(run: Run, result: Result) -> str:
    return f"/runs/{segment(run.id)}/review/{segment(result.id)}"


def _environments(visit: Visit, run: Run, experiment: str | None = None) -> list[Data]:
    spec = next((e.source for e in run.experiments if experiment in (None, e.id)), None)
    return spec_changes.choices(visit.home, spec_changes.id_of(visit.home, spec))


def overview(visit: Visit) -> Data:
    run, shown = _run(visit), visit.choice("show", _VERDICTS) or "failed"
    queue = _queue(run, shown)
    results, paging = visit.paged(queue, 100)
    counts = Counter[str](result.verdict for result in run.results if result.id)
    return {
        "run": {"id": run.id, "name": run.name, "status": run.status, "regraded_from": run.regraded_from},
        "show": shown,
        "counts": {verdict: counts[verdict] for verdict in _VERDICTS},
        "reviewed": sum(result.review is not None for result in queue),
        "disputed": sum(result.review is not None and result.review.verdict != shown for result in queue),
        "first": next((_address(run, result) for result in queue if not result.review), None),
        "results": [result.model_dump(include=spec_changes.LISTED_FIELDS) for result in results],
        "environments": _environments(visit, run),
        **paging,
    }


def _neighbours(run: Run, result: Result) -> Data:
    """Past either end lies the overview."""
    queue, listed = _queue(run, result.verdict), link(f"/runs/{segment(run.id)}/review", show=result.verdict)
    at = next(n for n, other in enumerate(queue) if other.id == result.id)
    return {
        "position": at + 1,
        "of": len(queue),
        "list": listed,
        "previous": _address(run, queue[at - 1]) if at else listed,
        "next": _address(run, queue[at + 1]) if at + 1 < len(queue) else listed,
    }


def view(visit: Visit) -> Data:
    run = _run(visit)
    result = _result(visit, run)
    details = details_of(visit.manager, visit.path["attempt"], run.id)
    return attempt_data(details, wanted_places(visit)) | {
        "queue": _neighbours(run, result),
        "graded": result.verdict,
        "review": read_review(visit.home, details.row.id),
        "environments": _environments(visit, run, result.experiment),
    }


def mark(visit: Visit) -> str:
    run, verdict = _run(visit), visit.form.get("verdict")
    result = _result(visit, run)
    if verdict not in ("passed", "failed", "none"):
        raise EvalEnvError("a review needs a verdict: passed, failed, or none to take it back")
    note = visit.form.get("note", "").replace("\r\n", "\n").strip()
    review = None if verdict == "none" else Review.model_validate({"verdict": verdict, "note": note})
    record_review(visit.home, visit.path["attempt"], review)
    return str(_neighbours(run, result)["next"]) if review else _address(run, result)


def draft(visit: Visit) -> str:
    result = _result(visit, run := _run(visit))
    return spec_changes.save_draft(visit, str(result.id), _address(run, result))


def example(visit: Visit) -> str:
    result = _result(visit, run := _run(visit))
    return spec_changes.save_example(visit, str(result.id), _address(run, result))


def regrade(visit: Visit) -> str:
    return spec_changes.regrade(visit, visit.home.runs.find(visit.path["id"]).id)


routes = [
    *page("/runs/{id}/review", "review_list.html", overview),
    *page("/runs/{id}/review/{attempt}", "review.html", view),
    *action("/runs/{id}/review/{attempt}/mark", mark),
    *action("/runs/{id}/review/{attempt}/draft", draft),
    *action("/runs/{id}/review/{attempt}/example", example),
    *action("/runs/{id}/regrade", regrade),
    *spec_changes.routes,
]
