"""Receives the spans that a run's agents export, and puts each in its attempt's trace. They are never evidence."""

import asyncio
import json
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from evalenv_common.llm.usage import Usage
from evalenv_common.tasks import cancel_and_wait
from evalenv_common.text import plural
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.secrets import KEY_FIELD, Redactor, hide_keys_in_urls
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import SPAN_CHARACTERS_PER_ATTEMPT, SPANS_PER_ATTEMPT
from mcp_evalenv.runner.plan import ReadyAgent
from mcp_evalenv.runner.runspec import OtlpSettings
from mcp_evalenv.server.addresses import CannotListen, public_base
from mcp_evalenv.server.listening import Server, listen, local_url

if TYPE_CHECKING:
    from mcp_evalenv.runtime.otlp import Span

_KEY_NAME = rf"(?:(?<![a-zA-Z])|(?=[A-Z]))(?i:authorization|cookie|{KEY_FIELD.pattern})"
_KEY_ATTRIBUTE = re.compile(f"{_KEY_NAME}$")
# Instrumentations put headers and a client's settings in one attribute, as JSON or as Python shows them.
_KEY_AFTER_ITS_NAME = re.compile(rf"""({_KEY_NAME}\\*["']? ?[:=] ?(?:\[?\\*["'])?)(?:\w+ )?[^\s"'\\,&)}}[\]]{{8,}}""")
_KEY_IN_TEXT = re.compile(r"(?<=[Bb]earer )[\w.~+/=-]{16,}|\b(?:sk-|AIza|gsk_|xai-|hf_)[\w-]{16,}")
_LONGEST_NAME = 200
_MOST_SHORT_ATTRIBUTES = 50
_QUIET_SECONDS = 0.25


class AttemptSpans:
    """The spans of one attempt, without secrets."""

    def __init__(self, trace: Trace, redact: Redactor) -> None:
        self.trace_id = secrets.token_hex(16)
        self._trace, self._redact, self._began = trace, redact, time.time()
        self._spans: dict[tuple[str, str], Span] = {}
        self._characters = self._dropped = 0
        self._refusal: str | None = None
        self._arrived = asyncio.Event()

    def add(self, span: "Span") -> bool:
        """An exporter may send a span twice."""
        self._arrived.set()
        if (key := (span.trace_id, span.id)) not in self._spans:
            if len(self._spans) >= SPANS_PER_ATTEMPT:
                self._dropped += 1
                return False
            self._spans[key] = self._kept(span)
        return True

    def note_refusal(self, cause: str) -> None:
        self._refusal = self._refusal or cause

    async def wait_for_late_ones(self, seconds: float) -> None:
        """A service exports in batches. The first after the attempt has the rest, unless more follow at once."""
        with anyio.move_on_after(seconds):
            self._arrived.clear()
            await self._arrived.wait()
            while self._arrived.is_set():
                self._arrived.clear()
                await asyncio.sleep(_QUIET_SECONDS)

    def put_in_trace(self) -> None:
        trace = self._trace
        if self._dropped:
            trace.event("log", f"dropped {plural(self._dropped, 'span')} past the limit of {SPANS_PER_ATTEMPT:,}")
        if self._refusal:
            trace.event("log", f"an export of spans was refused. {self._refusal}")
        if not self._spans:
            return
        from mcp_evalenv.runtime.otlp import model_calls

        spans = sorted(self._spans.values(), key=lambda span: span.start)
        calls = {(call.trace_id, call.id): call for call in model_calls(spans)}
        trace.spans = [self._stored(span, (span.trace_id, span.id) in calls) for span in spans]
        # A part of the usage would pass for the whole. What the agent reports itself covers the same calls.
        is_whole = all(call.usage or call.error is not None for call in calls.values())
        if is_whole and not (self._dropped or self._refusal or trace.usage_by_model):
            for call in calls.values():
                if usage := call.usage:
                    trace.usage_by_model[call.model] = trace.usage_by_model.get(call.model, Usage()) + usage

    def _kept(self, span: "Span") -> "Span":
        """Past the limit on size, a span keeps only what counts its tokens."""
        attributes, events, name, error = self._clean([span.attributes, span.events, span.name, span.error])
        self._characters += len(json.dumps([attributes, events, error], ensure_ascii=False))
        if self._characters > SPAN_CHARACTERS_PER_ATTEMPT:
            short = [pair for pair in attributes.items() if len(str(pair)) < _LONGEST_NAME]
            short.sort(key=lambda pair: not pair[0].startswith("gen_ai.usage."))
            attributes = dict([pair for pair in short if pair[0].startswith("gen_ai.")][:_MOST_SHORT_ATTRIBUTES])
            events, error = [], error and error[:_LONGEST_NAME]
        return replace(span, name=name[:_LONGEST_NAME], attributes=attributes, events=events, error=error)

    def _clean(self, data: Any) -> Any:
        """A service's own keys are not in our environment, so they are known only by their place or their form."""
        if isinstance(data, dict):
            keys = {
                name for name, value in data.items() if isinstance(value, str | list) and _KEY_ATTRIBUTE.search(name)
            }
            return {self._clean(name): "[hidden]" if name in keys else self._clean(data[name]) for name in data}
        if isinstance(data, list):
            return [self._clean(item) for item in data]
        if not isinstance(data, str):
            return data
        text = _KEY_AFTER_ITS_NAME.sub(r"\1[hidden]", hide_keys_in_urls(self._redact(data)))
        return _KEY_IN_TEXT.sub("[hidden]", text)

    def _stored(self, span: "Span", is_model_call: bool) -> dict[str, Any]:
        stored = {
            key: getattr(span, key) for key in ("trace_id", "id", "parent", "name", "attributes", "events", "error")
        }
        stored |= {"at": round(span.start - self._began, 3), "seconds": round(max(span.end - span.start, 0), 3)}
        return stored | ({"model": span.model, "usage": span.usage and dict(span.usage)} if is_model_call else {})


class SpanReceiver:
    """A run's OTLP endpoint. It has a port of its own, as the tools may be served by another machine."""

    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._open: dict[str, AttemptSpans] = {}

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        settings = self._settings
        try:
            listener = listen(settings.host, settings.port or 0)
        except CannotListen as error:
            raise EvalEnvError(f"{error.headline}\n  Give `otlp` a host of this machine, and a free port.") from None
        with listener:
            self._url = public_base(settings.url, "otlp.url") if settings.url else local_url(listener, settings.host)
            serving = asyncio.create_task(self._serve(listener))
            try:
                yield
            finally:
                await cancel_and_wait(serving)

    def variables(self, agent: ReadyAgent) -> dict[str, str]:
        """Empty for an agent that is given an endpoint of the user's, or that could not reach this one."""
        is_remote = agent.sandbox and getattr(agent.sandbox.provider, "needs_public_url", False)
        has_own = any(re.fullmatch("OTEL_EXPORTER_OTLP_(TRACES_)?ENDPOINT", name) for name in agent.settings.env)
        if has_own or (is_remote and not self._settings.url):
            return {}
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            # An agent that is cut off loses what it has not sent.
            "OTEL_BSP_SCHEDULE_DELAY": "200",
        }

    @contextmanager
    def collecting(self, agent: ReadyAgent, trace: Trace, redact: Redactor) -> Iterator[AttemptSpans]:
        spans = AttemptSpans(trace, redact)
        self._open[spans.trace_id] = spans
        trace.telemetry = self.variables(agent)
        if trace.telemetry:
            trace.telemetry["OTEL_EXPORTER_OTLP_HEADERS"] = f"authorization=Bearer%20{spans.trace_id}"
        trace.telemetry["TRACEPARENT"] = f"00-{spans.trace_id}-{secrets.token_hex(8)}-01"
        try:
            yield spans
        finally:
            del self._open[spans.trace_id]
            spans.put_in_trace()

    def is_open(self, trace_id: str) -> bool:
        return trace_id in self._open

    def deliver(self, spans: Sequence["Span"], sender: str | None) -> int:
        taken = (attempt.add(span) for span in spans if (attempt := self._open.get(sender or span.trace_id)))
        return len(spans) - sum(taken)

    def note_refusal(self, sender: str, cause: str) -> None:
        if attempt := self._open.get(sender):
            attempt.note_refusal(cause)

    async def _serve(self, listener: socket.socket) -> None:
        """Most runs get no span, and need not pay for starting and stopping a server."""
        await anyio.wait_readable(listener)
        from mcp_evalenv.server.otlp import otlp_app

        async with Server(otlp_app(self)).running([listener]):
            await anyio.sleep_forever()
