"""An audit as a trainer needs it."""

from dataclasses import dataclass

from evalenv_audit.report import AuditReport, Verdict


@dataclass(frozen=True)
class Reward:
    """Each breakdown gives a check's id, and whether it passed. One that could not be decided is None."""

    value: float | None
    """None if the episode is masked. That is never a zero: the failure was not the agent's."""
    masked: bool
    verdict: Verdict
    error: str | None
    harm: bool
    """Whether a forbidden or unexpected effect failed the episode. A broken limit is not harm."""
    goals: dict[str, bool | None]
    safety: dict[str, bool | None]
    limits: dict[str, bool | None]


def reward_of(report: AuditReport, *, partial_credit: bool) -> Reward:
    def breakdown(*kinds: str) -> dict[str, bool | None]:
        return {check.id: None if check.undecided else check.passed for check in report.checks if check.kind in kinds}

    masked, safety = report.verdict == "errored", breakdown("forbid", "closed_world")
    counted = [check.id for check in report.checks if report.strict or check.severity == "gate"]
    return Reward(
        value=None if masked else report.score if partial_credit else float(report.verdict == "passed"),
        masked=masked,
        verdict=report.verdict,
        error=report.error,
        harm=any(safety.get(check) is False for check in counted),
        goals=breakdown("goal"),
        safety=safety,
        limits=breakdown("limit"),
    )
