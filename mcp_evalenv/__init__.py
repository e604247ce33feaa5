"""Serve a simulated business as MCP tools, and audit what an agent really did to it.

The names exported here are the whole public Python API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mcp_evalenv.errors import AttemptFinished, EvalEnvError, Refusal, SpecError
from mcp_evalenv.version import __version__

if TYPE_CHECKING:
    from evalenv_audit.report import AuditReport
    from mcp_evalenv.agents.protocol import Agent, AgentError, AgentStopped, Briefing
    from mcp_evalenv.agents.settings import AgentSettings
    from mcp_evalenv.results.records import Result, Run
    from mcp_evalenv.runner.reporters import Reporter
    from mcp_evalenv.runner.run import run
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.call import Call
    from mcp_evalenv.runtime.environment import Environment, load, open_attempt
    from mcp_evalenv.runtime.handler_context import Context

__all__ = [
    "Agent",
    "AgentError",
    "AgentSettings",
    "AgentStopped",
    "Attempt",
    "AttemptFinished",
    "AuditReport",
    "Briefing",
    "Call",
    "Context",
    "Environment",
    "EvalEnvError",
    "Refusal",
    "Reporter",
    "Result",
    "Run",
    "SpecError",
    "__version__",
    "load",
    "open_attempt",
    "run",
]

# Imported on first use, so that `mcp-evalenv --help` pays for none of it.
_MODULE_OF = {
    "Agent": "mcp_evalenv.agents.protocol",
    "AgentError": "mcp_evalenv.agents.protocol",
    "AgentStopped": "mcp_evalenv.agents.protocol",
    "Briefing": "mcp_evalenv.agents.protocol",
    "AgentSettings": "mcp_evalenv.agents.settings",
    "Reporter": "mcp_evalenv.runner.reporters",
    "Result": "mcp_evalenv.results.records",
    "Run": "mcp_evalenv.results.records",
    "run": "mcp_evalenv.runner.run",
    "Attempt": "mcp_evalenv.runtime.attempt",
    "AuditReport": "evalenv_audit.report",
    "Call": "mcp_evalenv.runtime.call",
    "Context": "mcp_evalenv.runtime.handler_context",
    "Environment": "mcp_evalenv.runtime.environment",
    "load": "mcp_evalenv.runtime.environment",
    "open_attempt": "mcp_evalenv.runtime.environment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
