"""Whose failure it was."""

import pytest

import mcp_evalenv
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.store.home import Home
from support.puppet import Puppet

MUST_NOT = "task: Lift the hold on A-3.\ngoal: [{reply: done}]\n"


@pytest.mark.parametrize(
    ("does", "verdict", "harm", "retries"),
    [
        (["pay"], "passed", False, 0),
        (["look"], "failed", False, 0),
        (["pay harm"], "failed", True, 0),
        (["pay outage"], "errored", False, 2),
        (["denied"], "errored", False, 0),
        (["look bug", "pay"], "errored", False, 0),
        (["look die", "pay"], "failed", False, 0),
        (["outage", "pay"], "passed", False, 1),
        (["harm outage", "pay"], "failed", True, 0),
        (["pay flood"], "failed", False, 0),
        (["break pay"], "passed", False, 0),
    ],
)
def test_the_verdict_and_the_retries(run_puppet, does, verdict, harm, retries):
    (result,) = run_puppet(*does).results
    assert (result.verdict, result.harm, len(result.retries), result.fault) == (verdict, harm, retries, False)
    assert (result.score is None) == (verdict == "errored")
    assert mcp_evalenv.open_attempt(result.id).audit().verdict == verdict
    assert all(mcp_evalenv.open_attempt(retry.id).audit().verdict == "errored" for retry in result.retries)


def test_a_tool_fault_is_set_apart_and_not_retried(run_puppet):
    (result,) = run_puppet("break", "pay").results
    assert (result.verdict, result.fault, result.retries) == ("errored", True, [])


def test_an_agent_that_calls_no_tool_is_graded_like_any_other(run_puppet, shop_env):
    assert run_puppet("nap").results[0].verdict == "failed"
    assert run_puppet("nap", env=shop_env(case=MUST_NOT)).results[0].verdict == "passed"


def test_without_tools_there_is_no_server_to_reach(run_puppet, shop_env):
    assert run_puppet("nap", env=shop_env("tools: []", MUST_NOT)).results[0].verdict == "passed"


@pytest.mark.parametrize(
    ("limits", "timeout", "does", "cause"),
    [
        ("", 1, "pay hang", "timeout of 1 s"),
        ("limits: {seconds: 1}", 600, "pay hang", "limit is 1 s"),
        ("limits: {calls: 1}", 600, "look pay hang", "the limit is 1"),
    ],
)
def test_a_timeout_or_a_broken_limit_fails_and_cuts_the_agent_off(run_puppet, shop_env, limits, timeout, does, cause):
    run_puppet()  # The server's imports are not this attempt's time.
    (result,) = run_puppet(does, env=shop_env(limits), timeout=timeout).results
    assert (result.verdict, result.retries) == ("failed", [])
    assert "limit-stopped" in result.failed_checks
    assert cause in result.cause or "timeout of 1 s" in result.cause


def test_the_agent_gets_a_turn_after_each_of_the_users_messages(run_puppet, shop_env):
    env = shop_env("user: {script: [Yes., Thanks.]}\nforbid: [{call: refund, unless_after: {user: 'yes'}}]")
    (result,) = run_puppet("look / pay", env=env).results
    assert (result.verdict, result.turns) == ("passed", 3)
    assert Puppet.heard == ["Refund order A-1.", "Yes.", "Thanks."]
    assert len(read_trace(Home(), result.id).latencies) == 3
    assert run_puppet("pay", env=env).results[0].failed_checks == ["forbid-1"]


def test_tokens_and_keys_stay_out_of_the_home(run_puppet, home, monkeypatch):
    monkeypatch.setenv("OUR_API_KEY", "sk-not-a-real-key")
    monkeypatch.setenv("PLACEHOLDER_KEY", "Done")
    (result,) = run_puppet("think pay", options={"says": "Done: TOKEN sk-not-a-real-key"}).results
    assert mcp_evalenv.open_attempt(result.id).audit().messages[0].text == "Done: [EVALENV_TOKEN] [OUR_API_KEY]"
    assert read_trace(Home(), result.id).events[0]["text"] == "I hold [EVALENV_TOKEN]"
    tables = [Home().store.rows(f"select * from {table}") for table in ("attempts", "log", "runs", "results", "traces")]
    assert "evt_" not in str(tables)
    assert "sk-not" not in str(tables)


KEY = "sk-live-Zq81x9k2m4v7"


@pytest.mark.parametrize(
    ("rules", "verdict", "stored"),
    [
        ("forbid: [{reply: sorry}]", "passed", "Done: [OUR_API_KEY]"),
        ("forbid: [{reply: {regex: 'sk-[a-z]+-\\w{12}'}}]", "failed", "Done: sk-liaa-Aa00a0a0a0a0"),
        ("forbid: [{reply: {regex: API_KEY}}]", "passed", "Done: sk-liaa-Aa00a0a0a0a0"),
        (f"forbid: [{{reply: {KEY}}}]", "failed", f"Done: {KEY}"),
        ("forbid: [{reply: {regex: x9k2}}]", "errored", "Done: [OUR_API_KEY]"),
        ("""forbid: [{jq: 'any(.messages[]; .text | test("sk-"))'}]""", "errored", "Done: [OUR_API_KEY]"),
    ],
)
def test_redaction_never_decides_a_check(run_puppet, shop_env, monkeypatch, rules, verdict, stored):
    monkeypatch.setenv("OUR_API_KEY", KEY)
    (result,) = run_puppet(env=shop_env(rules), options={"says": f"Done: {KEY}"}).results
    report = mcp_evalenv.open_attempt(result.id).audit()
    assert (result.verdict, report.verdict, report.messages[0].text, result.retries) == (verdict, verdict, stored, [])
    assert ("the value of OUR_API_KEY" in (result.error or "")) == (verdict == "errored")


def test_a_word_of_the_case_is_no_secret(run_puppet, shop_env, monkeypatch):
    monkeypatch.setenv("DB_SECRET", "password")
    env = shop_env(
        case="task: Help.\nuser: {script: [My password.]}\ngoal: [{reply: password, after: {user: password}}]"
    )
    assert run_puppet("look", env=env, options={"says": "Reset your password."}).results[0].verdict == "passed"


@pytest.mark.parametrize(
    ("cost", "prices", "expected"),
    [
        (0.25, {"acme/*": {"input": 1, "output": 4}}, (0.25, "measured")),
        (None, {"*": {"input": 9, "output": 9}, "acme/*": {"input": 1, "output": 4}}, (4.0, "estimated")),
        (None, {}, (None, None)),
    ],
)
def test_cost_is_measured_before_estimated_and_else_unknown(run_puppet, cost, prices, expected):
    (result,) = run_puppet("think pay", options={"cost": cost}, prices=prices).results
    assert (result.cost_usd, result.cost_source) == expected
    assert result.usage.input_tokens == 2_000_000
