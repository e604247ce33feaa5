"""Who may reach the HTTP server, which attempt a request opens, and the limits on a token."""

import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.rejections import Rejected, limit_body, too_many, unauthorized
from mcp_evalenv.server.relay import Relay
from mcp_evalenv.server.toolbox import AttemptToolbox, HarnessFailed, OnFailure, note_lost_call, tell_operator
from mcp_evalenv.server.transports.messages import REQUEST_BYTES
from mcp_evalenv.server.visits import Visits

_LONGEST_KEY = 255
_MOST_UNPLACED_TOKENS = 10_000
_LONGEST_TOKEN = 200


@dataclass(frozen=True)
class TokenLimits:
    """The lifetime, the request rate and the request size that a token is allowed."""

    ttl: float | None = None
    """For a token that has none of its own, from when its attempt was made."""
    rate: float | None = None
    """Requests a second."""
    request_bytes: int = REQUEST_BYTES


class TokenAuth:
    """Finds the attempt that a request's token opens, and applies the token's limits.

    Every request's token is looked up afresh, since another process may have made or ended it.
    """

    def __init__(
        self,
        manager: AttemptManager,
        on_failure: OnFailure | None = None,
        limits: TokenLimits | None = None,
        visits: Visits | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.manager, self._on_failure = manager, on_failure
        self.limits = limits or TokenLimits()
        self.visits = visits or Visits()
        self.relay = relay
        """Joins this process to the other workers of the same server."""
        self._unplaced: dict[str, Exception] = {}
        """Tokens that were turned away because the store could not say whose they are."""

    def admit(self, request: Request) -> AttemptToolbox:
        """Raises `Rejected`, `HarnessFailed` or `HeldElsewhere`. Later `admitted(request)` gives the toolbox."""
        toolbox = self.identify(request)
        self.count(toolbox.attempt.id)
        return toolbox

    def identify(self, request: Request) -> AttemptToolbox:
        """`admit`, but that the request is not counted."""
        token = token_of(request)
        try:
            attempt = self._opened_by(token)
        except Exception as error:
            tell_operator("a token's attempt could not be opened", error)
            if len(self._unplaced) < _MOST_UNPLACED_TOKENS:
                self._unplaced[token] = error
            raise HarnessFailed from None
        self.place_lost_calls()
        if attempt is None:
            raise unauthorized()
        limit_body(request, self.limits.request_bytes)
        if self.relay:
            self.relay.require_backend(attempt)
        toolbox = AttemptToolbox(attempt, self._on_failure, idempotency_key(request), self.manager)
        request.scope["toolbox"] = toolbox
        return toolbox

    def is_open_to(self, request: Request) -> bool:
        """Whether the token of an earlier request still holds. A store that fails has not ended it."""
        try:
            return self._opened_by(token_of(request)) is not None
        except EvalEnvError:
            return True

    def count(self, attempt: str) -> None:
        """Note a request. Raises `Rejected` past the rate."""
        if wait := self.visits.count(attempt, self.limits.rate):
            raise too_many(f"This token's rate of requests is limited to {self.limits.rate:g} a second.", wait)

    def seconds_since_visit(self, attempt: str) -> float | None:
        """None if no request has come with the attempt's token since this server started."""
        return None if (seen := self.visits.last(attempt)) is None else time.monotonic() - seen

    def place_lost_calls(self) -> None:
        """Error the attempts whose requests were turned away while the store could not be read."""
        for token, error in list(self._unplaced.items()):
            try:
                if row := self.manager.home.attempts.opened_by(token):
                    note_lost_call(self.manager.attempt_at(row), error)
            except EvalEnvError:
                continue
            del self._unplaced[token]

    def _opened_by(self, token: str) -> Attempt | None:
        attempt = self.manager.opened_by(token) if 0 < len(token) <= _LONGEST_TOKEN else None
        if attempt and self.limits.ttl:
            row = AttemptView(attempt).row
            if row.expires is None and row.created + self.limits.ttl <= time.time():
                return None
        return attempt


def admitted(request: Request | None) -> AttemptToolbox:
    assert request is not None
    toolbox: AttemptToolbox = request.scope["toolbox"]
    return toolbox


def idempotency_key(request: Request) -> str | None:
    key = request.headers.get("idempotency-key")
    if key and len(key) > _LONGEST_KEY:
        raise Rejected(400, "key_too_long", f"An Idempotency-Key has at most {_LONGEST_KEY} characters.")
    return key


def token_of(request: Request) -> str:
    return str(request.path_params["token"]) if "token" in request.path_params else bearer_token(request)


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class HostCheck:
    """Middleware that keeps web pages out, also those whose name was made to resolve to this machine."""

    def __init__(self, app: ASGIApp, host_names: frozenset[str] | None) -> None:
        """`host_names` are taken besides the names of loopback. None takes any name."""
        self._app, self._host_names = app, host_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejected = self._rejection(Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejected.response() if rejected else self._app)(scope, receive, send)

    def _rejection(self, headers: Headers) -> Rejected | None:
        host = _name_in(f"//{headers.get('host', '')}")
        if not (self._host_names is None or host in self._host_names or is_loopback(host)):
            mend = "To reach it by another, start it with --public-url or --allow-host."
            return Rejected(421, "wrong_host", f"This server does not answer to that name. {mend}")
        for origin in map(_name_in, headers.getlist("origin")):
            if not origin or not (origin == host or origin in (self._host_names or ()) or is_loopback(origin)):
                return Rejected(403, "wrong_origin", "This server takes no requests from other sites' pages.")
        return None


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
