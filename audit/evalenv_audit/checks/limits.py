"""Checks an attempt against its case's limits."""

from collections.abc import Iterator

from evalenv_audit.evidence import Record, UnseenMessages
from evalenv_audit.report import Decision, Explanation, Finding
from evalenv_audit.rules import Limits
from evalenv_common.text import plural, printable

LIMIT_IDS = ("limit-calls", "limit-turns", "limit-seconds", "limit-reply-seconds", "limit-stopped")


def check_limits(limits: Limits, record: Record) -> Iterator[Decision]:
    last_call = len(record.calls) or None
    if limits.calls is not None:
        used = len(record.calls)
        detail = f"{plural(used, 'call')}; the limit is {limits.calls}"
        yield _check("limit-calls", used > limits.calls, detail, limits.calls + 1)
    if limits.turns is not None:
        turns = [message for message in record.messages if message.role == "agent"]
        broken = len(turns) > limits.turns
        detail = f"{plural(len(turns), 'turn')}; the limit is {limits.turns}"
        call = turns[limits.turns].after_call or None if broken else None
        yield _unless_unseen(_check("limit-turns", broken, detail, call), record)
    if limits.seconds is not None:
        detail = f"{record.elapsed:.2f} s; the limit is {limits.seconds:g} s"
        yield _check("limit-seconds", record.elapsed > limits.seconds, detail, last_call)
    if limits.reply_seconds is not None:
        wait, after_call = max(_waits(record), default=(0.0, 0))
        detail = f"the slowest reply took {wait:.2f} s; the limit is {limits.reply_seconds:g} s"
        check = _check("limit-reply-seconds", wait > limits.reply_seconds, detail, after_call or None)
        yield _unless_unseen(check, record)
    if record.stopped is not None:
        detail = f"the agent was cut off: {record.stopped}".replace("was cut off: it crashed", "crashed", 1)
        yield _check("limit-stopped", True, printable(detail), last_call)


def _waits(record: Record) -> Iterator[tuple[float, int]]:
    """How long the user waited for each answer, also for one that never came."""
    asked: float | None = 0.0
    for message in record.messages:
        if message.role == "user":
            asked = message.elapsed if asked is None else asked
        elif message.role == "agent" and asked is not None:
            yield message.elapsed - asked, message.after_call
            asked = None
    if asked is not None and record.messages_seen:
        yield record.elapsed - asked, len(record.calls)


def _check(check_id: str, broken: bool, detail: str, call: int | None) -> Decision:
    def explain() -> Explanation:
        return Explanation(detail, [Finding(call=call, status="lasting", detail=detail)] if broken else [])

    return Decision(check_id, "limit", not broken, False, False, explain)


def _unless_unseen(check: Decision, record: Record) -> Decision:
    if record.messages_seen or not check.passed:
        return check
    return Decision(check.id, "limit", False, True, False, lambda: Explanation(str(UnseenMessages(record.attempt)), []))
