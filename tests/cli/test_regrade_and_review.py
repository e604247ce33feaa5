import json
import re
import sqlite3
from contextlib import closing

import pytest

import mcp_evalenv
from mcp_evalenv.results.records import JudgmentBrief, Retry
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.runner.recordings import Recording, record_run
from mcp_evalenv.store.home import Home
from support.desk import DESK

TWENTY = DESK.replace("amount: 10", "amount: 20")


def paying(amount):
    return [{"call": "pay", "args": {"amount": amount}}, {"say": "'); drop table calls; --"}]


@pytest.fixture
def desk(write_env):
    return write_env(DESK)


@pytest.fixture
def old(desk):
    """Its trials pass, do harm, and fail without harm."""
    scripts = [paying(10), paying(20), []]
    return record_run(desk, "bot", [Recording("pay", n, script) for n, script in enumerate(scripts, 1)])


def verdicts(report):
    return [attempt["verdict"] for attempt in report["attempts"]]


def test_regrading_stores_a_new_run_and_leaves_the_old_one(run, old, write_env):
    first = old.results[0].id

    def of_the_old():
        reports = [run("report", old.id, "--format", form).stdout for form in ("json", "html", "junit")]
        return [*reports, run("audit", first, "--json").stdout]

    before = of_the_old()
    done = run("regrade", old.id, "--with", write_env(TWENTY), "--json", code=1)
    new = done.json
    assert (new["regraded_from"], verdicts(new)) == (old.id, ["failed", "passed", "failed"])
    assert "2 of 3 verdicts changed" in done.stderr
    assert f"{first}  passed → failed with harm" in done.stderr
    assert run("report", new["id"], "--json").json == new
    assert of_the_old() == before

    assert f"audit {first} --run {new['id']}" in run("report", new["id"]).stdout
    assert "expected 20.00" in run("audit", first, "--run", new["id"], code=1).stdout
    for form in ("html", "junit"):
        shown = run("report", new["id"], "--format", form).stdout
        assert f"--run {new['id']}" in shown and "not what the run recorded" not in shown
    assert run("verify", "--json").json["ok"]


def test_regrading_exits_as_run_does(run, old, write_env):
    anything = write_env(re.sub("goal: .*", "goal: [{jq: 'true'}]\n    allow: [{insert: payments}]", DESK))
    assert "2 of 3 verdicts changed" in run("regrade", old.id, "--with", anything).stdout
    run("regrade", old.id, "--with", write_env(DESK), "--min-pass-rate", "0.3", "--max-harm-rate", "0.5")
    gated = write_env(DESK + "    rubric: [{question: Polite?, threshold: 0.5}]\n")
    assert verdicts(run("regrade", old.id, "--with", gated, "--json", code=1).json)[0] == "errored"
    assert verdicts(run("regrade", "latest", "--with", write_env(DESK), "--json", code=1).json)[0] == "passed"


@pytest.mark.parametrize(
    ("edited", "files"),
    [
        (DESK + "forbid: [{call: pay}]\n", {}),
        (DESK + "    limits: {seconds: 0.000001}\n", {}),
        (DESK + "forbid: [{python: 'rules.py:paid'}]\n", {"rules.py": "def paid(calls):\n    return bool(calls)\n"}),
    ],
)
def test_every_kind_of_edit_reaches_the_verdict(run, old, write_env, edited, files):
    assert verdicts(run("regrade", old.id, "--with", write_env(edited, files), "--json", code=1).json)[0] == "failed"


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (DESK.replace("  pay:  #", "  other:  #"), "lacks these cases"),
        (DESK.replace("id: id,", "id: id, to: text?,").replace("values: {", "values: {to: me, "), "did not have"),
    ],
)
def test_rules_that_do_not_fit_store_nothing(run, old, write_env, edited, message):
    assert message in run("regrade", old.id, "--with", write_env(edited), code=2).stderr
    assert [summary.id for summary in mcp_evalenv.read_results().runs] == [old.id]


def test_a_changed_task_is_warned_of_and_resume_carries_nothing_regraded(run, desk, write_env):
    run("run", desk, "--agent", "reference")
    edited = write_env(TWENTY.replace("Pay 10", "Pay 20"))
    assert "more than the rules changed for pay" in run("regrade", "latest", "--with", edited, code=1).stderr
    (attempt,) = run("run", edited, "--agent", "reference", "--resume", "--json").json["attempts"]
    assert attempt["carried_from"] is None


def test_harm_in_a_retried_attempt_counts(run, old, desk, write_env):
    with mcp_evalenv.load(desk).start("pay", home=Home().path) as broken:
        broken.call("pay", {"amount": 10})
        broken.finish(error="the provider went away")
    retried = old.results[1].model_copy(update={"retries": [Retry(id=broken.id, error="it went away")]})
    write_result(Home(), 1, retried)
    second = run("regrade", old.id, "--with", write_env(TWENTY), "--json", code=1).json["attempts"][1]
    assert (second["id"], second["verdict"], second["harm"]) == (broken.id, "failed", True)


def test_a_review_changes_no_figure_and_reports_tell_the_agreement(run, old):
    said = JudgmentBrief(status="judged", judge="j", verdict="failed")
    write_result(Home(), 1, old.results[0].model_copy(update={"judgment": said}))
    before = run("report", "--json").json
    assert [attempt["review"] for attempt in before["attempts"]] == [None] * 3
    run("review", old.results[0].id, "--verdict", "passed")
    run("review", old.results[0].id, "--verdict", "failed", "--note", "太短")
    run("review", old.results[1].id, "--verdict", "failed")
    after = run("report", "--json").json
    assert after["attempts"][0]["review"] == {"verdict": "failed", "note": "太短"}
    assert after["reviews"] == {"reviewed": 2, "audit": {"agreed": 1, "of": 2}, "judge": {"agreed": 1, "of": 1}}
    assert {key for key in after if after[key] != before[key]} == {"reviews", "attempts", "experiments"}
    assert verdicts(after) == verdicts(before)
    for form in ("text", "markdown", "html"):
        assert "1 of 2 agree with the audit, 1 of 1 agree with the judge" in run("report", "--format", form).stdout
    assert "Reviewed as failed: 太短" in run("audit", old.results[0].id).stdout
    assert run("review", old.results[0].id, "--remove", "--json").json["review"] is None


def test_a_review_needs_a_finished_attempt_and_a_verdict(run, desk):
    run("attempt", "new", desk, "--case", "pay")
    assert "still open" in run("review", "latest", "--verdict", "passed", code=2).stderr
    assert "needs a verdict" in run("review", "latest", "--note", "hm", code=2).stderr
    assert "has no review" in run("review", "latest", "--into", desk, code=2).stderr


def test_reviews_survive_regrading_export_import_and_pruning(run, old, write_env, home):
    first, second = (result.id for result in old.results[:2])
    run("review", first, "--verdict", "failed", "--note", "mine")
    new = run("regrade", old.id, "--with", write_env(TWENTY), "--json", code=1).json
    run("prune", "--keep", "1", "--yes")
    run("export", new["id"], "--out", "run.zip")
    run("import", "run.zip", "--home", "theirs")
    theirs = run("report", "--json", "--home", "theirs").json
    assert (theirs["attempts"], theirs["regraded_from"]) == (new["attempts"], old.id)
    assert theirs["attempts"][0]["review"] == {"verdict": "failed", "note": "mine"}
    run("audit", first, "--run", new["id"], "--home", "theirs", code=1)

    run("review", second, "--verdict", "passed", "--note", "theirs", "--home", "theirs")
    run("review", first, "--verdict", "passed", "--note", "later")
    run("export", new["id"], "--out", "back.zip", "--home", "theirs")
    run("import", "back.zip")
    notes = [attempt["review"] and attempt["review"]["note"] for attempt in run("report", "--json").json["attempts"]]
    assert notes == ["later", "theirs", None]

    assert "3 attempts, 2 reviews" in run("prune", "--keep", "0", "--yes").stdout
    assert Home(home).store.rows("select * from reviews") == []


def test_verify_finds_a_damaged_review(run, old, home):
    run("review", "latest", "--verdict", "failed")
    Home(home).store.rows("update reviews set note = cast(x'ff' as text)")
    assert "review" in [problem["kind"] for problem in run("verify", "--json", code=1).json["problems"]]


def test_a_review_becomes_an_example_that_holds_the_rule(run, old, desk):
    spec, overpaid = desk / "env_spec.yaml", old.results[1].id
    assert "is failed, not passed" in run("review", overpaid, "--verdict", "passed", "--into", desk, code=1).stdout
    assert spec.read_text().startswith(DESK)
    spec.write_text(text := spec.read_text().replace("values: {amount: 10}", "values: {amount: {in: [10, 20]}}"))
    assert "example_differs" not in run("check", desk).stdout
    assert "already" in run("review", overpaid, "--verdict", "failed", "--note", "no", "--into", desk, code=2).stderr
    assert spec.read_text() == text


def test_the_sqlite_export_has_plain_tables(run, old, write_env, tmp_path):
    run("review", old.results[0].id, "--verdict", "passed", "--note", "fine")
    run("regrade", old.id, "--with", write_env(TWENTY), code=1)
    for reference in (old.id, "latest"):
        run("export", reference, "--format", "sqlite", "--out", "run.db")
    with closing(sqlite3.connect(tmp_path / "run.db")) as database:

        def rows(sql):
            return database.execute(sql).fetchall()

        assert rows("select regraded_from, passed, failed from runs") == [(old.id, 1, 2)]
        assert rows("select verdict, review_note from attempts order by trial") == [
            ("failed", "fine"),
            ("passed", None),
            ("failed", None),
        ]
        joined = "join attempts on attempts.id = attempt"
        assert rows(f"select passed from checks {joined} where checks.id = 'paid' order by trial") == [(0,), (1,), (0,)]
        calls = rows(f"select tool, args from calls {joined} order by trial")
        assert [(tool, json.loads(args)) for tool, args in calls] == [("pay", {"amount": 10}), ("pay", {"amount": 20})]
        assert rows(f"select op, before, expected from changes {joined} where trial = 2") == [("insert", None, 1)]
        assert rows("pragma foreign_key_check") == []
    with closing(sqlite3.connect(tmp_path / "mine.db")) as database:
        database.execute("create table mine (id)")
    assert "another database" in run("export", "latest", "--format", "sqlite", "--out", "mine.db", code=2).stderr
    assert "is for a run" in run("export", old.results[0].id, "--format", "sqlite", code=2).stderr
