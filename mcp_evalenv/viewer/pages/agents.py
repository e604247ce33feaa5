"""Named agents, and their health on request."""

import json
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from evalenv_common.text import show
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.runner.named_agents import NamedAgent, project_agents
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.viewer.agent_keys import KEY_OPTION, HiddenKeys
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
        return str(HiddenKeys().hide(settings.use))
    program, *arguments = settings.argument.split() or [""]
    return without_keys(f"command:{'…' if '=' in program else program}{' …' * bool(arguments)}")


class _Check(NamedTuple):
    settings: AgentSettings
    child: Child
    found: dict[str, Data]


class HealthCache:
    """Checks named agents in the background, and keeps the answers."""

    def __init__(self, manager: AttemptManager) -> None:
        self._home = manager.home
        self._checks: dict[str, _Check] = {}
        self._lock = threading.Lock()

    def start(self, name: str | None = None) -> None:
        """That agent, or all of them, but for those whose check is running."""
        with self._lock:
            asked = [agent for agent in named_agents()[0].values() if name in (None, agent.name)]
            if name is not None and not asked:
                raise NotFound(f"there is no agent {show(without_keys(name))}")
            if due := [agent for agent in asked if not self._is_checking(agent)]:
                found: dict[str, Data] = {}
                # The home's option comes after these, so `--` cannot mark where the names start.
                names = [agent.name for agent in due] if name and not name.startswith("-") else []
                child = Child(self._home, ["agents", "check", "--json", *names], partial(_keep, found))
                self._checks |= {agent.name: _Check(agent.settings, child, found) for agent in due}

    def data(self) -> Data:
        agents, problem = named_agents()
        listed = [self._agent_data(agent) for agent in agents.values()]
        return {"problem": problem, "checking": any(agent["checking"] for agent in listed), "agents": listed}

    def _check_of(self, agent: NamedAgent) -> _Check | None:
        check = self._checks.get(agent.name)
        return check if check and check.settings == agent.settings else None

    def _is_checking(self, agent: NamedAgent) -> bool:
        return bool((check := self._check_of(agent)) and check.child.code is None)

    def _agent_data(self, agent: NamedAgent) -> Data:
        name, checking, health = without_keys(agent.name), self._is_checking(agent), None
        if (check := self._check_of(agent)) and not checking:
            broke = {"ok": False, "version": None, "detail": check.child.message, "at": check.child.started}
            health = check.found.get(name, broke)
        variables = [*agent.settings.env, *filter(None, [agent.settings.options.get(KEY_OPTION)])]
        return {
            "name": name,
            "use": use_of(agent),
            "source": agent.source,
            "variables": HiddenKeys().hide({"env": variables})["env"],
            "checking": checking,
            "health": health,
        }


def _keep(found: dict[str, Data], printed: bytes) -> None:
    with suppress(ValueError):
        found |= {agent.pop("name"): agent | {"at": time.time()} for agent in json.loads(printed)["agents"]}


def agents(visit: Visit) -> Data:
    return visit.shared(HealthCache).data()


def check(visit: Visit) -> str:
    visit.shared(HealthCache).start(visit.form.get("name"))
    return "/agents"


routes = [*page("/agents", "agents.html", agents), *action("/agents/check", check)]
