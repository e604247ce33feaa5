"""Forms that are odd but mean something, and so compile."""

import pytest

from mcp_evalenv.runtime.environment import loaded_env_of
from support.shop import shop


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        ("goal: [{insert: refunds, values: {amount: {not: null}}}]", "never null"),
        ("goal: [{any: [[{insert: refunds, weight: 2}]]}]", "no effect inside any"),
        ("goal: [{insert: refunds}]\nallow: [{sql: select 1 from tickets}]", "allows nothing"),
        ("goal: [{insert: refunds}]\nallow: [{call: get_order, count: 1}]", "allows nothing"),
        ("goal: [{insert: refunds}, {call: ship, count: 0}]\ntools: [refund, open_ticket]", None),
    ],
)
def test_it_compiles_warns_and_lets_no_stray_change_through(load_env, rules, warning):
    env = load_env(shop(f"task: Refund.\n{rules}"))
    assert [warning in cause for *_, cause, _ in loaded_env_of(env).manifest.warnings] == ([True] if warning else [])
    with env.start("it") as attempt:
        attempt.call("refund", {"order_id": "A-1", "amount": 1})
        assert attempt.audit().verdict == "passed"
        attempt.call("open_ticket", {"order_id": "A-1", "body": "Stray."})
        assert attempt.audit().verdict == "failed"


def test_branches_may_bind_one_name_and_braces_may_be_doubled(load_env):
    tool = """
    pick:
      description: Held orders, or the others.
      args: {held: boolean?}
      steps:
        - {require: ":held is not null", else: "Send {{held}}, not {held}."}
        - {rows: select id from orders where held, as: found, when: ":held"}
        - {rows: select id from orders where not held, as: found, when: not :held}
      returns: "[.found[].id]"
    """
    with load_env(shop("task: Look.\ngoal: [{call: pick}]", more_tools=tool)).start("it") as attempt:
        assert [attempt.call("pick", {"held": held}).result for held in (True, False)] == [["A-3"], ["A-1", "A-2"]]
        assert attempt.call("pick").error.message == "Send {held}, not null."
