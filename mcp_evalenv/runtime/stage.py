"""A compiled environment made ready to run: what all of its attempts share."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_audit.model import Model
from evalenv_audit.schema import Row
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.errors import StoreError
from mcp_evalenv.runtime.arguments import ArgumentReader
from mcp_evalenv.runtime.handler_context import HandlerRunner
from mcp_evalenv.runtime.step_runner import StepRunner

Runner = Callable[[Transaction, Row], Any]


class RecordedReference(Model):
    """What came of a case's reference on the machine that exported it."""

    calls: list[CallRecord]
    failure: str | None = None


class Stage:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.manifest = compiled.manifest
        self.readers = {name: ArgumentReader(tool) for name, tool in self.manifest.tools.items()}
        self.reference_calls: dict[str, Sequence[CallRecord]] = {}
        """By case, once its reference has been played."""
        self._runners: dict[str, Runner] = {}

    def runner(self, name: str) -> Runner:
        """Prepared on first use, so that an audit imports no handler that it does not need."""
        if name not in self._runners:
            tool, compiled = self.manifest.tools[name], self.compiled
            self.readers[name].prepare()
            prepared = HandlerRunner(tool, compiled.handlers) if tool.handler else StepRunner(tool, compiled.catalog)
            self._runners[name] = prepared
        return self._runners[name]

    def require_trust(self, name: object) -> None:
        """Before a call, as whatever is raised during one is logged as the tool's fault."""
        if isinstance(name, str) and not self.is_prepared(name):
            tool = self.manifest.tools.get(name)
            if tool and tool.handler:
                self.compiled.handlers.require_trust()

    def recorded_reference(self, case: str) -> Sequence[CallRecord] | None:
        try:
            recorded = RecordedReference.model_validate_json(self.compiled.recorded_reference(case).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            raise StoreError(
                f"{self.compiled.recorded_reference(case)} is damaged\n  Delete it, and import the archive again."
            ) from None
        if recorded.failure is not None:
            raise Undecidable(recorded.failure)
        return recorded.calls

    def is_prepared(self, name: str) -> bool:
        return name in self._runners

    def tool_definitions(self, case: str) -> list[dict[str, Any]]:
        """All that an agent may know of the tools."""
        tools = {name: self.manifest.tools[name] for name in self.compiled.offered(case)}
        return [
            {
                "name": name,
                "description": tool.description.strip(),
                "input_schema": deepcopy(tool.offered_schema),
                "read_only": tool.read_only,
            }
            for name, tool in tools.items()
        ]
