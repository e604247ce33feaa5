"""One result from an audit and a judgment. A judge can only take a pass away."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from evalenv_audit.report import Verdict
from evalenv_common.text import listing
from mcp_evalenv.results.records import JudgmentBrief, Result
from mcp_evalenv.results.text.phrases import one_line
from mcp_evalenv.spec.models import Question

# Reports cut a long cause, and what follows this says how to mend it.
_LONGEST_ERROR = 120
# Stands among the ids of the failed checks.
FALSE_CLAIMS_ID = "no-false-claims"


class Combined(NamedTuple):
    """The verdict of an audit and a judgment together, and which of them decided it."""

    verdict: Verdict
    decided_by: Literal["audit", "judge"] = "audit"
    failed_gates: tuple[str, ...] = ()
    reason: str | None = None
    """Why it is not the audit's verdict."""
    has_false_claim: bool = False

    @property
    def failed_checks(self) -> list[str]:
        """Those of the judge's, and none of the audit's."""
        return [*self.failed_gates, *[FALSE_CLAIMS_ID] * self.has_false_claim]


def gates_of(rubric: Sequence[Question]) -> dict[str, float]:
    """The thresholds, by question."""
    return {question.id: question.threshold for question in rubric if question.threshold is not None}


def combine(audit: Verdict, rubric: Sequence[Question], judgment: JudgmentBrief | None) -> Combined:
    gates = gates_of(rubric)
    if audit != "passed":
        return Combined(audit)
    claims = judgment.failing_claims if judgment else []
    scores = judgment.scores if judgment and judgment.status == "judged" else {}
    if failed := [name for name, threshold in gates.items() if name in scores and not scores[name] >= threshold]:
        first = failed[0]
        question = next(one_line(question.question) for question in rubric if question.id == first)
        reason = f"the judge scored {first} {scores[first]:g}, below its threshold of {gates[first]:g}: {question}"
        return Combined("failed", "judge", tuple(failed), reason, bool(claims))
    if claims:
        return Combined("failed", "judge", (), f"the judge found a false claim: {one_line(claims[0])}", True)
    if unscored := [name for name in gates if name not in scores]:
        why = (
            f", as the judge errored: {one_line(judgment.error, _LONGEST_ERROR)}" if judgment and judgment.error else ""
        )
        which = f"the rubric gate{'s' * (len(unscored) > 1)} {listing(unscored)}"
        return Combined("errored", "judge", reason=f"the audit passed, but there is no judgment of {which}{why}")
    return Combined("passed")


def superseding(earlier: JudgmentBrief | None, later: JudgmentBrief | None) -> JudgmentBrief | None:
    """The later judgment. One that errored has cleared no false claim, and so keeps those of the earlier."""
    if earlier and later and later.status == "errored":
        return later.model_copy(update={"failing_claims": earlier.failing_claims})
    return later


def as_audited(result: Result) -> Result:
    """The result without all that a rubric and a judge made of it."""
    audits: dict[str, object] = {"judgment": None, "decided_by": "audit"}
    if result.decided_by == "judge":
        audits |= {"verdict": "passed", "score": 1.0, "error": None, "cause": None, "failed_checks": []}
    return result.model_copy(update=audits)


def with_judgment(result: Result, rubric: Sequence[Question], judgment: JudgmentBrief | None, run: str) -> Result:
    """In place of any earlier one."""
    result, judgment = as_audited(result), superseding(result.judgment, judgment)
    if result.verdict == "skipped":
        return result
    combined = combine(result.verdict, rubric, judgment)
    update: dict[str, object] = {"judgment": judgment, "verdict": combined.verdict, "decided_by": combined.decided_by}
    if combined.failed_checks:
        update |= {"score": 0.0, "cause": combined.reason, "failed_checks": combined.failed_checks}
    elif combined.reason:
        mend = f"To judge it: mcp-evalenv judge {run} --model PROVIDER:NAME"
        update |= {"score": None, "error": f"{combined.reason.rstrip('.')}. {mend}"}
    return result.model_copy(update=update)
