"""An attempt, its calls, its states, its outputs and its judge's transcript."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from evalenv_common.text import show
from mcp_evalenv.errors import NotFound
from mcp_evalenv.viewer.attempt_data import attempt_data, transcript_data, whole_call_data
from mcp_evalenv.viewer.attempt_downloads import BYTES, attachment_headers
from mcp_evalenv.viewer.attempt_state import state_data
from mcp_evalenv.viewer.attempt_story import Story, story_of
from mcp_evalenv.viewer.views import Data, Visit, page

_PLACES = ("call", "message", "event", "change", "page")


def _story(visit: Visit) -> Story:
    return story_of(visit.harness, visit.path["id"])


def attempt(visit: Visit) -> Data:
    return attempt_data(_story(visit), {name: visit.number(name, 1, 1) for name in _PLACES if visit.query.get(name)})


def call(visit: Visit) -> Data:
    return whole_call_data(_story(visit), int(visit.path["n"]), visit.number("page", 1, 1))


def state(visit: Visit) -> Data:
    story, rows = _story(visit), visit.choice("rows", ["all", "changed"])
    only_changed = None if rows is None else rows == "changed"
    at = visit.number("at", len(story.report.calls))
    return state_data(story, at, visit.query.get("entity"), visit.number("page", 1, 1), only_changed=only_changed)


def transcript(visit: Visit) -> Data:
    return transcript_data(_story(visit))


def output(request: Request) -> Response:
    visit = Visit(request)
    row, wanted = visit.home.attempts.find(visit.path["id"]), visit.query.get("path", "")
    for kept in visit.home.outputs.of(row.id):
        if kept.path == wanted and kept.content is not None:
            return Response(kept.content, media_type=BYTES, headers=attachment_headers(wanted))
    raise NotFound(f"attempt {row.id} has kept no output {show(wanted)}")


routes = [
    *page("/attempts/{id}", "attempt.html", attempt),
    *page("/attempts/{id}/calls/{n:int}", "attempt_call.html", call),
    *page("/attempts/{id}/state", "attempt_state.html", state),
    *page("/attempts/{id}/judge", "attempt_judge.html", transcript),
    Route("/attempts/{id}/output", output),
]
