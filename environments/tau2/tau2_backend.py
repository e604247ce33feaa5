"""τ²-bench's own tools and database as a Python backend. `prepare.py` copies this file beside the spec."""

from importlib import import_module
from typing import Any

from mcp_evalenv import Tool

# Made once, as each attempt's process starts as a copy of this one.
RETAIL = import_module("tau2.domains.retail.environment").get_environment()


class Retail:
    """The retail domain, whose tasks all start from the same database."""

    def __init__(self, case: object) -> None:
        pass

    def tools(self) -> list[Tool]:
        return [
            Tool(
                tool,
                name=tool.name,
                description=tool.openai_schema["function"]["description"],
                input_schema=tool.openai_schema["function"]["parameters"],
                read_only=not RETAIL.tools.tool_mutates_state(tool.name),
            )
            for tool in RETAIL.get_tools()
        ]

    def state(self) -> dict[str, Any]:
        return dict(RETAIL.tools.db)
