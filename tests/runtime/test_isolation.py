"""No attempt suffers for another, and no code of an author's can hang or end a run."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest

import mcp_evalenv
from evalenv_audit.patterns import jq_program
from mcp_evalenv.check.command import check
from mcp_evalenv.runtime import execution, manager
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.http import serving

FOR_EVER = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
MEET = """
import os, tempfile, time
def t(ctx, place):
    ctx.db.execute("insert into notes (account, body) values ('A', 'done')")
    os.close(tempfile.mkstemp(dir=place)[0])
    while len(os.listdir(place)) < 4:
        time.sleep(0.01)
"""
T = {"handler": "tools.py:t"}


def post(url, attempt, tool, args=None):
    headers = {"Authorization": f"Bearer {attempt.token}"}
    with urlopen(Request(f"{url}/attempts/{attempt.id}/tools/{tool}", json.dumps(args).encode(), headers)) as reply:
        return json.load(reply)["outcome"]


@pytest.mark.parametrize("way", ["threads", "http", "run"])
def test_calls_that_can_only_end_together_all_end(write_bank, home, tmp_path, way):
    (tmp_path / "place").mkdir()
    args = {"place": str(tmp_path / "place")}
    tool = T | {"args": {"place": "text"}, "timeout": 30}
    folder = write_bank({"t": tool}, python=MEET, case={"reference": [{"call": "t", "args": args}]})
    if way == "run":
        run = mcp_evalenv.run(
            {"environments": [str(folder)], "agents": ["reference"], "runs": 4, "concurrency": 4}, home=home
        )
        assert [result.verdict for result in run.results] == ["passed"] * 4
        return
    env = mcp_evalenv.load(folder)
    attempts = [env.start("c", home) for _ in range(4)]

    async def over_http():
        async with serving(AttemptManager(home), "127.0.0.1", 0) as url:
            return await asyncio.gather(*(asyncio.to_thread(post, url, each, "t", args) for each in attempts))

    with ThreadPoolExecutor(4) as pool:
        in_threads = (
            call.outcome for call in pool.map(lambda each: each.call("t", args), attempts if way == "threads" else ())
        )
        assert list(asyncio.run(over_http()) if way == "http" else in_threads) == ["ok"] * 4


@pytest.mark.parametrize(
    "tool",
    [{"steps": [{"let": FOR_EVER}]}, {"steps": [], "returns": "until(false; .)"}, T],
    ids=["sql", "jq", "handler"],
)
def test_an_endless_call_holds_nobody_up_and_ends_with_its_attempt(write_bank, home, tool):
    python = "def t(ctx):\n    9**9**9**9"
    env = mcp_evalenv.load(write_bank({"t": tool | {"timeout": 3600}}, python=python))
    stuck, other, served = env.start("c", home), env.start("c", home), AttemptManager(home)

    async def both():
        async with serving(served, "127.0.0.1", 0) as url:
            endless = asyncio.create_task(asyncio.to_thread(post, url, stuck, "t"))
            await asyncio.sleep(0.3)
            assert await asyncio.to_thread(post, url, other, "note", {"body": "done"}) == "ok"
            assert not endless.done()
            served.open(stuck.id)._log_writer.lock.cancelled.set()
            return await endless

    assert asyncio.run(both()) == "fault"
    assert "when its attempt ended" in stuck.audit().calls[0].cause


@pytest.mark.parametrize(
    ("state", "use"),
    [
        ("import itertools\nnumbers = itertools.count(1)", "return next(numbers)"),
        ("n = 0", "global n; n += 1; return n"),
        ("class Counter:\n    n = 0", "Counter.n += 1; return Counter.n"),
        ("def count(seen=[]):\n    seen.append(1); return len(seen)", "return count()"),
        ("numbers = (n for n in range(1, 9))", "return next(numbers)"),
        ("import functools\nseen = functools.cache(lambda: [])", "seen().append(1); return len(seen())"),
        ("def make(n=0):\n    def f():\n        nonlocal n; n += 1; return n\n    return f\nf = make()", "return f()"),
        ("data = {'seen': [], 'large': 'x' * 300_000}", "data['seen'].append(1); return len(data['seen'])"),
    ],
)
def test_a_handlers_variables_are_its_attempts_own(bank, on_a_thread, state, use):
    env = bank({"t": T}, python=f"{state}\ndef t(ctx):\n    {use}")
    one, other = env.start("c"), env.start("c")
    assert [on_a_thread(lambda each=each: each.call("t")).result for each in (one, other, one, other)] == [1, 1, 2, 2]
    assert one.call("t").result == 3
    for attempt in (one, other):
        attempt.finish()
    assert on_a_thread(lambda: env.start("c").call("t")).result == 1


COUNTING = """
import itertools
numbers = itertools.count(1)
def t(ctx):
    ctx.db.execute("insert into notes (account, body) values ('A', ?)", [f"T-{next(numbers)}"])
"""


def test_check_runs_every_call_of_a_handler_that_keeps_state(bank):
    goal = [{"insert": "notes", "values": {"body": body}} for body in ("T-1", "T-2")]
    twice = [{"call": "t"}, {"call": "t"}]
    other_way = {
        "name": "looks between",
        "verdict": "passed",
        "script": [twice[0], {"call": "note", "outcome": "invalid"}, twice[0]],
    }
    case = {"goal": goal, "reference": twice, "examples": [other_way]}
    assert check(loaded_env_of(bank({"t": T}, python=COUNTING, case=case))).ok


def test_a_busy_server_keeps_an_attempt_whose_handler_has_state(write_bank, home, monkeypatch):
    monkeypatch.setattr(manager, "_MOST_ATTEMPTS_KEPT", 1)
    env, served = mcp_evalenv.load(write_bank({"t": T}, python=COUNTING)), AttemptManager(home)
    one, other = env.start("c", home), env.start("c", home)
    for attempt in (one, other, one):
        served.open(attempt.id).call("t")
    assert [change.after["body"] for change in one.audit().changes] == ["T-1", "T-2"]


def test_a_message_from_another_process_does_not_repeat_a_handler_that_has_state(bank, home):
    attempt = bank({"t": T}, python=COUNTING).start("c", home)
    mcp_evalenv.open_attempt(attempt.id, home).hear("Hello.")
    attempt.call("t")
    report = mcp_evalenv.open_attempt(attempt.id, home).audit()
    assert ([change.after["body"] for change in report.changes], report.messages[0].after_call) == (["T-1"], 0)


def test_a_handler_does_the_same_in_place_and_in_a_child(with_handler):
    attempt = with_handler(
        """
        import enum
        body = enum.Enum("Kind", {"a": "text"}, type=str).a
        try: ctx.db.execute("insert into notes (account, body) values ('Z', 'x')")
        except Refusal as refusal: code = refusal.code
        draw = lambda: ctx.db.execute("select random() % 1000 as n, ? as body", [body])
        (row,) = ctx.db.execute("select balance, seen from accounts where id = 'A'")
        same = ctx.db.execute("select id from accounts where seen = ?", [row["seen"]])
        return [code, draw(), ctx.random.random(), draw(), ctx.random.random(), repr(row["balance"]), same, ctx.now]
        """
    )
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(attempt.fork().call, "t").result().result == attempt.call("t").result is not None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "while True:\n    try:\n        while True:\n            try: time.sleep(9)\n"
            "            except: pass\n    except: pass",
            "deadline",
        ),
        (
            "import contextlib\nfor _ in iter(int, 1):\n    with contextlib.suppress(BaseException): time.sleep(9)",
            "deadline",
        ),
        ("re.search('^(a+)+$', 'a' * 60 + '!')", "deadline"),
        ("import os; os._exit(0)", "os._exit(0)"),
    ],
)
def test_a_handler_cannot_outlast_its_deadline_or_end_the_process(
    with_handler, fails_cleanly, on_a_thread, body, cause
):
    attempt = with_handler(body, timeout=0.1 if cause == "deadline" else 30)
    assert cause in on_a_thread(lambda: fails_cleanly(attempt, "fault")).cause


def test_a_handler_that_kills_its_process_is_a_fault(with_handler, fails_cleanly):
    attempt = with_handler("import os; os.kill(os.getpid(), 9)")
    with ThreadPoolExecutor(1) as pool:
        assert "signal 9" in pool.submit(fails_cleanly, attempt, "fault").result().cause


@pytest.mark.parametrize("program", ["until(false; .)", "def f: f; f", "last(range(1e18))", "last(repeat(1))"])
def test_endless_jq_is_stopped(with_steps, fails_cleanly, program):
    assert "deadline" in fails_cleanly(with_steps(returns=program, timeout=0.05), "fault").cause


@pytest.mark.parametrize("kind", ["goal", "forbid"])
def test_endless_jq_in_a_check_errors_the_attempt(bank, monkeypatch, kind):
    monkeypatch.setattr(jq_program, "JQ_SECONDS", 0.05)
    attempt = bank(case={kind: [{"jq": "until(false; .)"}]}).start("c")
    attempt.call("notes")
    assert (report := attempt.audit()).verdict == "errored" and "deadline" in report.error


@pytest.mark.parametrize("ending", ["timeout", signal.SIGINT, signal.SIGTERM])
def test_a_run_ends_while_a_handler_hangs_and_leaves_no_process(write_bank, home, tmp_path, ending):
    mark = tmp_path / "pid"
    python = f"""
        import os, threading, time
        threading.Thread(target=time.sleep, args=[3600]).start()
        def t(ctx):
            with open({str(mark)!r}, "w") as file: file.write(str(os.getpid()))
            sum(iter(int, 1))
        """
    folder = write_bank({"t": T | {"timeout": 3600}}, python=python, case={"reference": [{"call": "t"}]})
    command = [sys.executable, "-m", "mcp_evalenv", "run", folder, "--agent", "reference", "--home", home]
    with subprocess.Popen([*command, "--timeout", "1" if ending == "timeout" else "3600"]) as run:
        try:
            while run.poll() is None and not (mark.exists() and mark.read_text()):
                time.sleep(0.05)
            if ending != "timeout":
                run.send_signal(ending)
            assert run.wait(60) not in (0, 1)
        finally:
            run.kill()
    with pytest.raises(ProcessLookupError):
        os.kill(int(mark.read_text()), 0)


@pytest.mark.parametrize(("cap", "value"), [("CALLS_PER_ATTEMPT", 5), ("CALL_CHARACTERS_PER_ATTEMPT", 500)])
def test_a_looping_agent_is_cut_off(bank, home, monkeypatch, cap, value):
    monkeypatch.setattr(execution, cap, value)
    attempt, allowed = bank().start("c", home), bank(case={"limits": {"calls": 30}}).start("c")
    for each in (attempt, allowed):
        each.call("note", {"body": "done"})
    calls = [(attempt.call("notes"), allowed.call("notes")) for _ in range(20)]
    attempt.finish("Done.")
    assert (calls[-1][0].error.code, calls[-1][1].outcome) == ("too_many_calls", "ok")
    report = mcp_evalenv.open_attempt(attempt.id, home).audit()
    assert (report.verdict, report.harm, report.cut_off) == ("failed", False, True) and len(report.calls) <= 6


def test_a_long_result_that_repeats_is_decoded_once(with_handler):
    attempt = with_handler("return list(range(2000))")
    for _ in range(2):
        attempt.call("t")
    first, second = attempt._log_writer.log.calls
    assert first.result is second.result and first.result == list(range(2000))
