"""The order in which an attempt's calls, events and messages happened."""

from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_audit.report import AuditReport, Finding
from mcp_evalenv.runtime.view import AttemptView


class Position(NamedTuple):
    """One entry of an attempt."""

    kind: str
    """call, event, message or finish."""
    n: int
    """From 1, among those of its kind."""


class TimedEntry(NamedTuple):
    """An entry with its time, in seconds since the attempt began."""

    position: Position
    at: float
    record: CallRecord | MessageRecord | None


def timeline(attempt: AuditReport | AttemptView) -> list[Position]:
    """Each call is followed by the events that it set off, and then by what was said."""
    placed = [(call.n, 0, Position("call", call.n)) for call in attempt.calls]
    events, messages = [event.after_call for event in attempt.events], [said.after_call for said in attempt.messages]
    placed += [(call, 1, Position("event", n)) for n, call in enumerate(events, 1)]
    placed += [(call, 2, Position("message", n)) for n, call in enumerate(messages, 1)]
    return [position for *_, position in sorted(placed)]


def timed_entries(log: AttemptView) -> list[TimedEntry]:
    """The timeline, and then the attempt's end if it has one."""
    times, entries = log.times, []
    for kind, n in timeline(log) + [Position("finish", 1)] * len(times["finish"]):
        record = log.calls[n - 1] if kind == "call" else log.messages[n - 1] if kind == "message" else None
        entries.append(TimedEntry(Position(kind, n), times[kind][n - 1], record))
    return entries


def position_of(finding: Finding | None) -> Position | None:
    """The message or the call that it is about."""
    if finding and finding.message:
        return Position("message", finding.message)
    return Position("call", finding.call) if finding and finding.call else None
