"""Runs a tool of the spec in one transaction on the attempt's database."""

from functools import partial

from mcp_evalenv.backends.base import ToolRequest, ToolResult
from mcp_evalenv.backends.results import checked_json
from mcp_evalenv.backends.spec.handlers import HandlerRunner, SharedModules
from mcp_evalenv.backends.spec.steps import StepRunner
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.engine.transaction import Transaction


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
                result_json = checked_json(request.guard.run(partial(steps, transaction, request.args)))
            return ToolResult(result_json, transaction.commit(request.guard))

    def has_own_state(self) -> bool:
        return self._handlers.has_own_state()

    def close(self) -> None:
        self._handlers.close()
