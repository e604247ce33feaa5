"""Serves the pages on a port of their own, decides who may reach them, and turns what goes wrong into a page."""

import logging
import secrets
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcp_evalenv.errors import EvalEnvError, NotFound, StoreError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.auth import bearer_token
from mcp_evalenv.server.listening import listen, local_url
from mcp_evalenv.viewer.pages import agents, attempt, environments, files, launch, play, review, run, runs
from mcp_evalenv.viewer.play_host import PlayHost
from mcp_evalenv.viewer.views import link, own_path, problem, query_without_token

_PAGES = (runs, launch, run, attempt, environments, files, agents, play, review)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no-referrer, a browser would send our own forms with the origin `null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_WRONG_HOST = "The viewer does not answer to that name.\nUse the address that `mcp-evalenv view` printed."
_WRONG_ORIGIN = "The viewer takes requests only from its own pages.\nA script sends `Authorization: Bearer TOKEN`."
_NO_TOKEN = (
    "The viewer's token is missing or wrong.\nOpen the link that `mcp-evalenv view` printed when it last started, "
    "and then this page again. A script sends `Authorization: Bearer TOKEN`. A worker's token does not open the viewer."
)

_SIGN_IN, _USER = "/sign-in", "viewer"
_STOP_SECONDS = 3


def _viewer_app(manager: AttemptManager) -> Starlette:
    """Open to all. `viewing` puts `ViewerAuth` in front."""
    assets = Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app = Starlette(
        routes=[*(route for pages in _PAGES for route in pages.routes), assets],
        exception_handlers={HTTPException: _refused, EvalEnvError: _explained, Exception: _broke},
    )
    app.state.manager, app.state.shared, app.state.lock = manager, {}, threading.RLock()
    return app


def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = "There is no such page.\nCheck the address." if error.detail == "Not Found" else error.detail
    response = problem(request, error.status_code, message)
    response.headers.update(error.headers or {})
    return response


def _explained(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFound) else 500 if isinstance(error, StoreError) else 400
    return problem(request, status, str(error))


def _broke(request: Request, error: Exception) -> Response:
    logging.getLogger(__name__).debug("a page broke", exc_info=error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return problem(request, 500, f"The viewer broke: {cause:.300}\nThis says nothing of the agent.")


class ViewerAuth:
    """The middleware that decides which requests reach the viewer.

    A browser keeps the token as a Basic password, which it sends to this port alone. A cookie would go to every port of
    the host, and so to a server that an agent has started there.
    """

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._host = app, token, host.lower()
        self._basic = f"Basic {b64encode(f'{_USER}:{token}'.encode()).decode()}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Cache-Control"] = "no-cache" if _is_asset(scope) else "no-store"
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._own_answer(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send_guarded)

    def _own_answer(self, request: Request) -> Response | None:
        host, origins = request.headers.get("host", ""), request.headers.getlist("origin")
        if not self._answers_to(host):
            return problem(request, 421, _WRONG_HOST)
        if any(origin != f"http://{host}" for origin in origins):
            return problem(request, 403, _WRONG_ORIGIN)
        if _is_asset(request.scope) or _same(bearer_token(request), self._token):
            return None
        only_reads = request.method in ("GET", "HEAD")
        signed_in = _same(request.headers.get("authorization", ""), self._basic)
        if only_reads and request.scope["path"] == _SIGN_IN:
            # In full, as a relative address would keep the password.
            onward = f"http://{host}/{request.query_params.get('to', '').lstrip('/')}"
            return RedirectResponse(onward, 303) if signed_in else _unauthorized(request, 'Basic realm="mcp-evalenv"')
        if only_reads and (offered := request.query_params.get("token")) is not None:
            if not (signed_in or _same(offered, self._token)):
                return _unauthorized(request)
            wanted = link(own_path(request), **query_without_token(request))
            return RedirectResponse(f"http://{_USER}:{self._token}@{host}{link(_SIGN_IN, to=wanted)}", 303)
        if not signed_in:
            return _unauthorized(request)
        # A browser adds the password to another site's forms too. Only the origin tells them apart.
        return None if only_reads or origins else problem(request, 403, _WRONG_ORIGIN)

    def _answers_to(self, host: str) -> bool:
        """Another site can make its own name resolve to this machine, but it cannot do that to an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name == self._host or is_loopback(name) or (not is_loopback(self._host) and bool(ip_address(name)))
        except ValueError:
            return False


def _is_asset(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/static/"))


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _unauthorized(request: Request, challenge: str = "Bearer") -> Response:
    response = problem(request, 401, _NO_TOKEN)
    response.headers["WWW-Authenticate"] = challenge
    return response


class Viewer(NamedTuple):
    """A running viewer's URL and token."""

    url: str
    token: str

    def link(self, path: str = "/") -> str:
        """Lets a browser in."""
        return f"{self.url}{path}{'&' if '?' in path else '?'}token={self.token}"


@contextmanager
def viewing(
    manager: AttemptManager, host: str = "127.0.0.1", port: int = 0, notice: Callable[[str], None] = lambda _: None
) -> Iterator[Viewer]:
    """Serves from a thread, and leaves signals to the caller. Port 0 takes a free one.

    The runs that it started stop with it, and `notice` is told of each.
    """
    with listen(host, port) as listener:
        port, token, app = listener.getsockname()[1], f"evv_{secrets.token_urlsafe(24)}", _viewer_app(manager)
        config = uvicorn.Config(
            ViewerAuth(app, token, host),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,  # The first link holds the token.
            proxy_headers=False,
            server_header=False,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="viewer", daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.005)
                if not thread.is_alive():
                    raise EvalEnvError(f"the viewer could not start on {host}:{port}")
            yield Viewer(local_url(listener, host), token)
        finally:
            server.should_exit = True
            if launches := app.state.shared.get(launch.Launches):
                launches.stop_all(notice)
            thread.join(_STOP_SECONDS)
            if plays := app.state.shared.get(PlayHost):
                plays.stop()
