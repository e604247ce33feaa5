"""Which backend a spec gets. Each is imported only when a spec needs it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from evalenv_audit.evidence import CallRecord
from evalenv_audit.patterns.jq_program import run_jq
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.json import load_json
from mcp_evalenv.backends.base import Backend, BackendSession, ToolRequest
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.history import History
from mcp_evalenv.spec.values import read_fields

if TYPE_CHECKING:
    from mcp_evalenv.compiler.outside import BackendDescription
    from mcp_evalenv.spec.loader import LoadedSpec


class ReplayingSession(BackendSession, Protocol):
    """A session that reaches another's state by running its calls again, for a fork or a second process."""

    def catch_up(self, calls: Sequence[CallRecord]) -> None:
        """Run those of the attempt's calls that it has not. Raises `EvalEnvError` if one comes out otherwise."""


def describe_backend(loaded: "LoadedSpec", template: Path) -> "BackendDescription":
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


def reference_results(compiled: Compiled, backend: Backend, name: str, case: Case) -> Iterator[Any]:
    """What the agent's calls in a reference give, for the compiler. It plays no events, outages or waits."""
    history, named = History(compiled.start_of(case)), dict[str, Any]()
    with closing(backend.start(name)) as session:
        for step in case.reference or ():
            if step.call is None or step.outcome not in (None, "ok"):
                continue
            tool = compiled.manifest.tools[step.call]
            # Why a step fails is for `check` to say.
            with suppress(Exception, DeadlineExceeded):
                sent = step.args | {argument: run_jq(program, named) for argument, program in step.args_from.items()}
                args = read_fields(tool.args, {key: sent[key] for key in sent if key in tool.args}, lenient=True)
                request = ToolRequest(step.call, sent, sent | args, CallScope(tool.timeout), history)
                named[step.as_ or ""] = result = load_json(session.call(request).result_json)
                if step.by == "agent":
                    yield result


def is_replayable(compiled: Compiled) -> bool:
    """Whether its sessions are `ReplayingSession`s."""
    return compiled.manifest.backend is not None and compiled.manifest.backend.python is not None
