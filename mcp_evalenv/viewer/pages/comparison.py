"""Two runs, or two agents, side by side."""

from collections.abc import Iterator
from itertools import chain, combinations, pairwise

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.comparison import Side, compare, side_of
from mcp_evalenv.viewer.run_cache import RunCache
from mcp_evalenv.viewer.views import Data, Visit, page

_RUNS_OFFERED = 100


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


routes = page("/compare", "comparison.html", comparison_view)
