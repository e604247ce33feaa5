"""Checks a spec's tools with their steps, and settles what agents are told about them."""

import re
from collections.abc import Mapping
from pathlib import Path

from evalenv_common.fields import Field
from evalenv_common.json import dump_json
from mcp_evalenv.compiler.entities import compile_field
from mcp_evalenv.compiler.handler_checks import HandlerChecker
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.input_schemas import check_input_schema, schema_fields
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.compiler.offered_schemas import Schema, object_schema
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.compiler.steps import compile_steps
from mcp_evalenv.limits import DESCRIPTION_CHARACTERS, INPUT_SCHEMA_BYTES
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import ToolSpec
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import plain

_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
_PORTABLE_ARGUMENT = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def compile_tools(loaded: LoadedSpec, sql: SqlChecker, sources: Path) -> dict[str, CompiledTool]:
    """Without those whose arguments cannot be told."""
    modules, node = HandlerModules(sources), loaded.node / "tools"
    handlers = HandlerChecker(modules, loaded.folder.path)
    try:
        made = {name: _tool(name, spec, node / name, sql, handlers) for name, spec in loaded.spec.tools.items()}
    finally:
        modules.forget()
    return {name: tool for name, tool in made.items() if tool}


def _tool(name: str, spec: ToolSpec, node: SpecNode, sql: SqlChecker, handlers: HandlerChecker) -> CompiledTool | None:
    if not _TOOL_NAME.fullmatch(name):
        mend = "Clients rename or drop other names. Use a-z, 0-9 and _, start with a letter, and stop at 48."
        node.error("a tool's name must match [a-z][a-z0-9_]{0,47}", mend)
    if (given := plain(spec.input_schema)) is None:
        args = {
            key: compile_field(field, node / "args" / key, sql.catalog.entities) for key, field in spec.args.items()
        }
        schema = object_schema(args)
    elif spec.args:
        (node / "input_schema").error("a tool has either args or an input_schema", "Remove one of them.")
        return None
    elif check_input_schema(given, node / "input_schema"):
        args, schema = schema_fields(given), {"type": "object", "properties": {}} | given
    else:
        return None
    steps = None
    # `steps: []` with `returns` is a tool that needs no state, such as one to think aloud in.
    has_steps = spec.steps is not None and bool(spec.steps or spec.returns)
    if has_steps == (spec.handler is not None):
        node.error("a tool has either steps or a handler", "For example: steps: [{rows: select * from orders}]")
    elif spec.handler is not None:
        handlers.check(spec.handler, args, node / "handler")
        if spec.returns is not None:
            (node / "returns").error("returns goes only with steps", "A handler returns its own result.")
    else:
        steps = compile_steps(spec, list(args), node, sql)
    writes = any(step.do is not None for step in spec.steps or ())
    if spec.read_only and writes:
        (node / "read_only").error("the tool is marked read_only, but has a `do` step", "Remove `read_only`.")
    warn_of_clients(spec, args, schema, node)
    read_only = spec.read_only if spec.read_only is not None else has_steps and not writes
    settled = {"args": args, "steps": steps, "input_schema": given, "read_only": read_only, "offered_schema": schema}
    return CompiledTool.model_validate(dict(spec) | settled)


def warn_of_clients(spec: ToolSpec, args: Mapping[str, Field], schema: Schema, node: SpecNode) -> None:
    if len(spec.description) > DESCRIPTION_CHARACTERS:
        cause = f"Claude Code cuts a description off at {DESCRIPTION_CHARACTERS:,} characters"
        (node / "description").warn(cause, "Shorten it.")
    if len(dump_json(schema).encode()) > INPUT_SCHEMA_BYTES:
        cause = f"Codex drops the descriptions from an input schema of over {INPUT_SCHEMA_BYTES:,} bytes"
        node.warn(cause, "Shorten them.")
    for name in args:
        if not _PORTABLE_ARGUMENT.fullmatch(name):
            cause = "Claude Code may drop a tool with this argument name"
            (node / "args" / name).warn(cause, "Use A-Z, a-z, 0-9 and _.")
