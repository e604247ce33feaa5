from itertools import product

import pytest

from mcp_evalenv.results.judgments import as_audited, combine, with_judgment
from mcp_evalenv.results.records import JudgmentBrief, Result
from mcp_evalenv.spec.models import Question

RUBRICS = {
    "none": [],
    "question": [Question(id="q", question="True?")],
    "gate": [Question(id="q", question="True?", threshold=0.7), Question(id="tone", question="Kind?")],
}


def judged(verdict, **scores):
    return JudgmentBrief(status="judged", judge="j", verdict=verdict, scores={"tone": 0, **scores})


JUDGMENTS = {
    "absent": None,
    "errored": JudgmentBrief(status="errored", judge="j", error="down", scores={"q": 1}),
    "unscored": judged("passed"),
    "above": judged("passed", q=1),
    "at": judged("passed", q=0.7),
    "below": judged("failed", q=0.69),
    "above, but failed overall": judged("failed", q=1),
    "below, but passed overall": judged("passed", q=0),
}
A_PASS_WITH_A_GATE = {
    "absent": "errored",
    "errored": "errored",
    "unscored": "errored",
    "above": "passed",
    "at": "passed",
    "below": "failed",
    "above, but failed overall": "passed",
    "below, but passed overall": "failed",
}
AUDITED = {
    "passed": {"score": 1},
    "failed": {"score": 0.5, "failed_checks": ["paid"], "cause": "no refund"},
    "errored": {"error": "a tool broke", "fault": True},
}


@pytest.mark.parametrize(("audit", "rubric", "judgment"), list(product(AUDITED, RUBRICS, JUDGMENTS)))
def test_only_a_gate_changes_a_verdict_and_only_a_pass(audit, rubric, judgment):
    expected = A_PASS_WITH_A_GATE[judgment] if (audit, rubric) == ("passed", "gate") else audit
    combined = combine(audit, RUBRICS[rubric], JUDGMENTS[judgment])
    assert (combined.verdict, combined.decided_by) == (expected, "audit" if expected == audit else "judge")
    before = Result(experiment="e/a", case="c", trial=1, verdict=audit, **AUDITED[audit])
    after = with_judgment(before, RUBRICS[rubric], JUDGMENTS[judgment], "r1")
    assert after.verdict == expected
    assert after.score == (before.score if expected == audit else {"failed": 0, "errored": None}[expected])
    assert as_audited(after) == before


def test_a_failed_gate_outranks_an_open_one():
    rubric = [Question(id=name, question="True?", threshold=0.5) for name in ("open", "q")]
    assert combine("passed", rubric, judged("passed", q=0))[:3] == ("failed", "judge", ("q",))
