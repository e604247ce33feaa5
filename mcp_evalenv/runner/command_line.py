"""The RunSpec that a command line describes."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.named_agents import self_contained
from mcp_evalenv.runner.runspec import RunSpec, is_runspec, read_runspec


def spec_from_command_line(
    target: str | None, agents: Sequence[str], passed_on: Sequence[str], overrides: Mapping[str, Any]
) -> RunSpec:
    """An agent is one of the RunSpec's by its name, or else is named by what it uses: a kind, or a project's agent."""
    spec = read_runspec(target) if target and is_runspec(target) else RunSpec(environments=[target] if target else [])
    try:
        checked = RunSpec.model_validate(overrides)
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise EvalEnvError(f"{flag} {first['msg'].replace('Input should', 'must')}") from None
    chosen = {
        name: self_contained(spec, name) if name in spec.agents else AgentSettings(use=name)
        for name in agents or spec.agents
    }
    sandbox = {"sandbox": checked.sandbox} if checked.sandbox else {}
    for name, settings in chosen.items():
        # An option on the command line wins over the agent's own setting too.
        own = {"timeout": None} if "timeout" in overrides else {}
        chosen[name] = settings.model_copy(update=own | sandbox | {"env": [*settings.env, *passed_on]})
    if spec.judge and spec.judge.agent:
        spec.judge.agent = spec.judge.agent.model_copy(update=sandbox)
    return spec.model_copy(update={key: getattr(checked, key) for key in overrides} | {"agents": chosen})
