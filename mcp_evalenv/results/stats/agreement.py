"""What judges and reviews made of some results, and how often they agree with the audit."""

from collections.abc import Callable, Sequence
from math import fsum

from evalenv_audit.report import Verdict
from mcp_evalenv.results.records import Result, StoredModel


class JudgeFigures(StoredModel):
    """The counts and the cost of the judgments of some results."""

    judges: list[str]
    judged: int
    errored: int
    failed_by_gate: int
    disagreed: int
    with_false_claims: int
    cost_usd: float | None
    """Of the judgments whose cost is known. Null if there are none."""
    cost_unknown: int


class Agreement(StoredModel):
    """Of the reviewed attempts that a grader passed or failed, those where the review says the same."""

    agreed: int
    of: int


class ReviewFigures(StoredModel):
    """How many results have a review, and how often it agrees with the audit and with the judge."""

    reviewed: int
    audit: Agreement
    judge: Agreement


class Disagreement(StoredModel):
    """The judge's overall verdict is not the audit's."""

    id: str | None
    experiment: str
    case: str
    trial: int
    audit: Verdict
    judge: str
    explanation: str


def audit_verdict(result: Result) -> str:
    """Only a pass is ever the judge's to decide."""
    return "passed" if result.decided_by == "judge" else result.verdict


def disagree(audit: str, judge: str | None) -> bool:
    return {audit, judge} == {"passed", "failed"}


def disagreements(results: Sequence[Result]) -> list[Disagreement]:
    return [
        Disagreement.model_validate(
            dict(result) | {"audit": audit_verdict(result), "judge": said.verdict, "explanation": said.explanation}
        )
        for result in results
        if (said := result.judgment) and disagree(audit_verdict(result), said.verdict)
    ]


def judge_figures(results: Sequence[Result]) -> JudgeFigures | None:
    judgments = [result.judgment for result in results if result.judgment]
    if not judgments:
        return None
    costs = [judgment.cost_usd for judgment in judgments if judgment.cost_usd is not None]
    return JudgeFigures(
        judges=sorted({judgment.judge for judgment in judgments}),
        judged=sum(judgment.status == "judged" for judgment in judgments),
        errored=sum(judgment.status == "errored" for judgment in judgments),
        failed_by_gate=sum(result.verdict == "failed" and result.decided_by == "judge" for result in results),
        disagreed=len(disagreements(results)),
        with_false_claims=sum(bool(judgment.false_claims) for judgment in judgments),
        cost_usd=round(fsum(costs), 12) if costs else None,
        cost_unknown=len(judgments) - len(costs),
    )


def review_figures(results: Sequence[Result]) -> ReviewFigures | None:
    reviewed = [(result, result.review.verdict) for result in results if result.review]

    def agreement(verdict_of: Callable[[Result], str | None]) -> Agreement:
        agrees = [said == theirs for result, said in reviewed if (theirs := verdict_of(result)) in ("passed", "failed")]
        return Agreement(agreed=sum(agrees), of=len(agrees))

    judge = agreement(lambda result: result.judgment.verdict if result.judgment else None)
    return ReviewFigures(reviewed=len(reviewed), audit=agreement(audit_verdict), judge=judge) if reviewed else None
