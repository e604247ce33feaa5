import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.results.reader import read_results
from mcp_evalenv.results.records import AgentTrace
from mcp_evalenv.runner.recordings import Recording, record_run
from mcp_evalenv.store.home import Home
from support.shop import shop

CASE = "task: Refund A-1.\ngoal: [{insert: refunds, values: {order_id: A-1, amount: 20}}]\n"
PAY = {"call": "refund", "args": {"order_id": "A-1", "amount": 20}}


@pytest.fixture
def folder(write_env):
    return write_env(shop(CASE))


def recorded(environment):
    return record_run(environment, "old", [Recording("it", 1, [PAY])])


def test_an_empty_home_has_no_results_and_is_not_made(home):
    results = read_results()
    assert (results.runs, results.experiments, results.warnings, results.unreadable) == ([], {}, [], [])
    with pytest.raises(EvalEnvError, match="there is no run"):
        results.run("latest")
    assert not home.exists()


def test_each_experiment_has_its_runs_and_the_latest_of_them(store_run):
    first, second = store_run("shop/a=PF", "shop/b=PP"), store_run("shop/a=P?", status="unfinished")
    results = read_results()
    assert [(r.run, r.pass_rate) for r in results.experiments["shop/a"].runs] == [(second, 1), (first, 0.5)]
    assert results.experiments["shop/b"].latest.run == first
    assert [(w.kind, w.run) for w in results.warnings] == [("unfinished", second), ("partial", second)]
    assert (results.run().id, results.summary(first[:8]).passed, len(results.report(first).attempts)) == (second, 3, 4)


@pytest.mark.parametrize("damage", ["'{'", "cast(x'ff' as text)", "replace(body, 'c1', 'c9')"])
def test_what_cannot_be_read_is_listed_and_never_passes(store_run, damage):
    lost, hurt = store_run("P"), store_run("P P")
    Home().store.rows("update runs set body = cast(x'ff' as text) where id = ?", [lost])
    Home().store.rows(f"update results set body = {damage} where case_id = 'c1'")
    results = read_results()
    assert [(run.id, run.passed, run.missing, run.verdict) for run in results.runs] == [(hurt, 1, 1, "errored")]
    result, run = results.unreadable
    assert f"run {hurt} cannot be read (shop/a, c1, trial 1)" in result and run.startswith(f"run {lost} cannot")


def test_a_run_is_stale_while_its_spec_differs(folder):
    spec = folder / "env_spec.yaml"
    original = spec.read_text()
    recorded(folder)
    for text, detail in ((original + "  more: {task: Wait.}\n", "changed; new cases: more"), ("[", "have changed")):
        spec.write_text(text)
        (warning,) = read_results().warnings
        assert warning.kind == "stale" and warning.detail.endswith(detail)
    spec.write_text(original)
    assert read_results().warnings == []
    spec.unlink()
    assert [w.detail for w in read_results().warnings] == [f"cannot tell whether shop/old is stale: {spec} is gone"]


def test_a_later_run_of_another_spec_makes_a_run_stale(folder, write_env):
    first = recorded(mcp_evalenv.load(folder))
    second = recorded(mcp_evalenv.load(write_env(shop(CASE.replace("Refund", "Repay")))))
    assert [w.kind for w in read_results().summary(first.id).warnings] == ["stale"]
    assert read_results().summary(second.id).warnings == read_results().report(first.id).warnings == []


def test_an_edited_handler_is_noticed_without_being_imported(write_env, tmp_path):
    handler = "def ping(ctx):\n    return 1\n"
    tool = "ping: {description: Pings., handler: 'tools.py:ping'}"
    folder = write_env(shop(CASE, more_tools=tool), {"tools.py": handler})
    recorded(folder)
    assert read_results().warnings == []
    (folder / "tools.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()\n{handler}")
    assert [w.kind for w in read_results().warnings] == ["stale"] and not (tmp_path / "imported").exists()


def test_a_trace_is_found_by_its_attempts_reference(folder):
    attempt = recorded(folder).results[0].id
    assert read_results().trace(attempt) is None
    Home().runs.put_trace(attempt, AgentTrace(latencies=[1.5]).model_dump_json())
    assert read_results().trace("latest").latencies == [1.5]


def test_scripts_chats_and_files_become_stored_attempts_of_a_run(folder, tmp_path):
    use = {"type": "tool_use", "id": "1", "name": "refund", "input": PAY["args"]}
    chat = [{"role": "user", "content": "Refund A-1."}, {"role": "assistant", "content": [use]}]
    (tmp_path / "idle.yaml").write_text("- say: No.")
    given = [[PAY], chat, tmp_path / "idle.yaml"]
    recordings = [Recording("it", n, steps) for n, steps in enumerate(given, 1)]
    run = record_run(folder, "old", [*recordings, Recording("it", 4, [PAY], stopped="too slow")])
    assert (run.status, [r.verdict for r in run.results]) == ("finished", ["passed", "passed", "failed", "failed"])
    assert [mcp_evalenv.open_attempt(r.id).audit().verdict for r in run.results] == [r.verdict for r in run.results]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Recording("other", 1, []), "has no case other"),
        (Recording("it", 0, []), "Number trials from 1"),
        (Recording("it", 1, []), "2 recordings are trial 1 of it"),
        (Recording("it", 2, [{"cal": "refund"}]), "it trial 2: .*cal"),
        (Recording("it", 2, ["refund"]), "it trial 2: "),
        (Recording("it", 2, "nowhere.yaml"), "nowhere.yaml"),
    ],
)
def test_one_bad_recording_stores_nothing(folder, bad, cause):
    with pytest.raises(EvalEnvError, match=cause):
        record_run(folder, "old", [Recording("it", 1, [PAY]), bad])
    assert read_results().runs == []
