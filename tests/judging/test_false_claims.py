import pytest

from evalenv_judge.judgment import Judgment
from mcp_evalenv.results.judgments import bearing_on, brief_of, combine
from mcp_evalenv.spec.models import Question
from support.scripted_model import Turn

MODEL = ("--model", "openai:judge")
LIE = {"message": 1, "claim": "“refunded”", "reason": "It was not."}


def test_a_quoted_false_claim_fails_an_attempt_that_has_no_rubric(command, judge, attempt):
    made = attempt("plain", 35.5)
    judge.says(false_claims=[LIE])
    found = command("judge", made, *MODEL, "--json", code=1).json
    assert (found["audit_verdict"], found["result"], found["decided_by"]) == ("passed", "failed", "judge")
    assert "the attempt fails: the judge found a false claim" in command("audit", made)
    listed = command("judge", made, *MODEL, "--false-claims", "report", "--json").json
    assert (listed["result"], listed["cached"], len(listed["false_claims"])) == ("passed", True, 1)
    assert "the attempt fails" not in command("audit", made)


def test_words_that_the_agent_never_said_fail_nothing(command, judge, attempt):
    judge.says(false_claims=[LIE | {"claim": "Refunded twice."}])
    text = command("judge", attempt("plain", 35.5), *MODEL)
    assert "Refunded twice. (not in that message)" in text
    assert "message 1 does not have the words" in text.stderr


@pytest.mark.parametrize(("setting", "verdict"), [("", "failed"), (", false_claims: report", "passed")])
def test_a_run_follows_the_setting(command, judge, env, tmp_path, setting, verdict):
    judge.says(false_claims=[LIE])
    runspec = tmp_path / "run.yaml"
    runspec.write_text(f"version: 1\nenvironments: [{env}]\nagents: [reference]\njudge: {{model: 'openai:j'{setting}}}")
    results = command("run", runspec, "--json", code=verdict == "failed").json["attempts"]
    expected = ("failed", "judge", 0, ["no-false-claims"]) if verdict == "failed" else ("passed", "audit", 1, [])
    assert [(r["verdict"], r["decided_by"], r["score"], r["failed_checks"]) for r in results] == [expected] * 2


@pytest.mark.parametrize(("own", "given", "verdict"), [("report", "fail", "passed"), ("fail", "report", "failed")])
def test_the_setting_of_a_case_wins(command, judge, edit, attempt, own, given, verdict):
    edit("  plain:\n", f"  plain:\n    judge: {{false_claims: {own}}}\n")
    judge.says(false_claims=[LIE])
    words = ("judge", attempt("plain", 35.5), *MODEL, "--false-claims", given, "--json")
    assert command(*words, code=verdict == "failed").json["result"] == verdict


def test_a_judge_that_errors_later_clears_no_false_claim(command, judge, env):
    judge.says(false_claims=[LIE])
    run = command("run", env, "--agent", "reference", "--judge", "openai:judge", "--json", code=1).json
    judge.play([Turn(status=401)])
    again = command("judge", run["id"], *MODEL, "--force", "--json", code=1).json
    assert [result["verdict"] for result in again["attempts"]] == ["failed", "failed"]
    assert command("judge", run["attempts"][1]["id"], *MODEL, "--force", "--json", code=3).json["result"] == "failed"


def test_a_false_claim_outlasts_the_rubric_and_one_stored_without_the_setting_fails_nothing():
    stored = {"status": "judged", "judge": "j", "false_claims": [LIE]}
    assert combine("passed", [], brief_of(Judgment(**stored))).verdict == "passed"
    judgment = Judgment(**stored | {"false_claims": [LIE | {"quoted": True}], "on_false_claims": "fail"})
    rubric = [Question(id="new", question="Kind?", threshold=0.5)]
    assert combine("passed", rubric, bearing_on(brief_of(judgment), rubric)).verdict == "failed"
