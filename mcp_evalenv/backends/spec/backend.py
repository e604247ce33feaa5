"""Runs a tool of the spec in one transaction on the attempt's database."""

from functools import partial
from typing import Any

from evalenv_audit.patterns.jq_program import JqError, compile_jq, run_jq
from evalenv_common.fields import Field, Row
from evalenv_common.json import dump_json
from evalenv_common.text import show
from evalenv_common.values import is_number, same_value, to_stored
from mcp_evalenv.backends.base import ToolRequest, ToolResult
from mcp_evalenv.backends.results import checked_json
from mcp_evalenv.backends.spec.handlers import HandlerRunner, SharedModules
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.engine.database import Catalog
from mcp_evalenv.engine.failures import Fault, TooLarge
from mcp_evalenv.engine.sql_text import as_query
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.errors import Refusal
from mcp_evalenv.spec.models import NAME_IN_MESSAGE, Else, Step

_PLAIN_REFUSAL = Else(message="The request was refused.")
_LONGEST_FILLED_IN = 500


class _Names:
    """The bound names, as SQL binds them and as results show them."""

    def __init__(self) -> None:
        self.shown: Row = {}
        self.stored: Row = {}
        self._fields: dict[str, Field] = {}

    def bind(self, name: str, field: Field, value: Any) -> None:
        if name not in self._fields:
            self._fields[name], self.shown[name], self.stored[name] = field, value, to_stored(field, value)
        elif not same_value(value, self.shown[name]) and to_stored(field, value) != self.stored[name]:
            was = show(self.shown[name])
            raise Fault(f"the column {name} is {show(value)}, but :{name} is already {was}; give the column an alias")

    def bind_null(self, name: str) -> None:
        """For a step that gave no row. It replaces nothing, and a later step may fill the name."""
        self.shown.setdefault(name)
        self.stored.setdefault(name)

    def refusal(self, otherwise: Else) -> Refusal:
        return Refusal(otherwise.code, NAME_IN_MESSAGE.sub(lambda match: self._spelled(match[1]), otherwise.message))

    def _spelled(self, name: str) -> str:
        if name.startswith("{"):
            return name
        value = self.shown[name]
        if is_number(value) and self._fields[name].type == "money":
            return show(value, self._fields[name])
        text = value if isinstance(value, str) else f"{value:.15g}" if isinstance(value, float) else dump_json(value)
        return text if len(text) <= _LONGEST_FILLED_IN else f"{text[:_LONGEST_FILLED_IN]}…"


class _PreparedStep:
    def __init__(self, step: Step, catalog: Catalog) -> None:
        self._step = step
        self._when = None if step.when is None else catalog.statement(as_query(step.when))
        sql = step.let or step.rows or step.do or as_query(step.require or "")
        self._statement = catalog.statement(sql).with_types(step.types)
        row = Field(type="object", fields=dict(zip(self._statement.columns, self._statement.fields, strict=True)))
        self._list_field = Field(type="list", items=row)
        binds_columns = step.rows is None and step.require is None
        self._binds = self._statement.columns if binds_columns else (step.as_,) if step.as_ else ()

    def run(self, transaction: Transaction, names: _Names) -> Row | list[Row] | None:
        step, statement = self._step, self._statement
        if self._when and not transaction.run(self._when, names.stored):
            for name in self._binds:
                names.bind_null(name)
            return None
        rows = transaction.run(statement, names.stored)
        found = transaction.touched_rows if step.do is not None else rows
        if not found and (step.else_ or step.require is not None):
            raise names.refusal(step.else_ or _PLAIN_REFUSAL)
        if step.rows is not None:
            collected = [statement.decode(row) for row in rows]
            if step.as_:
                names.bind(step.as_, self._list_field, collected)
            return collected
        return self._bind_row(rows, names) if self._binds else None

    def _bind_row(self, rows: list[Any], names: _Names) -> Row:
        statement = self._statement
        if len(rows) > 1:
            raise Fault(f"expected one row at most, and got {len(rows):,}")
        if not rows:
            for name in self._binds:
                names.bind_null(name)
            return dict.fromkeys(self._binds)
        row = statement.decode(rows[0])
        for name, field in zip(statement.columns, statement.fields, strict=True):
            names.bind(name, field, row[name])
        return row


class StepRunner:
    """A tool's steps, vetted and ready to run."""

    def __init__(self, tool: CompiledTool, catalog: Catalog) -> None:
        self._tool = tool
        self._steps = [_PreparedStep(step, catalog) for step in tool.steps or ()]
        if tool.returns is not None:
            compile_jq(tool.returns)

    def __call__(self, transaction: Transaction, args: Row) -> Any:
        names = _Names()
        # Only the declared ones: by another, an agent could set a name that a step means to bind.
        for name, field in self._tool.args.items():
            names.bind(name, field, args[name])
        last = None
        for index, step in enumerate(self._steps):
            try:
                last = step.run(transaction, names)
            except Fault as fault:
                fault.args = (f"steps[{index}]: {fault}",)
                raise
        if self._tool.returns is None:
            return {"ok": True} if last is None else last
        try:
            return run_jq(self._tool.returns, args | names.shown)
        except JqError as error:
            raise (TooLarge if "2^53" in str(error) else Fault)(f"returns: {error}") from None


class SpecBackend:
    """The backend of steps and handlers. A call that fails changes nothing."""

    rewindable = True

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.modules = SharedModules(compiled.handlers)
        self._steps: dict[str, StepRunner] = {}

    def start(self, case: str) -> "SpecSession":
        return SpecSession(self)

    def steps_of(self, name: str) -> StepRunner:
        if name not in self._steps:
            self._steps[name] = StepRunner(self.compiled.manifest.tools[name], self.compiled.catalog)
        return self._steps[name]


class SpecSession:
    """One attempt on a `SpecBackend`."""

    def __init__(self, backend: SpecBackend) -> None:
        self._backend = backend
        self._handlers = HandlerRunner(backend.modules)

    def call(self, request: ToolRequest) -> ToolResult:
        tool = self._backend.compiled.manifest.tools[request.tool]
        with Transaction(request.history, read_only=bool(tool.read_only)) as transaction:
            if tool.handler:
                result_json = self._handlers.run(tool, transaction, request)
            else:
                steps = self._backend.steps_of(request.tool)
                result_json = checked_json(request.scope.run(partial(steps, transaction, request.args)), dump_json)
            return ToolResult(result_json, transaction.commit(request.scope))

    def has_own_state(self) -> bool:
        return self._handlers.has_own_state()

    def close(self) -> None:
        self._handlers.close()
