import re
import signal
import sys
from itertools import count

import pytest

import mcp_evalenv
from evalenv_common.deadlines import DeadlineExceeded, current_deadline
from mcp_evalenv import limits
from mcp_evalenv.engine import overlay, transaction
from support.paths import REPO

WRITE = "insert into notes (account, body) values ('A', 'lost')"
NUMBERS = "with recursive n(i) as (select 1 union all select i + 1 from n)"
EXPLOSIVE = "^(a|a)+$"
FUSE = {"x": "a" * 60 + "!"}


def test_endless_sql_is_stopped(with_steps, fails_cleanly, on_a_thread):
    attempt = with_steps({"do": WRITE}, {"let": f"{NUMBERS} select count(*) from n"}, timeout=0.1)
    assert on_a_thread(lambda: fails_cleanly(attempt, "fault")).cause == "it ran past its deadline of 0.1 s"


@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "while True:\n    try: sum(range(1000))\n    except Exception: pass",
        "time.sleep(0.3)",
        "try:\n    while True: time.sleep(0.001)\nexcept BaseException: return 1",
        "try:\n    while True: time.sleep(0.001)\nexcept BaseException: raise Refusal('no', 'Your fault.')",
    ],
)
def test_a_slow_handler_is_a_fault_whatever_it_catches(with_handler, fails_cleanly, on_a_thread, body):
    attempt = with_handler(f"ctx.db.execute({WRITE!r})\n{body}", timeout=0.05)
    assert "deadline" in on_a_thread(lambda: fails_cleanly(attempt, "fault")).cause


@pytest.mark.parametrize(
    "tool",
    [
        {"args": {"x": {"pattern": EXPLOSIVE}}, "steps": [{"do": WRITE}]},
        {"input_schema": {"properties": {"x": {"pattern": EXPLOSIVE}}}, "steps": [{"do": WRITE}]},
        {"args": {"x": "text"}, "steps": [{"do": "insert into codes values (:x)"}]},
    ],
    ids=["args", "input_schema", "entity"],
)
def test_an_exploding_pattern_is_stopped(bank, fails_cleanly, on_a_thread, tool):
    env = bank(
        {"t": tool | {"timeout": 0.2}, "u": tool}, entities={"codes": {"fields": {"id": {"pattern": EXPLOSIVE}}}}
    )
    assert "deadline" in on_a_thread(lambda: fails_cleanly(env.start("c"), "fault", FUSE)).cause
    assert on_a_thread(lambda: env.start("c").call("u", {"x": "aaa"})).outcome == "ok"
    assert on_a_thread(lambda: env.start("c").call("u", {"x": "b"})).outcome in ("invalid", "refused")


def test_the_programs_own_alarm_survives_a_call(bank):
    attempt = bank().start("c")
    before = signal.signal(signal.SIGALRM, print)
    signal.alarm(500)
    try:
        attempt.call("notes")
        assert signal.getsignal(signal.SIGALRM) is print
    finally:
        left = signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    assert left > 400


@pytest.mark.parametrize("interruption", [DeadlineExceeded, KeyboardInterrupt])
def test_state_and_log_agree_whichever_line_is_interrupted(bank, home, interruption):
    env = bank()
    start = env.start("c", home if interruption is KeyboardInterrupt else None)
    start.call("note", {"body": "warm"})
    files = ("transaction.py", "history.py", "log.py", "execution.py", "attempts.py")

    for line in count(1):
        attempt, lines_left = start.fork(), [line]

        def strike(frame, event, _, lines_left=lines_left):
            if not frame.f_code.co_filename.endswith(files):
                return None
            if event == "line" and (interruption is KeyboardInterrupt or current_deadline()):
                lines_left[0] -= 1
                if lines_left[0] == 0:
                    raise interruption
            return strike

        tracer = sys.gettrace()
        sys.settrace(strike)
        try:
            attempt.call("note", {"body": "struck"})
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert attempt.call("note", {"body": "after"}).outcome == "ok", line
        logged = [change.after["body"] for call in attempt.audit().calls for change in call.changes]
        for view in (attempt, attempt.fork()):
            assert [row["body"] for row in view.call("notes").result] == ["first", *logged], line
        if lines_left[0] > 0:
            break
    assert line > 40


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"rows": f"{NUMBERS} select i from n"}, "200,000 rows"),
        ({"let": "select length(zeroblob(20000000) || 'x') as n"}, "too big"),
        ({"let": "select randomblob(1e9) as b"}, "randomblob"),
    ],
)
def test_sql_that_outgrows_a_limit_is_a_fault(with_steps, fails_cleanly, step, cause):
    assert cause in fails_cleanly(with_steps({"do": WRITE}, step, timeout=60), "fault").cause


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [30, 100], ids=["at the commit", "while spilling"])
@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (overlay, "CHANGED_BYTES_PER_CALL", "one call changed"),
        (transaction, "CHANGED_BYTES_PER_ATTEMPT", "the attempt"),
    ],
)
def test_too_large_a_write_is_a_fault(with_steps, fails_cleanly, monkeypatch, module, limit, cause, rows):
    monkeypatch.setattr(module, limit, limits.MEGABYTE)
    sql = f"{NUMBERS} insert into notes (account, body) select 'A', hex(zeroblob(25000)) from n limit {rows}"
    assert cause in fails_cleanly(with_steps({"do": sql}), "fault").cause


def test_a_tool_may_raise_the_limit_on_its_result(with_handler):
    assert len(with_handler("return 'x' * 50_000", max_result_chars=60_000).call("t").result) == 50_000


def test_too_long_a_message_is_refused_and_leaves_the_attempt_open(bank):
    attempt = bank().start("c")
    with pytest.raises(mcp_evalenv.EvalEnvError, match="longer than the limit"):
        attempt.finish(reply="x" * (limits.MESSAGE_CHARACTERS + 1))
    assert not attempt.finished and attempt.audit().messages == []


def test_every_limit_is_documented():
    names = {name for name in vars(limits) if name.isupper()} - {"MEGABYTE"}
    assert set(re.findall(r"`([A-Z_]+)`(?=, `| \|)", (REPO / "docs/reference/limits.md").read_text())) == names
