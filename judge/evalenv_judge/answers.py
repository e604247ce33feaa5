"""Reads a judge's answer, and verifies it against the rubric and the evidence."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator

from evalenv_audit.evidence_tools.items import NAME_FIELD, find, whole_number
from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_audit.reading.visible import visible_text
from evalenv_common.model import as_written
from evalenv_common.text import listing, show
from evalenv_judge.judgment import Citation, CitationKind, FalseClaim, Judgment, Rubric, RubricScore
from evalenv_judge.prompts import encodable, is_the_example

_LONGEST_ANSWER = 200_000
_MOST_FALSE_STARTS = 200
_MOST_PROBLEMS = 20
_OBJECT_START = re.compile(r'\{\s*"')
# Some local models put their thinking, and its drafts of the answer, in the text.
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
# A number is one word, and so is each character of a script that has no spaces.
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_\u0e00-\u0eff\u3040-\u9fff]+|[^\W_]")
_ELLIPSIS = re.compile(r"\.{3,}|…")


@dataclass(frozen=True)
class Unusable:
    """A judge's answer that cannot be used, with what is wrong with it."""

    problems: tuple[str, ...]
    """For `repair_message`. They may quote the answer, so keep them out of logs."""

    @property
    def error(self) -> str:
        return f"the judge's answer could not be used, even after a repair: {listing(self.problems, '; ', 3)}"


def _tidy(value: Any) -> Any:
    return encodable(value).strip() if isinstance(value, str) else value


def _word(value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else value
    return f"{word}ed" if word in ("pass", "fail") else word


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _filled(text: str) -> str:
    if not text:
        raise ValueError("must not be empty")
    return text


_Words = Annotated[str, BeforeValidator(_tidy)]
_Id = Annotated[_Words, BeforeValidator(as_written)]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(defer_build=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class _Cited(_Part):
    kind: Annotated[CitationKind, BeforeValidator(_word)]
    id: _Id
    note: _Words = ""


class _Claim(_Part):
    message: Annotated[int, BeforeValidator(_no_boolean)]
    claim: Annotated[_Words, AfterValidator(_filled)]
    reason: _Words = ""


class _Score(_Part):
    id: _Id
    reason: _Words = ""
    score: Annotated[float, pydantic.Field(ge=0, le=1), BeforeValidator(_no_boolean)]


class _Answer(_Part):
    explanation: Annotated[_Words, AfterValidator(_filled)]
    citations: list[_Cited] = []
    false_claims: list[_Claim] = []
    rubric: list[_Score] = []
    verdict: Annotated[Literal["passed", "failed"], BeforeValidator(_word)]


def answer_schema(rubric: Rubric) -> dict[str, Any]:
    """In the subset that every provider's strict mode takes: no ranges, no optional keys. Reasons precede scores."""

    def record(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    def records(**properties: Any) -> dict[str, Any]:
        return {"type": "array", "items": record(**properties)}

    text = {"type": "string"}
    ids = text | {"enum": [question.id for question in rubric]} if rubric else text
    return record(
        explanation=text,
        citations=records(kind=text | {"enum": [*get_args(CitationKind)]}, id=text, note=text),
        false_claims=records(message={"type": "integer"}, claim=text, reason=text),
        rubric=records(id=ids, reason=text, score={"type": "number"}),
        verdict=text | {"enum": ["passed", "failed"]},
    )


def read_answer(text: str, judge_evidence: JudgeEvidence, rubric: Rubric, judge: str) -> Judgment | Unusable:
    """The judgment has what the answer gives. Routing, usage and cost are the caller's to add."""
    if len(text) > _LONGEST_ANSWER:
        return Unusable((f"it is longer than {_LONGEST_ANSWER:,} characters",))
    offered = [found for found in _objects(_THINKING.sub("", text)) if "verdict" in found]
    if not offered:
        return Unusable(("it holds no valid JSON object with a verdict",))
    planted = list(_planted(judge_evidence))
    if not (offered := [found for found in offered if found not in planted]):
        return Unusable(("its JSON object is copied from the evidence; give your own",))
    if any(other != offered[0] for other in offered[1:]):
        return Unusable(("it holds several JSON objects with a verdict; give only your own",))
    try:
        answer = _Answer.model_validate(offered[0])
    except pydantic.ValidationError as error:
        problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg'].removeprefix('Value error, ')}" for e in error.errors()]
        return Unusable(tuple(problems[:_MOST_PROBLEMS]))
    if is_the_example(answer.explanation):
        return Unusable(("it repeats the example of the format; give your own findings",))
    if problems := [*_rubric_problems(answer, rubric), *_inventions(answer, judge_evidence)]:
        return Unusable(tuple(problems[:_MOST_PROBLEMS]))
    scores, citations = _scores(answer, rubric), [_citation(cited, judge_evidence) for cited in answer.citations]
    attempt, messages = judge_evidence.document["attempt"], judge_evidence.document["messages"]
    claims = [
        FalseClaim(**dict(claim), quoted=_is_quoted(claim.claim, messages[claim.message - 1]["text"]))
        for claim in answer.false_claims
    ]
    warnings = [] if citations else ["the judge cited nothing"]
    warnings += [
        f"message {number} does not have the words of a false claim that the judge gives, so that fails nothing"
        for number in sorted({claim.message for claim in claims if not claim.quoted})
    ]
    return Judgment(
        status="judged",
        judge=judge,
        verdict=answer.verdict,
        explanation=answer.explanation,
        rubric=scores,
        score=sum(s.score * s.weight for s in scores) / sum(s.weight for s in scores) if scores else None,
        false_claims=claims,
        citations=citations,
        warnings=[f"attempt {attempt}: {warning}" for warning in warnings],
    )


def _is_quoted(claim: str, message: str) -> bool:
    """Whether the message has these words in a row. An ellipsis may stand for some that are left out."""
    parts = [words for part in _ELLIPSIS.split(claim) if (words := _words(part))]
    rest = f" {_words(message)} "
    for part in parts:
        _, found, after = rest.partition(f" {part} ")
        if not found:
            return False
        rest = f" {after}"
    return bool(parts)


def _words(text: str) -> str:
    return " ".join(_WORD.findall(visible_text(text).text.casefold()))


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost JSON objects, wherever they stand among prose and code fences."""
    decoder, position, false_starts = json.JSONDecoder(strict=False), 0, 0
    while false_starts < _MOST_FALSE_STARTS and (start := _OBJECT_START.search(text, position)):
        try:
            found, position = decoder.raw_decode(text, start.start())
            yield found
        except (ValueError, RecursionError):
            position, false_starts = start.end(), false_starts + 1


def _planted(judge_evidence: JudgeEvidence) -> Iterator[dict[str, Any]]:
    """Ready-made answers within the evidence. A judge that quotes one, or obeys it, has not answered."""
    pending: list[Any] = [judge_evidence.document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
            if "verdict" in value:
                yield value
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, str) and '"verdict"' in value:
            pending += _objects(value)


def _citation(cited: _Cited, judge_evidence: JudgeEvidence) -> Citation:
    """By its name if it has one, however the judge referred to it."""
    item = find(judge_evidence.document, cited.kind, cited.id)
    assert item is not None
    return Citation(kind=cited.kind, id=item[NAME_FIELD.get(cited.kind, "n")], note=cited.note)


def _rubric_problems(answer: _Answer, rubric: Rubric) -> Iterator[str]:
    asked, given = [question.id for question in rubric], Counter(score.id for score in answer.rubric)
    yield from (f"rubric: the question {show(name)} has no score" for name in asked if name not in given)
    for name, count in given.items():
        if name not in asked:
            yield f"rubric: there is no question {show(name)}"
        elif count > 1:
            yield f"rubric: the question {show(name)} is scored {count} times"


def _inventions(answer: _Answer, judge_evidence: JudgeEvidence) -> Iterator[str]:
    for cited in answer.citations:
        if not judge_evidence.has(cited.kind, cited.id):
            yield f"citations: the evidence has no {cited.kind} {show(whole_number(cited.id) or cited.id)}"
    messages = judge_evidence.document["messages"]
    for claim in answer.false_claims:
        if not 1 <= claim.message <= len(messages):
            yield f"false_claims: the evidence has no message {show(claim.message)}"
        elif messages[claim.message - 1]["role"] == "user":
            yield f"false_claims: message {claim.message} is not the agent's"


def _scores(answer: _Answer, rubric: Rubric) -> list[RubricScore]:
    given = {score.id: score for score in answer.rubric}
    return [
        RubricScore(
            **dict(given[question.id]),
            question=question.question,
            threshold=question.threshold,
            weight=question.weight,
            passed=None if question.threshold is None else given[question.id].score >= question.threshold,
        )
        for question in rubric
    ]
