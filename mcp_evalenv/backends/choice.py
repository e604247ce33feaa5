"""Which backend a spec gets. Each is imported only when a spec needs it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from evalenv_audit.evidence import CallRecord
from mcp_evalenv.backends.base import Backend, BackendSession
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.outside import BackendDescription
from mcp_evalenv.spec.loader import LoadedSpec


class ReplayingSession(BackendSession, Protocol):
    """A session that reaches another's state by running its calls again, for a fork or a second process."""

    def catch_up(self, calls: Sequence[CallRecord]) -> None:
        """Run those of the attempt's calls that it has not. Raises `EvalEnvError` if one comes out otherwise."""


def describe_backend(loaded: LoadedSpec, template: Path) -> BackendDescription:
    """Start the spec's outside backend, ask what it offers, and write the template. Raises `SpecError`."""
    if loaded.spec.backend and loaded.spec.backend.command:
        from mcp_evalenv.backends.mcp.description import describe
    else:
        from mcp_evalenv.backends.python.description import describe

    return describe(loaded, template)


def backend_of(compiled: Compiled) -> Backend:
    """It starts nothing yet, as an audit needs no backend."""
    if compiled.manifest.backend is None:
        from mcp_evalenv.backends.spec.backend import SpecBackend

        return SpecBackend(compiled)
    if compiled.manifest.backend.server:
        from mcp_evalenv.backends.mcp.backend import McpBackend

        return McpBackend(compiled)
    from mcp_evalenv.backends.python.backend import PythonBackend

    return PythonBackend(compiled)


def is_replayable(compiled: Compiled) -> bool:
    """Whether its sessions are `ReplayingSession`s."""
    return compiled.manifest.backend is not None and compiled.manifest.backend.python is not None
