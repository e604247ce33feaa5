"""Whose failure it was, for what can happen under any adapter. They must agree, or a comparison would favour one."""

from typing import Any

from mcp_evalenv.agents.base import AgentError, AgentStopped
from mcp_evalenv.runtime.arguments import as_json
from mcp_evalenv.spec.values import BadValue


def overflow(*, has_answered: bool) -> AgentError | AgentStopped:
    """Until the model has answered, all that its context holds is ours."""
    if has_answered:
        return AgentStopped("the conversation overflowed the model's context")
    return AgentError(
        "the model's context has no room for the policy, the tools, the task and an answer of max_tokens", retry=False
    )


def cut_off() -> AgentStopped:
    return AgentStopped("its reply was cut off at the limit on tokens (max_tokens)")


def altered_result(program: str, tool: str) -> AgentError:
    """The audit would take the model to have seen all of it."""
    return AgentError(f"{program} cut or masked a result of {tool} before its model saw it", retry=False)


def can_be_sent(args: Any) -> bool:
    """The server answers every such call with a result, even a refusal. Others may fail by the model's own doing."""
    try:
        as_json(args)
    except BadValue:
        return False
    return args is None or isinstance(args, dict)
