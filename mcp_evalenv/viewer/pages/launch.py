"""The form that starts a run, and the page on which one waits for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from mcp_evalenv.viewer.environment_data import outline_of
from mcp_evalenv.viewer.environment_list import find_source, sources
from mcp_evalenv.viewer.launch_child import Child
from mcp_evalenv.viewer.pages.agents import named_agents, use_of
from mcp_evalenv.viewer.rendering import API, respond, segment, wants_json
from mcp_evalenv.viewer.views import Data, Visit, action, page

_BUILT_IN = {"reference": "plays each case's own solution", "null": "does nothing"}
_NUMBERS = {"runs": "the number of trials", "budget-usd": "the budget"}


def form_data(home: Home, environment: str | None, agents: Sequence[str]) -> Data:
    named, problem = named_agents()
    about = {without_keys(name): use_of(agent) for name, agent in named.items()} | _BUILT_IN
    outlines = [(source, outline_of(source)) for source in sources(home)]
    return {
        "problem": problem,
        "environments": [
            {
                "id": source.id,
                "name": outline.name,
                "place": "bundled" if source.origin == "bundled" else source.place,
                "cases": len(outline.cases),
                "chosen": source.id == environment,
            }
            for source, outline in outlines
        ],
        "agents": [{"name": name, "about": text, "chosen": name in agents} for name, text in about.items()],
    }


@dataclass
class _Launch:
    environment: str
    agents: Sequence[str]
    child: Child
    cancelled: bool = False


class Launches:
    """The runs that the viewer has started."""

    def __init__(self, manager: AttemptManager) -> None:
        self._home = manager.home
        self._launches: dict[str, _Launch] = {}

    def start(self, environment: str, agents: Sequence[str], options: Mapping[str, str]) -> str:
        """`options` may have `runs`, `budget-usd` and `cases`. Gives the launch's id."""
        source, listed = find_source(self._home, environment), [*named_agents()[0], *_BUILT_IN]
        if not agents:
            raise EvalEnvError("no agent is chosen\n  Choose at least one.")
        for unknown in (agent for agent in agents if agent not in listed):
            raise EvalEnvError(
                without_keys(f"there is no agent {show(unknown)}\n  {suggestion(unknown, listed, 'Agents')}")
            )
        arguments = ["run", str(source.spec.absolute()), *(f"--agent={agent}" for agent in dict.fromkeys(agents))]
        arguments += [f"--{name}={_number(name, options[name])}" for name in _NUMBERS if options.get(name, "").strip()]
        cases = outline_of(source).cases
        for start in options.get("cases", "").replace(",", " ").split():
            if not any(case.startswith(start) for case in cases):
                raise EvalEnvError(f"there is no case {show(start)}\n  {suggestion(start, cases, 'Cases')}")
            arguments.append(f"--case={start}")
        self._launches[launch := new_id()] = _Launch(source.id, agents, Child(self._home, arguments))
        return launch

    def data(self, reference: str) -> Data:
        launch = self._find(reference)
        child = launch.child
        # Read before the runs, so that a run that ends between the two is not taken for a refusal.
        code = child.code
        own = (
            row.id
            for row in reversed(self._home.runs.newest())
            if row.pid == child.pid and row.created >= child.started
        )
        run = next(own, None)
        ending = "cancelled" if launch.cancelled else "refused"
        status = "started" if run else "starting" if code is None else ending
        return {
            "id": reference,
            "status": status,
            "run": run,
            "environment": launch.environment,
            "agents": list(launch.agents),
            "message": (child.message or f"it ended with code {code}") if status == "refused" else None,
        }

    def cancel(self, reference: str) -> None:
        launch = self._find(reference)
        launch.cancelled = True
        launch.child.stop()

    def _find(self, reference: str) -> _Launch:
        if reference not in self._launches:
            raise NotFound(f"this viewer has started no run as {show(reference)}\n  The dashboard lists all runs.")
        return self._launches[reference]


def _number(name: str, text: str) -> float:
    try:
        number = int(text) if name == "runs" else float(text)
        if 0 < number < math.inf:
            return number
    except ValueError:
        pass
    raise EvalEnvError(f"{_NUMBERS[name]} must be a {'whole ' * (name == 'runs')}number above 0, and is {show(text)}")


def form(visit: Visit) -> Data:
    return form_data(visit.home, visit.query.get("environment"), visit.query.getlist("agent"))


def start(visit: Visit) -> str:
    launch = visit.shared(Launches).start(visit.form.get("environment", ""), visit.form.getlist("agent"), visit.form)
    return f"/launch/{launch}"


def waiting(request: Request) -> Response:
    visit = Visit(request)
    data = visit.shared(Launches).data(visit.path["id"])
    if data["run"] and not wants_json(request):
        return RedirectResponse(f"/runs/{segment(data['run'])}", 303)
    return respond(request, "launch_waiting.html", data)


def cancel(visit: Visit) -> str:
    visit.shared(Launches).cancel(visit.path["id"])
    return f"/launch/{visit.path['id']}"


routes = [
    *page("/launch", "launch.html", form),
    *action("/launch", start),
    *(Route(f"{prefix}/launch/{{id}}", waiting) for prefix in ("", API)),
    *action("/launch/{id}/cancel", cancel),
]
