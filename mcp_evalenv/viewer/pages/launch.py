"""The form that starts a run, and the page on which one waits for it."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from mcp_evalenv.viewer.launch_runs import Launches, form_data
from mcp_evalenv.viewer.rendering import API, respond, segment, wants_json
from mcp_evalenv.viewer.views import Data, Visit, action, page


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
