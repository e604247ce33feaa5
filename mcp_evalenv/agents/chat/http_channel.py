"""Any bot with a JSON API, described by request templates and jq."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Annotated, Any, Literal

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.tasks import backoff
from evalenv_common.text import printable
from mcp_evalenv.agents.base import AgentCrashed, AgentError
from mcp_evalenv.agents.chat.inbox import Inbox
from mcp_evalenv.agents.chat.templates import OF_ATTEMPT, OF_TURN, Template
from mcp_evalenv.agents.chat.transport import (
    HEALTH_SECONDS,
    UNHEALTHY_STATUSES,
    Answer,
    Aside,
    Ask,
    Picker,
    Request,
    Transport,
    Values,
)
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.settings import AgentSettings, checking
from mcp_evalenv.spec.nodes import SpecNode

_Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH"], pydantic.BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v)
]

_PROGRAMS = ("failed", "ready", "version", "reply", "id", "messages", "from_bot")
_PURPOSES = {"health": "health check", "start": "start", "send": "message", "poll": "poll"}

POLL_TRIES = 4

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 10
_POLL_SECONDS = 60
_LOOK_SECONDS = 5
_SETTLE_SECONDS = 1
_LONGEST_VERSION = 100
# A pause counts as the bot's time, so it stays a small share of the wait so far.
_PAUSE_SHARE = 0.02
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


class RequestStep(Model):
    """The template of one HTTP request to a bot."""

    url: Text
    method: _Method | None = None
    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    body: Any = None
    failed: Text | None = None


class HealthRequest(RequestStep):
    """The request that asks whether a bot is ready."""

    ready: Text | None = None
    version: Text | None = None


class Start(RequestStep):
    """The request that starts a conversation."""

    keep: dict[str, Text] = pydantic.Field(default_factory=dict)


class Send(Start):
    """The request that sends the user's message."""

    reply: Text | None = None


class Poll(Start):
    """The request that looks for the bot's reply."""

    reply: Text
    ready: Text | None = None
    id: Text | None = None
    messages: Text | None = None
    from_bot: Text | None = None
    every: pydantic.PositiveFloat | None = None
    look_first: bool = True


class HttpChannelOptions(Model):
    """The options of a bot with a JSON API of its own."""

    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    health: HealthRequest | None = None
    start: Start | None = None
    send: Send
    poll: Poll | None = None


class ReadyStep:
    """One request of a channel, with its template and its jq compiled."""

    def __init__(
        self, name: str, options: HttpChannelOptions, base: str, flags: Mapping[str, Any], root: SpecNode
    ) -> None:
        step: RequestStep = getattr(options, name)
        node, known = root / name, _known_to(name, options)
        method = step.method or ("POST" if name in ("start", "send") or step.body is not None else "GET")
        self.template = Template(_PURPOSES[name], method, known, flags)
        self.template.set_url(base.rstrip("/") + step.url if step.url.startswith("/") else step.url, node / "url")
        self.template.add_headers(options.headers, root / "headers")
        self.template.add_headers(step.headers, node / "headers")
        self.template.set_body(step.body, node / "body")
        known = [*known, "index"] if name == "poll" else known
        programs = {key: program for key in _PROGRAMS if (program := getattr(step, key, None)) is not None}
        self.pickers = {key: Picker(program, known, node / key) for key, program in programs.items()}
        self.kept: dict[str, Picker] = {}
        for key, program in _keep_of(step).items():
            if not _can_be_kept(key):
                (node / "keep" / key).error("cannot be a kept value's name", "Choose a word that is no placeholder.")
            self.kept[key] = Picker(program, known, node / "keep" / key)

    def read(self, answer: Answer, transport: Transport, values: Values) -> Any:
        """The answer's JSON, unless it tells of a failure. Where nothing is picked from it, any body will do."""
        if not (self.pickers or self.kept):
            transport.accept(answer)
            return None
        document = transport.document(answer)
        if "failed" in self.pickers and document is not None and self.pickers["failed"].one(document, values):
            transport.log_body(answer)
            raise AgentCrashed(f"the bot reported a failure in its answer to the {answer.request.purpose}")
        return document

    def keep(self, document: Any, values: Values, *, required: bool) -> None:
        for name, picker in self.kept.items():
            if (value := picker.one(document, values)) is not None:
                values[name] = value
            elif required and name not in values:
                raise picker.misfit("found nothing")


def ready_steps(
    options: HttpChannelOptions, base: str, flags: Mapping[str, Any], node: SpecNode
) -> dict[str, ReadyStep]:
    steps = {name: ReadyStep(name, options, base, flags, node) for name in _PURPOSES if getattr(options, name)}
    send, poll = options.send, options.poll
    if steps["send"].template.used.isdisjoint(("message", "messages")):
        (node / "send").error("the user's message is never sent", 'Put "{{message}}" or "{{messages}}" in the body.')
    if (send.reply is None) == (poll is None):
        (node / "send").error(
            "needs either `reply` here or a `poll`", "`reply` is for a bot that answers at once, as in `reply: .text`."
        )
    if poll and poll.messages is not None and None in (poll.id, poll.from_bot):
        (node / "poll").error(
            "`messages` needs `id` and `from_bot`", 'For example: `id: .id` and `from_bot: .role == "bot"`.'
        )
    elif poll and poll.id is None and steps["poll"].template.used.isdisjoint(("message_id", "turn", *send.keep)):
        (node / "poll").error(
            "cannot tell a new reply from an earlier one",
            "Give `id`, the jq for a reply's id, or poll for a value that `send` keeps, such as a job's id.",
        )
    return steps


def _known_to(name: str, options: HttpChannelOptions) -> list[str]:
    if name in ("health", "start"):
        return list(OF_ATTEMPT) if name == "start" else []
    kept = (key for step in (options.start, options.send, options.poll) for key in _keep_of(step))
    return list(dict.fromkeys([*OF_ATTEMPT, *OF_TURN, *filter(_can_be_kept, kept)]))


def _keep_of(step: RequestStep | None) -> dict[str, str]:
    return step.keep if isinstance(step, Start) else {}


def _can_be_kept(name: str) -> bool:
    return name.isidentifier() and name.isascii() and name not in (*OF_ATTEMPT, *OF_TURN, "index", "ENV")


class HttpChannel:
    """The channel to a bot with a JSON API of its own."""

    def __init__(self, base: str, settings: AgentSettings) -> None:
        with checking(HttpChannelOptions, settings.options) as (options, node):
            self._steps = ready_steps(options, base, settings.flags, node)
        self._poll = options.poll

    async def health(self, transport: Transport) -> str:
        origin, step = self._steps["send"].template.request({}).origin, self._steps.get("health")
        if step is None:
            answer = await transport.ask(Request("health check", "HEAD", f"{origin}/"), HEALTH_SECONDS)
            if answer.status in UNHEALTHY_STATUSES:
                raise answer.error()
            return f"bot at {origin}"
        document = step.read(await transport.ask(step.template.request({}), HEALTH_SECONDS), transport, {})
        if "ready" in step.pickers and not step.pickers["ready"].holds(document, {}):
            raise AgentError(f"the health check says that {origin} is not ready")
        if "version" not in step.pickers:
            return f"bot at {origin}"
        if (version := step.pickers["version"].one(document, {})) is None:
            raise step.pickers["version"].misfit("found nothing")
        return f"bot {printable(Redactor()(str(version))[:_LONGEST_VERSION])} at {origin}"

    @asynccontextmanager
    async def open(self, transport: Transport, values: Values, aside: Aside) -> AsyncIterator[Ask]:
        if start := self._steps.get("start"):
            answer = await transport.ask(start.template.request(values))
            start.keep(start.read(answer, transport, values), values, required=True)
        if self._poll is None:
            yield partial(_send, self._steps["send"], transport, values)
        else:
            polled = _Polled(self._steps, self._poll, transport, values, aside)
            yield polled.ask
            await polled.finish()


async def _send(step: ReadyStep, transport: Transport, values: Values) -> str:
    """Gives the reply, which is empty for a bot that is polled."""
    answer = await transport.ask(step.template.request(values))
    document = step.read(answer, transport, values)
    with transport.reading(answer):
        step.keep(document, values, required=True)
        if (picker := step.pickers.get("reply")) is None:
            return ""
        if (reply := picker.text(document, values)) is None:
            raise picker.misfit("found nothing")
        return reply


def pause_after(waited: float) -> float:
    return min(max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


class _Polled:
    """One conversation with a bot that answers later."""

    def __init__(
        self, steps: Mapping[str, ReadyStep], options: Poll, transport: Transport, values: Values, aside: Aside
    ) -> None:
        self._transport, self._values, self._aside = transport, values, aside
        self._every, self._may_look = options.every, options.look_first
        self._send, self._poll = steps["send"], (poll := steps["poll"])
        cursor = not poll.template.used.isdisjoint(poll.kept)
        self._inbox = Inbox(poll.pickers, values, transport.log, self._take_late, cursor)
        self._earlier_polls: list[Request] = []

    async def ask(self) -> str:
        sent = time.monotonic()
        await self._deliver()
        while (reply := await self._new_reply()) is None:
            await asyncio.sleep(self._every or pause_after(time.monotonic() - sent))
        return reply

    async def _deliver(self) -> None:
        can_look = self._poll.template.used & self._send.kept.keys() <= self._values.keys()
        if self._may_look and "id" in self._poll.pickers and can_look and not self._inbox.shows_user:
            await self._look()
        await _send(self._send, self._transport, self._values)
        if "id" not in self._poll.pickers:
            request = self._poll.template.request(self._values)
            if request in self._earlier_polls:
                cause = "the poll is the same as for an earlier message, so it could give that one's reply"
                raise AgentError(f"{cause}. Give options.poll.id", retry=False)
            self._earlier_polls.append(request)

    async def _new_reply(self) -> str | None:
        answer = await self._fetch(_POLL_SECONDS)
        document = self._poll.read(answer, self._transport, self._values)
        with self._transport.reading(answer):
            reply = self._inbox.reply_in(document)
            self._poll.keep(document, self._values, required=False)
        return reply

    async def finish(self) -> None:
        """Without `ready`, only a further poll can tell that the bot had more to say."""
        if "ready" in self._poll.pickers or not self._may_look:
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        document = None
        # A job's result may be given only once.
        with suppress(AgentError):
            answer = await self._transport.ask(self._poll.template.request(self._values), _LOOK_SECONDS)
            document = self._transport.document(answer) if answer.ok else None
        self._inbox.set_aside(document)

    def _take_late(self, text: str) -> None:
        self._aside(text)
        if "ready" not in self._poll.pickers:
            cause = "the bot went on after the text that was taken for its whole reply"
            raise AgentError(f"{cause}. Give options.poll.ready", retry=False)

    async def _look(self) -> None:
        """Set aside what is there before the message: a greeting, say."""
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                # Before its first message, a conversation may well not exist.
                answer = await self._fetch(None, may_be_missing=True)
        except TimeoutError:
            cause = f"the poll before the message took over {_LOOK_SECONDS} s"
            raise AgentError(f"{cause}. If the bot holds polls open, set options.poll.look_first to false") from None
        if answer.ok:
            self._inbox.set_aside(self._transport.document(answer))

    async def _fetch(self, seconds: float | None, may_be_missing: bool = False) -> Answer:
        """A poll changes nothing, so unlike a send it can be tried again."""
        request, tried = self._poll.template.request(self._values), 0
        while True:
            asked = None
            tried += 1
            try:
                answer = await self._transport.ask(request, seconds)
                if may_be_missing and answer.status in (400, 404, 422):
                    return answer
                if answer.retry_after.isdecimal():
                    asked = float(answer.retry_after)
                self._transport.document(answer)
                return answer
            except AgentCrashed as error:
                if tried == POLL_TRIES:
                    raise AgentCrashed(f"{POLL_TRIES} polls in a row failed: {error}") from None
            except AgentError as error:
                if tried == POLL_TRIES:
                    raise AgentError(f"{POLL_TRIES} polls in a row failed: {error}", retry=error.retry) from None
            await asyncio.sleep(backoff(tried - 1, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, asked))
