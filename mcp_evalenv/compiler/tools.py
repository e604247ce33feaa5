"""Checks a tool, and settles what agents are told about it."""

import inspect
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from evalenv_audit.schema import Field
from evalenv_audit.values import dump_json
from mcp_evalenv.compiler.fields import compile_field
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.input_schemas import Schema, check_input_schema, object_schema, schema_fields
from mcp_evalenv.compiler.manifest import Tool
from mcp_evalenv.compiler.sql_checks import SqlChecker, check_jq
from mcp_evalenv.compiler.steps import check_steps
from mcp_evalenv.engine.guard import DeadlineExceeded, Guard
from mcp_evalenv.errors import Problem
from mcp_evalenv.limits import DESCRIPTION_CHARACTERS, IMPORT_SECONDS, INPUT_SCHEMA_BYTES
from mcp_evalenv.spec.handler_files import split_handler
from mcp_evalenv.spec.models import ToolSpec
from mcp_evalenv.spec.sites import Site
from mcp_evalenv.spec.values import plain

_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
_PORTABLE_ARGUMENT = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class ToolCompiler:
    def __init__(self, sql: SqlChecker, handlers: HandlerModules, authors_folder: Path) -> None:
        self._sql, self._handlers, self._authors_folder = sql, handlers, authors_folder

    def compile(self, name: str, spec: ToolSpec, site: Site) -> Tool:
        if not _TOOL_NAME.fullmatch(name):
            mend = "Clients rename or drop other names. Use a-z, 0-9 and _, start with a letter, and stop at 48."
            site.error("a tool's name must match [a-z][a-z0-9_]{0,47}", mend)
        args, schema = self._arguments(spec, site)
        if bool(spec.steps) == (spec.handler is not None):
            site.error("a tool has either steps or a handler", "For example: steps: [{rows: select * from orders}]")
        elif spec.handler is not None:
            self._check_handler(spec.handler, args, site / "handler")
        else:
            check_steps(spec.steps or (), list(args), site / "steps", self._sql)
        if spec.returns is not None and spec.handler is not None:
            (site / "returns").error("returns goes only with steps", "A handler returns its own result.")
        elif spec.returns is not None:
            check_jq(spec.returns, site / "returns")
        writes = any(step.do is not None for step in spec.steps or ())
        if spec.read_only and writes:
            (site / "read_only").error("the tool is marked read_only, but has a `do` step")
        _warn_of_clients(spec, args, schema, site)
        read_only = spec.read_only if spec.read_only is not None else bool(spec.steps) and not writes
        given = plain(spec.input_schema)
        settled = {"args": args, "input_schema": given, "read_only": read_only, "offered_schema": schema}
        return Tool.model_validate(dict(spec) | settled)

    def _arguments(self, spec: ToolSpec, site: Site) -> tuple[dict[str, Field], Schema]:
        if spec.input_schema is None:
            entities = self._sql.catalog.entities
            args = {name: compile_field(field, site / "args" / name, entities) for name, field in spec.args.items()}
            return args, object_schema(args)
        if spec.args:
            (site / "input_schema").error("a tool has either args or an input_schema")
        schema = plain(spec.input_schema)
        if not check_input_schema(schema, site / "input_schema"):
            site.problems.raise_any()
        return schema_fields(schema), {"type": "object", "properties": {}} | schema

    def _check_handler(self, handler: str, args: Mapping[str, Field], site: Site) -> None:
        file, name = split_handler(handler)
        if not (self._handlers.folder / file).is_file() or not name.isidentifier():
            return
        try:
            with redirect_stdout(sys.stderr):
                function = Guard(IMPORT_SECONDS).run(lambda: self._handlers.function(handler))
        except SyntaxError:
            site.problems.raise_any()
            raise
        except (Exception, SystemExit, DeadlineExceeded) as error:
            self._report_import(error, name, str(file), site)
            return
        if not callable(function) or inspect.iscoroutinefunction(function):
            site.error(f"{name} must be a plain function", f"def {name}(ctx, {', '.join(args)})")
            return
        try:
            inspect.signature(function).bind(None, **dict.fromkeys(args))
        except TypeError as error:
            site.error(f"{name} cannot take the tool's arguments: {error}", f"def {name}({', '.join(['ctx', *args])})")

    def _report_import(self, error: BaseException, name: str, file: str, site: Site) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self._handlers.folder)]
        if not own:
            site.error(
                f"{file} has no function {name}" if isinstance(error, AttributeError) else f"cannot import {file}"
            )
            return
        path = self._authors_folder / Path(own[-1].filename).relative_to(self._handlers.folder)
        cause = f"{type(error).__name__}: {error}".replace(str(self._handlers.folder), str(self._authors_folder))
        site.problems.add(Problem(str(path), own[-1].lineno or 1, "", f"importing it failed with {cause}"))


def _warn_of_clients(spec: ToolSpec, args: Mapping[str, Field], schema: Schema, site: Site) -> None:
    if len(spec.description) > DESCRIPTION_CHARACTERS:
        (site / "description").warn(f"Claude Code cuts a description off at {DESCRIPTION_CHARACTERS:,} characters")
    if len(dump_json(schema).encode()) > INPUT_SCHEMA_BYTES:
        site.warn(f"Codex drops the descriptions from an input schema of over {INPUT_SCHEMA_BYTES:,} bytes")
    for name in args:
        if not _PORTABLE_ARGUMENT.fullmatch(name):
            (site / "args" / name).warn(
                "Claude Code may drop a tool with this argument name", "Use A-Z, a-z, 0-9 and _."
            )
