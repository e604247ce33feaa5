"""The pages of the agents in `evalenv.yaml`: their list, their health on request, and the form that edits one."""

import json
import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from evalenv_common.text import show
from mcp_evalenv.agents.registry import agent_kinds
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.authoring.spec_edits import REMOVED, Block, block_lines, edit_file
from mcp_evalenv.errors import EvalEnvError, NotFound, SpecError
from mcp_evalenv.runner.named_agents import PROJECT_FILE, NamedAgent, project_agents, project_files
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.agent_keys import KEY_OPTION, HiddenKeys
from mcp_evalenv.viewer.children import Child
from mcp_evalenv.viewer.editing import require_name, version_of, writing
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

    def __init__(self, home: Home) -> None:
        self._home = home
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


def overview(visit: Visit) -> Data:
    return visit.shared(HealthCache).data()


def check(visit: Visit) -> str:
    visit.shared(HealthCache).start(visit.form.get("name"))
    return "/agents"


def _project_file() -> Path:
    return next(iter(project_files()), Path.cwd() / PROJECT_FILE)


def _written() -> dict[str, Any]:
    """The agents as the file has them."""
    if problem := named_agents()[1]:
        raise EvalEnvError(f"{PROJECT_FILE} has a mistake, to be mended in the file first\n{problem}")
    if not (path := _project_file()).exists():
        return {}
    agents = plain(read_yaml(read_text(path), str(path))).get("agents") or {}
    if not isinstance(agents, dict):
        raise EvalEnvError(f"{path} lists its agents without settings\n  Write each as `NAME: KIND` there first.")
    return agents


def _entry(agents: dict[str, Any], name: str) -> dict[str, Any]:
    if name not in agents:
        raise NotFound(f"there is no agent {show(name)} in {PROJECT_FILE}")
    entry = agents[name] if isinstance(agents[name], dict) else {"use": agents[name]}
    return entry | {"use": entry["use"] or "null"}


def _version(entry: dict[str, Any]) -> str:
    return version_of(json.dumps(entry).encode())


def form(visit: Visit) -> Data:
    agents, name = _written(), visit.query.get("name")
    entry = {"use": visit.query.get("kind", "python")} if name is None else _entry(agents, name)
    rest = HiddenKeys().hide(entry)
    kind, _, argument = rest.pop("use").partition(":")
    variables, key_variable = rest.pop("env", None) or [], (rest.get("options") or {}).pop(KEY_OPTION, "")
    if not rest.get("options"):
        rest.pop("options", None)
    return {
        "name": name,
        "version": name and _version(entry),
        "kinds": list(dict.fromkeys([*agent_kinds(), *(other for other in agents if other != name), kind])),
        "kind": kind,
        "argument": argument,
        "key_variable": key_variable or "",
        "variables": variables if isinstance(variables, str) else ", ".join(variables),
        "settings": "\n".join(block_lines(_in_blocks(rest))),
    }


def _typed(form: QueryParams) -> dict[str, Any]:
    try:
        rest = plain(read_yaml(form.get("settings", "").replace("\r\n", "\n"), "More settings")) or {}
    except SpecError as error:
        raise EvalEnvError(HiddenKeys().hide(str(error))) from None
    if not isinstance(rest, dict) or "use" in rest or not isinstance(rest.get("options", {}), dict):
        raise EvalEnvError("More settings must be YAML keys other than `use`\n  For example: `options: {max_turns: 9}`")
    entry: dict[str, Any] = {"use": f"{form.get('kind', '')}:{form.get('argument', '').strip()}".removesuffix(":")}
    if variables := form.get("variables", "").replace(",", " ").split():
        entry["env"] = variables
    if variable := form.get("key_variable", "").strip():
        rest["options"] = {KEY_OPTION: variable} | rest.get("options", {})
    return entry | rest


def _unchanged(form: QueryParams, agents: dict[str, Any]) -> dict[str, Any]:
    entry = _entry(agents, name := form.get("name", ""))
    if _version(entry) != form.get("version"):
        raise HTTPException(409, f"{name} was changed elsewhere after you opened it.\nReload this page to see how.")
    return entry


def save(visit: Visit) -> str:
    """With a `version` it edits, and without one it adds."""
    name, hidden = visit.form.get("name", ""), HiddenKeys()
    with writing(PROJECT_FILE):
        agents = _written()
        if visit.form.get("version"):
            hidden.hide(_unchanged(visit.form, agents))
        elif name in agents:
            raise HTTPException(409, f"There is an agent {name} already.\nChoose another name.")
        else:
            require_name(name, "an agent")
        hidden.reveal({"name": name})
        entry = hidden.reveal(_typed(visit.form))
        is_short = len(entry) == 1 and not isinstance(agents.get(name), dict)
        _write(agents, agents | {name: entry["use"] if is_short else entry})
    if visit.form.get("test"):
        visit.shared(HealthCache).start(name)
    return "/agents"


def remove(visit: Visit) -> str:
    with writing(PROJECT_FILE):
        _unchanged(visit.form, agents := _written())
        _write(agents, {name: entry for name, entry in agents.items() if name != visit.form["name"]})
    return "/agents"


def _write(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Only what changed is written, so comments stay. If the file would have a mistake then, it stays as it was."""
    path = _project_file()
    if not path.resolve().is_relative_to(path.parent.resolve()):
        raise HTTPException(403, f"{PROJECT_FILE} is a link that leads out of the project")
    with ExitStack() as undo:
        if not path.exists():
            with path.open("x") as file:
                undo.callback(path.unlink)
                file.write("agents: {}\n")
        try:
            _edit(path, ["agents"], old, new, undo)
            project_agents()
        except EvalEnvError as error:
            # The lines are those of a file that is about to be put back.
            cause = re.sub(rf"{re.escape(str(path))}:\d+: ", "", str(error))
            raise EvalEnvError(f"nothing was changed: {HiddenKeys().hide(cause)}") from None
        undo.pop_all()


def _edit(path: Path, keys: Sequence[str], old: Any, new: Any, undo: ExitStack) -> None:
    if old and isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            _edit(path, [*keys, key], old.get(key, REMOVED), new.get(key, REMOVED), undo)
    elif repr(old) != repr(new):
        edit_file(path, keys, _in_blocks(new) or new, undo)


def _in_blocks(value: Any) -> Any:
    is_mapping = isinstance(value, dict)
    return Block({key: _in_blocks(inner) or inner for key, inner in value.items()}) if is_mapping else value


routes = [
    *page("/agents", "agents.html", overview),
    *action("/agents/check", check),
    *page("/agents/new", "agent_form.html", form),
    *page("/agents/edit", "agent_form.html", form),
    *action("/agents/save", save),
    *action("/agents/remove", remove),
]
