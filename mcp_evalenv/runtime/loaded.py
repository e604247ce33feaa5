"""A compiled environment made ready to run: what all of its attempts share."""

from copy import deepcopy
from typing import Any

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_common.model import Model
from mcp_evalenv.backends.base import Backend
from mcp_evalenv.backends.choice import backend_of
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import StoreError
from mcp_evalenv.runtime.arguments import ArgumentReader
from mcp_evalenv.spec.durations import seconds_of


class RecordedReference(Model):
    """What came of a case's reference, as a home or an archive keeps it."""

    calls: list[CallRecord]
    failure: str | None = None
    days: tuple[int, int] | None = None
    """When an outside backend played it, as `days_at` gives it."""


class LoadedEnvironment:
    """A compiled environment with its backend."""

    def __init__(self, compiled: Compiled, backend: Backend | None = None) -> None:
        self.compiled = compiled
        self.manifest = compiled.manifest
        self.backend = backend or backend_of(compiled)
        self.readers = {name: ArgumentReader(tool) for name, tool in self.manifest.tools.items()}
        self.reference_calls: dict[str, RecordedReference] = {}
        """By case, once its reference has been played."""
        self.durations = {name: seconds_of(tool.takes) for name, tool in self.manifest.tools.items() if tool.takes}
        """The seconds that each tool with `takes` moves the clock."""
        self._is_trusted = False
        self._own_names = {tool.client_name: name for name, tool in self.manifest.tools.items() if tool.client_name}

    def own_name(self, name: str) -> str:
        """A tool's name in the spec and the log, given that or the one under which it is offered."""
        return self._own_names.get(name, name)

    def require_trust(self, name: object) -> None:
        """Before a call, as whatever is raised during one is logged as the tool's fault."""
        tool = self.manifest.tools.get(name) if isinstance(name, str) else None
        if (self.manifest.backend or (tool and tool.handler)) and not self._is_trusted:
            self.compiled.handlers.require_trust()
            self._is_trusted = True

    def recorded_reference(self, case: str, attempt: str = "") -> RecordedReference | None:
        path = self.compiled.recorded_reference(case, attempt)
        try:
            recorded = RecordedReference.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            raise StoreError(f"{path} is damaged\n  Delete it, and import the archive again.") from None
        if recorded.failure is not None:
            raise Undecidable(recorded.failure)
        return recorded

    def tool_definitions(self, case: str, *, of_user: bool = False) -> list[dict[str, Any]]:
        """All that an agent may know of its tools, or the user of theirs."""
        names = self.compiled.case(case).user_tools if of_user else self.compiled.offered(case)
        tools = {name: self.manifest.tools[name] for name in names}
        return [
            {
                "name": tool.client_name or name,
                "description": tool.description.strip(),
                "input_schema": deepcopy(tool.offered_schema),
                "read_only": tool.read_only,
            }
            for name, tool in tools.items()
        ]
