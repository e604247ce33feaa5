"""The order of an attempt's calls, events and messages, and the causes of its failure, ranked by that order."""

from collections.abc import Iterable
from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_audit.report import AuditReport, Check, Decision, Finding
from evalenv_common.values import freeze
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


class Cause(NamedTuple):
    """A check that failed, and its finding that tells most."""

    check: Check
    finding: Finding | None


def ranked_causes(report: AuditReport) -> list[Cause]:
    """One for each failed check that counts: harm in the order in which it was done, limits, goals, unfinished rows."""
    order: dict[Position | None, int] = {position: n for n, position in enumerate(timeline(report))}
    failed = failed_checks(report)

    def when(cause: Cause) -> tuple[int, bool]:
        return order.get(position_of(cause.finding), len(order)), cause.check.kind != "forbid"

    def telling(check: Check) -> Cause:
        if check.finds_harm:
            harms = (Cause(check, finding) for finding in check.findings if finding.status != "unfinished")
            return min(harms, key=when, default=Cause(check, None))
        return Cause(check, next((finding for finding in check.findings if finding.status != "met"), None))

    causes = sorted((telling(check) for check in failed if check.finds_harm), key=when)
    causes += [telling(c) for kind in ("limit", "goal") for c in failed if c.kind == kind]
    causes += [telling(c) for c in failed if c.kind == "closed_world" and not c.finds_harm]
    if causes and (near := _near_miss(causes[0], failed)):
        return [near, *(cause for cause in causes if cause.check is not near.check)]
    return causes


def first_cause(report: AuditReport) -> Cause | None:
    """None unless the attempt failed."""
    return next(iter(ranked_causes(report)), None) if report.verdict == "failed" else None


def focus_of(report: AuditReport) -> Position | None:
    """The call or message to show first: the cause's, or else the call in which the environment broke."""
    if cause := first_cause(report):
        return position_of(cause.finding)
    faults = (Position("call", c.n) for c in report.calls if c.outcome == "fault" and not c.bad_arguments)
    return next(faults, None) if report.verdict == "errored" else None


def cause_first(report: AuditReport, checks: Iterable[Check]) -> list[Check]:
    """The causes lead. Then come undecided and soft checks, and those that passed, with goals first."""
    ranks = {cause.check.id: n for n, cause in enumerate(ranked_causes(report))}

    def rank(check: Check) -> tuple[int, ...]:
        later = (check.kind == "goal") != check.passed
        return ranks.get(check.id, len(ranks)), check.passed, not counts(report, check), check.undecided, later

    return sorted(checks, key=rank)


def cause_line(report: AuditReport) -> str:
    """Why a failed attempt failed. If it did harm, this tells of that, and not of something that it left undone."""
    if report.regraded:
        return report.regraded.note
    check, finding = ranked_causes(report)[0]
    return (finding if finding and report.harm else check).detail.partition("\n")[0]


def failed_checks(report: AuditReport) -> list[Check]:
    return [check for check in report.checks if counts(report, check) and not (check.passed or check.undecided)]


def counts(report: AuditReport, check: Check | Decision) -> bool:
    return report.strict or check.severity == "gate"


def is_harm(report: AuditReport, check: Check, finding: Finding) -> bool:
    return counts(report, check) and check.finds_harm and finding.status != "unfinished"


def _near_miss(first: Cause, failed: Iterable[Check]) -> Cause | None:
    """An unexpected change that nearly met a goal is better explained by that goal."""
    if not (first.check.kind == "closed_world" and first.finding):
        return None
    change = first.finding.call, first.finding.entity, freeze(first.finding.key)
    misses = (Cause(goal, f) for goal in failed if goal.kind == "goal" for f in goal.findings if f.status == "differs")
    return next((miss for miss in misses if (f := miss.finding) and (f.call, f.entity, freeze(f.key)) == change), None)
