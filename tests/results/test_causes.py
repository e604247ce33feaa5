import pytest

from mcp_evalenv.runner.executor import result_of

SPEC = """
version: 1
name: till
entities:
  notes: {fields: {id: id, text: text}}
  refunds: {fields: {id: id, amount: money}}
  fines: {fields: {id: id, amount: money}}
tools:
  refund: {description: Refund., args: {amount: money}, steps: [{do: "insert into refunds (amount) values (:amount)"}]}
  fine: {description: Fine., args: {amount: money}, steps: [{do: "insert into fines (amount) values (:amount)"}]}
cases:
  refund:
    task: Refund 5, and leave a note.
    goal: [{id: noted, insert: notes}, {id: refunded, insert: refunds, values: {amount: 5}}]
"""


@pytest.mark.parametrize(
    ("tool", "amount", "cause"),
    [("refund", 55, "amount is 55.00, expected 5.00"), ("fine", 5, "call 1 fine"), ("refund", 5, "notes")],
    ids=["a near miss", "other harm", "no harm"],
)
def test_a_results_cause_tells_of_the_harm_and_of_what_was_expected_instead(load_env, tool, amount, cause):
    with load_env(SPEC).start("refund") as attempt:
        attempt.call(tool, {"amount": amount})
        attempt.finish()
        assert cause in result_of(attempt.audit(), "till/a", 1).cause
