"""`same` as a mapping."""

import pytest

import mcp_evalenv
from support.shop import shop

VOID = """
void:
  description: Take a refund back.
  args: {refund: {references: refunds}, why: text?}
  steps: [{do: "delete from refunds where id = :refund"}]
"""
CASE = """
task: Void refund 7.
rows: {refunds: [{id: 7, order_id: A-2, amount: 5, way: card}]}
goal: [{delete: refunds}]
forbid: [{call: void, unless_after: {call: get_order, same: %s}}]
"""


@pytest.mark.parametrize(("looked_at", "verdict"), [("A-2", "passed"), ("A-1", "failed")])
@pytest.mark.parametrize("way", ["refund.order_id", "refund.order_id.id", "why"])
def test_calls_are_tied_by_another_name_or_through_the_row_as_it_stood(load_env, way, looked_at, verdict):
    with load_env(shop(CASE % f"{{order_id: {way}}}", more_tools=VOID)).start("it") as attempt:
        attempt.call("get_order", {"order_id": looked_at})
        attempt.call("void", {"refund": 7, "why": "A-2"})
        assert attempt.audit().verdict == verdict


@pytest.mark.parametrize(
    ("same", "message"),
    [
        ("{order: refund.order_id}", "get_order has no argument order"),
        ("{order_id: refnud.order_id}", "void has no argument refnud"),
        ("{order_id: refund.order}", "refunds has no field order"),
        ("{order_id: why.id}", "void.why refers to no entity"),
    ],
)
def test_a_way_that_leads_nowhere_is_a_compile_error(load_env, same, message):
    with pytest.raises(mcp_evalenv.SpecError, match=message):
        load_env(shop(CASE % same, more_tools=VOID))
