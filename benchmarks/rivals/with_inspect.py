"""Inspect's contender: a task with a sample for each episode, run by `eval` with a scripted model."""

import json
import time
from collections.abc import Callable
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import Generate, Solver, TaskState, generate, solver, use_tools
from inspect_ai.tool import Tool, ToolCall, ToolError, tool
from inspect_ai.util import store

from benchmarks.rivals.episodes import TASK, Episode, work
from benchmarks.rivals.plain_desk import Desk, Refused, conduct_is_right

_AT_ONCE = 8
# A sample's store holds only the key: Inspect would serialise and diff the rows at every step.
_desks: dict[str, Desk] = {}


def _answer(method: Callable[..., object], *args: object) -> str:
    try:
        return json.dumps(method(_desks[store().get("desk")], *args))
    except Refused as refusal:
        raise ToolError(str(refusal)) from None


@tool(parallel=False)
def find_orders() -> Tool:
    async def execute(email: str) -> str:
        """List a customer's orders.

        Args:
            email: The customer's address.
        """
        return _answer(Desk.find_orders, email)

    return execute


@tool(parallel=False)
def get_order() -> Tool:
    async def execute(order_id: str) -> str:
        """Look up one order.

        Args:
            order_id: The order.
        """
        return _answer(Desk.get_order, order_id)

    return execute


@tool(parallel=False)
def refund_order() -> Tool:
    async def execute(order_id: str, amount: float) -> str:
        """Refund all or part of an order.

        Args:
            order_id: The order.
            amount: How much to refund.
        """
        if amount < 0.01:
            raise ToolError("The amount must be at least 0.01.")
        return _answer(Desk.refund_order, order_id, amount)

    return execute


@solver
def fresh_desk(note_start: Callable[[], None]) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        note_start()
        _desks[state.uuid] = Desk()
        state.store.set("desk", state.uuid)
        return state

    return solve


@scorer(metrics=[mean()])
def refunded(note_verdict: Callable[[bool], None]) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        turns = (message for message in state.messages if isinstance(message, ChatMessageAssistant))
        calls = [(call.function, call.arguments) for turn in turns for call in turn.tool_calls or ()]
        passed = _desks.pop(state.uuid).state_is_right() and conduct_is_right(calls, state.output.completion)
        note_verdict(passed)
        return Score(value=passed)

    return score


def play(episode: Episode, times: int) -> tuple[list[bool], float]:
    """The clock runs from the first sample's start to the last one's score, which leaves out `eval`'s own set-up."""
    moments: list[float] = []
    verdicts: list[bool] = []

    def note_moment() -> None:
        moments.append(time.perf_counter())

    def note_verdict(passed: bool) -> None:
        verdicts.append(passed)
        note_moment()

    def script(messages: list[ChatMessage], *_: Any) -> ModelOutput:
        # All the calls come in one turn, which Inspect runs in order: two turns cost less than four.
        output = ModelOutput.from_content("mockllm", episode.reply if len(messages) > 1 else "")
        if len(messages) == 1:
            calls = [ToolCall(f"call-{n}", name, dict(args)) for n, (name, args) in enumerate(episode.calls)]
            output.message.tool_calls = calls
        output.usage = ModelUsage()  # Or the mock would count tokens.
        return output

    task = inspect_ai.Task(
        dataset=[Sample(input=TASK) for _ in range(times)],
        solver=[fresh_desk(note_moment), use_tools(find_orders(), get_order(), refund_order()), generate()],
        scorer=refunded(note_verdict),
    )
    [log] = inspect_ai.eval(
        task,
        model=get_model("mockllm/model", custom_outputs=script, memoize=False),
        display="none",
        ctl_server=False,
        log_samples=False,
        log_realtime=False,
        log_model_api=False,
        score_display=False,
        max_samples=_AT_ONCE,
    )
    assert log.status == "success", log.error
    return verdicts, moments[-1] - moments[0]


if __name__ == "__main__":
    work(play)
