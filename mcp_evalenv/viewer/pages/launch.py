"""The form that starts a run, and the page on which one waits for it."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from mcp_evalenv.viewer.children import Child
from mcp_evalenv.viewer.environments import find_source, outline_of, sources
from mcp_evalenv.viewer.pages.agents import named_agents, use_of
from mcp_evalenv.viewer.views import API, Data, Visit, action, page, respond, segment, wants_json

_BUILT_IN = {"reference": "plays each case's own solution", "null": "does nothing"}
_NUMBERS = {"runs": "the number of trials", "budget-usd": "the budget"}


def form(visit: Visit) -> Data:
    """Filled in with the query's fields. With `submitted` among them, it has their mistakes too."""
    home, fields = visit.home, visit.query
    named, problem = named_agents()
    about = {without_keys(name): use_of(agent) for name, agent in named.items()} | _BUILT_IN
    outlines = [(source, outline_of(source)) for source in sources(home)]
    return {
        "problem": problem,
        "once": new_id(),
        "values": {name: fields.get(name, "1" if name == "runs" else "") for name in ("cases", *_NUMBERS)},
        "errors": _read_form(home, fields)[1] if "submitted" in fields else {},
        "environments": [
            {
                "id": source.id,
                "name": outline.name,
                "place": "bundled" if source.origin == "bundled" else source.place,
                "cases": len(outline.cases),
                "chosen": source.id == fields.get("environment"),
            }
            for source, outline in outlines
        ],
        "agents": [
            {"name": name, "about": text, "chosen": name in fields.getlist("agent")} for name, text in about.items()
        ],
    }


@dataclass
class _Launch:
    fields: QueryParams
    child: Child
    cancelled: bool = False


class Launches:
    """The runs that the viewer has started."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._launches: dict[str, _Launch] = {}
        self._lock = threading.Lock()

    def start(self, fields: QueryParams, arguments: list[str]) -> str:
        """Gives the launch's id. A form that is sent twice, as by a double click, starts one run."""
        with self._lock:
            for reference, launch in self._launches.items():
                if "once" in fields and launch.fields == fields and launch.child.code is None:
                    return reference
            self._launches[reference := new_id()] = _Launch(fields, Child(self._home, arguments, apart=True))
            return reference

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
            "environment": launch.fields["environment"],
            "agents": launch.fields.getlist("agent"),
            "form": f"/launch?{launch.fields}",
            "message": (child.message or f"it ended with code {code}") if status == "refused" else None,
        }

    def cancel(self, reference: str) -> None:
        launch = self._find(reference)
        launch.cancelled = True
        launch.child.stop()

    def stop_all(self, notice: Callable[[str], None]) -> None:
        going = [reference for reference, launch in list(self._launches.items()) if launch.child.code is None]
        for reference in going:
            if not self._launches[reference].cancelled:
                self.cancel(reference)
        # Only now, as a terminal that has gone cannot be written to.
        for data in map(self.data, going):
            if run := data["run"]:
                notice(f"Run {run} stops with the viewer. Its results so far are kept: mcp-evalenv report {run}")
            else:
                notice(f"The run of {data['environment']} that was starting stops with the viewer.")

    def _find(self, reference: str) -> _Launch:
        if reference not in self._launches:
            raise NotFound(f"this viewer has started no run as {show(reference)}\n  The dashboard lists all runs.")
        return self._launches[reference]


def _read_form(home: Home, fields: QueryParams) -> tuple[list[str], dict[str, str]]:
    """The command's arguments, and the mistakes by field."""
    arguments, errors = ["run"], {}
    for name in ("environment", "agent", "cases", *_NUMBERS):
        try:
            arguments += _arguments(home, fields, name)
        except EvalEnvError as error:
            errors[name] = without_keys(str(error))
    if "environment" in errors:
        errors.pop("cases", None)
    return arguments, errors


def _arguments(home: Home, fields: QueryParams, name: str) -> list[str]:
    if name in _NUMBERS:
        return [f"--{name}={_number(name, fields[name])}"] if fields.get(name, "").strip() else []
    if name == "agent":
        agents, listed = fields.getlist("agent"), [*named_agents()[0], *_BUILT_IN]
        if not agents:
            raise EvalEnvError("no agent is chosen\n  Choose at least one.")
        for unknown in (agent for agent in agents if agent not in listed):
            raise EvalEnvError(f"there is no agent {show(unknown)}\n  {suggestion(unknown, listed, 'Agents')}")
        return [f"--agent={agent}" for agent in dict.fromkeys(agents)]
    source = find_source(home, fields.get("environment", ""))
    if name == "environment":
        return [str(source.spec.absolute())]
    cases, starts = outline_of(source).cases, fields.get("cases", "").replace(",", " ").split()
    # Only the run can say why a spec has no cases, or whether an injection adds CASE--INJECTION.
    checked = [start for start in starts if cases and start.rpartition("--")[0] not in cases]
    for unknown in (start for start in checked if not any(case.startswith(start) for case in cases)):
        raise EvalEnvError(f"there is no case {show(unknown)}\n  {suggestion(unknown, cases, 'Cases')}")
    return [f"--case={start}" for start in starts]


def _number(name: str, text: str) -> float:
    try:
        number = int(text) if name == "runs" else float(text)
        if 0 < number < math.inf:
            return number
    except ValueError:
        pass
    raise EvalEnvError(f"{_NUMBERS[name]} must be a {'whole ' * (name == 'runs')}number above 0, and is {show(text)}")


def start(visit: Visit) -> str:
    arguments, errors = _read_form(visit.home, visit.form)
    if errors and wants_json(visit.request):
        raise EvalEnvError(next(iter(errors.values())))
    if errors:
        return f"/launch?{visit.form}&submitted=1"
    return f"/launch/{visit.shared(Launches).start(visit.form, arguments)}"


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
