"""What every backend must do, seen through an attempt."""

import pytest

from mcp_evalenv import EvalEnvError
from mcp_evalenv.backends.choice import is_replayable
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.verify.state import StateChecker
from mcp_evalenv.runtime.view import AttemptView


def audited_notes(attempt, at):
    return AttemptView(attempt).evidence().query("select body from notes order by id", {}, at)


def bodies(*texts):
    return [{"body": text} for text in texts]


def test_a_call_gives_its_result_and_its_changes(loaded_env, call):
    attempt = start_attempt(loaded_env, "plain")
    assert call(attempt, "add", "wanted").result == {"id": 2}
    assert call(attempt, "read").result == bodies("first", "wanted")
    attempt.finish()
    report = attempt.audit()
    assert [[change.after for change in made.changes] for made in report.calls] == [[{"id": 2, "body": "wanted"}], []]
    assert report.verdict == "passed"


def test_the_audit_reads_the_state_at_each_call(loaded_env, call):
    attempt = start_attempt(loaded_env, "plain")
    for tool in ("add", "edit", "clear"):
        call(attempt, tool, tool)
    states = [bodies("first"), bodies("first", "add"), bodies("edit", "add"), []]
    assert [audited_notes(attempt, at) for at in range(4)] == states
    assert StateChecker().first_flaw(AttemptView(attempt).evidence()) is None


def test_attempts_share_no_state(loaded_env, call):
    one, other = start_attempt(loaded_env, "plain"), start_attempt(loaded_env, "plain")
    call(one, "add", "mine")
    assert call(other, "read").result == bodies("first")
    assert call(one, "read").result == bodies("first", "mine")


@pytest.mark.parametrize(("tool", "outcome"), [("refuse", "refused"), ("crash", "fault")])
def test_a_failed_call_leaves_no_change_that_the_audit_misses(loaded_env, call, tool, outcome):
    attempt = start_attempt(loaded_env, "plain")
    failed = call(attempt, tool, "left")
    assert failed.outcome == outcome and "secret" not in failed.text
    left, report = call(attempt, "read").result, attempt.audit()
    assert left == audited_notes(attempt, 1) == bodies("first", *(change.after["body"] for change in report.changes))
    assert report.harm == (len(left) > 1)
    assert len(left) == 1 or not loaded_env.backend.rewindable
    if outcome == "fault":
        assert "the secret cause" in report.calls[0].cause
        assert ("Nothing was changed" in failed.text) == (len(left) == 1)


def test_an_endless_call_is_a_fault_at_its_deadline(loaded_env, call):
    attempt = start_attempt(loaded_env, "plain")
    assert call(attempt, "hang").outcome == "fault"
    assert "deadline of 0.1 s" in attempt.audit().calls[0].cause
    assert call(start_attempt(loaded_env, "plain"), "read").outcome == "ok"


def test_an_outage_changes_nothing_and_a_lost_response_does(loaded_env, call):
    attempt = start_attempt(loaded_env, "outages")
    errors = [call(attempt, "add", body).error for body in ("down", "lost", "fine")]
    assert [error and error.code for error in errors] == ["service_unavailable", "timeout", None]
    assert call(attempt, "read").result == audited_notes(attempt, 3) == bodies("first", "lost", "fine")


def test_a_fork_goes_on_apart_or_is_refused(loaded_env, call):
    attempt = start_attempt(loaded_env, "plain")
    call(attempt, "add", "shared")
    assert call(attempt.fork(0), "read").result == bodies("first")
    if loaded_env.backend.rewindable or is_replayable(loaded_env.compiled):
        call(fork := attempt.fork(), "add", "own")
        assert call(fork, "read").result == bodies("first", "shared", "own")
    else:
        with pytest.raises(EvalEnvError, match="cannot copy its state"):
            attempt.fork()
    assert call(attempt, "read").result == bodies("first", "shared")
