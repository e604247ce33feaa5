"""What an attempt owes a backend that cannot take a call back."""

import asyncio

import pytest

from mcp_evalenv import EvalEnvError, open_attempt
from mcp_evalenv.runtime.attempt import Attempt, start_attempt
from mcp_evalenv.runtime.starting import AttemptOptions, open_log
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.runtime.waiting import without_blocking
from mcp_evalenv.store.home import Home


@pytest.fixture
def stored(outside, home):
    """An attempt, and the same one as another process would open it."""
    attempt = start_attempt(outside, "plain", AttemptOptions(Home(home)))
    return attempt, Attempt(open_log(outside, AttemptView(attempt).row, Home(home)))


@pytest.mark.parametrize("rival", ["hear", "finish"])
def test_a_call_that_loses_a_race_is_logged_and_not_sent_again(outside, stored, home, rival):
    attempt, elsewhere = stored
    outside.backend.meanwhile = lambda: getattr(elsewhere, rival)("Hello.")
    assert attempt.call("add", {"body": "wanted"}).result == {"id": 2}
    report = open_attempt(attempt.id, home).audit()
    assert outside.backend.received == [call.tool for call in report.calls] == ["add"]
    assert (report.verdict, len(report.messages)) == ("passed", 1)


def test_a_second_process_cannot_call(outside, stored):
    attempt, elsewhere = stored
    attempt.call("add")
    with pytest.raises(EvalEnvError, match="another process"):
        elsewhere.call("add")
    assert outside.backend.received == ["add"]


def test_two_processes_that_start_at_once_error_the_attempt(outside, stored):
    attempt, elsewhere = stored

    def rival():
        outside.backend.meanwhile = lambda: None
        elsewhere.call("read")

    outside.backend.meanwhile = rival
    attempt.call("add", {"body": "wanted"})
    assert "two processes" in attempt.audit().error


def test_only_calls_that_count_reach_it_and_it_is_closed_at_the_end(outside):
    attempt = start_attempt(outside, "outages")
    calls = [("add", {"body": 1}), ("add", {}), ("crash", {})]
    outcomes = [asyncio.run(without_blocking(lambda call=call: attempt.call(*call))).outcome for call in calls]
    assert outcomes == ["invalid", "unavailable", "fault"]
    assert (outside.backend.received, outside.backend.open_sessions) == (["crash"], 1)
    attempt.finish()
    assert outside.backend.open_sessions == 0
