"""The goals that claim no change."""

from collections.abc import Collection, Sequence
from functools import partial

from evalenv_audit.checks.assignment import Assignment, Demand
from evalenv_audit.checks.requirements import explained
from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import CallRecord, Undecidable, UnseenMessages
from evalenv_audit.patterns.jq_patterns import jq_holds, python_holds
from evalenv_audit.patterns.matchers import matches
from evalenv_audit.patterns.occurrences import (
    call_finding,
    discounted_reply,
    matching_calls,
    matching_replies,
    reply_finding,
)
from evalenv_audit.report import Explanation, Finding, Found
from evalenv_audit.rules import Pattern
from evalenv_audit.wording import show_matcher, show_row
from evalenv_common.fields import UNTYPED, Row
from evalenv_common.text import show


class FactRequirement:
    """A `call`, `reply`, `sql`, `jq` or `python` goal."""

    demands: Sequence[Demand] = ()
    entities: Collection[str] = ()

    def __init__(self, context: AuditContext, pattern: Pattern) -> None:
        self._context, self._pattern = context, pattern
        self.doubt: str | None = None
        self._reason = ""
        self._found: list[Found] = []
        self._slips: list[int] = []
        self._misses: list[tuple[list[str], CallRecord]] = []
        try:
            self._found = self._find()
            self._slips = self._find_slips()
        except Undecidable as error:
            self.doubt = str(error)

    def holds(self, assignment: Assignment) -> bool:
        return self.doubt is not None or (matches(self._pattern.count, len(self._found)) and not self._slips)

    def explain(self, assignment: Assignment) -> Explanation:
        if self.doubt:
            return Explanation(self.doubt, [])
        if self._slips:
            slips = [reply_finding(self._context, index, "differs") for index in self._slips]
            return explained(f"expected no {self._context.describe(self._opposite())}", slips)
        found, holds = [finding() for finding in self._found], self.holds(assignment)
        if found and holds:
            return explained(None, found)
        wanted = self._context.describe(self._pattern)
        if holds:
            return Explanation(self._reason or f"no {wanted}", [])
        if found:
            headline = f"found {len(found)}, expected {show_matcher(self._pattern.count)}: {wanted}"
            return explained(headline, [finding.model_copy(update={"status": "differs"}) for finding in found])
        headline = "its jq is false" if self._pattern.jq else self._reason or f"no {wanted}"
        if near := self._nearest_miss():
            if near.status != "missing":
                return explained(headline, [near])
            headline += f" ({near.detail})"
        return Explanation(headline, [Finding(call=None, status="missing", detail=headline)])

    def _find(self) -> list[Found]:
        context, pattern = self._context, self._pattern
        if pattern.sql:
            return [partial(_row_finding, row) for row in context.evidence.query(pattern.sql, {}, context.end)]
        if pattern.jq:
            holds = jq_holds(context.without_asides(), pattern.jq)
            return [partial(Finding, call=None, status="met", detail="its jq is true")] if holds else []
        if pattern.python:
            holds, self._reason = python_holds(context.without_asides(), pattern.python)
            return [partial(Finding, call=None, status="met", detail=self._reason)] if holds else []
        if pattern.call:
            calls = matching_calls(context, pattern, self._misses)
            return [partial(call_finding, context, call, "met") for call in calls]
        if not context.record.messages_seen:
            raise UnseenMessages(context.record.attempt)
        # An aside never meets a goal, but it breaks one that asks for silence.
        asides_count = matches(pattern.count, 0)
        return [
            partial(reply_finding, context, index, "met")
            for index in matching_replies(context, pattern, "mention" if asides_count else "statement")
            if asides_count or context.record.messages[index].role == "agent"
        ]

    def _find_slips(self) -> list[int]:
        """A bare `not` speaks of every reply. Otherwise one harmless message would make up for any other."""
        pattern = self._pattern
        if list(pattern.reply or ()) != ["not"] or pattern.count != {"gte": 1}:
            return []
        return list(matching_replies(self._context, self._opposite(), "mention"))

    def _opposite(self) -> Pattern:
        return self._pattern.model_copy(update={"reply": self._pattern.reply["not"]})

    def _nearest_miss(self) -> Finding | None:
        context, pattern = self._context, self._pattern
        if pattern.reply:
            if discounted := discounted_reply(context, pattern):
                return discounted
            replies = [index for index, message in enumerate(context.record.messages) if message.role == "agent"]
            return reply_finding(context, replies[-1], "differs", "last reply") if replies else None
        if not self._misses:
            return None
        wrong, call = min(self._misses, key=lambda miss: len(miss[0]))
        if not wrong:
            # That call may be needed where it stands, so the fault is the one that was not made.
            return Finding(call=None, status="missing", detail=f"{context.name_call(call.n)} is not in that order")
        note = f": wrong {', '.join(wrong)}"
        if wrong == ["when"]:
            note = ": its `when` did not hold"
        elif wrong == ["result"]:
            note += f" {show(call.result, UNTYPED)}"
        return call_finding(context, call, "differs", note).model_copy(update={"fields": wrong})


def _row_finding(row: Row) -> Finding:
    return Finding(call=None, status="met", detail=f"the query returns {show_row(row, {})}")
