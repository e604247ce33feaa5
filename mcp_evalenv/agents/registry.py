"""Finds an agent by the kind that its settings name, and tests that it can run."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points

from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.base import Agent, AgentError, AgentStopped, Trace
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.secrets import keep_keys_among
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError

ENTRY_POINT_GROUP = "mcp_evalenv.agents"

_BUILT_IN = {
    "reference": "mcp_evalenv.agents.scripted:Reference",
    "null": "mcp_evalenv.agents.scripted:Null",
    "script": "mcp_evalenv.agents.scripted:Script",
    "command": "mcp_evalenv.agents.command:Command",
    "python": "mcp_evalenv.agents.python.agent:PythonAgent",
    "model": "mcp_evalenv.agents.model:ModelAgent",
    "claude": "mcp_evalenv.agents.claude:Claude",
    "codex": "mcp_evalenv.agents.codex:Codex",
    "blade": "mcp_evalenv.agents.blade.agent:Blade",
    "openclaw": "mcp_evalenv.agents.openclaw:OpenClaw",
    "chat": "mcp_evalenv.agents.chat.agent:Chat",
}


def agent_kinds() -> dict[str, EntryPoint]:
    return dict(_kinds_on(tuple(sys.path)))


@lru_cache(maxsize=1)
def _kinds_on(search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Cached, since it reads every installed package's metadata."""
    built_in = {kind: EntryPoint(kind, target, ENTRY_POINT_GROUP) for kind, target in _BUILT_IN.items()}
    return built_in | {
        point.name: point for point in entry_points(group=ENTRY_POINT_GROUP) if point.name not in built_in
    }


async def load_agent(settings: AgentSettings) -> tuple[Agent | ScriptedAgent, str]:
    """The agent and its version. Raises `EvalEnvError` if it cannot run."""
    kinds = agent_kinds()
    if settings.kind not in kinds:
        raise EvalEnvError(f"there is no agent {show(settings.kind)}\n  {suggestion(settings.kind, kinds, 'Agents')}")
    keep_keys_among(settings.env)
    try:
        agent = kinds[settings.kind].load()(settings)
        return agent, str(await agent.check())
    except EvalEnvError:
        raise
    except Exception as error:
        raise EvalEnvError(f"the agent {settings.kind} cannot start: {type(error).__name__}: {error}") from error


async def probe_endpoint(settings: AgentSettings) -> str | None:
    """For a `model` that is ready: what its endpoint says to a free request. Raises `EvalEnvError` if that is no."""
    if settings.kind != "model":
        return None
    from evalenv_common.llm.models import load_model
    from mcp_evalenv.agents.chat.transport import Request, Transport

    options = settings.options
    model = load_model(settings.argument, base_url=options.get("base_url"), key_variable=options.get("api_key_env"))
    if model.api == "other":
        return "its key is untested"
    route, headers = "/models", {"Authorization": f"Bearer {model.key}"}
    if model.api == "anthropic-messages":
        route, headers = "/v1/models", {"x-api-key": model.key, "anthropic-version": "2023-06-01"}
    try:
        async with Transport(Trace()) as transport:
            answer = await transport.ask(Request("request for its models", "GET", model.base_url + route, headers))
    except (AgentError, AgentStopped) as error:
        raise EvalEnvError(str(error)) from None
    origin = answer.request.origin
    if answer.status == 401:
        raise EvalEnvError(f"{origin} refuses the key in {model.key_variable}")
    if answer.status >= 500 and answer.status != 501:
        raise EvalEnvError(str(answer.error()))
    if answer.ok:
        return f"{origin} takes the key"
    # A key may be allowed to run a model, and not to list them.
    return f"{origin} answers, but lists no models (HTTP {answer.status}), so the key is untested"
