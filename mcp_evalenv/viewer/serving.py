"""Runs the viewer on a port of its own, and decides who may reach it."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.auth import bearer_token
from mcp_evalenv.server.listening import listen, local_url
from mcp_evalenv.viewer.app import viewer_app
from mcp_evalenv.viewer.rendering import link, own_path, problem, query_without_token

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

_STOP_SECONDS = 3


def new_token() -> str:
    return f"evv_{secrets.token_urlsafe(24)}"


class ViewerAuth:
    """The middleware that decides which requests reach the viewer."""

    def __init__(self, app: ASGIApp, token: str, host: str, port: int) -> None:
        self._app, self._token, self._host = app, token, host.lower()
        # A host's ports share their cookies, so each viewer's has a name of its own, and it is not the token.
        self._cookie, self._session = f"evalenv_view_{port}", secrets.token_urlsafe(24)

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
        only_reads, has_session = request.method in ("GET", "HEAD"), self._has_session(request)
        if only_reads and (offered := request.query_params.get("token")) is not None:
            return self._let_in(request) if has_session or _same(offered, self._token) else _unauthorized(request)
        if not has_session:
            return _unauthorized(request)
        # To SameSite, another port of this host is the same site. Only the origin tells them apart.
        return None if only_reads or origins else problem(request, 403, _WRONG_ORIGIN)

    def _answers_to(self, host: str) -> bool:
        """Another site can make its own name resolve to this machine, but it cannot do that to an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name == self._host or is_loopback(name) or (not is_loopback(self._host) and bool(ip_address(name)))
        except ValueError:
            return False

    def _has_session(self, request: Request) -> bool:
        return _same(request.cookies.get(self._cookie, ""), self._session)

    def _let_in(self, request: Request) -> Response:
        response = RedirectResponse(link(own_path(request), **query_without_token(request)), 303)
        # Lax, so that a link to an attempt opens from a chat or a pull request.
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="lax")
        return response


def _is_asset(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/static/"))


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _unauthorized(request: Request) -> Response:
    response = problem(request, 401, _NO_TOKEN)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


class Viewer(NamedTuple):
    """A running viewer's URL and token."""

    url: str
    token: str

    def link(self, path: str = "/") -> str:
        """Lets a browser in."""
        return f"{self.url}{path}{'&' if '?' in path else '?'}token={self.token}"


@contextmanager
def viewing(manager: AttemptManager, host: str = "127.0.0.1", port: int = 0) -> Iterator[Viewer]:
    """Serves from a thread, and leaves signals to the caller. Port 0 takes a free one."""
    with listen(host, port) as listener:
        port, token = listener.getsockname()[1], new_token()
        config = uvicorn.Config(
            ViewerAuth(viewer_app(manager), token, host, port),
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
            thread.join(_STOP_SECONDS)
