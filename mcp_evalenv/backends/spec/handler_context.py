"""What a Python handler is given. Child processes import this, so it imports little."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal, localcontext
from pathlib import PurePosixPath
from random import Random
from typing import Any, NamedTuple

from evalenv_common.values import stored_moment
from mcp_evalenv.backends.results import checked_json, handler_json, json_scalar
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.errors import Refusal

Parameters = dict[str, Any] | list[Any]
Execute = Callable[[str, Parameters], list[dict[str, Any]]]


class MomentText(str):
    """A datetime's ISO 8601 text. It is bound in SQLite's form, so that it compares rightly with a column."""

    __slots__ = ()


class HandlerDatabase:
    """A handler's way to its attempt's database."""

    def __init__(self, execute: Execute) -> None:
        self._execute = execute

    def execute(self, sql: str, params: Mapping[str, Any] | Sequence[Any] = ()) -> list[dict[str, Any]]:
        """Run one statement in the call's transaction. A broken constraint raises `Refusal`."""
        if isinstance(params, Mapping):
            return self._execute(sql, {name: _bindable(value) for name, value in params.items()})
        return self._execute(sql, [_bindable(value) for value in params])


class Context:
    """A handler's first argument, through which it reaches the attempt's database."""

    def __init__(self, db: HandlerDatabase, now: datetime, random: Callable[[], Random]) -> None:
        self.db = db
        self.now = now
        self._random = random

    @property
    def random(self) -> Random:
        """Seeded, so that the same calls give the same results."""
        return self._random()


class HandlerCall(NamedTuple):
    """One call of a handler, in a form that can be sent to a child process."""

    file: PurePosixPath
    function: str
    args: dict[str, Any]
    declared: tuple[str, ...]
    now: datetime

    def run(self, modules: HandlerModules, execute: Execute, random: Callable[[], Random]) -> str:
        """The result as JSON text."""
        function = getattr(modules.module(self.file), self.function)
        if undeclared := self.args.keys() - self.declared:
            from inspect import signature

            if (context_name := next(iter(signature(function).parameters), None)) in undeclared:
                raise Refusal("refused", f"An argument cannot be named {context_name}.")
        # A precision that it sets must not outlast the call.
        with localcontext():
            return checked_json(function(Context(HandlerDatabase(execute), self.now, random), **self.args))


def _bindable(value: Any) -> Any:
    if type(value) in (str, int):
        return value
    if isinstance(value, MomentText):
        return value.replace("T", " ").removesuffix("Z")
    if isinstance(value, list | tuple | dict):
        return handler_json(value)
    if isinstance(value, datetime):
        return stored_moment(value)
    if isinstance(value, float | Decimal) and math.isnan(value):
        raise Fault("NaN cannot be bound: SQLite would take it for null")
    if isinstance(value, Decimal | date):
        return json_scalar(value)
    # A class of the author's, such as an enum, does not exist where the SQL runs.
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else value
