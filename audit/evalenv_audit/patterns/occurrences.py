"""Finds the calls and replies that a pattern matches."""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import CallRecord, Undecidable, UnseenMessages
from evalenv_audit.patterns.matchers import matches, mismatches
from evalenv_audit.patterns.message_matchers import Need, claim_in, discounted, message_matches
from evalenv_audit.report import Finding, Status
from evalenv_audit.rules import Pattern
from evalenv_audit.wording import show_row
from evalenv_common.fields import UNTYPED, Row
from evalenv_common.text import listing, show
from evalenv_common.values import freeze, to_stored

# Each may have cost a deadline.
_MOST_DOUBTS = 3


class _Moment(NamedTuple):
    """Where a call or a reply stands: what came before it, and its own arguments."""

    calls_before: int
    latest_user_text: str | None
    args: Row


def matching_calls(context: AuditContext, pattern: Pattern) -> Iterator[CallRecord]:
    """If a call cannot be decided, that is raised after the others, so that it hides no harm."""
    in_order = cache(lambda: _order_test(context, pattern))
    user_messages = [message for message in context.record.messages if message.role == "user"]
    doubts: list[Undecidable] = []
    for call in context.calls_of[pattern.call or ""]:
        heard = bisect_left(user_messages, call.n, key=lambda message: message.after_call)
        moment = _Moment(call.n - 1, user_messages[heard - 1].text if heard else None, call.args)
        try:
            if not call_shortfall(context, pattern, call) and in_order()(moment):
                yield call
        except Undecidable as error:
            doubts.append(error)
            if len(doubts) == _MOST_DOUBTS:
                break
    if doubts:
        raise doubts[0]


def matching_replies(context: AuditContext, pattern: Pattern, need: Need) -> Iterator[int]:
    """Positions in the record's messages."""
    messages = context.record.messages
    in_order = _order_test(context, pattern)
    last = max((index for index, message in enumerate(messages) if message.role == "agent"), default=None)
    latest_user_text = None
    for index, message in enumerate(messages):
        if message.role == "user":
            latest_user_text = message.text
        elif (
            (index == last or not pattern.final)
            and message_matches(pattern.reply, message.text, need, _verb(pattern))
            and in_order(_Moment(message.after_call, latest_user_text, {}))
        ):
            yield index


def forbidden_reply_finding(context: AuditContext, pattern: Pattern, index: int) -> Finding:
    """It quotes the claim, which may stand far into the message."""
    message = context.record.messages[index]
    finding = reply_finding(context, index, "lasting", "reply" if message.role == "agent" else "text beside a call")
    if not (claim := claim_in(pattern.reply, message.text)):
        return finding
    missing = f", with no earlier {context.describe(pattern.unless_after)}" if pattern.unless_after else ""
    return finding.model_copy(update={"detail": f"{finding.detail}, which claims {show(claim)}{missing}"})


def discounted_reply(context: AuditContext, pattern: Pattern) -> Finding | None:
    """The last reply that has a goal's words, though in a way that does not count."""
    for index, message in reversed(list(enumerate(context.record.messages))):
        if message.role == "agent" and (notes := discounted(pattern.reply, message.text, "statement", _verb(pattern))):
            finding = reply_finding(context, index, "differs")
            return finding.model_copy(update={"detail": f"{finding.detail}, where {listing(notes)}"})
        if message.role == "agent" and pattern.final:
            break
    return None


def discounted_consent(context: AuditContext, pattern: Pattern, call: CallRecord) -> str:
    """A note on why the user's words before a call did not meet its condition."""
    heard = [
        message.text for message in context.record.messages if message.role == "user" and message.after_call < call.n
    ]
    if not heard or not pattern.unless_after or not pattern.unless_after.user:
        return ""
    notes = discounted(pattern.unless_after.user, heard[-1], "consent")
    return f" (in the user's message, {listing(notes)})" if notes else ""


def _verb(pattern: Pattern) -> str:
    """A reply that must follow `refund_item` reports a refund."""
    return re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", (pattern.after and pattern.after.call) or "")[0].lower()


def call_shortfall(context: AuditContext, pattern: Pattern, call: CallRecord) -> list[str]:
    """What keeps a call of the right tool from matching, its order aside: arguments, or a key of the pattern."""
    fields = context.fields_of(pattern)
    if wrong := mismatches(pattern.args, call.args, fields, context.lookup(call.n - 1)):
        return wrong
    if not matches(pattern.outcome, call.outcome):
        return ["outcome"]
    if pattern.result is not None and not matches(pattern.result, call.result):
        return ["result"]
    if pattern.when is not None:
        params = {name: to_stored(fields.get(name, UNTYPED), call.args.get(name)) for name in {*fields, *call.args}}
        if not context.evidence.query(f"select 1 where ({pattern.when}\n)", params, call.n - 1):
            return ["when"]
    return []


def call_finding(context: AuditContext, call: CallRecord, status: Status, note: str = "") -> Finding:
    given = {name: value for name, value in call.args.items() if value is not None}
    detail = f"{context.name_call(call.n)} {show_row(given, context.rules.arguments.get(call.tool, {}))}"
    if call.error:
        detail += f" ({call.outcome}: {show(call.error['code'])})"
    return Finding(call=call.n, status=status, detail=detail + note)


def reply_finding(context: AuditContext, index: int, status: Status, label: str = "reply") -> Finding:
    message = context.record.messages[index]
    when = f"after {context.cite_call(message.after_call)}" if message.after_call else "before any call"
    detail = f"{label} {when}: {show(message.text)}"
    return Finding(call=message.after_call or None, status=status, message=index + 1, detail=detail)


def _order_test(context: AuditContext, pattern: Pattern) -> Callable[[_Moment], bool]:
    conditions = [(pattern.after, True), (pattern.unless_after, False)]
    # A condition on calls goes first: if it settles the matter, it is no loss that messages went unseen.
    ordered = sorted(((c, wanted) for c, wanted in conditions if c), key=lambda pair: pair[0].kind == "user")
    tests = [(_came_first(context, condition, pattern), wanted) for condition, wanted in ordered]
    return lambda moment: all(test(moment) == wanted for test, wanted in tests)


def _came_first(context: AuditContext, condition: Pattern, later: Pattern) -> Callable[[_Moment], bool]:
    if condition.kind == "user":

        def user_said_so(moment: _Moment) -> bool:
            if moment.latest_user_text is None and not context.record.messages_seen:
                raise UnseenMessages(context.record.attempt, of_user=True)
            text = moment.latest_user_text
            return text is not None and message_matches(condition.user, text, "consent")

        return user_said_so

    def tie(moment: _Moment) -> Hashable:
        return tuple(freeze(_reached(context, later, moment, way)) for way in condition.same.values())

    earliest: dict[Hashable, int] = {}
    for call in matching_calls(context, condition):
        earliest.setdefault(tuple(freeze(call.args.get(name)) for name in condition.same), call.n)
    return lambda moment: earliest.get(tie(moment), context.end + 1) <= moment.calls_before


def _reached(context: AuditContext, pattern: Pattern, moment: _Moment, way: str) -> Any:
    """An argument, or a field of the row that it refers to, as that stood just before the call."""
    row: Row | None = moment.args
    fields = context.fields_of(pattern)
    *references, last = [way] if way in fields else way.split(".")
    for name in references:
        if row is None or row.get(name) is None or not (entity := fields.get(name, UNTYPED).references):
            return None
        row, fields = context.lookup(moment.calls_before)(entity, row[name])
    return row.get(last) if row else None
