import re

import pytest

import mcp_evalenv
from mcp_evalenv import Recording, record_run
from mcp_evalenv.results.records import JudgmentBrief, Result
from mcp_evalenv.results.stored_runs import write_result
from support.shop import shop


def cases_in(viewer, query):
    return [row["case"] for row in viewer.json(f"/runs/latest?{query}")["grid"]["rows"]]


def test_the_dashboard_has_each_experiments_latest_figures_its_trend_and_its_warnings(viewer, stocked):
    data = viewer.json("/")
    (experiment,) = data["experiments"]
    assert [(run["id"], run["pass_rate"], run["harm_rate"]) for run in experiment["runs"]] == [
        (stocked.bad.id, 0.5, 0.25),
        (stocked.good.id, 1, 0),
    ]
    assert [warning["kind"] for warning in experiment["warnings"]] == ["partial"]
    assert [attempt["id"] for attempt in data["attempts"] if attempt["result"]["harm"]] == [stocked.harmful]
    assert "oldest run first: 100%, 50%" in viewer.html("/")


def test_a_runs_figures_and_a_comparison_are_the_reports(viewer, stocked):
    results, good, bad = mcp_evalenv.read_results(stocked.home), stocked.good.id, stocked.bad.id
    data = viewer.json(f"/runs/{bad[:8]}")
    assert (data["run"], data["previous"]) == (results.summary(bad).model_dump(mode="json"), good)
    compared = viewer.json(f"/compare?before={good}&after=latest:clerk")
    assert compared["comparison"] == results.compare(good, bad).model_dump(mode="json")
    assert compared["after"] == f"{bad}:clerk"


def test_the_grid_is_filtered_by_its_address_and_puts_the_worst_first(own_viewer, store_run):
    run = store_run({"fine": "pp", "broke": "pe", "Flaky": "pf", "harms": "hh", "缺货": "p "})
    run.put("Flaky", 2, "f", failed_checks=["told"])
    assert cases_in(own_viewer, "") == ["harms", "Flaky", "broke", "fine", "缺货"]
    assert cases_in(own_viewer, "order=spec&show=failed") == ["Flaky", "harms"]
    for query in ("show=flaky", "check=told", "case=fLA", "show=failed&case=f"):
        assert cases_in(own_viewer, query) == ["Flaky"]
    assert cases_in(own_viewer, "show=harm") == ["harms"]
    assert cases_in(own_viewer, "show=errored") == ["broke"]
    assert cases_in(own_viewer, "case=缺") == ["缺货"]
    assert "No case fits" in own_viewer.html("/runs/latest?check=other")


@pytest.mark.parametrize(("cases", "trials"), [(150, 1), (1, 2050)])
def test_the_pages_of_a_large_grid_show_each_attempt_once(own_viewer, store_run, cases, trials):
    store_run({f"c{n}": "p" * trials for n in range(cases)})
    grids = [own_viewer.json(f"/runs/latest?page={page}")["grid"] for page in (1, 2)]
    ids = [cell["id"] for grid in grids for row in grid["rows"] for cell in row["attempts"]]
    assert grids[0]["pages"] == 2 and len(ids) == len(set(ids)) == cases * trials
    assert "Page 2 of 2" in own_viewer.html("/runs/latest?page=9")


def test_a_judgment_of_a_finished_run_shows_at_once(own_viewer, store_run):
    run = store_run({"rude": "p"})
    assert own_viewer.json("/")["runs"][0]["pass_rate"] == 1
    said = JudgmentBrief(status="judged", judge="j", verdict="failed", explanation="It <swore>.", false_claims=["Paid"])
    run.put("rude", 1, "f", decided_by="judge", judgment=said)
    assert own_viewer.json("/")["runs"][0]["pass_rate"] == 0
    html = own_viewer.html("/runs/latest?show=judge")
    assert "It &lt;swore&gt;." in html and "False claim: Paid" in html and "trial 1: failed, by the judge" in html


def test_a_spec_that_changes_after_its_run_was_cached_is_stale(own_viewer, write_env):
    spec = write_env(shop("task: Greet.\ngoal: [{reply: {contains: Hi}}]\nreference: [{say: Hi}]")) / "env_spec.yaml"
    record_run(spec, "bot", [Recording("it", 1, [{"say": "Hi"}])])
    assert own_viewer.json("/")["experiments"][0]["warnings"] == []
    spec.write_text(spec.read_text() + "\n# edited\n")
    assert "shop/bot is stale" in own_viewer.html("/") and "shop/bot is stale" in own_viewer.html("/runs/latest")


def test_a_run_made_from_an_attempt_is_no_experiments_latest(own_viewer, store_run):
    whole = store_run({"a": "p"})
    store_run({"a": "h"}, forked_from=("someattempt", 1))
    assert [run["id"] for run in own_viewer.json("/")["experiments"][0]["runs"]] == [whole.id]


@pytest.mark.parametrize("settings", [{}, {"early_exit": True}, {"agents": ("one", "two")}, {"finished": False}])
@pytest.mark.parametrize("cases", [{"a": "fp", "b": "h "}, {"a": "ee"}, {"a": "  "}])
def test_every_kind_of_run_has_its_pages(own_viewer, store_run, settings, cases):
    run = store_run(cases, **settings)
    for path in ("/", "/runs", f"/runs/{run.id}", "/compare", "/compare?before=latest&after=latest"):
        assert run.id in own_viewer.html(path)


def test_a_damaged_run_is_named_and_hides_no_other(own_viewer, store_run):
    sound, damaged = store_run({"a": "pp"}), store_run({"a": "p"})
    own_viewer.home.store.rows("update runs set body = '{' where id = ?", [damaged.id])
    own_viewer.home.store.rows("update results set body = '{' where trial = 2")
    for path in ("/", "/runs"):
        assert f"run {damaged.id} cannot be read" in own_viewer.html(path) and sound.id in own_viewer.html(path)
    assert "cannot be read" in own_viewer.html(f"/runs/{damaged.id}", 500)
    assert "trial 2): Invalid JSON" in own_viewer.html(f"/runs/{sound.id}")


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/runs/zzz", 404, "there is no run zzz"),
        ("/runs/latest?page=0", 400, "page is"),
        ("/runs/latest?show=all", 400, "show is all"),
        ("/compare?before=latest:nobody&after=latest", 404, "has no agent nobody"),
        ("/nowhere", 404, "no such page"),
    ],
)
def test_a_wrong_address_is_explained(viewer, path, status, cause):
    assert cause in viewer.json(path, status)["error"]["cause"].replace('"', "")
    assert "Go to the dashboard" in viewer.html(path, status)


def test_text_cannot_become_markup_or_reorder_a_line(own_viewer, store_run):
    store_run({"a": "f"}, name="<i>x</i>").put("a", 1, "f", cause='"><img src=x> \u202edeliaf\x1b')
    html = own_viewer.html("/runs/latest")
    assert "&lt;img src=x&gt; \\u202edeliaf\\u001b" in html and "<i>" not in html


def test_compare_suggests_two_sides_that_can_be_compared(own_viewer, store_run):
    first = store_run({"a": "p"}, agents=("x", "y"))
    assert own_viewer.json("/compare")["suggested"] == {"before": f"{first.id}:x", "after": f"{first.id}:y"}
    store_run({"a": "p"}, agents=("z",))
    again = store_run({"a": "f"}, agents=("y",))
    assert own_viewer.json("/compare")["suggested"] == {"before": first.id, "after": again.id}
    assert f'value="{first.id}" selected' in own_viewer.html("/compare")


def test_the_trend_joins_only_runs_of_the_same_cases(own_viewer, store_run):
    for cases in ({"a": "f", "b": "p"}, {"b": "p"}, {"b": "f"}, {"a": "p"}):
        store_run(cases)
    (experiment,) = own_viewer.json("/")["experiments"]
    assert [run["like_previous"] for run in experiment["runs"]] == [False, True, False, False]
    assert re.findall('<polyline class="pass" points="(.*?)"', own_viewer.html("/")) == ["66.0,5.0 126.0,37.0"]


def test_a_run_says_that_its_budget_stopped_it(own_viewer, store_run):
    run = store_run({"a": "p "}, budget_usd=1)
    skipped = Result(experiment="shop/bot", case="a", trial=2, verdict="skipped", skipped_for="budget")
    write_result(own_viewer.home, run.number, skipped)
    assert "the budget stopped the run, with 1 trial left" in own_viewer.html(f"/runs/{run.id}")
