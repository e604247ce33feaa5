"""Environments, their files, and `check` on request."""

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.viewer.attempt_downloads import BYTES, attachment_headers
from mcp_evalenv.viewer.environment_checks import Checks
from mcp_evalenv.viewer.environment_data import environment_data, environments_data, file_data, file_path, outline_of
from mcp_evalenv.viewer.environment_list import Source, find_environment, find_source
from mcp_evalenv.viewer.rendering import segment
from mcp_evalenv.viewer.views import Data, Visit, action, page


def _environment(visit: Visit) -> Source | Compiled:
    return find_environment(visit.home, visit.path["id"])


def environments(visit: Visit) -> Data:
    data, checks = environments_data(visit.home), visit.shared(Checks)
    for listed in (*data["environments"], *data["pinned"]):
        listed["check"] = checks.state(listed["id"], listed["spec_hash"])["status"]
    return data


def environment(visit: Visit) -> Data:
    data = environment_data(visit.home, _environment(visit), visit.number("page", 1, 1))
    return data | {"check": visit.shared(Checks).state(data["id"], data["spec_hash"])}


def check(visit: Visit) -> str:
    source = find_source(visit.home, visit.path["id"])
    visit.shared(Checks).start(source, outline_of(source).spec_hash)
    return f"/environments/{segment(source.id)}"


def file(visit: Visit) -> Data:
    return file_data(_environment(visit), visit.query.get("path", ""))


def download(request: Request) -> Response:
    visit = Visit(request)
    name = visit.query.get("path", "")
    path = file_path(outline_of(_environment(visit)), name)
    return FileResponse(path, media_type=BYTES, headers=attachment_headers(name))


routes = [
    *page("/environments", "environments.html", environments),
    *page("/environments/{id}", "environment.html", environment),
    *action("/environments/{id}/check", check),
    *page("/environments/{id}/file", "environment_file.html", file),
    Route("/environments/{id}/download", download),
]
