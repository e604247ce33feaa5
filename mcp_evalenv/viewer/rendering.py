"""From a view's data to a page or to JSON."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from evalenv_common.text import plural
from mcp_evalenv.results.text.phrases import dollars, duration, percent

API = "/api"

# Controls, and the marks that reorder text, with which an agent could make a line read as another.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Templates(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Data comes first, so that `row.values` is the field and not the method. Loop with `| items`."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


def segment(text: object) -> str:
    """As one part of a path."""
    return quote(str(text), safe="", errors="replace")


def link(path: str, /, **query: object) -> str:
    """What is None or empty is left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _moment(seconds: float, form: str) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime(form)
    except (OverflowError, OSError, ValueError):
        return "unknown"


def _as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


_templates = _Templates(
    loader=jinja2.PackageLoader("mcp_evalenv.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link)
_templates.filters.update(
    dollars=dollars,
    duration=duration,
    json=_as_json,
    moment=_moment,
    number="{:,}".format,
    percent=percent,
    plural=plural,
    segment=segment,
)


def wants_json(request: Request) -> bool:
    return f"{request.scope['path']}/".startswith(f"{API}/")


def own_path(request: Request) -> str:
    """Safe to link to: one that began with two slashes would name another site."""
    return quote("/" + request.scope["path"].lstrip("/"))


def query_without_token(request: Request) -> dict[str, str]:
    return {name: value for name, value in request.query_params.items() if name != "token"}


def json_response(data: object, status: int = 200) -> Response:
    return Response(json.dumps(data, separators=(",", ":")), status, media_type="application/json")


def respond(request: Request, template: str, data: Mapping[str, Any], status: int = 200) -> Response:
    plain = to_jsonable_python(data, inf_nan_mode="null", bytes_mode="base64")
    if wants_json(request):
        return json_response(plain, status)
    path, query = own_path(request), query_without_token(request)
    frame = {
        "path": path,
        "twin": link(API + path.rstrip("/"), **query),
        "with_query": lambda **changes: link(path, **query | changes),
    }
    html = _templates.get_template(template).render(plain, here=frame)
    return HTMLResponse(_UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", html), status)


def problem(request: Request, status: int, message: str) -> Response:
    """`message` is an error's: the cause, and the mend on further lines."""
    cause, _, mend = message.partition("\n")
    error = {"status": status, "title": HTTPStatus(status).phrase, "cause": cause, "mend": mend.strip()}
    return respond(request, "problem.html", {"error": error}, status)
