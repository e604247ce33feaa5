"""Serve a simulated business as MCP tools, and audit what an agent really did to it.

The names exported here are the public Python API. docs/reference/python.md says what is promised of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mcp_evalenv.errors import AttemptFinished, EvalEnvError, Refusal, SpecError
from mcp_evalenv.version import __version__

if TYPE_CHECKING:
    from evalenv_audit.report import AuditReport
    from mcp_evalenv.agents.base import Agent, AgentCrashed, AgentError, AgentStopped, Briefing
    from mcp_evalenv.agents.settings import AgentSettings
    from mcp_evalenv.backends.python.functions import Tool
    from mcp_evalenv.backends.spec.handler_context import Context
    from mcp_evalenv.results.comparison import Comparison
    from mcp_evalenv.results.reader import Results, read_results
    from mcp_evalenv.results.records import Result, Run
    from mcp_evalenv.results.summary import RunReport
    from mcp_evalenv.runner.recordings import Recording, record_run
    from mcp_evalenv.runner.reporters import Reporter
    from mcp_evalenv.runner.run import run
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.call import Call
    from mcp_evalenv.runtime.environment import Environment, load, open_attempt
    from mcp_evalenv.training.episode import Episode, Reward

__all__ = [
    "Agent",
    "AgentCrashed",
    "AgentError",
    "AgentSettings",
    "AgentStopped",
    "Attempt",
    "AttemptFinished",
    "AuditReport",
    "Briefing",
    "Call",
    "Comparison",
    "Context",
    "Environment",
    "Episode",
    "EvalEnvError",
    "Recording",
    "Refusal",
    "Reporter",
    "Result",
    "Results",
    "Reward",
    "Run",
    "RunReport",
    "SpecError",
    "Tool",
    "__version__",
    "load",
    "open_attempt",
    "read_results",
    "record_run",
    "run",
]

# Imported on first use, so that `mcp-evalenv --help` pays for none of it.
_MODULE_OF = {
    "read_results": "mcp_evalenv.results.reader",
    "Results": "mcp_evalenv.results.reader",
    "RunReport": "mcp_evalenv.results.summary",
    "Comparison": "mcp_evalenv.results.comparison",
    "record_run": "mcp_evalenv.runner.recordings",
    "Recording": "mcp_evalenv.runner.recordings",
    "Agent": "mcp_evalenv.agents.base",
    "AgentCrashed": "mcp_evalenv.agents.base",
    "AgentError": "mcp_evalenv.agents.base",
    "AgentStopped": "mcp_evalenv.agents.base",
    "Briefing": "mcp_evalenv.agents.base",
    "AgentSettings": "mcp_evalenv.agents.settings",
    "Reporter": "mcp_evalenv.runner.reporters",
    "Result": "mcp_evalenv.results.records",
    "Run": "mcp_evalenv.results.records",
    "run": "mcp_evalenv.runner.run",
    "Attempt": "mcp_evalenv.runtime.attempt",
    "AuditReport": "evalenv_audit.report",
    "Call": "mcp_evalenv.runtime.call",
    "Context": "mcp_evalenv.backends.spec.handler_context",
    "Tool": "mcp_evalenv.backends.python.functions",
    "Environment": "mcp_evalenv.runtime.environment",
    "Episode": "mcp_evalenv.training.episode",
    "Reward": "mcp_evalenv.training.episode",
    "load": "mcp_evalenv.runtime.environment",
    "open_attempt": "mcp_evalenv.runtime.environment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
