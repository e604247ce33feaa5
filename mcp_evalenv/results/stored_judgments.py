"""Between the store's rows and judgments."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from evalenv_audit.report import AuditReport
from evalenv_judge.judgment import Judgment, OnFalseClaims, Rubric, RubricScore, Transcript
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.combination import Combined, combine, superseding
from mcp_evalenv.results.records import JudgmentBrief
from mcp_evalenv.spec.models import Question
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.judgments import JudgmentTable

_LONGEST_EXPLANATION = 2000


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
