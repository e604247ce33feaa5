from collections import Counter

import pytest

import mcp_evalenv
from support.puppet import Puppet


def verdicts(run):
    return [result.skipped_for or result.verdict for result in run.results]


def test_every_agent_meets_every_chosen_case_of_every_environment(shop_env):
    spec = {"environments": ["refunds", str(shop_env())], "agents": ["reference", None], "runs": 2}
    run = mcp_evalenv.run(spec | {"cases": ["it", "damaged"]})
    assert Counter((result.experiment, result.case, result.verdict) for result in run.results) == {
        ("refunds/reference", "damaged-item", "passed"): 2,
        ("refunds/null", "damaged-item", "failed"): 2,
        ("shop/reference", "it", "passed"): 2,
        ("shop/null", "it", "failed"): 2,
    }


def test_tags_choose_cases(shop_env):
    run = mcp_evalenv.run(
        {"environments": ["refunds", str(shop_env("tags: [ours]"))], "agents": ["null"], "tags": "ours"}
    )
    assert [result.case for result in run.results] == ["it"]


def test_concurrency_is_bounded_in_all_and_for_each_agent(shop_env):
    agents = {name: {"use": f"puppet:{name}", "options": {"does": ["nap pay"]}} for name in ("a", "b")}
    agents["a"]["concurrency"] = 1
    run = mcp_evalenv.run({"environments": [str(shop_env())], "agents": agents, "runs": 6, "concurrency": 3})
    assert verdicts(run) == ["passed"] * 12
    assert (Puppet.most_busy["all"], Puppet.most_busy["a"]) == (3, 1)


def test_early_exit_stops_at_a_pass_and_never_at_a_failure_or_an_error(run_puppet):
    run = run_puppet("look", "denied", "pay", runs=5, early_exit=True, concurrency=5)
    assert verdicts(run) == ["failed", "errored", "passed", "early_exit", "early_exit"]


@pytest.mark.parametrize(("budget", "made"), [(0, 0), (0.5, 1), (2, 2), (3.5, 3), (100, 6)])
@pytest.mark.parametrize("concurrency", [1, 8])
def test_the_budget_counts_attempts_in_flight(run_puppet, budget, made, concurrency):
    run = run_puppet("nap pay", options={"cost": 1}, runs=6, budget_usd=budget, concurrency=concurrency)
    assert verdicts(run) == ["passed"] * made + ["budget"] * (6 - made)


def test_what_retries_cost_counts_against_the_budget(run_puppet):
    run = run_puppet("outage", "pay", options={"cost": 1}, runs=3, budget_usd=3)
    assert verdicts(run) == ["passed", "budget", "budget"]
    assert (run.results[0].cost_usd, run.results[0].overhead_usd) == (1, 1)


class Diary(mcp_evalenv.Reporter):
    def __init__(self):
        self.entries = []

    def run_started(self, run):
        self.entries.append(run.status)

    def attempt_started(self, experiment, case, trial):
        self.entries.append(trial)

    def attempt_finished(self, result):
        self.entries.append(result.verdict)
        result.verdict = "passed"
        raise RuntimeError("the dashboard is down")

    def notice(self, text):
        self.entries.append(text)

    def run_finished(self, run):
        self.entries.append(run.status)


def test_reporters_hear_everything_and_can_neither_end_a_run_nor_change_it(run_puppet, caplog):
    diary = Diary()
    run = run_puppet("look", runs=2, concurrency=1, reporters=[diary])
    assert diary.entries == ["running", 1, "failed", 2, "failed", "finished"]
    assert verdicts(run) == ["failed", "failed"]
    assert caplog.text.count("the dashboard is down") == 1


def test_a_budget_that_cannot_count_an_agent_says_so(run_puppet):
    diary = Diary()
    assert verdicts(run_puppet(runs=2, budget_usd=1, reporters=[diary])) == ["passed", "passed"]
    assert sum("cost of shop/p is unknown" in str(entry) for entry in diary.entries) == 1
