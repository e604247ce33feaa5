"""A call that is recalled must be the call that would have run."""

from itertools import product

import pytest

from mcp_evalenv.check.script_runner import ScriptRunner, call_step
from mcp_evalenv.runtime.attempt import Attempt, start_attempt
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.spec.models import ScriptStep
from support.shop import shop

CASE = "task: Hold A-1.\ngoal: [{update: orders}]\n"
DRAW = """
draw: {description: Draw a number., steps: [{let: select random() as number}]}
gamble: {description: Lose., steps: [{let: select random() as number}, {require: "0", else: "Lost with {number}."}]}
"""
LOOK = call_step("get_order", {"order_id": "A-1"})
HOLD = call_step("set_hold", {"order_id": "A-1", "held": True})
EVENT = "events: [{after: {call: get_order, after: %s}, do: update orders set total = 1}]"


@pytest.mark.parametrize(
    ("schedule", "third"),
    [
        ("", call_step("draw", {})),
        ("", call_step("gamble", None)),
        ("outages: [{call: get_order, nth: 2}, {call: set_hold, effect: lost_response}]", call_step("draw", {})),
        (EVENT % "{call: draw}", call_step("draw", {})),
        (EVENT % "{user: go}", ScriptStep(user="go")),
    ],
)
def test_every_order_of_steps_gives_what_a_fresh_attempt_does(load_env, schedule, third):
    loaded_env = loaded_env_of(load_env(shop(CASE + schedule, more_tools=DRAW)))
    runner = ScriptRunner(loaded_env, "it")
    for script in product([LOOK, HOLD, third], repeat=3):
        with start_attempt(loaded_env, "it") as attempt:
            play(attempt, script)
            attempt.finish()
            assert runner.run(script).report.model_dump(exclude={"attempt"}) == attempt.audit().model_dump(
                exclude={"attempt"}
            )


def test_a_call_runs_once_for_each_state(load_env, monkeypatch):
    runner, made, call = ScriptRunner(loaded_env_of(load_env(shop(CASE))), "it"), [], Attempt.call
    monkeypatch.setattr(Attempt, "call", lambda attempt, tool, args: made.append(tool) or call(attempt, tool, args))
    for script in ([LOOK, HOLD], [HOLD], [HOLD, LOOK], [HOLD, LOOK]):
        runner.run(script)
    assert made == ["get_order", "set_hold", "get_order"]
