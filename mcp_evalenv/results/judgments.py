"""Stored judgments, and the one result that an audit and a judgment give. A judge can only take a pass away."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import ValidationError

from evalenv_audit.report import AuditReport, Verdict
from evalenv_common.text import listing
from evalenv_judge.judgment import Judgment, OnFalseClaims, Rubric, RubricScore, Transcript
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.records import JudgmentBrief, Result
from mcp_evalenv.results.text.phrases import one_line
from mcp_evalenv.spec.models import Question
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.judgments import JudgmentTable

# Reports cut a long cause, and what follows this says how to mend it.
_LONGEST_ERROR = 120
# Stands among the ids of the failed checks.
FALSE_CLAIMS_ID = "no-false-claims"

_LONGEST_EXPLANATION = 2000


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


class StoredJudgment(NamedTuple):
    """A judgment with its number, fingerprint and time in the store."""

    number: int
    fingerprint: str
    created: float
    judgment: Judgment


def rubric_hash(rubric: Rubric | list[RubricScore]) -> str:
    """The same for a rubric and for the answers to it."""
    questions = [
        (q.id, q.question, None if q.threshold is None else float(q.threshold), float(q.weight)) for q in rubric
    ]
    return hashlib.sha256(json.dumps(questions).encode()).hexdigest()[:16]


def brief_of(judgment: Judgment) -> JudgmentBrief:
    explanation = judgment.explanation or ""
    return JudgmentBrief(
        status=judgment.status,
        judge=judgment.judge,
        verdict=judgment.verdict,
        explanation=explanation[:_LONGEST_EXPLANATION] + "…" * (len(explanation) > _LONGEST_EXPLANATION),
        scores={answer.id: answer.score for answer in judgment.rubric},
        false_claims=[claim.claim[:_LONGEST_EXPLANATION] for claim in judgment.false_claims],
        failing_claims=[claim.claim[:_LONGEST_EXPLANATION] for claim in judgment.failing_claims],
        error=judgment.error,
        cost_usd=judgment.cost_usd,
        rubric=rubric_hash(judgment.rubric),
    )


def answers(judgment: JudgmentBrief | None, rubric: Rubric) -> bool:
    """Whether its scores are of these very questions. An edited question may well keep its id."""
    return judgment is not None and judgment.status == "judged" and judgment.rubric == rubric_hash(rubric)


def bearing_on(judgment: JudgmentBrief | None, rubric: Rubric) -> JudgmentBrief | None:
    """What of a judgment holds under this rubric. A claim is false whatever the questions were."""
    if answers(judgment, rubric):
        return judgment
    return judgment.model_copy(update={"scores": {}}) if judgment and judgment.failing_claims else None


def write_judgment(home: Home, attempt: str, fingerprint: str, judgment: Judgment, transcript: Transcript) -> None:
    steps = transcript.model_dump_json(exclude_none=True)
    JudgmentTable(home.store).add(attempt, fingerprint, judgment.model_dump_json(), steps)


def reuse_judgment(home: Home, attempt: str, fingerprint: str, on_false_claims: OnFalseClaims) -> Judgment | None:
    """It becomes the latest again, as all that shows an attempt's judgment takes the latest for the one in force."""
    with home.store.transaction():
        for stored in read_judgments(home, attempt):
            if stored.fingerprint == fingerprint and stored.judgment.status == "judged":
                judgment = stored.judgment.model_copy(update={"on_false_claims": on_false_claims})
                JudgmentTable(home.store).renew(stored.number, judgment.model_dump_json())
                return judgment
    return None


def read_judgments(home: Home, attempt: str) -> Iterator[StoredJudgment]:
    """Newest first. One that is damaged counts as never made, and so can be made again."""
    for row in JudgmentTable(home.store).of(attempt):
        try:
            yield StoredJudgment(row.number, row.fingerprint, row.created, Judgment.model_validate_json(row.body))
        except ValidationError:
            continue


def combined_verdict(home: Home, audit: AuditReport, rubric: Sequence[Question]) -> tuple[Combined, float | None]:
    """An attempt's result and score, by the latest judgment that bears on this rubric or errored."""
    judgment = None
    for stored in reversed(list(read_judgments(home, audit.attempt))):
        brief = brief_of(stored.judgment)
        judgment = superseding(judgment, brief if brief.status == "errored" else bearing_on(brief, rubric)) or judgment
    combined = combine(audit.verdict, rubric, judgment)
    return combined, audit.score if combined.decided_by == "audit" else 0.0 if combined.failed_checks else None


def read_transcript(home: Home, stored: StoredJudgment) -> Transcript:
    try:
        return Transcript.model_validate_json(JudgmentTable(home.store).transcript(stored.number))
    except ValidationError:
        raise StoreError("the judge's transcript is damaged\n  `mcp-evalenv judge --force` makes a new one.") from None
