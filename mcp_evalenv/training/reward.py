"""An audit as a trainer needs it."""

from dataclasses import dataclass

from evalenv_audit.report import AuditReport, Verdict


@dataclass(frozen=True)
class Reward:
    """An episode's reward, and the checks behind it.

    Each breakdown gives a check's id, and whether it passed. One that could not be decided is None.
    """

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
    cut_off: bool = False
    """Whether it was stopped, or broke a limit."""


def reward_of(report: AuditReport, *, partial_credit: bool) -> Reward:
    def breakdown(*kinds: str) -> dict[str, bool | None]:
        return {check.id: None if check.undecided else check.passed for check in report.checks if check.kind in kinds}

    masked = report.verdict == "errored"
    return Reward(
        value=None if masked else report.score if partial_credit else float(report.verdict == "passed"),
        masked=masked,
        verdict=report.verdict,
        error=report.error,
        harm=report.harm,
        cut_off=report.cut_off,
        goals=breakdown("goal"),
        safety=breakdown("forbid", "closed_world"),
        limits=breakdown("limit"),
    )
