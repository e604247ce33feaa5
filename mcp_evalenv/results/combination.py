"""One result from an audit and a judgment. The audit stands: a judge can only take a pass away."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from evalenv_audit.report import Verdict
from evalenv_audit.wording import listing
from mcp_evalenv.results.phrases import one_line
from mcp_evalenv.results.records import JudgmentBrief, Result
from mcp_evalenv.spec.models import Question

# Reports cut a long cause, and what follows this says how to mend it.
_LONGEST_ERROR = 120


class Combined(NamedTuple):
    verdict: Verdict
    decided_by: Literal["audit", "judge"] = "audit"
    failed_gates: tuple[str, ...] = ()
    reason: str | None = None
    """Why it is not the audit's verdict."""


def gates_of(rubric: Sequence[Question]) -> dict[str, float]:
    """The thresholds, by question."""
    return {question.id: question.threshold for question in rubric if question.threshold is not None}


def combine(audit: Verdict, rubric: Sequence[Question], judgment: JudgmentBrief | None) -> Combined:
    gates = gates_of(rubric)
    if audit != "passed" or not gates:
        return Combined(audit)
    scores = judgment.scores if judgment and judgment.status == "judged" else {}
    if failed := [name for name, threshold in gates.items() if name in scores and not scores[name] >= threshold]:
        first = failed[0]
        question = next(one_line(question.question) for question in rubric if question.id == first)
        reason = f"the judge scored {first} {scores[first]:g}, below its threshold of {gates[first]:g}: {question}"
        return Combined("failed", "judge", tuple(failed), reason)
    if unscored := [name for name in gates if name not in scores]:
        why = (
            f", as the judge errored: {one_line(judgment.error, _LONGEST_ERROR)}" if judgment and judgment.error else ""
        )
        which = f"the rubric gate{'s' * (len(unscored) > 1)} {listing(unscored)}"
        return Combined("errored", "judge", reason=f"the audit passed, but there is no judgment of {which}{why}")
    return Combined("passed")


def as_audited(result: Result) -> Result:
    """The result without all that a rubric and a judge made of it."""
    audits: dict[str, object] = {"judgment": None, "decided_by": "audit"}
    if result.decided_by == "judge":
        audits |= {"verdict": "passed", "score": 1.0, "error": None, "cause": None, "failed_checks": []}
    return result.model_copy(update=audits)


def with_judgment(result: Result, rubric: Sequence[Question], judgment: JudgmentBrief | None, run: str) -> Result:
    """In place of any earlier one."""
    result = as_audited(result)
    if result.verdict == "skipped":
        return result
    combined = combine(result.verdict, rubric, judgment)
    update: dict[str, object] = {"judgment": judgment, "verdict": combined.verdict, "decided_by": combined.decided_by}
    if combined.failed_gates:
        update |= {"score": 0.0, "cause": combined.reason, "failed_checks": list(combined.failed_gates)}
    elif combined.reason:
        mend = f"To judge it: mcp-evalenv judge {run} --model PROVIDER:NAME"
        update |= {"score": None, "error": f"{combined.reason.rstrip('.')}. {mend}"}
    return result.model_copy(update=update)
