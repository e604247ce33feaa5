"""Runs an attempt's calls in its own process of a Python backend."""

import json
import math
import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from evalenv_audit.evidence import CallRecord, RowChange
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import Row
from evalenv_common.values import freeze, same_value
from mcp_evalenv.backends.base import Observation, ObservedSession, ToolRequest, ToolResult
from mcp_evalenv.backends.python.entities import row_changes, shared_key
from mcp_evalenv.backends.python.processes import AttemptProcess, ImportProcess, PythonFailure
from mcp_evalenv.backends.results import checked_json
from mcp_evalenv.compiler.compiled import Compiled, select_rows
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.errors import EvalEnvError, Refusal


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


class PythonSession(ObservedSession):
    """One attempt's object, in its process."""

    def __init__(self, backend: PythonBackend, case: str) -> None:
        self._backend, self._case, self._compiled = backend, case, backend.compiled
        self._entities = backend.compiled.manifest.entities
        self._process: AttemptProcess | None = None
        self._calls = 0
        self._has_threads = False
        self._exists: dict[Hashable, bool] = {}
        """By entity and key, for each row that has changed."""
        self._broken: str | None = None
        """Why the rows in the log may differ from the backend's, after which no call is sent."""

    def call(self, request: ToolRequest) -> ToolResult:
        return self._call(request.tool, request.sent, request.args, request.scope)

    def catch_up(self, calls: Sequence[CallRecord]) -> None:
        tools = self._compiled.manifest.tools
        for call in calls[self._calls :]:
            try:
                scope = CallScope(tools[call.tool].timeout, waited=call.waited)
                again = self._call(call.tool, call.sent, call.args, scope)
            except Fault as fault:
                raise EvalEnvError(f"call {call.n} ({call.tool}) failed: {fault}") from None
            is_same = call.outcome != "ok" or same_value(json.loads(again.result_json), call.result)
            if not is_same or (call.outcome == "ok" and again.failure) or list(again.changes) != list(call.changes):
                raise EvalEnvError(f"call {call.n} ({call.tool}) came out otherwise")

    def observe(self, *, thorough: bool = False) -> Observation:
        if self._process and self._broken is None and (thorough or self._has_threads):
            with suppress(Fault), self._breaking():
                return Observation(self._changes(self._process))
        return Observation(broken=self._broken)

    def stop(self) -> None:
        if self._process and self._broken is None:
            with suppress(Fault), self._breaking():
                self._process.ask("finish_work")

    def has_own_state(self) -> bool:
        return True

    def close(self) -> None:
        if self._process:
            self._process.end()

    def _call(self, tool: str, sent: Row, args: Row, scope: CallScope) -> ToolResult:
        self._calls += 1
        if self._broken is not None:
            raise Fault(f"the backend failed earlier: {self._broken}")
        untimed, given = scope.beside(math.inf), {name: args[name] for name in sent if name in args}
        with self._breaking():
            process = self._process or untimed.run(self._start)
            try:
                ask = partial(process.ask, "call", tool, given, scope.waited, seconds=math.inf)
                answer = scope.run(ask, time.monotonic)
            except DeadlineExceeded:
                if scope.spent <= scope.seconds:
                    raise
                cause = f"it ran past its deadline of {scope.seconds:g} s"
                raise PythonFailure(cause, output=process.output()) from None
            return _result(answer, untimed.run(partial(self._changes, process)), process)

    @contextmanager
    def _breaking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._broken = str(error) or "a call was cut off"
            self.close()
            raise

    def _start(self) -> AttemptProcess:
        case, self._process = self._compiled.case(self._case), self._backend.fork()
        self._process.ask("start", self._case, case.metadata)
        if self._process.ask("start_hash", {name: e.ignore for name, e in self._entities.items()}) != case.start_hash:
            raise Fault("the backend started with other rows than when the spec was compiled")
        return self._process

    def _changes(self, process: AttemptProcess) -> list[RowChange]:
        found, self._has_threads = process.ask("changes")
        for change in (changes := row_changes(self._entities, found)):
            row = change.entity, freeze(change.key)
            # A new row with the key of one that stays would pass for it.
            if change.before is None and (self._exists[row] if row in self._exists else self._was_there(change)):
                raise shared_key(change.entity, change.key)
            self._exists[row] = change.after is not None
        return changes

    def _was_there(self, change: RowChange) -> bool:
        return bool(select_rows(self._compiled.initial_state(self._case), change.entity, change.key))


def _result(answer: dict[str, Any], changes: Sequence[RowChange], process: AttemptProcess) -> ToolResult:
    if "refusal" in answer:
        return ToolResult(changes=changes, failure=Refusal(*answer["refusal"]))
    if "failure" in answer:
        return ToolResult(changes=changes, failure=PythonFailure(answer["failure"], answer["place"], process.output()))
    try:
        return ToolResult(checked_json(answer["result"]), changes)
    except Fault as fault:
        return ToolResult(changes=changes, failure=fault)
