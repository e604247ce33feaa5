"""Any bot with a JSON API, described by request templates and jq."""

import asyncio
from contextlib import suppress

from evalenv_common.text import printable
from mcp_evalenv.agents.base import AgentCrashed, AgentError
from mcp_evalenv.agents.chat.channel import Aside, Values
from mcp_evalenv.agents.chat.inbox import Inbox
from mcp_evalenv.agents.chat.options import HttpOptions, checking
from mcp_evalenv.agents.chat.steps import ReadyStep, ready_steps
from mcp_evalenv.agents.chat.transport import GATEWAY_STATUSES, HEALTH_SECONDS, Answer, Request, Transport
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.settings import AgentSettings

POLL_TRIES = 4

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 10
_POLL_SECONDS = 60
_LOOK_SECONDS = 5
_SETTLE_SECONDS = 1
_LONGEST_VERSION = 100


class HttpChannel:
    def __init__(self, base: str, settings: AgentSettings) -> None:
        with checking(HttpOptions, settings.options) as (options, site):
            self._steps = ready_steps(options, base, settings.flags, site)
        self.poll_seconds = options.poll.every if options.poll else None
        self._look_first = bool(options.poll and options.poll.look_first)

    async def health(self, transport: Transport) -> str:
        origin, step = self._steps["send"].template.request({}).origin, self._steps.get("health")
        if step is None:
            answer = await transport.ask(Request("health check", "HEAD", f"{origin}/"), HEALTH_SECONDS)
            if answer.status in GATEWAY_STATUSES:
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

    async def open(self, transport: Transport, values: Values, aside: Aside) -> "_Conversation":
        if start := self._steps.get("start"):
            answer = await transport.ask(start.template.request(values))
            start.keep(start.read(answer, transport, values), values, required=True)
        if "poll" in self._steps:
            return _Polled(self._steps["send"], self._steps["poll"], transport, values, aside, self._look_first)
        return _Conversation(self._steps["send"], transport, values)


class _Conversation:
    """With a bot that answers at once."""

    def __init__(self, send: ReadyStep, transport: Transport, values: Values) -> None:
        self._send, self._transport, self._values = send, transport, values

    async def send(self) -> str | None:
        answer = await self._transport.ask(self._send.template.request(self._values))
        document = self._send.read(answer, self._transport, self._values)
        try:
            self._send.keep(document, self._values, required=True)
            picker = self._send.pickers.get("reply")
            reply = picker.text(document, self._values) if picker else None
            if picker and reply is None:
                raise picker.misfit("found nothing")
        except AgentError:
            self._transport.log_body(answer)
            raise
        return reply

    async def poll(self) -> str | None:
        """Every reply comes with its send."""

    async def finish(self) -> None:
        """Nothing can follow it."""


class _Polled(_Conversation):
    def __init__(
        self, send: ReadyStep, poll: ReadyStep, transport: Transport, values: Values, aside: Aside, look: bool
    ) -> None:
        super().__init__(send, transport, values)
        self._poll, self._aside, self._may_look = poll, aside, look
        cursor = not poll.template.used.isdisjoint(poll.kept)
        self._inbox = Inbox(poll.pickers, values, transport.log, self._take_late, cursor)
        self._earlier_polls: list[Request] = []

    async def send(self) -> None:
        can_look = self._poll.template.used & self._send.kept.keys() <= self._values.keys()
        if self._may_look and "id" in self._poll.pickers and can_look and not self._inbox.shows_user:
            await self._look()
        await super().send()
        if "id" not in self._poll.pickers:
            request = self._poll.template.request(self._values)
            if request in self._earlier_polls:
                cause = "the poll is the same as for an earlier message, so it could give that one's reply"
                raise AgentError(f"{cause}. Give options.poll.id", retry=False)
            self._earlier_polls.append(request)

    async def poll(self) -> str | None:
        answer = await self._fetch(_POLL_SECONDS)
        document = self._poll.read(answer, self._transport, self._values)
        try:
            reply = self._inbox.reply_in(document)
            self._poll.keep(document, self._values, required=False)
        except AgentError:
            self._transport.log_body(answer)
            raise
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
            pause = _FIRST_RETRY_SECONDS * 2**tried
            tried += 1
            try:
                answer = await self._transport.ask(request, seconds)
                if may_be_missing and answer.status in (400, 404, 422):
                    return answer
                if answer.retry_after.isdecimal():
                    pause = min(float(answer.retry_after), _LONGEST_RETRY_SECONDS)
                self._transport.document(answer)
                return answer
            except AgentCrashed as error:
                if tried == POLL_TRIES:
                    raise AgentCrashed(f"{POLL_TRIES} polls in a row failed: {error}") from None
            except AgentError as error:
                if tried == POLL_TRIES:
                    raise AgentError(f"{POLL_TRIES} polls in a row failed: {error}", retry=error.retry) from None
            await asyncio.sleep(pause)
