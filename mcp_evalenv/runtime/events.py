"""Lets someone else act in answer to an agent's call."""

from functools import partial

from evalenv_audit.occurrences import matching_calls
from evalenv_audit.scene import Scene
from evalenv_audit.schema import UNTYPED, Row
from evalenv_audit.values import to_stored
from mcp_evalenv.engine.guard import DeadlineExceeded, Guard
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.limits import CALL_SECONDS
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.runtime.results import changes_json
from mcp_evalenv.spec.models import Event


def waiting_events(events: list[Event], log: Log) -> list[Event]:
    """Those that have not happened, and that the latest call might set off."""
    return [e for e in events if e.after.call == log.calls[-1].tool and all(e.id != past.id for past in log.events)]


def happen_if_due(event: Event, evidence: LogEvidence, log: Log) -> Entry | None:
    """An event that fails changes nothing, and leaves the attempt errored."""
    call, rules = log.calls[-1], evidence.rules
    fields = {"at": log.elapsed, "id": event.id}
    types = rules.arguments[call.tool]
    params = {name: to_stored(types.get(name, UNTYPED), call.args.get(name)) for name in types}
    transaction, version = Transaction(log.history), log.history.version
    try:
        scene = Scene(rules, evidence)
        if not Guard(CALL_SECONDS).run(lambda: any(match is call for match in matching_calls(scene, event.after))):
            return None
        guard = Guard(CALL_SECONDS, lambda: f"{rules.environment}/{rules.case}/event/{event.id}")
        changes, pages = guard.run(partial(_act, event, transaction, params))
        return Entry.of("event", fields, pages, changes=changes)
    except (Exception, DeadlineExceeded) as error:
        transaction.abandon()
        log.history.rewind(version)
        return Entry.of("event", fields | {"error": storable(str(error)) or "it ran past its deadline"})


def _act(event: Event, transaction: Transaction, params: Row) -> tuple[str, Pages]:
    for sql in event.do:
        transaction.run(transaction.catalog.statement(sql), params)
    changes, pages = transaction.commit()
    return changes_json(changes), pages
