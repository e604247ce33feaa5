"""A view is a function that gives data. `page` serves it as HTML at its path, and as JSON under /api.

    def greeting(visit: Visit) -> Data:
        return {"name": visit.path["name"], "times": visit.number("times", 1)}

    routes = [*page("/greetings/{name}", "greeting.html", greeting)]

Views run in threads. They raise `NotFound` or another `EvalEnvError` to get a page that says so.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from evalenv_common.text import listing, show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.rendering import API, json_response, respond, wants_json

BYTES = "application/octet-stream"


Data = Mapping[str, Any]
"""Anything that pydantic can turn into JSON. The template gets exactly what the twin serves."""

T = TypeVar("T")

_LONGEST_FORM = 100_000
_MOST_DIGITS = 12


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

    def shared(self, make: Callable[[AttemptManager], T]) -> T:
        """The viewer's one `make(manager)`, such as a cache. It is made on first use."""
        with self.request.app.state.lock:
            made: dict[object, T] = self.request.app.state.shared
            if make not in made:
                made[make] = make(self.manager)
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


def paged(visit: Visit, entries: Sequence[T], size: int) -> tuple[list[T], dict[str, int]]:
    """The page that the query asks for, or the last, and its `page` and `pages`."""
    pages = max(1, ceil(len(entries) / size))
    page = min(visit.number("page", 1, least=1), pages)
    return list(entries[(page - 1) * size : page * size]), {"page": page, "pages": pages}
