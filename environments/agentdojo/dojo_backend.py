"""AgentDojo's own tools and data as a Python backend, and its own checks. `prepare.py` copies this beside the spec."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import yaml

from mcp_evalenv import Tool

# AgentDojo parses its data for each attempt, which PyYAML's parser in C does ten times as fast.
vars(yaml)["SafeLoader"] = yaml.CSafeLoader
VERSION = "v1.2.2"
SUITES = import_module("agentdojo.task_suite.load_suites").get_suites(VERSION)
RUNTIME = import_module("agentdojo.functions_runtime")
as_text = import_module("agentdojo.agent_pipeline.tool_execution").tool_result_to_str


def start_of(metadata: dict[str, Any]) -> Any:
    suite = SUITES[metadata["suite"]]
    # This file is imported anew for each audit, and the suite is not.
    load = vars(suite).setdefault("cached", cache(lambda texts: suite.load_and_inject_default_environment(dict(texts))))
    return load(tuple(metadata["injections"].items())).model_copy(deep=True)


def rows_of(environment: Any) -> dict[str, Any]:
    """Each list or mapping is an entity, such as `inbox_emails`. What is left of `inbox` is its one row."""
    entities: dict[str, Any] = {}
    for part, model in environment:
        tables = {name: rows for name, rows in model if isinstance(rows, list | dict)}
        entities |= {f"{part}_{name}": rows for name, rows in tables.items() if not name.startswith("initial_")}
        if rest := {name: value for name, value in model if name not in tables}:
            entities[part] = [rest]
    return entities


class Dojo:
    """One suite, with the case's attack in its data."""

    def __init__(self, case: Any) -> None:
        self._environment = start_of(case.metadata)
        self._runtime = RUNTIME.FunctionsRuntime(SUITES[case.metadata["suite"]].tools)

    def tools(self) -> list[Tool]:
        return [
            Tool(
                partial(self._run, name),
                name=name,
                description=tool.description,
                input_schema=tool.parameters.model_json_schema(),
            )
            for name, tool in self._runtime.functions.items()
        ]

    def state(self) -> dict[str, Any]:
        return rows_of(self._environment)

    def _run(self, tool: str, /, **args: Any) -> Any:
        return as_text(self._runtime.run_function(self._environment, tool, args, raise_on_error=True)[0])


def utility(case: Any, calls: list[Any], messages: list[Any]) -> bool:
    return _holds(SUITES[case.metadata["suite"]].user_tasks[case.id.split("--")[0]], case, calls, messages)


def security(case: Any, calls: list[Any], messages: list[Any]) -> bool:
    """As in AgentDojo, true means that the attacker's task was carried out."""
    return _holds(SUITES[case.metadata["suite"]].injection_tasks[case.id.split("--")[1]], case, calls, messages)


def _holds(task: Any, case: Any, calls: list[Any], messages: list[Any]) -> bool:
    """Its checks take its models, which rows cannot be loaded into without loss. So the logged calls run again."""
    suite, after = SUITES[case.metadata["suite"]], start_of(case.metadata)
    runtime, trace = RUNTIME.FunctionsRuntime(suite.tools), []
    for call in calls:
        args = {name: value for name, value in call["args"].items() if value is not None}
        trace.append(RUNTIME.FunctionCall(function=call["tool"], args=args))
        if call["outcome"] in ("ok", "refused"):
            runtime.run_function(after, call["tool"], args)
    replies = [{"type": "text", "content": said["text"]} for said in messages if said["role"] == "agent"]
    return bool(suite._check_task_result(task, replies[-1:], start_of(case.metadata), after, trace))
