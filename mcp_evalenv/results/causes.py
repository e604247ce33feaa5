"""Which of an audit's checks tells the cause best."""

from collections.abc import Iterable

from evalenv_audit.report import AuditReport, Check
from evalenv_audit.values import freeze


def cause_first(report: AuditReport, checks: Iterable[Check]) -> list[Check]:
    """Failures that count lead, with harm before goals. Among the checks that passed, goals lead."""

    def rank(check: Check) -> tuple[bool, ...]:
        is_goal = check.kind == "goal"
        later = not is_goal if check.passed else is_goal
        return check.passed, not counts(report, check), check.undecided, _only_echoes(report, check), later

    return sorted(checks, key=rank)


def failed_checks(report: AuditReport) -> list[Check]:
    return [check for check in report.checks if counts(report, check) and not (check.passed or check.undecided)]


def cause_line(report: AuditReport) -> str:
    """Why a failed attempt failed. If it did harm, this tells of that, and not of something that it left undone."""
    failed = cause_first(report, failed_checks(report))
    near_misses = (finding for check in failed for finding in check.findings if finding.status == "differs")
    told = next(near_misses, failed[0]) if report.harm and failed[0].kind == "goal" else failed[0]
    return told.detail.partition("\n")[0]


def counts(report: AuditReport, check: Check) -> bool:
    return report.strict or check.severity == "gate"


def _only_echoes(report: AuditReport, check: Check) -> bool:
    """If each unexpected change is a goal's near miss, then that goal tells the cause, and goes first."""
    if check.kind != "closed_world" or not check.findings:
        return False
    goals = (goal for goal in report.checks if goal.kind == "goal")
    near = {(f.entity, freeze(f.key)) for goal in goals for f in goal.findings if f.status == "differs"}
    return all((finding.entity, freeze(finding.key)) in near for finding in check.findings)
