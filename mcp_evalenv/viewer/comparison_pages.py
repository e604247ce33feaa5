"""Two runs, or two agents, side by side."""

from collections.abc import Iterator

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.comparison import compare
from mcp_evalenv.results.pairing import Side, side_of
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
    return {**names, "comparison": comparison, "obstacle": obstacle, "choices": list(_choices(visit))}


def _side(visit: Visit, name: str) -> Side:
    reference, colon, agent = name.partition(":")
    run, _ = visit.shared(RunCache).whole(visit.home.runs.find(reference))
    return side_of(run, agent if colon else None)


def _choices(visit: Visit) -> Iterator[Data]:
    for run, plan in list(visit.shared(RunCache).plans().items())[:_RUNS_OFFERED]:
        agents = list(dict.fromkeys(experiment.agent for experiment in plan.experiments))
        for agent in [None, *agents] if len(agents) > 1 else [None]:
            yield {
                "id": run if agent is None else f"{run}:{agent}",
                "run": run,
                "name": plan.name,
                "experiments": [e.id for e in plan.experiments if agent in (None, e.agent)],
            }


routes = page("/compare", "comparison.html", comparison_view)
