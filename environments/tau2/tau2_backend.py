"""τ²-bench's own tools and databases as Python backends. `prepare.py` copies this file beside the spec."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from mcp_evalenv import Tool

TASKS = import_module("tau2.data_model.tasks")
# Made once, as each attempt's process starts as a copy of this one.
DOMAIN = import_module(f"tau2.domains.{os.environ['TAU2_DOMAIN']}.environment").get_environment()


def synced(tool: Callable[..., Any]) -> Callable[..., Any]:
    """After a call, τ²-bench brings the user's phone and the carrier's records into step."""

    def call(**args: Any) -> Any:
        result = tool(**args)
        DOMAIN.sync_tools()
        return result

    return call


def tools_of(toolkit: Any) -> list[Tool]:
    return [
        Tool(
            synced(tool),
            name=name,
            description=tool.openai_schema["function"]["description"],
            input_schema=tool.openai_schema["function"]["parameters"],
            read_only=not toolkit.tool_mutates_state(name),
        )
        for name, tool in toolkit.get_tools().items()
    ]


class Retail:
    """The retail domain, whose tasks all start from the same database."""

    def __init__(self, case: object) -> None:
        pass

    def tools(self) -> list[Tool]:
        return tools_of(DOMAIN.tools)

    def state(self) -> dict[str, Any]:
        return dict(DOMAIN.tools.db)


class Telecom:
    """The telecom domain, where each task breaks the user's phone or line in its own way."""

    def __init__(self, case: Any) -> None:
        start = TASKS.InitialState.model_validate(case.metadata["initial_state"])
        DOMAIN.set_state(start.initialization_data, start.initialization_actions, [])
        self.assertions = [TASKS.EnvAssertion.model_validate(each) for each in case.metadata["assertions"]]

    def tools(self) -> list[Tool]:
        return tools_of(DOMAIN.tools)

    def user_tools(self) -> list[Tool]:
        return tools_of(DOMAIN.user_tools)

    def state(self) -> dict[str, Any]:
        # The assertions need τ²-bench's code. As rows, they can be audited again without it.
        assertions = [
            {"id": n, "name": each.func_name, "holds": DOMAIN.run_env_assertion(each, raise_assertion_error=False)}
            for n, each in enumerate(self.assertions, 1)
        ]
        user = DOMAIN.user_tools.db
        return {
            **dict(DOMAIN.tools.db),
            "phone": user.device,
            "surroundings": user.surroundings,
            "assertions": assertions,
        }
