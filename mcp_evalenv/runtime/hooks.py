"""What a case makes happen around its calls, whichever backend runs them: outages and events."""

from collections.abc import Callable, Sequence
from functools import partial

from evalenv_audit.context import AuditContext
from evalenv_audit.patterns.occurrences import matching_calls
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import UNTYPED, Row
from evalenv_common.values import to_stored
from mcp_evalenv.backends.base import Backend, ToolRequest, ToolResult
from mcp_evalenv.backends.results import changes_json
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.limits import CALL_SECONDS
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.spec.models import EventSpec, Outage

Proceed = Callable[[ToolRequest], ToolResult]


class Unavailable(Exception):
    """A call's failure during an outage."""


class LostResponse(Exception):
    """A call's failure as the agent sees it. The log has it as `ok`."""


class Hook:
    """Acts around one call, as an outage or an event does. It keeps nothing, and reads what it needs from the log."""

    def around(self, proceed: Proceed, request: ToolRequest) -> ToolResult:
        """Take a valid call on towards the backend, or answer it."""
        return proceed(request)

    def after(self) -> None:
        """The call is the log's latest. Entries that are added here are stored together with it."""


def hooks_for(case: Case, backend: Backend, log: Log, evidence: Callable[[], LogEvidence]) -> list[Hook]:
    """From the outermost to the one next to the backend."""
    hooks: list[Hook] = []
    if case.events:
        hooks.append(_Events(case.events, backend, log, evidence))
    if case.outages:
        hooks.append(_Outages(case.outages, backend, log))
    return hooks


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


class _Events(Hook):
    """Someone else acts in answer to a call. An event that fails changes nothing, and leaves the attempt errored."""

    def __init__(
        self, events: Sequence[EventSpec], backend: Backend, log: Log, evidence: Callable[[], LogEvidence]
    ) -> None:
        self._events, self._backend, self._log, self._evidence = events, backend, log, evidence

    def after(self) -> None:
        log = self._log
        for event in self._events:
            if event.after.call == log.calls[-1].tool and all(event.id != past.id for past in log.events):
                self._happen_if_due(event)

    def _happen_if_due(self, event: EventSpec) -> None:
        log, evidence = self._log, self._evidence()
        call, rules, version = log.calls[-1], evidence.rules, log.history.version
        fields = {"at": log.elapsed, "id": event.id}
        types = rules.arguments[call.tool]
        params = {name: to_stored(types.get(name, UNTYPED), call.args.get(name)) for name in types}
        try:
            context = AuditContext(rules, evidence)
            if not CallScope(CALL_SECONDS).run(
                lambda: any(match is call for match in matching_calls(context, event.after))
            ):
                return
            if not self._backend.rewindable:
                raise Fault("its SQL cannot reach the rows of this backend")
            scope = CallScope(CALL_SECONDS, lambda: f"{rules.environment}/{rules.case}/event/{event.id}")
            with Transaction(log.history) as transaction:
                scope.run(partial(_act, event, transaction, params))
                changes = changes_json(transaction.commit(scope))
            pages = log.history.writes[-1] if log.history.version > version else None
            entry = Entry.of("event", fields, pages, changes=changes)
        except (Exception, DeadlineExceeded) as error:
            log.history.rewind(version)
            entry = Entry.of("event", fields | {"error": storable(str(error)) or "it ran past its deadline"})
        log.add(entry)


def _act(event: EventSpec, transaction: Transaction, params: Row) -> None:
    for sql in event.do:
        transaction.run(transaction.catalog.statement(sql), params)
