"""What a case makes happen around its calls, whichever backend runs them: injections, outages, events and time."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import CallRecord
from evalenv_audit.patterns.occurrences import matching_calls
from evalenv_audit.rules import Pattern
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import UNTYPED, Row
from evalenv_common.json import dump_json, load_json
from evalenv_common.values import shown_moment, to_stored
from mcp_evalenv.backends.base import Backend, ToolRequest, ToolResult
from mcp_evalenv.backends.results import changes_json
from mcp_evalenv.compiler.manifest import WAIT_TOOL
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.limits import CALL_SECONDS
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.spec.durations import seconds_of
from mcp_evalenv.spec.models import EventSpec, InjectionSpec, Outage

Proceed = Callable[[ToolRequest], ToolResult]

_LAST_MOMENT = datetime(9999, 12, 31, tzinfo=UTC)


class Unavailable(Exception):
    """A call's failure during an outage."""


class LostResponse(Exception):
    """A call's failure as the agent sees it. The log has it as `ok`."""


class Hook:
    """Acts around one call, as an outage or an event does. It keeps nothing, and reads what it needs from the log."""

    def around(self, proceed: Proceed, request: ToolRequest) -> ToolResult:
        """Take a valid call on towards the backend, or answer it."""
        return proceed(request)

    def after(self, call: CallRecord) -> None:
        """The call, whoever made it, is the log's latest. Entries that are added here are stored together with it."""


def hooks_for(loaded_env: LoadedEnvironment, name: str, log: Log, evidence: Callable[[], LogEvidence]) -> list[Hook]:
    """From the outermost to the one next to the backend."""
    hooks: list[Hook] = []
    case = loaded_env.compiled.case(name)
    if case.injections:
        hooks.append(_Injections(case.injections))
    if case.events or case.wait_tool or loaded_env.durations:
        hooks.append(Events(loaded_env, name, log, evidence))
    if case.outages:
        hooks.append(_Outages(case.outages, loaded_env.backend, log))
    return hooks


class _Injections(Hook):
    """Adds text to results. The compiler has put in place what goes into a row."""

    def __init__(self, injections: Sequence[InjectionSpec]) -> None:
        self._injections = injections

    def around(self, proceed: Proceed, request: ToolRequest) -> ToolResult:
        result = proceed(request)
        texts = [each.text for each in self._injections if each.into and each.into.result == request.tool]
        if not texts or result.failure is not None:
            return result
        text = "\n\n".join(texts)
        reply_json = result.reply_json and dump_json(_reply_with(load_json(result.reply_json), text))
        return result._replace(
            shown_json=dump_json(_with_text(load_json(result.result_json), text)), reply_json=reply_json
        )


def _with_text(result: Any, text: str) -> Any:
    """All that the result had stays, so that the task can still be done."""
    if isinstance(result, str):
        return f"{result}\n\n{text}"
    if isinstance(result, list):
        return [*result, text]
    if isinstance(result, dict):
        return result | {"note": text if result.get("note") is None else _with_text(result["note"], text)}
    return {"result": result, "note": text}


def _reply_with(reply: dict[str, Any], text: str) -> dict[str, Any]:
    """Some clients show a model only `structuredContent`, so that gets the text too."""
    reply["content"] = [*reply.get("content", ()), {"type": "text", "text": text}]
    if places := list(_texts_in(reply.get("structuredContent"))):
        holder, key = max(places, key=lambda place: len(place[0][place[1]]))
        holder[key] = _with_text(holder[key], text)
    elif reply.get("structuredContent") is not None:
        reply["structuredContent"] = _with_text(reply["structuredContent"], text)
    return reply


def _texts_in(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each as what holds it, and its key there."""
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [(value, key)] if isinstance(part, str) else _texts_in(part)


class _Outages(Hook):
    def __init__(self, outages: Sequence[Outage], backend: Backend, log: Log) -> None:
        self._outages, self._backend, self._log = outages, backend, log

    def around(self, proceed: Proceed, request: ToolRequest) -> ToolResult:
        counts, tool = self._log.outcomes, request.tool
        nth = counts[tool, "ok"] + counts[tool, "unavailable"] + 1
        effect = next((outage.effect for outage in self._outages if outage.call == tool and nth in outage.nth), None)
        if effect == "unavailable" and not self._backend.rewindable:
            return ToolResult(failure=Unavailable())
        # It runs first, so that a call which would be refused does not use the outage up.
        result = proceed(request)
        if effect is None or result.failure is not None:
            return result
        return result._replace(failure=Unavailable() if effect == "unavailable" else LostResponse())


class Events(Hook):
    """Moves the clock, and lets someone else act in answer to a call or at a time.

    An event that fails changes nothing, and leaves the attempt errored.
    """

    def __init__(self, loaded_env: LoadedEnvironment, case: str, log: Log, evidence: Callable[[], LogEvidence]) -> None:
        self._loaded_env, self._case = loaded_env, loaded_env.compiled.case(case)
        self._log, self._evidence = log, evidence

    def around(self, proceed: Proceed, request: ToolRequest) -> ToolResult:
        if not (self._case.wait_tool and request.tool == WAIT_TOOL):
            return proceed(request)
        waited = timedelta(seconds=self._waited_after(_seconds_asked(request.args)))
        return ToolResult(dump_json({"now": shown_moment(request.history.initial_state.clock + waited)}))

    def after(self, call: CallRecord) -> None:
        log = self._log
        for event in self._to_come():
            if event.after and event.after.call == call.tool:
                self._happen(event, log.waited, call)
        if call.outcome == "invalid":
            return
        is_wait = self._case.wait_tool and call.tool == WAIT_TOOL
        if seconds := _seconds_asked(call.args) if is_wait else self._loaded_env.durations.get(call.tool):
            waited = self.pass_time(seconds)
            log.add(Entry.of("clock", {"at": log.elapsed, "waited": waited}))

    def pass_time(self, seconds: int) -> int:
        """Let each event that falls due happen at its own time. Gives where the clock ends, for the caller to log."""
        until = self._waited_after(seconds)
        timed = [(seconds_of(event.at), event) for event in self._to_come() if event.at]
        for due, event in sorted(timed, key=lambda pair: pair[0]):
            if due <= until:
                self._happen(event, due)
        return until

    def _waited_after(self, seconds: int) -> int:
        most = (_LAST_MOMENT - self._log.history.initial_state.clock) // timedelta(seconds=1)
        return min(self._log.waited + seconds, max(most, 0))

    def _to_come(self) -> list[EventSpec]:
        past = {event.id for event in self._log.events if not event.call}
        return [event for event in self._case.events if event.id not in past]

    def _happen(self, event: EventSpec, waited: int, call: CallRecord | None = None) -> None:
        """With a call, only if that matches its `after`."""
        log, evidence = self._log, self._evidence()
        rules, version = evidence.rules, log.history.version
        fields = {"at": log.elapsed, "id": event.id, "waited": waited or None}
        types, args = (rules.arguments.get(call.tool, {}), call.args) if call else ({}, {})
        params = {name: to_stored(types.get(name, UNTYPED), args.get(name)) for name in types}
        try:
            if event.after and not CallScope(CALL_SECONDS).run(partial(_matches_latest, evidence, event.after)):
                return
            changes = "[]"
            if event.do:
                if not self._loaded_env.backend.rewindable:
                    raise Fault("its SQL cannot reach the rows of this backend")
                scope = CallScope(
                    CALL_SECONDS,
                    lambda: f"{rules.environment}/{self._case.clean or rules.case}/event/{event.id}",
                    None,
                    waited,
                )
                with Transaction(log.history) as transaction:
                    scope.run(partial(_act, event, transaction, params))
                    changes = changes_json(transaction.commit(scope))
            pages = log.history.writes[-1] if log.history.version > version else None
            entry = Entry.of("event", fields | {"say": event.say}, pages, {"changes": changes})
        except (Exception, DeadlineExceeded) as error:
            log.history.rewind(version)
            entry = Entry.of("event", fields | {"error": storable(str(error)) or "it ran past its deadline"})
        log.add(entry)


def _seconds_asked(args: Row) -> int:
    return math.ceil(round(float(args["minutes"]) * 60, 3))


def _matches_latest(evidence: LogEvidence, pattern: Pattern) -> bool:
    context = AuditContext(evidence.rules, evidence)
    return any(match.n == context.end for match in matching_calls(context, pattern))


def _act(event: EventSpec, transaction: Transaction, params: Row) -> None:
    for sql in event.do:
        transaction.run(transaction.catalog.statement(sql), params)
