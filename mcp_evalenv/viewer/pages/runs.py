"""The pages that span runs: the dashboard, the list of runs, and the comparison of two."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, combinations, pairwise

from pydantic import ValidationError

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.comparison import Side, compare, side_of
from mcp_evalenv.results.records import Result, RunPlan, RunWarning
from mcp_evalenv.results.summary import ExperimentReport, RunSummary
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.run_cache import RunCache
from mcp_evalenv.viewer.views import Data, Visit, page

_RECENT = 8
_TREND_RUNS = 20
_RUNS_A_PAGE = 50
_FIGURES = {
    *("verdict", "passed", "scored", "harmful", "crashed", "cut_off", "errored"),
    *("pass_rate", "pass_rate_interval", "pass_rate_bounds", "harm_rate", "cost"),
}

_RUNS_OFFERED = 100


def dashboard(visit: Visit) -> Data:
    cache = visit.shared(RunCache)
    rows, plans, staleness = visit.home.runs.newest(), cache.plans(), cache.staleness()
    trends: defaultdict[str, list[str]] = defaultdict(list)
    for run, plan in plans.items():
        # A run made with --from repeats one moment of one case, which says nothing of the experiment's rate.
        for experiment in plan.experiments if plan.forked_from is None else ():
            if len(trends[experiment.id]) < _TREND_RUNS:
                trends[experiment.id].append(run)
    wanted = {row.id for row in rows[:_RECENT]}.union(*trends.values())
    digests, unreadable = cache.digests([row for row in rows if row.id in wanted or row.id not in plans])
    summaries = {digest.summary.id: digest.summary for digest in digests}
    experiments = []
    for name, runs in sorted(trends.items()):
        if history := [summaries[run] for run in runs if run in summaries]:
            latest = history[0]
            warnings = [*latest.warnings, *staleness.warnings(latest.id, plans[latest.id])]
            experiments.append(_experiment(name, history, plans, warnings))
    return {
        "home": str(visit.home.path),
        "experiments": experiments,
        "warnings": unreadable,
        "runs": [_listed(summary) for summary in list(summaries.values())[:_RECENT]],
        "attempts": [_attempt(visit.home, row, calls) for row, calls in visit.home.attempts.newest(_RECENT)],
    }


def run_list(visit: Visit) -> Data:
    cache, rows = visit.shared(RunCache), visit.home.runs.newest()
    if experiment := visit.query.get("experiment") or None:
        having = {run for run, plan in cache.plans().items() if any(e.id == experiment for e in plan.experiments)}
        rows = [row for row in rows if row.id in having]
    shown, paging = visit.paged(rows, _RUNS_A_PAGE)
    digests, unreadable = cache.digests(shown)
    runs = [_listed(digest.summary) for digest in digests]
    return {"experiment": experiment, "runs": runs, "warnings": unreadable, **paging}


def _experiment(name: str, history: list[RunSummary], plans: dict[str, RunPlan], warnings: list[RunWarning]) -> Data:
    reports = [(run, next(e for e in run.experiments if e.id == name)) for run in history]
    tests = [_what_was_tested(plans[run.id], report) for run, report in reports]
    alike = [*(new == old for new, old in pairwise(tests)), False]
    return {
        "id": name,
        "environment": reports[0][1].environment,
        "agent": reports[0][1].agent,
        "runs": [{**_figures(*pair), "like_previous": like} for pair, like in zip(reports, alike, strict=True)],
        "warnings": [warning for warning in warnings if warning.experiment in (None, name)],
    }


def _what_was_tested(plan: RunPlan, report: ExperimentReport) -> object:
    """Where this differs between two runs, a change of rate says nothing of the agent."""
    cases = next(set(e.cases) for e in plan.experiments if e.id == report.id)
    return report.spec_hash, cases, report.coverage.cases_scored, plan.strict, plan.early_exit


def _figures(run: RunSummary, figures: RunSummary | ExperimentReport) -> Data:
    head = {"id": run.id, "name": run.name, "status": run.status, "started": run.started}
    return head | figures.model_dump(include=_FIGURES)


def _listed(run: RunSummary) -> Data:
    return {**_figures(run, run), "experiments": [experiment.id for experiment in run.experiments]}


def _attempt(home: Home, row: AttemptRow, calls: int) -> Data:
    """Only a run's attempt has a stored verdict. Auditing the others would make the dashboard wait."""
    result = None
    if body := home.runs.result_of(row.id):
        with suppress(ValidationError):
            result = Result.model_validate_json(body)
    return {
        "id": row.id,
        "environment": row.environment,
        "case": row.case_id,
        "created": row.created,
        "open": row.finished is None,
        "calls": calls,
        "result": result and result.model_dump(include={"experiment", "verdict", "harm"}),
    }


def comparison_view(visit: Visit) -> Data:
    names = {when: visit.query.get(when, "").strip() for when in ("before", "after")}
    comparison, obstacle = None, None
    if all(names.values()):
        sides = []
        for when, name in names.items():
            side = _side(visit, name)
            sides.append(side)
            names[when] = side.run.id + "".join(name.partition(":")[1:])
        try:
            comparison = compare(*sides)
        except EvalEnvError as error:
            # The choosers stay on the page, as another choice is the mend.
            obstacle = str(error)
    choices = list(_choices(visit))
    suggested = dict(zip(("before", "after"), _likely_pair(choices), strict=True))
    return {**names, "comparison": comparison, "obstacle": obstacle, "choices": choices, "suggested": suggested}


def _likely_pair(choices: list[Data]) -> tuple[str | None, str | None]:
    """The newest run that repeats an earlier one's experiment, or else two agents of the newest run that has two."""
    runs = [choice for choice in choices if choice["id"] == choice["run"]]
    repeats = ((old, new) for new, old in combinations(runs, 2) if set(old["experiments"]) & set(new["experiments"]))
    agents = pairwise(choice for choice in choices if choice["id"] != choice["run"])
    return next(((before["id"], after["id"]) for before, after in chain(repeats, agents)), (None, None))


def _side(visit: Visit, name: str) -> Side:
    reference, colon, agent = name.partition(":")
    run, _ = visit.shared(RunCache).whole(visit.home.runs.find(reference))
    return side_of(run, agent if colon else None)


def _choices(visit: Visit) -> Iterator[Data]:
    started = {row.id: row.created for row in visit.home.runs.newest()}
    for run, plan in list(visit.shared(RunCache).plans().items())[:_RUNS_OFFERED]:
        agents = list(dict.fromkeys(experiment.agent for experiment in plan.experiments))
        for agent in [None, *agents] if len(agents) > 1 else [None]:
            yield {
                "id": run if agent is None else f"{run}:{agent}",
                "run": run,
                "name": plan.name,
                "started": started.get(run),
                "experiments": [e.id for e in plan.experiments if agent in (None, e.agent)],
            }


routes = [
    *page("/", "dashboard.html", dashboard),
    *page("/runs", "runs.html", run_list),
    *page("/compare", "comparison.html", comparison_view),
]
