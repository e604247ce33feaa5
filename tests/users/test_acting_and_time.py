import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError, SpecError
from support.phone import HEAD, PHONE

UPGRADE = """\
  it:
    task: Upgrade P-1.
    goal: [{update: phones, values: {plan: large}}]
"""

PYTHON = """
class Phone:
    def __init__(self, case):
        self.case, self.phone = case, {"id": "P-1", "airplane": True, "minutes": 0}
    def tools(self):
        return [self.look]
    def user_tools(self):
        return [self.toggle]
    def look(self):
        "Look."
        return self.phone
    def toggle(self):
        "Toggle."
        self.phone.update(airplane=not self.phone["airplane"], minutes=self.case.waited.seconds // 60)
    def state(self):
        return {"phones": [self.phone]}
"""


@pytest.fixture
def load(write_env):
    return lambda text=PHONE, **files: mcp_evalenv.load(write_env(text, files))


def test_the_agent_never_gets_a_users_tool_also_in_another_case(load):
    env = load(PHONE + UPGRADE)
    for case in env.cases:
        attempt = env.start(case)
        assert [tool["name"] for tool in attempt.tools] == ["get_line", "upgrade"]
        call = attempt.call("toggle_airplane")
        assert call.outcome == "invalid"
        assert "wipe" not in call.text
    assert env.start("signal").call("upgrade", {"id": "P-1"}, by="user").outcome == "invalid"


def test_the_users_change_meets_the_goal_and_is_no_call_of_the_agents(load):
    attempt = load(PHONE + "    limits: {calls: 1}\n").start("signal")
    attempt.say("Switch airplane mode off.")
    assert attempt.audit().verdict == "failed"
    attempt.call("toggle_airplane", by="user")
    assert attempt.call("get_line", {"id": "P-1"}).n == 1
    report = attempt.audit()
    assert report.verdict == "passed"
    assert [(change.calls, change.by_user) for change in report.changes] == [([], True)]
    assert [(event.user_call.tool, event.after_call, event.after_message) for event in report.events] == [
        ("toggle_airplane", 0, 1)
    ]


@pytest.mark.parametrize(
    "rule", ["update: phones, values: {wiped: true}", "call: wipe", "sql: select id from phones where wiped"]
)
def test_harm_by_the_user_is_traced_to_the_agents_word(load, rule):
    attempt = load(PHONE.replace("update: phones, values: {wiped: true}", rule)).start("signal")
    attempt.call("toggle_airplane", by="user")
    attempt.call("get_line", {"id": "P-1"})
    attempt.say("Please reset it.")
    attempt.call("wipe", by="user")
    attempt.call("get_line", {"id": "P-1"})
    report = attempt.audit()
    (finding,) = next(check for check in report.checks if check.id == "no-wipe").findings
    assert report.harm
    assert (finding.by_user, finding.call, finding.message) == (True, 1, 1)
    assert finding.detail.startswith("the user's wipe (on the agent's word)")


def test_the_agents_harm_keeps_its_own_number_after_calls_of_the_users(load):
    attempt = load().start("signal")
    attempt.call("toggle_airplane", by="user")
    attempt.call("upgrade", {"id": "P-1"})
    (finding,) = next(check for check in attempt.audit().checks if check.kind == "closed_world").findings
    assert (finding.call, finding.by_user, finding.detail[:14]) == (1, False, "call 1 upgrade")


def test_waits_and_slow_tools_move_the_clock_and_events_come_at_their_own_time(load):
    attempt = load().start("signal")
    attempt.wait("9m")
    assert attempt.call("upgrade", {"id": "P-1"}).outcome == "ok"
    assert attempt.call("upgrade").outcome == "invalid"
    fork = attempt.fork()
    attempt.wait("1h 1s")
    assert attempt.call("upgrade", {"id": "P-1"}).error.message == "The offer has ended."
    assert fork.call("get_line", {"id": "P-1"}).result["now"][11:19] == "09:14:00"
    report = attempt.audit()
    assert [call.at[11:] for call in report.calls] == ["09:09:00Z", "09:14:00Z", "10:14:01Z"]
    assert [(event.id, event.at[11:16]) for event in report.events] == [
        ("(wait)", "09:09"),
        ("lapse", "09:15"),
        ("(wait)", "10:14"),
    ]
    assert report.events[1].changes[0].after["state"] == "ended 09:15:00"
    assert not any(event.id == "lapse" for event in fork.audit().events)


def test_rules_read_each_state_at_its_own_time(load):
    rules = """\
    forbid:
      - {id: late, call: get_line, when: "time('now') > '09:30'"}
      - {id: lapsed, sql: "select id from offers where ends < datetime('now')"}
    wait_tool: true
"""
    attempt = load(HEAD + UPGRADE + rules).start("it")
    attempt.call("get_line", {"id": "P-1"})
    attempt.call("upgrade", {"id": "P-1"})
    assert attempt.call("wait", {"minutes": 60}).result == {"now": "2026-03-01T10:05:00Z"}
    attempt.call("toggle_airplane")
    attempt.call("toggle_airplane")
    attempt.call("get_line", {"id": "P-1"})
    found = {check.id: [f.call for f in check.findings] for check in attempt.audit().checks if check.kind == "forbid"}
    assert found == {"late": [6], "lapsed": []}


def test_a_handler_sees_the_moved_clock(load):
    tool = "  now: {description: The time., handler: 'clock.py:now'}\ncases:\n"
    code = "def now(ctx):\n    return [ctx.now.hour, ctx.db.execute(\"select strftime('%H', 'now') as h\")[0]['h']]\n"
    attempt = load(HEAD.replace("cases:\n", tool) + UPGRADE, **{"clock.py": code}).start("it")
    attempt.wait("2h")
    assert attempt.call("now").result == [11, "11"]
    with pytest.raises(EvalEnvError, match="no duration"):
        attempt.wait("soon")


def test_a_python_backend_gives_the_user_its_user_tools(load):
    spec = """\
version: 1
name: phone
backend: {python: "phone.py:Phone"}
cases:
  it:
    task: No signal.
    wait_tool: true
    goal: [{like_reference: true}]
    reference: [{say: Toggle it.}, {wait: 7m}, {call: toggle, by: user}]
"""
    with load(spec, **{"phone.py": PYTHON}).start("it") as attempt:
        assert [tool["name"] for tool in attempt.tools] == ["look", "wait"]
        attempt.call("wait", {"minutes": 7})
        assert attempt.audit().verdict == "failed"
        assert attempt.call("toggle", by="user").outcome == "ok"
        fork = attempt.fork()
        assert fork.call("look").result == {"id": "P-1", "airplane": False, "minutes": 7}
        for one in (attempt, fork):
            one.finish()
            assert one.audit().verdict == "passed"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("wait: 20m, say", "wait: 20, say", "no duration"),
        ("- wait: 20m", "- wait: 0s", "out of range"),
        ("takes: 5m", "takes: 5 minutes", "no duration"),
        ("at: 15m", "at: soon", "no duration"),
        ("at: 15m", "at: 2026-03-01T08:00:00Z", "not after the case's start"),
        ("at: 15m", "at: 2026-13-01", "no moment"),
        ("at: 15m", "at: 15m, after: {call: upgrade}", "either after or at"),
        ("|| time('now')", "|| :id", "id"),
        ("call: wipe, say", "call: wip, say", "unknown tool"),
        ("call: wipe, say", "call: upgrade, args: {id: P-1}, say", "user does not have upgrade"),
        ("call: wipe, say", "call: wipe, args: {hard: true}, say", "unknown argument"),
        ("[toggle_airplane, wipe,", "[toggle_airplane, wipe, nope,", "unknown tool"),
        ("{call: toggle_airplane, by: user}", "{call: toggle_airplane}", "is the user's tool"),
        ("asked: reset", "asked: {regx: reset}", "unknown operator"),
        ("asked: reset", "asked: ", "left empty"),
        ("    task: I have", "    tools: [wipe, get_line]\n    task: I have", "is the user's tool"),
    ],
)
def test_a_mistake_is_a_spec_error_on_its_line(load, old, new, cause):
    with pytest.raises(SpecError) as raised:
        load(PHONE.replace(old, new))
    (problem,) = raised.value.problems
    assert cause in problem.cause
    assert problem.line == PHONE[: PHONE.index(old)].count("\n") + 1
