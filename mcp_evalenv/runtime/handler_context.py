"""What a Python handler is given, and how values cross between it and SQL."""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from datetime import date, datetime
from decimal import Decimal, localcontext
from random import Random
from typing import Any

from evalenv_audit.schema import UNTYPED, Field, Row
from evalenv_audit.values import dump_json, is_number, load_json, round_money, stored_moment
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.manifest import Tool
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.guard import Guard
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.errors import Refusal
from mcp_evalenv.runtime.results import handler_json, json_scalar


class _Moment(str):
    """A datetime's ISO 8601 text. It is bound in SQLite's form, so that it compares rightly with a column."""

    __slots__ = ()


class HandlerDatabase:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def execute(self, sql: str, params: Mapping[str, Any] | Sequence[Any] = ()) -> list[Row]:
        """Run one statement in the call's transaction. A broken constraint raises `Refusal`."""
        bound: dict[str, Any] | list[Any]
        if isinstance(params, Mapping):
            bound = {name: _bindable(value) for name, value in params.items()}
        else:
            bound = [_bindable(value) for value in params]
        statement = self._transaction.catalog.statement(sql, positional=bound if isinstance(bound, list) else None)
        rows = [statement.decode(values) for values in self._transaction.run(statement, bound)]
        for name, field in zip(statement.columns, statement.fields, strict=True):
            if field.type in ("money", "datetime") or field.items or field.fields:
                for row in rows:
                    row[name] = _for_handler(field, row[name])
        return rows


class Context:
    """A handler's first argument."""

    def __init__(self, db: HandlerDatabase, now: datetime) -> None:
        self.db = db
        self.now = now
        self._guard = Guard.current or Guard(0)

    @property
    def random(self) -> Random:
        """Seeded, so that the same calls give the same results."""
        return self._guard.random


class HandlerRunner:
    def __init__(self, tool: Tool, modules: HandlerModules) -> None:
        self._fields = tool.args
        with redirect_stdout(sys.stderr):
            self._function = modules.function(tool.handler or "")
        self._context_name = next(iter(inspect.signature(self._function).parameters), None)

    def __call__(self, transaction: Transaction, args: Row) -> Any:
        if self._context_name in args and self._context_name not in self._fields:
            raise Refusal("refused", f"An argument cannot be named {self._context_name}.")
        # A copy, as a handler that changed a default in place would change it for every attempt.
        own = {name: _for_handler(self._fields.get(name, UNTYPED), _copied(value)) for name, value in args.items()}
        # Stdout may be carrying the protocol, or a command's JSON. A precision that it sets must not outlast the call.
        with redirect_stdout(sys.stderr), localcontext():
            return self._function(Context(HandlerDatabase(transaction), transaction.clock), **own)


def _copied(value: Any) -> Any:
    return load_json(dump_json(value)) if isinstance(value, (list, dict)) else value


def _for_handler(field: Field, value: Any) -> Any:
    if field.type == "money" and is_number(value):
        return round_money(value, field.scale)
    if field.type == "datetime" and isinstance(value, str):
        return _Moment(value)
    if field.items and isinstance(value, list):
        return [_for_handler(field.items, item) for item in value]
    if field.fields and isinstance(value, dict):
        return {name: _for_handler(field.fields.get(name, UNTYPED), part) for name, part in value.items()}
    return value


def _bindable(value: Any) -> Any:
    if type(value) in (str, int):
        return value
    if isinstance(value, _Moment):
        return value.replace("T", " ").removesuffix("Z")
    if isinstance(value, list | tuple | dict):
        return handler_json(value)
    if isinstance(value, datetime):
        return stored_moment(value)
    if isinstance(value, float | Decimal) and math.isnan(value):
        raise Fault("NaN cannot be bound: SQLite would take it for null")
    return json_scalar(value) if isinstance(value, Decimal | date) else value
