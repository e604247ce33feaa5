"""WorkBench's own tools and tables as a Python backend. `prepare.py` copies this file beside the spec."""

import os
from contextlib import chdir
from importlib import import_module
from typing import Any

from mcp_evalenv import Tool

# The modules read their tables from the working directory as they are imported.
with chdir(os.environ["WORKBENCH_CLONE"]):
    TOOLS = import_module("src.tools.toolkits").all_tools

TABLES = {
    "events": ("calendar", "CALENDAR_EVENTS"),
    "emails": ("email", "EMAILS"),
    "plots": ("analytics", "PLOTS_DATA"),
    "tasks": ("project_management", "PROJECT_TASKS"),
    "customers": ("customer_relationship_manager", "CRM_DATA"),
}


class WorkBench:
    """Its state is module globals, of which each attempt's process has its own."""

    def __init__(self, case: object) -> None:
        pass

    def tools(self) -> list[Tool]:
        return [Tool(tool.func, name=tool.name) for tool in TOOLS]

    def state(self) -> dict[str, Any]:
        return {name: getattr(import_module(f"src.tools.{module}"), table) for name, (module, table) in TABLES.items()}
