"""Makes one HTTP request, reads its answer with jq, and says whose failure it was if it broke."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol, Self

import httpx2

from evalenv_audit.patterns.jq_program import JqError, compile_jq, first_outputs
from evalenv_common.values import MAX_EXACT_INTEGER
from mcp_evalenv.agents.base import AgentCrashed, AgentError, AgentStopped, Trace
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.version import __version__

_MOST_RESULTS = 100_000
_DEEPEST_BLOCK = 10
_SPOKEN_TYPES = (None, "text", "output_text", "markdown", "message", "refusal")
_SPOKEN_FIELDS = ("text", "content", "parts", "refusal", "value")

MOST_BODY_BYTES = 8 * MEGABYTE
HEALTH_SECONDS = 20
# Not 501, which only says that a server lacks the method.
UNHEALTHY_STATUSES = (500, 502, 503, 504)

_CONNECT_SECONDS = 10
_LONGEST_LOG = 2000
_PASSING_STATUSES = (408, 409, 425, 429)
# Uncompressed, so that the limit on a body holds before it is in memory.
_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": f"mcp-evalenv/{__version__}"}


Values = dict[str, Any]
"""What placeholders stand for, in one conversation."""
Aside = Callable[[str], None]
"""Records text that the bot sent, and that is no reply."""
Ask = Callable[[], Awaitable[str]]
"""Delivers the values' `message`, once, and gives the reply. The caller updates the values before each message."""
_tls = cache(httpx2.create_ssl_context)


class Picker:
    """A jq program, which sees the given values as `$name`."""

    def __init__(self, program: str, names: Collection[str], node: SpecNode) -> None:
        self._path = node.path
        self._names = [name for name in names if f"${name}" in program]
        bindings = "".join(f".values.{name} as ${name} | " for name in self._names)
        self._program = f"{bindings}.data | (\n{program}\n)"
        try:
            compile_jq(self._program)
        except JqError as error:
            node.error(f"not valid jq: {error}", "For example: .choices[0].text")

    def all(self, data: Any, values: Mapping[str, Any]) -> list[Any]:
        given = {"data": data, "values": {name: values.get(name) for name in self._names}}
        try:
            return first_outputs(self._program, given, _MOST_RESULTS)
        except JqError as error:
            raise self.misfit(f"failed: {Redactor()(str(error))[:200]}") from None

    def one(self, data: Any, values: Mapping[str, Any]) -> Any:
        """None if it gives nothing."""
        results = self.all(data, values)
        if len(results) > 1:
            raise self.misfit("gave several results, and must give one")
        return results[0] if results else None

    def holds(self, data: Any, values: Mapping[str, Any]) -> bool:
        result = self.one(data, values)
        # To jq, "pending" is true.
        if not isinstance(result, bool | None):
            raise self.misfit("must give true or false")
        return bool(result)

    def text(self, data: Any, values: Mapping[str, Any]) -> str | None:
        content = self.one(data, values)
        try:
            return None if content is None else text_of(content)
        except ValueError:
            raise self.misfit("gave neither text nor content blocks") from None

    def misfit(self, cause: str) -> AgentError:
        return AgentError(f"{self._path} {cause}", retry=False)


def text_of(content: Any, depth: int = 0) -> str:
    """What the user would read: no thinking, tool calls or images. Raises `ValueError` for an unknown shape."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bool) or depth > _DEEPEST_BLOCK:
        raise ValueError
    if isinstance(content, list):
        return "\n".join(filter(None, (text_of(block, depth + 1) for block in content)))
    if not isinstance(content, dict):
        return json.dumps(content)
    kind = content.get("type")
    if content.get("thought") is True or _is_unspoken(kind):
        return ""
    fields = [content[name] for name in _SPOKEN_FIELDS if name in content]
    if not fields and kind in _SPOKEN_TYPES and not (depth and kind is None):
        raise ValueError
    return next(filter(None, (text_of(field, depth + 1) for field in fields)), "")


def _is_unspoken(kind: Any) -> bool:
    """A block of an unknown type is read, since leaving it out could hide a forbidden word."""
    words = ("thinking", "reasoning", "tool", "function", "image", "audio")
    return isinstance(kind, str) and any(word in kind for word in words)


class Request(NamedTuple):
    """An HTTP request to a bot, ready to be sent."""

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
    """A bot's HTTP response, with the request that it answers."""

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

    @contextmanager
    def reading(self, answer: Answer) -> Iterator[None]:
        """Logs the answer if it does not fit what is picked from it."""
        try:
            yield
        except AgentError:
            self.log_body(answer)
            raise

    def log_body(self, answer: Answer) -> None:
        self.log(f"{answer.request.purpose}: HTTP {answer.status}: {answer.body.decode(errors='replace')}")

    def log(self, text: str) -> None:
        # Redacted first, or the cut could leave a part of a key.
        self.trace.event("log", Redactor(*self._tokens)(text)[:_LONGEST_LOG])

    async def _exchange(self, request: Request) -> Answer:
        content = None if request.body is None else json.dumps(request.body).encode()
        headers = httpx2.Headers({"Content-Type": "application/json"} if content else {})
        if parent := self.trace.telemetry.get("TRACEPARENT"):
            headers["traceparent"] = parent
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


def _exact(digits: str) -> int | str:
    """jq would round a long id, and two messages would become one."""
    return int(digits) if len(digits) < 20 and abs(int(digits)) < MAX_EXACT_INTEGER else digits


class Channel(Protocol):
    """A way to reach a bot: it checks the bot's health and opens conversations."""

    async def health(self, transport: Transport) -> str:
        """Raise `AgentError` if the bot cannot be used, without sending it a message. Else give its version."""

    def open(self, transport: Transport, values: Values, aside: Aside) -> AbstractAsyncContextManager[Ask]:
        """One conversation. On exit it raises `AgentError` if the last reply turns out not to have been whole."""
