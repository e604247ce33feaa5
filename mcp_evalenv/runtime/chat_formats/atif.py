"""Rewrites a trajectory in Harbor's Agent Trajectory Interchange Format as messages."""

from collections.abc import Iterator
from typing import Any

from evalenv_common.text import show
from mcp_evalenv.runtime.chat_formats.messages import renamed
from mcp_evalenv.runtime.chats import BEFORE_CALL, RecordedEnding, items_of
from mcp_evalenv.spec.nodes import SpecNode

_ELSEWHERE = {
    "continued_trajectory_ref": "the trajectory goes on in another file",
    "is_copied_context": "the trajectory began in another file",
    "subagent_trajectories": "a subagent has a trajectory of its own",
    "subagent_trajectory_ref": "a subagent has a trajectory of its own",
    "user_acts": "the user made calls, or time passed",
}
# The same steps, played again, would not break these.
_LIMITS_OF_A_LIVE_AGENT = ("limit-stopped", "limit-seconds", "limit-reply-seconds")


def is_trajectory(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("schema_version")).startswith("ATIF-")


def trajectory_messages(trajectory: SpecNode) -> Iterator[SpecNode]:
    if not (version := trajectory / "schema_version").value.startswith("ATIF-v1."):
        version.error(f"unknown version {show(version.value)}", "Replay reads ATIF-v1.")
    _refuse_parts_elsewhere(trajectory)
    steps = items_of(trajectory / "steps")
    for index, step in enumerate(steps):
        _refuse_parts_elsewhere(step, step / "extra")
        if (message := renamed(step, source="role", message="content")) is None:
            yield step
            continue
        message.pop("observation", None)
        if message.get("role") == "agent":
            calls = items_of(step / "tool_calls") if message.get("tool_calls") else []
            entries = [renamed(call, tool_call_id="id", function_name="name") for call in calls]
            # An exporter may give the text that goes with a call as a step of its own.
            following = trajectory / "steps" / (index + 1)
            is_aside = bool((following / "tool_calls").value and not (following / "message").value)
            message |= {"role": "assistant", "tool_calls": entries, BEFORE_CALL: is_aside}
        yield step._replace(value=message)
        results = step / "observation" / "results"
        for result in items_of(results) if results.value else ():
            _refuse_parts_elsewhere(result)
            if message.get("role") != "system":
                answer = {"role": "tool", "is_error": (result / "extra" / "is_error").value}
                yield result._replace(value=(renamed(result, source_call_id="tool_call_id") or {}) | answer)


def trajectory_ending(trajectory: SpecNode) -> list[RecordedEnding]:
    """By the `extra` of our own export. An older one has only the verdict and the failed checks."""
    extra = trajectory / "extra"
    if not isinstance(failed := (extra / "failed_checks").value, list):
        return []
    limits = (f"the recorded attempt failed {limit}" for limit in _LIMITS_OF_A_LIVE_AGENT if limit in failed)
    stopped = extra.value.get("stopped") or next(limits, None)
    error = extra.value.get("error", "its cause is not on record" if extra.value.get("verdict") == "errored" else None)
    error = f"the recorded attempt was errored: {error}" if error else None
    return [RecordedEnding.model_construct(stopped=stopped, error=error)] if stopped or error else []


def _refuse_parts_elsewhere(*nodes: SpecNode) -> None:
    for node in nodes:
        for key, cause in _ELSEWHERE.items():
            if (node / key).value:
                (node / key).error(cause, "Replay would skip that part. Write all the steps as one script.")
