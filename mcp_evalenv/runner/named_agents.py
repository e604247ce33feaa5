"""Agents by name, in `evalenv.yaml`, a RunSpec or a command line, and whether each is fit to run."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.agents.registry import agent_kinds, load_agent, probe_endpoint
from mcp_evalenv.agents.sandboxing import ready_sandbox
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.runspec import RunSpec, is_runspec, read_runspec

PROJECT_FILE = "evalenv.yaml"
CHECK_SECONDS = 60.0


@dataclass(frozen=True)
class NamedAgent:
    """An agent that `evalenv.yaml` defines, with its settings and their place in the file."""

    name: str
    settings: AgentSettings
    place: str = ""
    """`file:line: …` to put before a message, if it came from a file."""

    @property
    def source(self) -> str | None:
        """`file:line`"""
        return self.place.partition(": agents")[0] or None

    def unset_variables(self) -> str | None:
        unset = [variable for variable in self.settings.env if variable not in os.environ]
        return f"the agent {show(self.name)} needs {listing(unset)}, which is not set" if unset else None


@dataclass(frozen=True)
class AgentHealth:
    """Whether a named agent can run, with its version or the reason why not."""

    name: str
    ok: bool
    version: str | None
    detail: str | None
    """Why it is unfit, or what more was found out."""


def project_files(beside: Path | None = None) -> list[Path]:
    """The one in a RunSpec's folder, and then the nearest from the working folder up to the repository's root."""
    here = Path.cwd()
    upwards = [here, *here.parents]
    # Outside a repository, a file further up may be anybody's, and it names programs to run.
    reach = next((count for count, folder in enumerate(upwards, 1) if os.path.lexists(folder / ".git")), 1)
    nearest = [folder / PROJECT_FILE for folder in upwards[:reach] if os.path.lexists(folder / PROJECT_FILE)][:1]
    first = [beside / PROJECT_FILE] if beside and os.path.lexists(beside / PROJECT_FILE) else []
    return list({os.path.realpath(path): path for path in [*first, *nearest]}.values())


def project_agents(beside: Path | None = None) -> dict[str, NamedAgent]:
    """Each with the settings that it would run with."""
    known: dict[str, NamedAgent] = {}
    for path in reversed(project_files(beside)):
        spec = read_runspec(path)
        # With `environments` it is a RunSpec as well, and its other keys are for that.
        for key in () if spec.environments else sorted(spec.model_fields_set - {"version", "agents"}):
            raise EvalEnvError(f"{spec.place_of(key)}a project file holds only `agents`\n  Move this to a RunSpec.")
        own = _placed(spec)
        for agent in own.values():
            if _kind_in(agent.name) and agent.settings != AgentSettings(use=agent.name).within(spec.folder):
                raise _hides_kind(agent)
        known |= {name: _resolved(agent, own, known) for name, agent in own.items()}
    return known


def agents_of(spec: RunSpec) -> dict[str, NamedAgent]:
    """The RunSpec's agents, with each name in a `use` replaced by what it stands for."""
    own, project = _placed(spec), project_agents(spec.folder)
    agents = {name: _resolved(agent, own, project) for name, agent in own.items()}
    for agent in agents.values():
        if _kind_in(agent.name) not in (None, agent.settings.kind):
            raise _hides_kind(agent)
    return agents


def find_agents(names: Sequence[str] = (), runspec: RunSpec | None = None) -> list[NamedAgent]:
    """Each name is what `--agent` takes. With none: the RunSpec's agents, or else the project's."""
    own = agents_of(runspec) if runspec else {}
    project = project_agents(runspec.folder if runspec else None)
    known = project | own
    if not names:
        return list((own or project).values())
    return [
        known.get(name) or _resolved(NamedAgent(name, AgentSettings(use=name)), {}, known)
        for name in dict.fromkeys(names)
    ]


def resolve_settings(settings: AgentSettings) -> AgentSettings:
    """With a name in `use` replaced by what the project file says of it."""
    return _resolved(NamedAgent("", settings), {}, project_agents(settings.folder)).settings


async def check_agents(agents: Sequence[NamedAgent], seconds: float = CHECK_SECONDS) -> list[AgentHealth]:
    """All at once, and without spending."""
    return list(await asyncio.gather(*(_health(agent, seconds) for agent in agents)))


async def _health(agent: NamedAgent, seconds: float) -> AgentHealth:
    version, ok = None, False
    try:
        if unset := agent.unset_variables():
            raise EvalEnvError(unset)
        async with asyncio.timeout(seconds):
            adapter, version = await load_agent(agent.settings)
            if sandbox := await ready_sandbox(adapter, agent.settings, tuple):
                async with sandbox.preloaded(agent.name, {}):
                    pass
            detail, ok = await probe_endpoint(agent.settings), True
    except EvalEnvError as error:
        detail = str(error)
    except TimeoutError:
        detail = f"its check had not ended after {seconds:g} s"
    return AgentHealth(without_keys(agent.name), ok, version and without_keys(version), detail and without_keys(detail))


def _placed(spec: RunSpec) -> dict[str, NamedAgent]:
    listed = (spec._node / "agents").value if spec._node else None

    def place(name: str) -> str:
        in_list = isinstance(listed, list) and name in listed
        return spec.place_of("agents", listed.index(name) if in_list and listed else name)

    return {name: NamedAgent(name, settings, place(name)) for name, settings in spec.agents.items()}


def _resolved(agent: NamedAgent, own: Mapping[str, NamedAgent], outer: Mapping[str, NamedAgent]) -> NamedAgent:
    agent = _through_own(agent, own)
    use = agent.settings.use
    if _kind_in(use):
        return agent
    if use in outer:
        return _on_top_of(outer[use], agent)
    others = [name for name in own if name != use and name != agent.name and not _kind_in(name)]
    mend = suggestion(agent.settings.kind, dict.fromkeys([*others, *outer, *agent_kinds()]), "Agents")
    if agent.settings.kind in (*others, *outer):
        mend = "A named agent takes nothing after a colon."
    raise EvalEnvError(f"{agent.place}there is no agent {show(without_keys(use))}\n  {mend}")


def _through_own(agent: NamedAgent, own: Mapping[str, NamedAgent]) -> NamedAgent:
    for base in _bases(agent, own):
        agent = _on_top_of(base, agent)
    return agent


def _bases(agent: NamedAgent, own: Mapping[str, NamedAgent]) -> Iterator[NamedAgent]:
    """An agent that uses its own name means the one further out."""
    way, link = [agent.name], agent
    while (use := link.settings.use) in own and use != link.name and not _kind_in(use):
        if use in way:
            raise EvalEnvError(f"{agent.place}these agents use each other: {' → '.join([*way, use])}")
        way.append(use)
        link = own[use]
        yield link


def _on_top_of(base: NamedAgent, agent: NamedAgent) -> NamedAgent:
    under, over = base.settings, agent.settings
    changes = {key: getattr(over, key) for key in over.model_fields_set - {"use"}}
    changes["env"] = list(dict.fromkeys([*under.env, *over.env]))
    if over.read or over.write:
        changes |= {"read": [*under.read, *over.absolute("read")], "write": [*under.write, *over.absolute("write")]}
    changes |= {"flags": _merged(under.flags, over.flags), "options": _merged(under.options, over.options)}
    place = agent.place if agent.place and (over.options or not base.place) else base.place
    return replace(agent, settings=under.model_copy(update=changes), place=place)


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}


def _kind_in(use: str) -> str | None:
    kind = use.partition(":")[0]
    return kind if kind in agent_kinds() else None


def _hides_kind(agent: NamedAgent) -> EvalEnvError:
    kind = _kind_in(agent.name)
    cause = f"the name {show(agent.name)} would hide the agent {kind}"
    return EvalEnvError(f"{agent.place}{cause}\n  Choose another, such as our-{kind}.")


def spec_from_command_line(
    target: str | None, agents: Sequence[str], passed_on: Sequence[str], overrides: Mapping[str, Any]
) -> RunSpec:
    """An agent is one of the RunSpec's by its name, or else is named by what it uses: a kind, or a project's agent."""
    spec = read_runspec(target) if target and is_runspec(target) else RunSpec(environments=[target] if target else [])
    try:
        checked = RunSpec.model_validate(overrides)
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise EvalEnvError(f"{flag} {first['msg'].replace('Input should', 'must')}") from None
    placed = _placed(spec)
    chosen = {
        name: _through_own(placed[name], placed).settings if name in placed else AgentSettings(use=name)
        for name in agents or spec.agents
    }
    sandbox = {"sandbox": checked.sandbox} if checked.sandbox else {}
    for name, settings in chosen.items():
        # An option on the command line wins over the agent's own setting too.
        own = {"timeout": None} if "timeout" in overrides else {}
        chosen[name] = settings.model_copy(update=own | sandbox | {"env": [*settings.env, *passed_on]})
    if spec.judge and spec.judge.agent:
        spec.judge.agent = spec.judge.agent.model_copy(update=sandbox)
    return spec.model_copy(update={key: getattr(checked, key) for key in overrides} | {"agents": chosen})
