"""Runs an attempt's calls in its own process of a Python backend."""

import math
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evalenv_audit.evidence import RowChange
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.values import to_stored
from mcp_evalenv.backends.base import ToolRequest, ToolResult
from mcp_evalenv.backends.python.entities import row_changes, shared_key
from mcp_evalenv.backends.python.processes import AttemptProcess, ImportProcess, PythonFailure
from mcp_evalenv.backends.results import checked_json
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import Refusal


class PythonBackend:
    """The `Backend` of a spec with `backend: {python: ...}`."""

    rewindable = False

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self._imports: ImportProcess | None = None
        self._locks: dict[int, threading.Lock] = {}
        """By process, as a fork of this one may inherit a lock that is held."""

    def start(self, case: str) -> "PythonSession":
        return PythonSession(self, case)

    def fork(self) -> AttemptProcess:
        spec = self.compiled.manifest.backend
        assert spec
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not (self._imports and self._imports.is_usable):
                self.compiled.handlers.require_trust()
                if file := changed_file(spec):
                    raise Fault(f"the backend's {file} is missing, or has changed since the spec was compiled")
                self._imports = ImportProcess(spec, Path(spec.folder))
            imports = self._imports
        return AttemptProcess(imports)


class PythonSession:
    """One attempt's object, in its process."""

    def __init__(self, backend: PythonBackend, case: str) -> None:
        self._backend, self._case = backend, case
        self._entities = backend.compiled.manifest.entities
        self._process: AttemptProcess | None = None
        self._broken: str | None = None
        """Why the rows in the log may differ from the backend's, after which no call is sent."""

    def call(self, request: ToolRequest) -> ToolResult:
        if self._broken is not None:
            raise Fault(f"the backend failed earlier: {self._broken}")
        untimed = request.scope.beside(math.inf)
        try:
            process = self._process or untimed.run(self._start)
            given = {name: request.args[name] for name in request.sent if name in request.args}
            answer = request.scope.run(
                partial(process.ask, "call", request.tool, given, seconds=math.inf), time.monotonic
            )
            changes = row_changes(self._entities, untimed.run(partial(process.ask, "changes")))
            self._check_new_keys(changes, request.history)
        except BaseException as error:
            output = self._process.output() if self._process else ""
            self._broken = str(error) or "a call was cut off"
            self.close()
            if isinstance(error, DeadlineExceeded) and output and request.scope.spent > request.scope.seconds:
                raise PythonFailure(f"it ran past its deadline of {request.scope.seconds:g} s", None, output) from None
            raise
        return _result(answer, changes, process)

    def _start(self) -> AttemptProcess:
        case, self._process = self._backend.compiled.case(self._case), self._backend.fork()
        self._process.ask("start", self._case, case.metadata)
        if self._process.ask("start_hash", {name: e.ignore for name, e in self._entities.items()}) != case.start_hash:
            raise Fault("the backend started with other rows than when the spec was compiled")
        return self._process

    def _check_new_keys(self, changes: Sequence[RowChange], history: History) -> None:
        """A row that took the key of one that stays would pass for it."""
        for change in (change for change in changes if change.before is None):
            fields = self._entities[change.entity].fields
            sql = f"select 1 from {quote(change.entity)} where {' and '.join(f'{quote(c)} = ?' for c in change.key)}"
            with history.reading(history.version) as database:
                if database.fetch(sql, [to_stored(fields[name], value) for name, value in change.key.items()]):
                    raise shared_key(change.entity, change.key)

    def has_own_state(self) -> bool:
        return True

    def close(self) -> None:
        if self._process:
            self._process.end()


def _result(answer: dict[str, Any], changes: Sequence[RowChange], process: AttemptProcess) -> ToolResult:
    if "refusal" in answer:
        return ToolResult(changes=changes, failure=Refusal(*answer["refusal"]))
    if "failure" in answer:
        return ToolResult(changes=changes, failure=PythonFailure(answer["failure"], answer["place"], process.output()))
    try:
        return ToolResult(checked_json(answer["result"]), changes)
    except Fault as fault:
        return ToolResult(changes=changes, failure=fault)
