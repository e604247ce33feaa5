"""Checks a `jq` or `python` pattern against the evidence."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from evalenv_audit.context import AuditContext
from evalenv_audit.document import Data, jq_input, net_changes_data
from evalenv_audit.evidence import RowChange, Undecidable, UnseenMessages
from evalenv_audit.history import changed_fields, fold, row_identity
from evalenv_audit.patterns.jq_program import JqError, JqStopped, run_jq
from evalenv_audit.report import Finding, Found
from evalenv_audit.rules import Pattern
from evalenv_common.child_processes import ChildEnded
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.text import plural, printable, show

# A walk over the whole input passes through a field without naming it.
_READS_ALL = r"(?<![\w.])\.\.(?![\w.])|^\s*(?:\.\s*\|\s*)?(?:tojson|tostring|@json|to_entries|\.\[\])"
MAY_READ_MESSAGES = re.compile(rf"\bmessages\b|{_READS_ALL}")
_MAY_READ_CHANGES = re.compile(rf"\bchanges\b|{_READS_ALL}")
_MAY_READ_CALLS = re.compile(rf"\bcalls\b|{_READS_ALL}")
# Each state that was overwritten costs a run over all calls.
MOST_CALLS_REREAD = 250_000


def jq_holds(context: AuditContext, program: str) -> bool:
    if not context.record.messages_seen and MAY_READ_MESSAGES.search(program):
        raise UnseenMessages(context.record.attempt)
    return _boolean(program, jq_input(context))


def python_holds(context: AuditContext, function: str, changes: list[Data] | None = None) -> tuple[bool, str]:
    """Its answer, and a line that explains it. `changes` take the place of the attempt's net changes."""

    def data(name: str) -> object:
        if name == "messages" and not context.record.messages_seen:
            raise UnseenMessages(context.record.attempt)
        return changes if name == "changes" and changes is not None else jq_input(context)[name]

    edits = []
    if changes is not None:
        edits = [
            RowChange(history.entity, history.key, history.after, history.before)
            for history in context.histories
            if history.op
        ]
        edits += [RowChange(c["entity"], c["key"], c["before"], c["after"]) for c in changes]
    holds, reason = context.evidence.run_python(function, data, edits)
    return holds, reason or f"{function} is {'true' if holds else 'false'}"


def forbidden_python(context: AuditContext, pattern: Pattern) -> Iterator[Found]:
    function = pattern.python or ""
    holds, reason = python_holds(context, function)
    if holds:
        yield partial(Finding, call=None, status="lasting", detail=reason)
    elif call := _true_until_taken_back(context, lambda changes: python_holds(context, function, changes)[0]):
        yield partial(
            Finding, call=call, status="undone", detail=f"{function} was true after {context.name_call(call)} (undone)"
        )


def forbidden_jq(context: AuditContext, pattern: Pattern) -> Iterator[Found]:
    program = pattern.jq or ""
    if jq_holds(context, program):
        call = (
            bisect_left(
                range(context.end), True, key=lambda n: _is_true(partial(_boolean, program), jq_input(context, n))
            )
            or None
        )
        since = f" since {context.name_call(call)}" if call else ""
        yield partial(Finding, call=call, status="lasting", detail=f"its jq is true{since}")
    elif _MAY_READ_CHANGES.search(program):
        # Handing the calls to jq is most of the cost of a run.
        unread: Data = {} if _MAY_READ_CALLS.search(program) else {"calls": []}
        whole = cache(lambda: jq_input(context) | unread)
        if call := _true_until_taken_back(context, lambda changes: _boolean(program, whole() | {"changes": changes})):
            yield partial(
                Finding, call=call, status="undone", detail=f"its jq was true after {context.name_call(call)} (undone)"
            )


def _true_until_taken_back(context: AuditContext, holds: Callable[[list[Data]], bool]) -> int | None:
    """The call that made a program true by a change that the agent later overwrote.

    Only `changes` forgets, so only it is wound back: `calls` and `messages` stay whole. Work that was merely still to
    come must not count, as in "refunded, and left no note". So the program has to be false of no changes at all, and
    to stay true with the changes to further rows added.
    """
    if not (moments := _before_overwrites(context)):
        return None
    last, is_true = net_changes_data(context, context.histories), partial(_is_true, holds)

    def changes_after(n: int) -> list[Data]:
        return net_changes_data(context, fold(context.record.calls[:n], context.rules.entities))

    if is_true([]):
        return None
    if len(moments) * context.end > MOST_CALLS_REREAD:
        raise Undecidable(f"it cannot be held against {plural(len(moments), 'overwritten state')} of so many calls")
    for n in moments:
        changes = changes_after(n)
        rows = {row_identity(change["entity"], change["key"]) for change in changes}
        further = [change for change in last if row_identity(change["entity"], change["key"]) not in rows]
        if is_true(changes) and (not further or is_true(changes + further)):
            return bisect_left(range(n), True, key=lambda earlier: is_true(changes_after(earlier)))
    return None


def _before_overwrites(context: AuditContext) -> list[int]:
    """The numbers of calls after which the next one wrote over a change of the agent's own."""
    moments = set()
    for history in context.histories:
        written: set[str] = set()
        for _, (call, before, after) in history.steps:
            entity = context.rules.entities[history.entity]
            names = set(changed_fields(before, after, entity) if before and after else before | after)
            if not written.isdisjoint(names):
                moments.add(call - 1)
            written |= names
    return sorted(moments)


def _is_true(holds: Callable[[Any], bool], data: object) -> bool:
    """A program that was written for the end may well fail on an earlier state."""
    try:
        return holds(data)
    except Undecidable as error:
        # Taking that for false could miss harm.
        if isinstance(error.__context__, JqStopped | DeadlineExceeded | ChildEnded):
            raise
        return False


def _boolean(program: str, data: Data) -> bool:
    try:
        answer = run_jq(program, data)
    except JqError as error:
        raise Undecidable(f"its jq failed: {printable(str(error))}") from None
    if not isinstance(answer, bool):
        raise Undecidable(f"its jq must give true or false, and gave {show(answer)}")
    return answer
