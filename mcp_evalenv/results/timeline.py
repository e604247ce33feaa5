"""The order in which an attempt's calls, events and messages happened."""

from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_audit.report import AuditReport, Finding
from mcp_evalenv.runtime.log import in_order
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
    return [Position(*entry) for entry in (in_order(attempt) if isinstance(attempt, AuditReport) else attempt.order)]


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
