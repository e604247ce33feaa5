"""Finds an agent by the kind that its settings name."""

from importlib.metadata import EntryPoint, entry_points

from evalenv_audit.wording import show, suggestion
from mcp_evalenv.agents.protocol import Agent
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError

ENTRY_POINT_GROUP = "mcp_evalenv.agents"

_BUILT_IN = {
    "reference": "mcp_evalenv.agents.scripted:Reference",
    "null": "mcp_evalenv.agents.scripted:Null",
    "script": "mcp_evalenv.agents.scripted:Script",
    "command": "mcp_evalenv.agents.command:Command",
    "model": "mcp_evalenv.agents.model:ModelAgent",
    "claude": "mcp_evalenv.agents.claude:Claude",
    "codex": "mcp_evalenv.agents.codex:Codex",
    "blade": "mcp_evalenv.agents.blade:Blade",
    "openclaw": "mcp_evalenv.agents.openclaw:OpenClaw",
    "chat": "mcp_evalenv.agents.chat:Chat",
}


def agent_kinds() -> dict[str, EntryPoint]:
    built_in = {kind: EntryPoint(kind, target, ENTRY_POINT_GROUP) for kind, target in _BUILT_IN.items()}
    return built_in | {
        point.name: point for point in entry_points(group=ENTRY_POINT_GROUP) if point.name not in built_in
    }


async def ready_agent(settings: AgentSettings) -> tuple[Agent | ScriptedAgent, str]:
    """The agent and its version. Raises `EvalEnvError` if it cannot run."""
    kinds = agent_kinds()
    if settings.kind not in kinds:
        raise EvalEnvError(f"there is no agent {show(settings.kind)}\n  {suggestion(settings.kind, kinds, 'Agents')}")
    try:
        agent = kinds[settings.kind].load()(settings)
        return agent, str(await agent.check())
    except EvalEnvError:
        raise
    except Exception as error:
        raise EvalEnvError(f"the agent {settings.kind} cannot start: {type(error).__name__}: {error}") from error
