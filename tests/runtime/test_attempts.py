import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv import AttemptFinished, EvalEnvError
from support.paths import REPO

RIVAL = {
    "after": {"call": "note", "args": {"body": "go"}},
    "do": "insert into notes (account, body) values ('B', :body || '!')",
}


def bodies(attempt):
    return [row["body"] for row in attempt.call("notes").result][1:]


def test_an_outage_counts_only_calls_that_would_have_been_ok(bank):
    attempt = bank(case={"outages": [{"call": "note", "nth": 2}]}).start("c")
    calls = [attempt.call("note", args) for args in ({"body": "a"}, {}, {"body": "b"}, {"body": "c"})]
    assert [call.outcome for call in calls] == ["ok", "invalid", "unavailable", "ok"]
    assert calls[3].result == {"id": 3}
    assert bodies(attempt) == ["a", "c"]
    assert [attempt.fork(at).call("note", {"body": "x"}).outcome for at in (2, 3)] == ["unavailable", "ok"]


def test_a_lost_response_commits_and_shows_a_timeout(bank):
    attempt = bank(case={"outages": [{"call": "note", "effect": "lost_response"}]}).start("c")
    for _ in range(2):
        call = attempt.call("note", {"body": "done"}, idempotency_key="k")
        assert (call.outcome, call.result, call.error.code) == ("unavailable", None, "timeout")
    (logged,) = attempt.audit().calls
    assert (logged.outcome, logged.result, logged.shown) == ("ok", {"id": 2}, call.error)


def test_an_event_happens_once_and_is_not_the_agents_change(bank, home):
    attempt = bank(case={"events": [RIVAL]}).start("c", home)
    for body in ("wait", "go", "go"):
        attempt.call("note", {"body": body})
    report = attempt.audit()
    assert [change.after["body"] for change in report.changes] == ["wait", "go", "go"]
    assert [(event.after_call, event.changes[0].after["body"]) for event in report.events] == [(2, "go!")]
    assert bodies(attempt.fork(2)) == ["wait", "go", "go!"]
    assert bodies(mcp_evalenv.open_attempt(attempt.id, home)) == ["wait", "go", "go!", "go"]


@pytest.mark.parametrize("sql", ["update accounts set balance = -1", "update accounts set extra = '\"\\ud800\"'"])
def test_a_failed_event_changes_nothing_and_errors_the_attempt(bank, home, sql):
    attempt = bank(case={"events": [{"after": {"call": "note"}, "do": ["delete from notes", sql]}]}).start("c", home)
    assert attempt.call("note", {"body": "done"}).outcome == "ok"
    assert bodies(attempt) == ["done"]
    assert attempt.audit().verdict == "errored"


@pytest.mark.parametrize("key", ["k", "\ud800", "k" * 100_000], ids=range(3))
def test_a_repeated_key_gets_the_first_reply_also_after_a_restart(bank, home, key):
    attempt = bank().start("c", home)
    stale = mcp_evalenv.open_attempt(attempt.id, home)
    first = attempt.call("note", {"body": "a"}, idempotency_key=key)
    for view in (attempt, stale, mcp_evalenv.open_attempt(attempt.id, home)):
        again = view.call("note", {"body": "a"}, idempotency_key=key)
        assert (again.n, again.text) == (1, first.text)
    assert attempt.call("note", {"body": "b"}, idempotency_key=key + "2").n == 2
    assert attempt.fork().call("note", {"body": "c"}, idempotency_key=key).n == 3


def test_a_fork_has_all_that_came_before_the_next_call(bank):
    attempt = bank().start("c")
    for body in "abc":
        attempt.call("note", {"body": body})
        attempt.say(body)
    attempt.finish()
    for at in range(4):
        fork = attempt.fork(at)
        assert [message.text for message in fork.audit().messages] == list("abc"[:at])
        fork.call("note", {"body": "own"})
        assert bodies(fork) == [*"abc"[:at], "own"]
    assert len(attempt.audit().calls) == 3
    for at in (-1, 4):
        with pytest.raises(EvalEnvError, match="choose from 0 to 3"):
            attempt.fork(at)


def test_a_finished_attempt_takes_nothing_more_in_any_process(bank, home):
    attempt = bank().start("c", home)
    views = [mcp_evalenv.open_attempt(attempt.id, home) for _ in range(3)]
    attempt.call("note", {"body": "done"})
    attempt.finish(reply="Done.")
    before = attempt.audit().model_dump_json()
    for view, act in zip(
        views, (lambda a: a.call("notes"), lambda a: a.say("x"), lambda a: a.finish("x")), strict=True
    ):
        for target in (attempt, view):
            with pytest.raises(AttemptFinished):
                act(target)
        assert view.audit().model_dump_json() == before


@pytest.mark.parametrize(("how", "verdict"), [({}, "passed"), ({"stopped": ""}, "failed"), ({"error": "x"}, "errored")])
def test_the_way_of_finishing_decides_the_verdict(bank, how, verdict):
    with bank().start("c") as attempt:
        attempt.call("note", {"body": "done"})
    attempt.finish(**how)
    assert attempt.audit().verdict == verdict


def test_editing_what_was_handed_out_does_not_edit_the_log(with_steps):
    attempt = with_steps({"do": "update accounts set extra = :x where id = 'A' returning extra"}, args={"x": "json"})
    sent = {"x": {"a": [1]}}
    call = attempt.call("t", sent)
    report = attempt.audit()
    before, tools = report.model_dump_json(), repr(attempt.tools)
    for value in (
        sent["x"],
        call.result,
        report.calls[0].result,
        report.calls[0].args,
        report.changes[0].after["extra"],
    ):
        value.clear()
    attempt.tools[0]["input_schema"].clear()
    assert (attempt.audit().model_dump_json(), repr(attempt.tools)) == (before, tools)


def test_auditing_against_the_seed_midway_does_not_disturb_the_attempt(bank):
    attempt = bank(case={"forbid": [{"sql": "select id from notes except select id from seed.notes"}]}).start("c")
    for n, body in enumerate("abcdef", 1):
        assert attempt.call("note", {"body": body}).outcome == "ok"
        assert [finding.call for finding in attempt.audit().checks[1].findings] == list(range(1, n + 1))


def test_more_attempts_than_cached_connections_stay_apart(bank):
    env = bank()
    attempts = [env.start("c") for _ in range(150)]
    for turn in range(3):
        for number, attempt in enumerate(attempts):
            assert attempt.call("note", {"body": f"{number}/{turn}"}).result == {"id": turn + 2}
    assert [bodies(attempt) for attempt in attempts] == [[f"{n}/{turn}" for turn in range(3)] for n in range(150)]


def test_threads_may_share_an_attempt(bank, home):
    env = bank()
    shared = env.start("c", home)

    def work(number):
        own = env.start("c", home)
        own.call("note", {"body": str(number)})
        return shared.call("note", {"body": str(number)}).result["id"], bodies(own)

    with ThreadPoolExecutor(8) as pool:
        ids, seen = zip(*pool.map(work, range(80)), strict=True)
    assert sorted(ids) == list(range(2, 82))
    assert list(seen) == [[str(number)] for number in range(80)]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts open files through /proc")
def test_thousands_of_unclosed_attempts_leak_neither_files_nor_memory(bank, home):
    env = bank()

    def used_after(attempts):
        for number in range(attempts):
            attempt = env.start("c", None if number % 20 else home)
            attempt.call("note", {"body": "x"})
            if number % 20 == 0:
                mcp_evalenv.open_attempt(attempt.id, home).audit()
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir())), sys.getallocatedblocks()

    files, blocks = used_after(300)
    later_files, later_blocks = used_after(2000)
    assert later_files <= files
    assert later_blocks - blocks < 2000


def test_the_public_names_are_those_that_the_docs_promise():
    page = (REPO / "docs/reference/python.md").read_text()
    assert [name for name in mcp_evalenv.__all__ if f"`{name}" not in page or not getattr(mcp_evalenv, name)] == []


def test_the_example_in_the_docs_runs():
    example = (REPO / "docs/reference/python.md").read_text().split("```python\n")[1].split("```")[0]
    names = {}
    exec(example, names)
    assert names["attempt"].audit().score == 1
