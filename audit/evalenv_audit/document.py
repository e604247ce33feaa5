"""The evidence as plain JSON data: the body of the audit document, and the input of `jq` patterns."""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import CallRecord, EventRecord, MessageRecord, RowChange
from evalenv_audit.history import RowHistory, Unit, fold
from evalenv_common.values import shown_moment

Data = dict[str, Any]


@lru_cache(maxsize=256)
def _moment(clock: datetime | None, waited: int) -> str | None:
    return shown_moment(clock + timedelta(seconds=waited)) if clock else None


def call_data(call: CallRecord, clock: datetime | None) -> Data:
    return {
        "n": call.n,
        "tool": call.tool,
        "args": call.sent,
        "outcome": call.outcome,
        "result": call.result,
        "error": call.error,
        "changes": [_change_data(change) | ({"late": True} if change.late else {}) for change in call.changes],
        "cause": call.cause,
        "shown": call.shown,
        "bad_arguments": call.bad_arguments,
        "at": _moment(clock, call.waited),
    } | ({"shown_result": call.shown_result} if call.shown_result else {})


def message_data(message: MessageRecord) -> Data:
    return {"role": message.role, "text": message.text, "after_call": message.after_call}


def event_data(event: EventRecord, clock: datetime | None) -> Data:
    return {
        "id": event.id,
        "after_call": event.after_call,
        "changes": [_change_data(change) for change in event.changes],
        "error": event.error,
        "after_message": event.after_message,
        "at": _moment(clock, event.waited) if event.waited else None,
        "user_call": event.call and call_data(event.call, clock),
        "wait": event.wait,
        "say": event.say,
    }


def net_changes_data(
    context: AuditContext, histories: Iterable[RowHistory], unexpected: Collection[Unit] | None = None
) -> list[Data]:
    changes = []
    for history in histories:
        if history.op:
            change = _change_data(history) | {"calls": history.calls}
            if context.has_user_calls:
                own = [context.number_of(n) for n in history.calls if not context.record.calls[n - 1].by_user]
                change |= {"calls": own, "by_user": len(own) < len(history.calls)}
            if unexpected is not None:
                change["expected"] = not any(unit in unexpected for unit in history.units)
            changes.append(change)
    return changes


def jq_input(context: AuditContext, upto: int | None = None) -> Data:
    """`{calls, changes, messages}`, whole or as it stood after a call."""
    calls = context.record.calls[:upto]
    histories = context.histories if upto is None else fold(calls, context.rules.entities)
    clock, said = context.record.clock, [m for m in context.record.messages if m.after_call <= len(calls)]
    made = [(call, call_data(call, clock) | {"n": context.number_of(call.n), "args": call.args}) for call in calls]
    return {
        "calls": [data for call, data in made if not call.by_user],
        "changes": net_changes_data(context, histories),
        "messages": [_for_jq(message) | {"after_call": context.number_of(message.after_call)} for message in said],
    }


def _for_jq(message: MessageRecord) -> Data:
    """A rule on what the agent says holds for its asides too."""
    return message_data(message) | ({"role": "agent", "aside": True} if message.role == "aside" else {})


def _change_data(change: RowChange | RowHistory) -> Data:
    return {"entity": change.entity, "op": change.op, "key": change.key, "before": change.before, "after": change.after}
