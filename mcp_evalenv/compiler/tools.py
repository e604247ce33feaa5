"""Checks a tool, and settles what agents are told about it."""

import re
from collections.abc import Mapping
from pathlib import Path

from evalenv_common.fields import Field
from evalenv_common.json import dump_json
from mcp_evalenv.compiler.fields import compile_field
from mcp_evalenv.compiler.handler_checks import HandlerChecker
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.input_schemas import check_input_schema, schema_fields
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.compiler.offered_schemas import Schema, object_schema
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.compiler.steps import compile_steps
from mcp_evalenv.limits import DESCRIPTION_CHARACTERS, INPUT_SCHEMA_BYTES
from mcp_evalenv.spec.models import ToolSpec
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import plain

_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
_PORTABLE_ARGUMENT = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class ToolCompiler:
    """Checks one tool and gives its compiled form."""

    def __init__(self, sql: SqlChecker, handlers: HandlerModules, authors_folder: Path) -> None:
        self._sql, self._handlers = sql, HandlerChecker(handlers, authors_folder)

    def compile(self, name: str, spec: ToolSpec, node: SpecNode) -> CompiledTool | None:
        """None if its arguments cannot be told."""
        if not _TOOL_NAME.fullmatch(name):
            mend = "Clients rename or drop other names. Use a-z, 0-9 and _, start with a letter, and stop at 48."
            node.error("a tool's name must match [a-z][a-z0-9_]{0,47}", mend)
        if (arguments := self._arguments(spec, node)) is None:
            return None
        args, schema = arguments
        steps = None
        # `steps: []` with `returns` is a tool that needs no state, such as one to think aloud in.
        has_steps = spec.steps is not None and bool(spec.steps or spec.returns)
        if has_steps == (spec.handler is not None):
            node.error("a tool has either steps or a handler", "For example: steps: [{rows: select * from orders}]")
        elif spec.handler is not None:
            self._handlers.check(spec.handler, args, node / "handler")
        else:
            steps = compile_steps(spec, list(args), node, self._sql)
        if spec.returns is not None and not has_steps and spec.handler is not None:
            (node / "returns").error("returns goes only with steps", "A handler returns its own result.")
        writes = any(step.do is not None for step in spec.steps or ())
        if spec.read_only and writes:
            (node / "read_only").error("the tool is marked read_only, but has a `do` step", "Remove `read_only`.")
        warn_of_clients(spec, args, schema, node)
        read_only = spec.read_only if spec.read_only is not None else has_steps and not writes
        given = plain(spec.input_schema)
        settled = {
            "args": args,
            "steps": steps,
            "input_schema": given,
            "read_only": read_only,
            "offered_schema": schema,
        }
        return CompiledTool.model_validate(dict(spec) | settled)

    def _arguments(self, spec: ToolSpec, node: SpecNode) -> tuple[dict[str, Field], Schema] | None:
        if spec.input_schema is None:
            entities = self._sql.catalog.entities
            args = {name: compile_field(field, node / "args" / name, entities) for name, field in spec.args.items()}
            return args, object_schema(args)
        if spec.args:
            (node / "input_schema").error("a tool has either args or an input_schema", "Remove one of them.")
            return None
        schema = plain(spec.input_schema)
        if not check_input_schema(schema, node / "input_schema"):
            return None
        return schema_fields(schema), {"type": "object", "properties": {}} | schema


def warn_of_clients(spec: ToolSpec, args: Mapping[str, Field], schema: Schema, node: SpecNode) -> None:
    if len(spec.description) > DESCRIPTION_CHARACTERS:
        (node / "description").warn(
            f"Claude Code cuts a description off at {DESCRIPTION_CHARACTERS:,} characters", "Shorten it."
        )
    if len(dump_json(schema).encode()) > INPUT_SCHEMA_BYTES:
        node.warn(
            f"Codex drops the descriptions from an input schema of over {INPUT_SCHEMA_BYTES:,} bytes", "Shorten them."
        )
    for name in args:
        if not _PORTABLE_ARGUMENT.fullmatch(name):
            (node / "args" / name).warn(
                "Claude Code may drop a tool with this argument name", "Use A-Z, a-z, 0-9 and _."
            )
