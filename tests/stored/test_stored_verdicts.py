"""`regraded/home.tar.xz` is a run by 0.1.0 of the spec beside it. Three of its attempts get another result today."""

import json
import subprocess
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.cli import main
from support.browser import running_viewer
from support.scripted_model import ScriptedModel

SPEC = Path(__file__).parent / "regraded"
STORED = {"denied": "passed", "in-words": "failed", "too-many-calls": "failed", "plain": "passed"}
TODAY = {"denied": "failed", "in-words": "passed", "too-many-calls": "failed", "plain": None}
NOTE = "Audited today"


@pytest.fixture
def results(tmp_path, home):
    subprocess.run(["tar", "-xf", SPEC / "home.tar.xz", "-C", tmp_path], check=True)
    results = mcp_evalenv.read_results(home).run("latest").results
    assert {result.case: result.verdict for result in results} == STORED
    return results


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*words):
        monkeypatch.setattr("sys.argv", ["mcp-evalenv", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, " ".join(capsys.readouterr().out.split())

    return run


def test_the_audit_and_the_viewer_give_the_stored_result_and_say_where_todays_differs(results, home, command):
    with running_viewer(home) as viewer:
        for result in results:
            report, differs = mcp_evalenv.open_attempt(result.id, home).audit(), TODAY[result.case] is not None
            assert (report.verdict, report.score, report.harm) == (result.verdict, result.score, result.harm)
            assert (report.regraded and report.regraded.verdict) == TODAY[result.case]
            code, text = command("audit", result.id)
            assert (code, text.split()[0], NOTE in text) == (
                result.verdict == "failed",
                result.verdict.upper(),
                differs,
            )
            page = viewer.json(f"/attempts/{result.id}")
            assert (page["verdict"], page["harm"]) == (result.verdict, result.harm)
            assert (NOTE in viewer.html(f"/attempts/{result.id}")) == differs
    assert command("audit", results[0].id, "--with", SPEC)[0] == 1


@pytest.mark.parametrize("kind", ["html", "junit"])
def test_a_report_says_so_beside_each_failure(results, command, kind):
    assert command("report", "latest", "--format", kind)[1].count(f". {NOTE}") >= 2


def test_exports_agree_with_the_stored_results(results, command, tmp_path):
    command("export", "latest", "--format", "niceeval", "--out", tmp_path / "nice")
    exported = [json.loads(path.read_text()) for path in (tmp_path / "nice").rglob("result.json")]
    assert {e["id"]: e["verdict"] for e in exported} == STORED
    assert all(all(a["passed"] for a in e["assertions"]) == (e["verdict"] == "passed") for e in exported)
    command("export", "latest", "--format", "atif", "--out", tmp_path / "atif")
    graded = [json.loads(path.read_text())["extra"] for path in (tmp_path / "atif").rglob("*.json")]
    assert {extra["case"]: extra["verdict"] for extra in graded} == STORED


def test_the_judge_starts_from_the_stored_verdict(results, command, monkeypatch):
    answer = {"explanation": "So.", "citations": [{"kind": "call", "id": "1", "note": "It."}], "verdict": "passed"}
    with ScriptedModel() as judge:
        judge.point_here(monkeypatch).play(lambda request: json.dumps(answer | {"rubric": []}))
        code, text = command("judge", results[1].id, "--model", "openai:j")
    assert (code, text.split()[0], NOTE in text) == (1, "FAILED", True)


def test_resume_carries_only_what_is_graded_alike(results, home):
    run = mcp_evalenv.run({"environments": [str(SPEC)], "agents": ["reference"]}, home=home, resume=True)
    assert [(r.verdict, r.harm, bool(r.carried_from)) for r in run.results] == [
        ("failed", False, False),
        ("passed", False, False),
        ("failed", False, False),
        ("passed", False, True),
    ]
