"""Run by `agreement.py` in τ²-bench's Python: reads telecom runs, and prints whether its own grader passes each."""

import json
import sys
from importlib import import_module
from multiprocessing import get_context
from typing import Any

TELECOM = import_module("tau2.domains.telecom.environment")
MESSAGE = import_module("tau2.data_model.message")
SIMULATION = import_module("tau2.data_model.simulation")
EVALUATOR = import_module("tau2.evaluator.evaluator")


def passes(task: Any, steps: list[dict[str, Any]]) -> bool:
    environment, messages = TELECOM.get_environment(), []
    environment.set_state(task.initial_state.initialization_data, task.initial_state.initialization_actions, [])
    for n, step in enumerate(steps):
        role, kind = ("user", MESSAGE.UserMessage) if "by" in step else ("assistant", MESSAGE.AssistantMessage)
        call = MESSAGE.ToolCall(id=str(n), name=step["call"], arguments=step["args"], requestor=role)
        messages += [kind(role=role, tool_calls=[call]), environment.get_response(call)]
    run = SIMULATION.SimulationRun(
        id="",
        task_id=task.id,
        start_time="",
        end_time="",
        duration=0,
        termination_reason="user_stop",
        messages=messages,
    )
    return bool(EVALUATOR.evaluate_simulation(run, task, EVALUATOR.EvaluationType.ALL, False, "telecom").reward == 1)


if __name__ == "__main__":
    small = TELECOM.load_tasks(TELECOM.TELECOM_TASK_SET_PATH.with_name("tasks_small.json"))
    tasks = {task.id: task for task in [*small, *TELECOM.get_tasks("base")]}
    runs = [(tasks[name], steps) for name, steps in json.load(sys.stdin)]
    # A task that breaks the VPN changes a class attribute, which would break it in later tasks of the same process.
    with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.starmap(passes, runs, chunksize=1)))
