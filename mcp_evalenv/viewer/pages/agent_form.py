"""Adds, edits and removes the agents in `evalenv.yaml`. Only what changed is written, so its comments stay."""

import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from evalenv_common.text import show
from mcp_evalenv.agents.registry import agent_kinds
from mcp_evalenv.authoring.spec_edits import REMOVED, Block, block_lines, edit_file
from mcp_evalenv.errors import EvalEnvError, NotFound, SpecError
from mcp_evalenv.runner.named_agents import PROJECT_FILE, project_agents, project_files
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml
from mcp_evalenv.viewer.agent_keys import KEY_OPTION, HiddenKeys
from mcp_evalenv.viewer.editing import writing
from mcp_evalenv.viewer.environment_files import version_of
from mcp_evalenv.viewer.pages.agents import HealthCache, named_agents
from mcp_evalenv.viewer.views import Data, Visit, action, page

_NAME = re.compile(r"\w[\w.-]{0,59}")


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
        elif not _NAME.fullmatch(name):
            raise EvalEnvError(f"{show(name)} is no name for an agent\n  Use up to 60 letters, digits, - and _.")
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
    """If the file would have a mistake then, it stays as it was."""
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
    *page("/agents/new", "agent_form.html", form),
    *page("/agents/edit", "agent_form.html", form),
    *action("/agents/save", save),
    *action("/agents/remove", remove),
]
