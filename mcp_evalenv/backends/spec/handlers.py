"""Runs Python handlers, so that no attempt sees another's module variables and every handler can be stopped.

On the main thread a signal can interrupt a handler, so it runs in place, which is fastest. Anywhere else, as in a
server or a run, it runs in a child process and sends its SQL here.
"""

import sys
import threading
import weakref
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any

from evalenv_common.child_processes import HAS_CHILD_PROCESSES, ChildEnded, ChildPool, ChildProcess
from evalenv_common.deadlines import DeadlineExceeded, before_waiting, check_deadline
from evalenv_common.fields import UNTYPED, Field, Row
from evalenv_common.json import dump_json, load_json
from evalenv_common.values import is_number, round_money
from mcp_evalenv.backends.base import ToolRequest
from mcp_evalenv.backends.spec import handler_process
from mcp_evalenv.backends.spec.handler_context import HandlerCall, MomentText, Parameters
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.engine.call_scope import CallScope, has_signals
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.limits import CALL_SECONDS, IMPORT_SECONDS
from mcp_evalenv.spec.handler_files import split_handler

_CHILDREN = ChildPool(handler_process.__name__)


class SharedModules:
    """An environment's handler modules in this process. Attempts take turns with one import, until one changes it."""

    def __init__(self, original: HandlerModules) -> None:
        self.original = original
        self._current = original.fresh()
        self._user: weakref.ref[HandlerRunner] | None = None
        self._lock = threading.Lock()

    def lend(self, runner: "HandlerRunner") -> HandlerModules:
        with self._lock:
            if runner.modules is None:
                user = self._user and self._user()
                if self._current.has_changed():
                    self._current = self.original.fresh()
                elif user:
                    user.modules = None
                runner.modules, self._user = self._current, weakref.ref(runner)
            return runner.modules

    def is_changed_by(self, runner: "HandlerRunner") -> bool:
        with self._lock:
            return runner.modules is not None and runner.modules.has_changed()


class HandlerRunner:
    """Runs one attempt's handlers, where its module variables are."""

    def __init__(self, shared: SharedModules) -> None:
        self.modules: HandlerModules | None = None
        self._shared = shared
        self._child: ChildProcess | None = None
        """Kept between calls only while its modules may have changed."""

    def run(self, tool: CompiledTool, transaction: Transaction, request: ToolRequest) -> str:
        """The result as JSON text."""
        before_waiting()
        # A copy, as a handler that changed a default in place would change it for every attempt.
        args = {name: _for_handler(tool.args.get(name, UNTYPED), _copied(v)) for name, v in request.args.items()}
        call = HandlerCall(*split_handler(tool.handler or ""), args, tuple(tool.args), request.now)
        if self._child is None and (has_signals() or not HAS_CHILD_PROCESSES or self._shared.is_changed_by(self)):
            return self._run_in_place(call, transaction, request.scope)
        try:
            return self._run_in_child(call, transaction, request.scope)
        except ChildEnded as ending:
            raise Fault(f"the handler ended its process, with {ending}") from None

    def has_own_state(self) -> bool:
        return self._child is not None or self._shared.is_changed_by(self)

    def close(self) -> None:
        child, self._child, self.modules = self._child, None, None
        if child and child.is_usable:
            # Nobody should wait for this, and the end of an attempt may be on an event loop.
            threading.Thread(target=_reset, args=[child], daemon=True).start()

    def _run_in_place(self, call: HandlerCall, transaction: Transaction, scope: CallScope) -> str:
        modules = self.modules or self._shared.lend(self)
        # Stdout may be carrying the protocol, or a command's JSON.
        with redirect_stdout(sys.stderr):
            if not modules.is_imported(call.file):
                scope.beside(IMPORT_SECONDS).run_python(partial(modules.module, call.file))
            return scope.run_python(partial(call.run, modules, partial(_execute, transaction), lambda: scope.random))

    def _run_in_child(self, call: HandlerCall, transaction: Transaction, scope: CallScope) -> str:
        original, held, self._child = self._shared.original, self._child, None
        original.require_trust()
        child = held if held and held.is_usable else _CHILDREN.take()
        try:
            if (original.folder, call.file) not in child.known:
                _, failure, _ = scope.beside(IMPORT_SECONDS).run(partial(child.ask, ("import", original.folder, call)))
                if failure:
                    raise failure
                child.known.add((original.folder, call.file))
            text, failure, is_clean = scope.run(partial(_converse, child, original, call, transaction, scope))
        except BaseException:
            child.kill()
            raise
        if is_clean:
            _CHILDREN.give_back(child)
        else:
            self._child = child
        if failure:
            raise failure
        return str(text)


def _converse(
    child: ChildProcess, modules: HandlerModules, call: HandlerCall, transaction: Transaction, scope: CallScope
) -> Any:
    """Answer the handler's requests until it ends. SQL's random() and `ctx.random` draw from one sequence."""
    message = child.ask(("call", modules.folder, call))
    while isinstance(message, handler_process.SqlRequest):
        check_deadline()
        if message.random_state:
            scope.random.setstate(message.random_state)
        rows, failure = None, None
        try:
            rows = None if message.sql is None else _execute(transaction, message.sql, message.parameters)
        except Exception as error:
            failure = error
        wants_state = message.random_state or message.sql is None
        message = child.ask((rows, failure, scope.random.getstate() if wants_state else None))
    return message


def _reset(child: ChildProcess) -> None:
    child.known.clear()
    with suppress(ChildEnded, DeadlineExceeded):
        if CallScope(CALL_SECONDS).run(partial(child.ask, ("reset", None, None))):
            _CHILDREN.give_back(child)


def _execute(transaction: Transaction, sql: str, parameters: Parameters) -> list[Row]:
    statement = transaction.catalog.statement(sql, positional=parameters if isinstance(parameters, list) else None)
    rows = list(map(statement.decode, transaction.run(statement, parameters)))
    for name, field in statement.exact_columns:
        for row in rows:
            row[name] = _for_handler(field, row[name])
    return rows


def _copied(value: Any) -> Any:
    return load_json(dump_json(value)) if isinstance(value, (list, dict)) else value


def _for_handler(field: Field, value: Any) -> Any:
    if field.type == "money" and is_number(value):
        return round_money(value, field.scale)
    if field.type == "datetime" and isinstance(value, str):
        return MomentText(value)
    if field.items and isinstance(value, list):
        return [_for_handler(field.items, item) for item in value]
    if field.fields and isinstance(value, dict):
        return {name: _for_handler(field.fields.get(name, UNTYPED), part) for name, part in value.items()}
    return value
