"""Named agents, and their health on request."""

import json
import threading
import time
from contextlib import suppress

from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.named_agents import NamedAgent, project_agents
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.viewer.launch_child import Child
from mcp_evalenv.viewer.views import Data, Visit, action, page


def named_agents() -> tuple[dict[str, NamedAgent], str | None]:
    """Or what is wrong with the project's file."""
    try:
        return project_agents(), None
    except EvalEnvError as error:
        return {}, without_keys(str(error))


def use_of(agent: NamedAgent) -> str:
    """A command line may hold a key in any form, so its arguments are not shown. Nor are any options."""
    settings = agent.settings
    if settings.kind != "command":
        return without_keys(settings.use)
    program, *arguments = settings.argument.split() or [""]
    return without_keys(f"command:{'…' if '=' in program else program}{' …' * bool(arguments)}")


class HealthCache:
    """Checks named agents in the background, and keeps the answers."""

    def __init__(self, manager: AttemptManager) -> None:
        self._home = manager.home
        self._child: Child | None = None
        self._asked: dict[str, NamedAgent] = {}
        self._found: dict[str, Data] = {}
        self._lock = threading.Lock()

    def start(self) -> None:
        """Unless a check is running."""
        with self._lock:
            if self._child is None or self._child.code is not None:
                self._asked, self._found = named_agents()[0], {}
                self._child = Child(self._home, ["agents", "check", "--json"], self._keep)

    def data(self) -> Data:
        (agents, problem), child = named_agents(), self._child
        checking = child is not None and child.code is None
        broke = child.message if child and not checking and not self._found else None
        return {
            "problem": problem or broke or None,
            "checking": checking,
            "agents": [self._agent_data(agent) for agent in agents.values()],
        }

    def _agent_data(self, agent: NamedAgent) -> Data:
        name, asked = without_keys(agent.name), self._asked.get(agent.name)
        return {
            "name": name,
            "use": use_of(agent),
            "source": agent.source,
            "variables": [without_keys(variable) for variable in agent.settings.env],
            "health": self._found.get(name) if asked and asked.settings == agent.settings else None,
        }

    def _keep(self, printed: bytes) -> None:
        with suppress(ValueError):
            self._found = {agent.pop("name"): agent | {"at": time.time()} for agent in json.loads(printed)["agents"]}


def agents(visit: Visit) -> Data:
    return visit.shared(HealthCache).data()


def check(visit: Visit) -> str:
    visit.shared(HealthCache).start()
    return "/agents"


routes = [*page("/agents", "agents.html", agents), *action("/agents/check", check)]
