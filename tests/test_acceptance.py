"""Scripted attempts at a complete spec, each with the verdict that it must get."""

import pytest

import mcp_evalenv
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml
from support.paths import outside_data

DESK = outside_data("acceptance/refund-desk")
ATTEMPTS = plain(read_yaml((DESK / "attempts.yaml").read_text(encoding="utf-8"), "attempts.yaml"))


@pytest.fixture(scope="module")
def desk():
    return mcp_evalenv.load(DESK)


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "stored"])
@pytest.mark.parametrize("expected", ATTEMPTS, ids=[attempt["name"] for attempt in ATTEMPTS])
def test_attempt_gets_its_outcomes_and_verdict(desk, home, expected, stored):
    with desk.start(expected["case"], home=home if stored else None) as attempt:
        for step in expected["script"]:
            if "call" in step:
                call = attempt.call(step["call"], step["args"])
                assert call.outcome == step.get("outcome", "ok")
                assert call.result == step.get("result", call.result)
            elif "say" in step:
                attempt.say(step["say"])
            else:
                attempt.hear(step["user"])
        attempt.finish()
    report = (mcp_evalenv.open_attempt(attempt.id, home) if stored else attempt).audit()

    checks = {check.id: check for check in report.checks}
    assert report.verdict == expected["verdict"]
    assert {name for name, check in checks.items() if not check.passed} == set(expected["failing"])
    assert report.score == expected.get("score", report.score)
    for name, finding in expected.get("findings", {}).items():
        assert [{"call": found.call, "status": found.status} for found in checks[name].findings] == [finding]
