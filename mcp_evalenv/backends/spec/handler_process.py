"""The inside of a child process that runs handlers, one call at a time."""

import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from mcp_evalenv.backends.results import cause_of
from mcp_evalenv.backends.spec.handler_context import HandlerCall, Parameters
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.engine.failures import Fault, TooLarge, TooLong
from mcp_evalenv.errors import Refusal

# Comparing more than this after every call would cost more than keeping a process for the attempt.
_MOST_BYTES_COMPARED = 200_000


class SqlRequest(NamedTuple):
    """A statement for the owner to run. With no SQL, it asks only for the state of the call's random numbers."""

    sql: str | None
    parameters: Parameters
    random_state: Any


def serve(connection: Connection) -> None:
    sys.stdout = sys.stderr
    imported: dict[Path, HandlerModules] = {}
    while True:
        request, folder, call = connection.recv()
        if request == "reset":
            imported = {folder: modules for folder, modules in imported.items() if not modules.has_changed()}
            connection.send(threading.active_count() == 1)
            continue
        modules = imported[folder] = imported.get(folder) or HandlerModules(folder)
        text, failure = None, None
        try:
            if request == "import":
                modules.module(call.file)
            else:
                text = _RemoteCall(connection).run(call, modules)
        except BaseException as error:
            failure = _as_failure(error, folder)
        is_clean = threading.active_count() == 1 and modules.size < _MOST_BYTES_COMPARED and not modules.has_changed()
        connection.send((text, failure, is_clean))


class _RemoteCall:
    def __init__(self, connection: Connection) -> None:
        self._connection: Connection | None = connection
        self._random: Random | None = None
        self._lock = threading.Lock()

    def run(self, call: HandlerCall, modules: HandlerModules) -> str:
        try:
            return call.run(modules, self._ask, self._get_random)
        finally:
            with self._lock:
                self._connection = None

    def _get_random(self) -> Random:
        if self._random is None:
            self._ask(None, [])
        assert self._random
        return self._random

    def _ask(self, sql: str | None, parameters: Parameters) -> Any:
        with self._lock:
            if self._connection is None:
                raise Fault("the call that this database was given to has ended")
            self._connection.send(SqlRequest(sql, parameters, self._random and self._random.getstate()))
            rows, failure, random_state = self._connection.recv()
        if random_state:
            self._random = self._random or Random()
            self._random.setstate(random_state)
        if failure:
            raise failure
        return rows


def _as_failure(error: BaseException, folder: Path) -> Exception:
    """The owner has neither its traceback nor its class, and needs only its cause and whose doing it may be."""
    if isinstance(error, Refusal):
        return Refusal(error.code, error.message)
    kind = TooLarge if isinstance(error, TooLarge | OverflowError) else TooLong if isinstance(error, TooLong) else Fault
    return kind(cause_of(error, folder))
