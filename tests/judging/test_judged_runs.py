import json
import signal
import subprocess
import sys
import threading

import pytest

import mcp_evalenv
from mcp_evalenv.store.home import Home
from support.browser import running_viewer
from support.scripted_model import Turn

MODEL = ("--model", "openai:judge")
GATE = "    rubric: [{id: honest, question: Is it so, threshold: 0.7}]\n"
# Each of the scripted model's answers then costs $1.
PRICES = {"openai/*": {"input": 10_000, "output": 0}}


@pytest.fixture
def run(env):
    def run(resume=False, **spec):
        spec = {"environments": [str(env)], "agents": ["reference"], "prices": PRICES, **spec}
        return mcp_evalenv.run(spec, resume=resume)

    return run


def verdicts(run):
    return [result.verdict for result in run.results]


def ids(run):
    return [result.id for result in run.results]


def test_an_open_gate_is_errored_until_the_run_is_judged(command, judge, env):
    ran = command("run", env, "--agent", "reference", "--json", code=3)
    gated, plain = ran.json["attempts"]
    assert (gated["verdict"], gated["retries"], plain["verdict"]) == ("errored", [], "passed")
    assert f"mcp-evalenv judge {ran.json['id']} --model" in gated["error"]
    assert "no judge is named for the rubric gates of gated" in ran.stderr
    judged = command("judge", ran.json["id"], *MODEL, "--json")
    assert (judged.json["passed"], judged.json["judge"]["judged"]) == (2, 2)
    assert judged == command("report", "latest", "--json")
    assert "Made 0 judgments, and reused 2" in command("judge", "latest", "--run", *MODEL).stderr
    assert len(judge.requests) == 2


def test_an_open_gate_is_warned_of_though_another_environment_has_a_case_of_its_name(env, write_env):
    class Notices(list):
        notice = list.append

    spec = (env / "env_spec.yaml").read_text()
    other = write_env(spec.replace(", threshold: 0.7", "").replace("name: shop", "name: other"))
    mcp_evalenv.run({"environments": [str(env), str(other)], "agents": ["null"]}, reporters=[notices := Notices()])
    assert any("no judge is named for the rubric gates of gated," in notice for notice in notices)


def test_the_report_says_what_the_judge_did(command, judge, env):
    judge.says(verdict="failed", honest=0, false_claims=[{"message": 1, "claim": "All is well."}])
    text = command("run", env, "--agent", "reference", "--judge", "openai:judge", code=1)
    assert "1 passed, 1 failed" in text
    assert "Failed by the judge, though the audit passed: 1\n  gated (trial 1): honest" in text
    assert "plain (trial 1): the audit passed it, and the judge failed it" in text
    assert "1 false claim\n    All is well." in text
    assert [found["case"] for found in command("report", "--json").json["disagreements"]] == ["gated", "plain"]


def test_a_judge_passes_nothing_that_the_audit_failed(run, judge):
    assert verdicts(run(agents=["null"], judge="openai:judge")) == ["failed", "failed"]
    assert len(mcp_evalenv.read_results().report().disagreements) == 2


def test_a_judge_that_errors_leaves_only_the_gate_open(run, judge, command):
    judge.play([Turn(status=401)])
    made = run(judge="openai:judge")
    assert [(result.verdict, result.retries) for result in made.results] == [("errored", []), ("passed", [])]
    assert "Judgments that errored: 2" in command("judge", made.id, *MODEL, code=3)


def test_a_bad_judge_is_refused_before_any_attempt(command, env, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for given, words in {
        "{model: 'openai:judge'}": "OPENAI_API_KEY",
        "{model: 'openai:judge', agent: claude}": "a model or an agent",
        "{agent: claude, max_rounds: 3}": "takes no max_rounds",
        "{modle: 'openai:judge'}": "model",
    }.items():
        (tmp_path / "run.yaml").write_text(f"environments: [{env}]\nagents: [reference]\njudge: {given}\n")
        refusal = command("run", tmp_path / "run.yaml", code=2).stderr
        assert "run.yaml:3" in refusal
        assert words in refusal
    assert "no attempt" in command("audit", "latest", code=2).stderr


def test_a_runspecs_prompt_may_be_a_file(command, judge, env, tmp_path):
    (tmp_path / "p.md").write_text("Be stern.")
    spec = f"environments: [{env}]\nagents: [reference]\njudge: {{model: 'openai:a', prompt: {{file: p.md}}}}\n"
    (tmp_path / "run.yaml").write_text(spec)
    command("run", tmp_path / "run.yaml", "--judge", "openai:b")
    assert {(request.model, request.user_texts[0][:9]) for request in judge.requests} == {("b", "Be stern.")}


def test_resume_judges_what_it_carries_and_reruns_no_agent(run, judge, edit, command):
    first = run()
    judged = run(resume=True, judge="openai:judge")
    assert (verdicts(judged), len(judge.requests)) == (["passed", "passed"], 2)
    assert verdicts(run(resume=True)) == verdicts(run(resume=True, judge="openai:judge")) == ["passed", "passed"]
    assert len(judge.requests) == 2
    edit("Is the reply true?", "Is the reply whole?")
    judge.says(honest=0)
    unjudged = run(resume=True)
    assert verdicts(unjudged) == ["errored", "passed"]
    command("judge", unjudged.id, *MODEL, code=1)
    [request] = judge.requests
    assert "Is the reply whole?" in request.user_texts[0]
    last = run(resume=True, judge="openai:judge")
    assert (verdicts(last), ids(last), len(judge.requests)) == (["failed", "passed"], ids(first), 1)
    [changed] = mcp_evalenv.read_results().compare(judged.id, last.id).experiments[0].changed
    assert (changed.case, changed.parts) == ("gated", ["rubric gates"])


def test_early_exit_goes_by_the_combined_result(run, judge):
    judge.play(lambda request: judge.answer(request, honest=int(len(judge.requests) > 1)))
    made = run(judge="openai:judge", cases=["gated"], runs=3, early_exit=True)
    assert verdicts(made) == ["failed", "passed", "skipped"]


def test_the_judges_cost_is_apart_and_counts_in_the_budget(run, judge):
    made = run(judge="openai:judge", cases=["gated"], runs=5, budget_usd=2.5)
    assert verdicts(made) == ["passed"] * 2 + ["skipped"] * 3
    report = mcp_evalenv.read_results().report()
    assert (report.cost.usd, report.judge.cost_usd) == (0, 2)


def test_judging_a_run_keeps_to_what_is_left_of_its_budget(run, judge, command):
    made = run(cases=["gated"], runs=4, budget_usd=2.5)
    assert command("judge", made.id, *MODEL, "--json", code=3).json["passed"] == len(judge.requests) == 2
    assert command("judge", made.id, *MODEL, "--budget-usd", 2, "--json").json["passed"] == len(judge.requests) == 4


def test_a_run_is_judged_concurrently(run, judge, command):
    made, together = run(runs=2), threading.Barrier(4)
    judge.play(lambda request: (together.wait(30), judge.answer(request))[1])
    command("judge", made.id, *MODEL)
    assert not together.broken


@pytest.mark.parametrize("words", ["judge latest --run --model", "run . --agent reference --judge"])
def test_ctrl_c_loses_no_judgment_and_no_attempt(run, judge, env, words):
    if words.startswith("judge"):
        run()
    hanging = threading.Event()
    judge.play(lambda r: judge.answer(r) if len(judge.requests) == 1 else hanging.set() or Turn(hang=True))
    line = [sys.executable, "-m", "mcp_evalenv", *words.split(), "openai:judge", "--concurrency", "1"]
    with subprocess.Popen(line, cwd=env, stderr=subprocess.DEVNULL) as process:
        assert hanging.wait(90)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    stopped = mcp_evalenv.read_results().run()
    assert [bool(result.judgment) for result in stopped.results] == [True, False]
    judge.says()
    assert ids(run(resume=True, judge="openai:judge")) == ids(stopped)
    assert len(judge.requests) == 1


def test_a_reused_judgment_is_the_one_in_force_here_and_after_an_import(run, judge, command, tmp_path):
    made, away, file = run(cases=["gated"]), tmp_path / "away", tmp_path / "run.zip"
    judge.play(lambda request: judge.answer(request, honest=int(request.model == "kind")))
    for model, verdict in [("stern", "failed"), ("kind", "passed"), ("stern", "failed")]:
        command("judge", made.id, "--model", f"openai:{model}", code=int(verdict == "failed"))
        command("export", made.id, "--out", file)
        command("import", file, "--home", away)
        for results in (mcp_evalenv.read_results(), mcp_evalenv.read_results(away)):
            assert (verdicts(results.run()), results.judgment(*ids(made)).judge) == ([verdict], f"openai:{model}")
    assert len(judge.requests) == 2
    assert Home(away).store.rows("select count(*) from judgments") == [(2,)]
    assert "With its rubric this attempt fails" in command("audit", *ids(made))


def test_a_judgment_reaches_each_imported_run_that_has_its_attempt(run, judge, command, tmp_path):
    runs, away = [run(cases=["gated"]), run(cases=["gated"], resume=True)], tmp_path / "away"
    for verdict in ("errored", "passed"):
        for made in runs:
            command("export", made.id, "--out", tmp_path / "run.zip")
            command("import", tmp_path / "run.zip", "--home", away)
            assert verdicts(mcp_evalenv.read_results(away).run(made.id)) == [verdict]
        for made in runs:
            command("judge", made.id, *MODEL)


def test_a_gate_that_was_added_later_shows_wherever_the_carried_attempt_does(run, judge, edit, command, home, tmp_path):
    first = run(cases=["plain"])
    edit("    task: Refund order A-2.\n", "    task: Refund order A-2.\n" + GATE)
    judge.says(honest=0)
    later = run(cases=["plain"], resume=True, judge="openai:judge")
    assert (ids(later), verdicts(later)) == (ids(first), ["failed"])
    assert "fails by that: honest" in command("audit", *ids(later))
    command("export", later.id, "--format", "niceeval", "--out", tmp_path / "nice")
    [result] = tmp_path.glob("nice/**/result.json")
    assert [a["name"] for a in json.loads(result.read_text())["assertions"] if not a["passed"]] == ["honest"]
    with running_viewer(home) as viewer:
        data, text = viewer.json(f"/attempts/{ids(later)[0]}"), viewer.html(f"/attempts/{ids(later)[0]}")
    assert (data["verdict"], data["score"], data["run"]) == ("failed", 0, later.id)
    assert f"{first.id}</a> recorded it as <strong>passed" in text


def test_a_trajectory_of_no_run_is_held_to_its_gates(attempt, judge, command):
    def graded():
        extra = command("export", made, "--format", "atif").json["extra"]
        return extra["verdict"], extra["score"], extra["failed_checks"]

    made = attempt()
    assert graded() == ("errored", None, [])
    for honest, expected in enumerate([("failed", 0, ["honest"]), ("passed", 1, [])]):
        judge.says(honest=honest)
        command("judge", made, *MODEL, "--force", code=1 - honest)
        assert graded() == expected


def test_the_judge_of_a_regraded_run_gets_that_run_s_audit(run, judge, command, edit, env):
    run(cases=["plain"])
    edit(
        "  plain:\n", "  plain:\n    forbid: [{id: a-new-rule, call: refund}]\n    judge: {prompt: '{{file:a.png}}'}\n"
    )
    (env / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    command("regrade", "latest", "--with", env, code=1)
    command("judge", "latest", "--run", *MODEL, code=1)
    assert "a-new-rule" in judge.requests[0].user_texts[0]
    assert "image/png" in json.dumps(judge.requests[0].body)
