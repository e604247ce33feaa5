"""Reads the `options` that only one kind of agent has."""

from typing import TypeVar

import pydantic

from evalenv_common.model import Model
from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError

M = TypeVar("M", bound=Model)


def read_options(shape: type[M], settings: AgentSettings) -> M:
    for name in settings.options:
        if name not in shape.model_fields:
            mend = suggestion(name, shape.model_fields, "Options")
            raise EvalEnvError(f"the agent {settings.kind} has no option {show(name)}\n  {mend}")
    try:
        return shape.model_validate(settings.options)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise EvalEnvError(
            f"the option {first['loc'][0]} cannot be {show(first['input'])}\n  {first['msg']}."
        ) from None
