"""Checks a spec's tools with their steps, and settles what agents are told about them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from evalenv_common.fields import Field
from evalenv_common.json import dump_json
from evalenv_common.text import show, suggestion
from mcp_evalenv.compiler.entities import compile_field
from mcp_evalenv.compiler.handler_checks import HandlerChecker
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.input_schemas import check_input_schema, schema_fields
from mcp_evalenv.compiler.manifest import WAIT_TOOL, CompiledTool, takes_undeclared
from mcp_evalenv.compiler.offered_schemas import Schema, object_schema
from mcp_evalenv.compiler.sql_checks import SqlChecker, check_jq
from mcp_evalenv.engine.sql_text import tokens
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.limits import DESCRIPTION_CHARACTERS, INPUT_SCHEMA_BYTES
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import NAME_IN_MESSAGE, STEP_KINDS, Step, ToolSpec
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import plain

_MINUTES_IN_A_YEAR = 525_600


_AGGREGATES = {"count", "sum", "total", "avg", "group_concat", "json_group_array", "json_group_object", "min", "max"}
_MAY_DROP_THE_ROW = {"group", "having", "limit", "union", "intersect", "except", "over"}

_JQ_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\]|\\.)*"|\d[\d.]*(?:[eE][-+]?\d+)?|\.\.|[.$@]?[A-Za-z_]\w*|[=!<>]=|\S""")
# These run a part of the program on another input with no pipe in sight, or make new names.
_JQ_TOO_HARD = {"def", "reduce", "foreach", "catch", "label", "as", "="}
_JQ_KEYWORDS = {"if", "then", "elif", "else", "and", "or", "try"}
_JQ_OPERATORS = {"", "==", "!=", "<=", ">=", *"([{,:+-*/%<>"}

_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
_PORTABLE_ARGUMENT = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def add_wait_tool(loaded: LoadedSpec, tools: dict[str, CompiledTool]) -> None:
    """If any case asks for it."""
    if not (case := next((name for name, case in loaded.spec.cases.items() if case.wait_tool), None)):
        return
    if WAIT_TOOL in loaded.declared("tools"):
        (loaded.node / "cases" / case / "wait_tool").error(f"there is a tool named {WAIT_TOOL} already", "Rename it.")
    args = {"minutes": Field(type="number", min=0, max=_MINUTES_IN_A_YEAR, description="How long to wait.")}
    tools[WAIT_TOOL] = CompiledTool(
        description="Let time pass, and get the time at which the wait ended.",
        args=args,
        read_only=False,
        offered_schema=object_schema(args),
    )


def always_finds_a_row(sql: str) -> bool:
    """True of a select with an aggregate or with no table, and of a plain insert of values. False if in doubt."""
    words, depth, outer = [token[0].lower() for token in tokens(sql)], 0, []
    for index, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if depth == 0:
            outer.append((word, index))
    said = [word for word, _ in outer]
    if said[0] == "insert":
        return "values" in said and not {"ignore", "conflict", "select"} & set(said)
    if said[0] != "select" or _MAY_DROP_THE_ROW & set(said):
        return False
    if "from" not in said:
        return "where" not in said
    return any(word in _AGGREGATES and _has_one_argument(words[at + 1 :]) for word, at in outer[: said.index("from")])


def _has_one_argument(words: list[str]) -> bool:
    """With two, min and max are no aggregates."""
    depth = 0
    for word in words if words[:1] == ["("] else ():
        depth += (word == "(") - (word == ")")
        if depth == 0 or (depth == 1 and word == ","):
            return depth == 0
    return False


def names_read(program: str) -> Iterator[tuple[str, int]]:
    """Keys that a valid jq program surely looks up in its own input, each with its offset."""
    found = [token for token in _JQ_TOKEN.finditer(program) if not token[0].startswith("#")]
    words = ["", *(token[0] for token in found), ""]
    if _JQ_TOO_HARD & set(words):
        return
    on_input = True
    opened: list[tuple[str, bool]] = []
    for token, before, word, after in zip(found, words, words[1:], words[2:], strict=False):
        starts_term = before in _JQ_OPERATORS or before in _JQ_KEYWORDS
        in_object = bool(opened) and opened[-1][0] == "{"
        if "\\(" in word:
            return
        if word in ("(", "[", "{"):
            on_input, outside = on_input and starts_term, on_input
            opened.append((word if on_input else "", outside))
        elif word in (")", "]", "}"):
            on_input = opened.pop()[1] if opened else False
        elif word == "|":
            on_input = False
        elif word == "," and in_object:
            on_input = True
        elif on_input and starts_term and word[0] == "." and word[1:].isidentifier():
            yield word[1:], token.start()
        elif on_input and in_object and before in ("{", ",") and after in (",", "}") and word.isidentifier():
            yield word, token.start()


def compile_steps(tool: ToolSpec, arguments: Sequence[str], node: SpecNode, sql: SqlChecker) -> list[Step]:
    steps, compiled = tool.steps or [], []
    bound: list[str] | None = list(arguments)
    for index, step in enumerate(steps):
        at, new_errors = node / "steps" / index, node.problems.watch()
        new = _check_step(step, at, bound, sql)
        bound = None if bound is None or new is None else list(dict.fromkeys([*bound, *new]))
        is_result = tool.returns is None and index == len(steps) - 1
        is_used = step.as_ or step.else_ or is_result
        if step.rows is not None and not is_used and not new_errors():
            at.warn("nothing uses these rows", "Name them with `as`, and use that name in `returns`.")
        types = {
            name: compile_field(field, at / "types" / name, sql.catalog.entities, "step's column")
            for name, field in step.types.items()
        }
        compiled.append(step.model_copy(update={"types": types}))
    if tool.returns is not None:
        _check_returns(tool.returns, None if takes_undeclared(tool.input_schema) else bound, node / "returns")
    return compiled


def _check_returns(program: str, bound: list[str] | None, node: SpecNode) -> None:
    new_errors = node.problems.watch()
    check_jq(program, node)
    if bound is None or new_errors():
        return
    for name, offset in names_read(program):
        if name not in bound:
            cause = f"nothing binds {name}, so it would always be null"
            node.at_offset(offset).error(cause, suggestion(name, bound, "Bound here"))


def _check_step(step: Step, node: SpecNode, bound: list[str] | None, sql: SqlChecker) -> Sequence[str] | None:
    """The names that the step binds, or None if that cannot be told."""

    def at(key: str) -> SpecNode:
        return (node / key)._replace(path=node.path)

    kinds = [kind for kind in STEP_KINDS if getattr(step, kind) is not None]
    if len(kinds) != 1:
        found = f"has {' and '.join(kinds)}" if kinds else "has none"
        node.error(f"a step has one of let, rows, require and do, and this {found}", "Start each step with `- `.")
        return None
    if step.when is not None:
        sql.expression(step.when, at("when"), bound)
    for name in NAME_IN_MESSAGE.findall(step.else_.message) if step.else_ and bound is not None else ():
        if name not in (bound or ()) and not name.startswith("{"):
            mend = f"{suggestion(name, bound or (), 'Bound here')}. For plain braces, double them."
            (node / "else").error(f"unknown name {{{name}}} in the message", mend)
    if step.as_ is not None and step.rows is None:
        (node / "as").error("as goes only with rows", "Name a column with SQL's own `as`.")
    elif step.as_ in (bound or ()) and step.when is None:
        (node / "as").error(f"{step.as_} is already bound", "Choose another name.")
    if step.require is not None:
        sql.expression(step.require, at("require"), bound)
        _check_types(step, None, node)
        return ()
    compile_sql = sql.write if step.do is not None else sql.select
    statement = compile_sql(getattr(step, kinds[0]), at(kinds[0]), bound)
    if statement:
        _check_types(step, statement, node)
        if step.else_ and always_finds_a_row(statement.sql):
            _warn_of_dead_else(step, node / "else")
    if step.rows is not None:
        return [step.as_] if step.as_ else ()
    if step.as_ is not None:
        return None
    return statement.columns if statement else None


def _warn_of_dead_else(step: Step, node: SpecNode) -> None:
    if step.do is None:
        node.warn("else can never fire, as this select always gives a row", "Test the value in a `require` step.")
    else:
        mend = "A broken constraint refuses with the code `constraint`. For your own, add `on conflict do nothing`."
        node.warn("else can never fire, as this insert always writes a row", mend)


def _check_types(step: Step, statement: Statement | None, node: SpecNode) -> None:
    columns = statement.columns if statement else ()
    for name in step.types:
        if name not in columns:
            (node / "types" / name).error(f"the step has no column {show(name)}", suggestion(name, columns, "Columns"))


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
