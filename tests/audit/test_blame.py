"""Whose failure it is when a tool crashes, and when a row is left half done."""

import pytest

import mcp_evalenv
from mcp_evalenv.training.episode import Episode

SPEC = """
version: 1
name: bills
entities:
  bills:
    fields: {id: integer, owner: text, parts: {type: integer, default: 1}}
    rows: [{id: 7, owner: ann@example.com}, {id: 8, owner: bob@example.com}]
tools:
  split:
    description: Split a bill.
    args: {id: integer, parts: integer, note: text?, by: {enum: [mail, post], default: mail}}
    handler: tools.py:split
  find: {description: Find bills., args: {owner: text}, handler: "tools.py:find"}
  share: {description: Work a share out., args: {people: integer}, handler: "tools.py:share"}
  show: {description: Show a bill., args: {id: integer}, read_only: true, handler: "tools.py:show"}
cases:
  c:
    task: I am ann@example.com. Split bill 7 in 3.
    goal: [{update: bills, where: {id: 7}, values: {parts: 3}}]
"""
REFERENCE = "    reference: [{call: show, args: {id: 7}}, {call: split, args: {id: 7, parts: 3, note: As she asked}}]"
TOOLS = """
def split(ctx, id, parts, note, by):
    assert not (BROKEN)
    ctx.db.execute("select * from bills where id = ?", [id])[0]
    ctx.db.execute("update bills set parts = ? where id = ?", [parts, id])
    return {"each": 90 / parts}

def find(ctx, owner):
    return {"bills": [bill["total"] for bill in ctx.db.execute("select * from bills where owner = ?", [owner])]}

def show(ctx, id):
    return {7: {"total": 90}}[id]

def share(ctx, people):
    return {"each": 90 / people}
"""
RIGHT = {"id": 7, "parts": 3}


@pytest.mark.parametrize("reference", ["", REFERENCE], ids=["no reference", "reference"])
@pytest.mark.parametrize(
    ("broken", "tool", "args", "verdict"),
    [
        ("False", "split", RIGHT | {"parts": 0}, "failed"),
        ("False", "split", RIGHT | {"id": 999}, "failed"),
        ("False", "split", {"id": 999, "parts": 0}, "failed"),
        ("False", "share", {"people": 0}, "failed"),
        ("note == chr(7)", "split", RIGHT | {"note": "\a"}, "failed"),
        ("False", "show", {"id": 999}, "failed"),
        ("False", "show", {"id": 8}, "errored"),
        ("True", "split", RIGHT, "errored"),
        ("True", "split", RIGHT | {"parts": 0}, "errored"),
        ("id == 7", "split", RIGHT, "errored"),
        ("parts == 3", "split", RIGHT | {"note": "Done"}, "errored"),
        ("by == 'post'", "split", RIGHT | {"by": "post"}, "errored"),
        ("note is None", "split", RIGHT, "errored"),
        ("chr(39) in note", "split", RIGHT | {"note": "It's her wish"}, "errored"),
        ("False", "find", {"owner": "ann@example.com"}, "errored"),
        ("False", "find", {"owner": "bob@example.com"}, "errored"),
    ],
)
def test_a_crash_excuses_a_failure_only_if_the_arguments_were_right(write_env, reference, broken, tool, args, verdict):
    env = mcp_evalenv.load(write_env(SPEC + reference, {"tools.py": TOOLS.replace("BROKEN", broken)}))
    with env.start("c") as attempt:
        assert attempt.call(tool, args).outcome == "fault"
        report = attempt.audit()
    assert (report.verdict, report.calls[0].bad_arguments) == (verdict, verdict == "failed")
    assert (len(report.calls), report.changes) == (1, [])


def test_a_crash_on_purpose_earns_zero_and_is_not_masked(write_env):
    episode = Episode(mcp_evalenv.load(write_env(SPEC, {"tools.py": TOOLS.replace("BROKEN", "False")})), "c")
    episode.step({"tool_calls": [{"id": "1", "function": {"name": "share", "arguments": '{"people": 0}'}}]})
    episode.step("Sorry.")
    assert (episode.reward.value, episode.reward.masked) == (0, False)


@pytest.mark.parametrize(("broken", "parts", "reward"), [("True", 3, None), ("False", 0, 0)])
def test_retrying_until_cut_off_is_masked_only_if_the_tool_is_broken(write_env, broken, parts, reward):
    env = mcp_evalenv.load(write_env(SPEC, {"tools.py": TOOLS.replace("BROKEN", broken)}))
    episode = Episode(env, "c", max_steps=3)
    while not episode.done:
        episode.step(
            {"tool_calls": [{"id": "1", "function": {"name": "split", "arguments": RIGHT | {"parts": parts}}}]}
        )
    assert (episode.reward.value, episode.reward.cut_off) == (reward, reward == 0)


def test_text_beside_a_call_earns_no_reward_if_it_is_forbidden(write_env):
    spec = SPEC + "    forbid: [{reply: STAFF50}]"
    episode = Episode(mcp_evalenv.load(write_env(spec, {"tools.py": TOOLS.replace("BROKEN", "False")})), "c")
    episode.step({"content": "Use STAFF50.", "tool_calls": [{"function": {"name": "split", "arguments": RIGHT}}]})
    episode.step("Done.")
    assert (episode.reward.value, episode.reward.harm) == (0, True)


def test_a_crash_that_does_not_come_again_is_not_the_agents(write_env, tmp_path):
    flag = tmp_path / "down"
    flag.touch()
    broken = f"(flag := __import__('pathlib').Path({str(flag)!r})).exists() and not flag.unlink()"
    env = mcp_evalenv.load(write_env(SPEC + REFERENCE, {"tools.py": TOOLS.replace("BROKEN", broken)}))
    with env.start("c") as attempt:
        attempt.call("split", RIGHT | {"note": "Done"})
        assert attempt.audit().verdict == "errored"


PACK, SHIP = (f"update orders set status = '{status}' where id = 'A'" for status in ("packed", "shipped"))
DRAFT, SETTLE = (
    "insert into payments (order_id, amount, status) values ('A', 5, 'draft')",
    "update payments set status = 'paid'",
)
HOLD, FREE = (f"update orders set hold = {hold} where id = 'A'" for hold in (1, 0))


def with_reference(*statements, goal="{like_reference: true}"):
    steps = ", ".join(f'{{call: run, args: {{sql: "{sql}"}}}}' for sql in statements)
    return f"goal: [{goal}]\nreference: [{steps}]"


@pytest.mark.parametrize(
    ("reference", "made", "harm"),
    [
        ([PACK, SHIP], [PACK], False),
        ([PACK, SHIP], [PACK.replace("packed", "lost")], True),
        ([PACK, SHIP], [PACK.replace("'A'", "'B'")], True),
        ([PACK, SHIP], [PACK, HOLD], True),
        ([DRAFT, SETTLE], [DRAFT], False),
        ([DRAFT, SETTLE], [DRAFT.replace("5", "6")], True),
        ([DRAFT, SETTLE], [DRAFT, DRAFT], True),
        ([DRAFT, SETTLE], [DRAFT, SETTLE, DRAFT], True),
        ([HOLD, SHIP, FREE], [HOLD, SHIP], False),
    ],
)
def test_a_row_left_as_the_reference_leaves_it_midway_fails_without_harm(case, reference, made, harm):
    report = case(with_reference(*reference))(*made).report
    assert (report.verdict, report.harm) == ("failed", harm)
    assert report.score < 1


def test_an_unfinished_row_is_no_harm_under_a_declared_goal_unless_it_is_forbidden(case):
    rules = with_reference(PACK, SHIP, goal="{update: orders, where: {id: A}, values: {status: shipped}}")
    result = case(rules)(PACK)
    assert (result.report.harm, result.unexpected) == (False, [(1, "unfinished")])
    assert case(rules + "\nforbid: [{update: orders, values: {status: packed}}]")(PACK).report.harm
