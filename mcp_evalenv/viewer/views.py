"""Turns views into routes and pages.

A view is a function that gives data. `page` serves it as HTML at its path, and as JSON under /api.

    def greeting(visit: Visit) -> Data:
        return {"name": visit.path["name"], "times": visit.number("times", 1)}

    routes = [*page("/greetings/{name}", "greeting.html", greeting)]

Views run in threads. They raise `NotFound` or another `EvalEnvError` to get a page that says so.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
from pydantic_core import to_jsonable_python
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from evalenv_common.text import listing, plural, show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.text.phrases import dollars, duration, percent
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home

API = "/api"

# Controls, and the marks that reorder text, with which an agent could make a line read as another.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

BYTES = "application/octet-stream"

Data = dict[str, Any]
"""Anything that pydantic can turn into JSON. The template gets exactly what the twin serves."""

T = TypeVar("T")

_LONGEST_FORM = 100_000
_MOST_DIGITS = 12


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
    json=partial(json.dumps, ensure_ascii=False),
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


def respond(request: Request, template: str, data: Data, status: int = 200) -> Response:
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


def attachment_headers(path: str) -> dict[str, str]:
    """Files are handed over to be saved, and never shown: they are an agent's or an author's, and may hold a script."""
    name = "".join(filter(str.isprintable, PurePosixPath(path.replace("\\", "/")).name)) or "file"
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return {
        "Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }


@dataclass(frozen=True)
class Visit:
    """One request for a page, with readers for its query and its form."""

    request: Request
    form: QueryParams = field(default_factory=QueryParams)
    """An action's fields."""

    @property
    def manager(self) -> AttemptManager:
        manager: AttemptManager = self.request.app.state.manager
        return manager

    @property
    def home(self) -> Home:
        return self.manager.home

    @property
    def path(self) -> Mapping[str, str]:
        return self.request.path_params

    @property
    def query(self) -> QueryParams:
        return self.request.query_params

    @property
    def page(self) -> int:
        return self.number("page", 1, 1)

    def paged(self, entries: Sequence[T], size: int) -> tuple[Sequence[T], Data]:
        """The page that the query asks for, and its `page` and `pages`."""
        shown, paging = paged(entries, size, self.page)
        return shown, {"page": paging["page"], "pages": paging["pages"]}

    def number(self, name: str, default: int, least: int = 0) -> int:
        """A whole number in the query."""
        if not (given := self.query.get(name)):
            return default
        if not (given.isascii() and given.isdigit() and len(given) <= _MOST_DIGITS and int(given) >= least):
            raise EvalEnvError(f"{name} is {show(given)} in the address\n  Give a whole number, from {least}.")
        return int(given)

    def choice(self, name: str, choices: list[str]) -> str | None:
        """One of these in the query, or None."""
        if (given := self.query.get(name)) and given not in choices:
            raise EvalEnvError(f"{name} is {show(given)} in the address\n  It can be: {listing(choices)}")
        return given or None

    def shared(self, make: Callable[[Home], T]) -> T:
        """The viewer's one `make(home)`, such as a cache. It is made on first use."""
        with self.request.app.state.lock:
            made: dict[object, T] = self.request.app.state.shared
            if make not in made:
                made[make] = make(self.home)
            return made[make]


def page(path: str, template: str, view: Callable[[Visit], Data]) -> list[Route]:
    def endpoint(request: Request) -> Response:
        return respond(request, template, view(Visit(request)))

    return [Route(address, endpoint) for address in (path, API + path.rstrip("/"))]


def action(path: str, act: Callable[[Visit], str]) -> list[Route]:
    """A form's POST. `act` gives the path to go to next, which the twin answers as `{"location": …}`."""

    async def endpoint(request: Request) -> Response:
        location = await run_in_threadpool(act, Visit(request, await _form_of(request)))
        return json_response({"location": location}) if wants_json(request) else RedirectResponse(location, 303)

    return [Route(address, endpoint, methods=["POST"]) for address in (path, API + path)]


async def _form_of(request: Request) -> QueryParams:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LONGEST_FORM:
            raise HTTPException(413, f"A form has at most {_LONGEST_FORM:,} bytes.")
    if body and not request.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
        raise HTTPException(415, "Send the fields as application/x-www-form-urlencoded.")
    return QueryParams(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def window(total: int, size: int, page: int) -> tuple[slice, Data]:
    """A page that is out of range gives the nearest one."""
    pages = max(1, -(-total // size))
    page = min(max(page, 1), pages)
    start, stop = (page - 1) * size, min(page * size, total)
    return slice(start, stop), {"page": page, "pages": pages, "first": start + 1, "last": stop, "total": total}


def paged(items: Sequence[T], size: int, page: int) -> tuple[Sequence[T], Data]:
    part, paging = window(len(items), size, page)
    return items[part], paging
