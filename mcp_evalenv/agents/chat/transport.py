"""Makes one HTTP request, and says whose failure it was if it broke."""

import asyncio
import json
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import httpx2

from evalenv_common.values import MAX_EXACT_INTEGER
from mcp_evalenv.agents.base import AgentCrashed, AgentError, AgentStopped
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.trace import Trace
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.version import __version__

MOST_BODY_BYTES = 8 * MEGABYTE
HEALTH_SECONDS = 20
GATEWAY_STATUSES = (502, 503, 504)

_CONNECT_SECONDS = 10
_LONGEST_LOG = 2000
_PASSING_STATUSES = (408, 409, 425, 429)
# Uncompressed, so that the limit on a body holds before it is in memory.
_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": f"mcp-evalenv/{__version__}"}


class Request(NamedTuple):
    purpose: str
    """Names it in errors, since its URL may hold a key."""
    method: str
    url: str
    headers: Mapping[str, str] = {}
    body: Any = None

    @property
    def origin(self) -> str:
        url = httpx2.URL(self.url)
        return f"{url.scheme}://{url.netloc.decode()}"

    def __repr__(self) -> str:
        return f"<Request {self.purpose}>"


class Answer(NamedTuple):
    request: Request
    status: int
    body: bytes
    retry_after: str = ""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def error(self) -> AgentError | AgentCrashed:
        cause = f"{self.request.origin} answered the {self.request.purpose} with HTTP {self.status}"
        if self.status == 500:
            return AgentCrashed(cause)
        if 300 <= self.status < 400:
            cause += ", a redirect, which is never followed. Give the final URL"
        elif self.status in (401, 403):
            cause += ". Its key is missing or wrong"
        return AgentError(cause, retry=self.status >= 500 or self.status in _PASSING_STATUSES)


class Transport:
    """One conversation's connections and cookies. It repeats no request, and follows no redirect."""

    def __init__(self, trace: Trace, *tokens: str) -> None:
        self.trace = trace
        self._tokens = tokens
        self._clients: dict[bool, httpx2.AsyncClient] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def ask(self, request: Request, seconds: float | None = None) -> Answer:
        """Whatever its status."""
        try:
            async with asyncio.timeout(seconds):
                return await self._exchange(request)
        except TimeoutError:
            raise AgentError(f"{request.origin} did not answer the {request.purpose} within {seconds:g} s") from None
        except httpx2.InvalidURL:
            raise AgentError(f"the {request.purpose}'s URL is too long or malformed", retry=False) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise AgentError(f"cannot reach {request.origin}: {str(error) or 'no connection in time'}") from None
        except httpx2.HTTPError as error:
            raise AgentError(f"the {request.purpose} to {request.origin} broke off: {type(error).__name__}") from None

    def accept(self, answer: Answer) -> Answer:
        if not answer.ok:
            self.log_body(answer)
            raise answer.error()
        return answer

    def document(self, answer: Answer) -> Any:
        """The JSON of a 2xx answer. None if it has no body."""
        try:
            body = self.accept(answer).body
            return json.loads(body, parse_int=_exact, parse_constant=lambda _: None) if body.strip() else None
        except (ValueError, RecursionError):
            self.log_body(answer)
            raise AgentError(f"the answer to the {answer.request.purpose} is not JSON") from None

    def log_body(self, answer: Answer) -> None:
        self.log(f"{answer.request.purpose}: HTTP {answer.status}: {answer.body.decode(errors='replace')}")

    def log(self, text: str) -> None:
        # Redacted first, or the cut could leave a part of a key.
        self.trace.event("log", Redactor(*self._tokens)(text)[:_LONGEST_LOG])

    async def _exchange(self, request: Request) -> Answer:
        content = None if request.body is None else json.dumps(request.body).encode()
        headers = httpx2.Headers({"Content-Type": "application/json"} if content else {})
        headers.update(request.headers)
        client, body = self._client(request.url), bytearray()
        async with client.stream(request.method, request.url, headers=headers, content=content) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MOST_BODY_BYTES:
                    # A huge error page is still an error, and not the bot's flood.
                    if not response.is_success:
                        break
                    limit = f"the limit of {MOST_BODY_BYTES // MEGABYTE} MB"
                    raise AgentStopped(f"the answer to the {request.purpose} is larger than {limit}")
        return Answer(request, response.status_code, bytes(body), response.headers.get("retry-after", ""))

    def _client(self, url: str) -> httpx2.AsyncClient:
        """A proxy from the environment could not reach our loopback, and should not see its keys."""
        local = is_loopback(httpx2.URL(url).host)
        if local not in self._clients:
            timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
            self._clients[local] = httpx2.AsyncClient(
                headers=_HEADERS, verify=_tls(), timeout=timeout, trust_env=not local, follow_redirects=False
            )
        return self._clients[local]


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _exact(digits: str) -> int | str:
    """jq would round a long id, and two messages would become one."""
    return int(digits) if len(digits) < 20 and abs(int(digits)) < MAX_EXACT_INTEGER else digits
