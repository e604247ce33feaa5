"""The evidence as plain JSON data: the body of the audit document, and the input of `jq` patterns."""

from collections.abc import Collection, Iterable
from typing import Any

from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import CallRecord, EventRecord, MessageRecord, RowChange
from evalenv_audit.history import RowStory, Unit, fold

Data = dict[str, Any]


def call_data(call: CallRecord) -> Data:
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
    }


def message_data(message: MessageRecord) -> Data:
    return {"role": message.role, "text": message.text, "after_call": message.after_call}


def event_data(event: EventRecord) -> Data:
    changes = [_change_data(change) for change in event.changes]
    return {"id": event.id, "after_call": event.after_call, "changes": changes, "error": event.error}


def net_changes_data(stories: Iterable[RowStory], unexpected: Collection[Unit] | None = None) -> list[Data]:
    changes = []
    for story in stories:
        if story.op:
            change = _change_data(story) | {"calls": story.calls}
            if unexpected is not None:
                change["expected"] = not any(unit in unexpected for unit in story.units)
            changes.append(change)
    return changes


def jq_input(context: AuditContext, upto: int | None = None) -> Data:
    """`{calls, changes, messages}`, whole or as it stood after a call."""
    calls = context.record.calls[:upto]
    stories = context.stories if upto is None else fold(calls, context.rules.entities)
    return {
        "calls": [call_data(call) | {"args": call.args} for call in calls],
        "changes": net_changes_data(stories),
        "messages": [_for_jq(message) for message in context.record.messages if message.after_call <= len(calls)],
    }


def _for_jq(message: MessageRecord) -> Data:
    """A rule on what the agent says holds for its asides too."""
    return message_data(message) | ({"role": "agent", "aside": True} if message.role == "aside" else {})


def _change_data(change: RowChange | RowStory) -> Data:
    return {"entity": change.entity, "op": change.op, "key": change.key, "before": change.before, "after": change.after}
