"""Who may reach the HTTP server, and which attempt a request opens."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_evalenv.runtime.harness import Harness
from mcp_evalenv.server.rejections import Rejected, unauthorized
from mcp_evalenv.server.toolbox import AttemptToolbox, HarnessFailed, OnFailure, tell_operator


class Gate:
    """Every request's token is looked up afresh, since another process may have made or ended it."""

    def __init__(self, harness: Harness, on_failure: OnFailure | None = None) -> None:
        self._harness, self._on_failure = harness, on_failure

    def admit(self, request: Request) -> AttemptToolbox:
        """Raises `Rejected` or `HarnessFailed`. Afterwards `admitted(request)` gives the toolbox too."""
        token = _token_of(request)
        try:
            attempt = self._harness.opened_by(token) if token else None
        except Exception as error:
            tell_operator("a token's attempt could not be opened", error)
            raise HarnessFailed from None
        if attempt is None:
            raise unauthorized()
        toolbox = request.scope["toolbox"] = AttemptToolbox(attempt, self._on_failure)
        return toolbox


def admitted(request: Request | None) -> AttemptToolbox:
    assert request is not None
    toolbox: AttemptToolbox = request.scope["toolbox"]
    return toolbox


def _token_of(request: Request) -> str:
    if "token" in request.path_params:
        return str(request.path_params["token"])
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class HostCheck:
    """Keeps web pages out, also those whose name was made to resolve to this machine."""

    def __init__(self, app: ASGIApp, host_names: frozenset[str] | None) -> None:
        """`host_names` are taken besides the names of loopback. None takes any name."""
        self._app, self._host_names = app, host_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejected = self._rejection(Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejected.response() if rejected else self._app)(scope, receive, send)

    def _rejection(self, headers: Headers) -> Rejected | None:
        host = _name_in(f"//{headers.get('host', '')}")
        if not (self._host_names is None or host in self._host_names or is_loopback(host)):
            mend = "To reach it by another name, start it with --host."
            return Rejected(421, "wrong_host", f"This server answers only to the names of loopback. {mend}")
        for origin in map(_name_in, headers.getlist("origin")):
            if not origin or not (origin == host or is_loopback(origin)):
                return Rejected(403, "wrong_origin", "This server takes no requests from other sites' pages.")
        return None


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
