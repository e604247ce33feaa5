"""From a RunSpec to experiments that are ready to run. Whatever can be refused is refused here, before any spending."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from evalenv_common.llm.chat import ModelSetupError
from evalenv_common.llm.models import load_model
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.agents.base import Agent
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import ReadySandbox, ready_sandbox, setup_allowance
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.secrets import Redactor, without_keys
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.manifest import Case, stored_form
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.results.records import Experiment
from mcp_evalenv.runner.fingerprints import Fingerprinter, Inputs, digest
from mcp_evalenv.runner.forks import ForkPoint
from mcp_evalenv.runner.named_agents import NamedAgent, agents_of
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.spec.folder import find_spec
from mcp_evalenv.store.home import Home

_WITHOUT_FILE_TOOLS = ("claude", "codex", "model", "openclaw", "chat")


@dataclass(frozen=True, eq=False)
class ReadyAgent:
    """An agent that has been built and checked, with its settings and its sandbox."""

    name: str
    settings: AgentSettings
    agent: Agent | ScriptedAgent
    version: str
    timeout: float
    sandbox: ReadySandbox | None = None
    """None if it starts no process."""

    @property
    def lane(self) -> Hashable:
        """What its concurrency is counted by. Agents that share a sandbox share one."""
        return getattr(self.agent, "lane", None) or self

    @property
    def is_scripted(self) -> bool:
        return isinstance(self.agent, ScriptedAgent)


@dataclass(frozen=True, eq=False)
class PlannedExperiment:
    """An experiment, with the live objects behind its record."""

    record: Experiment
    loaded_env: LoadedEnvironment
    ready_agent: ReadyAgent
    fork: ForkPoint | None
    doubts: Sequence[str] = ()
    """Why its fingerprints may miss a change."""

    def cases(self) -> dict[str, Case]:
        return {name: self.loaded_env.compiled.case(name) for name in self.record.cases}


class PlannedTrial(NamedTuple):
    """One run of one agent on one case, not yet started."""

    experiment: PlannedExperiment
    case: str
    trial: int
    rerun_because: str | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        """The experiment's id, the case and the trial."""
        return self.experiment.record.id, self.case, self.trial

    @property
    def compiled_case(self) -> Case:
        return self.experiment.loaded_env.compiled.case(self.case)

    @property
    def most_seconds(self) -> float:
        agent = self.experiment.ready_agent
        return agent.timeout + setup_allowance(agent.sandbox, self.compiled_case)

    def labels(self, run: str) -> dict[str, Any]:
        """What its attempts are stored with."""
        return {"run": run, "agent": self.experiment.ready_agent.name, "trial": self.trial}


class _Choice(NamedTuple):
    loaded_env: LoadedEnvironment
    source: str | None
    cases: list[str]


async def plan(
    spec: RunSpec, manager: AttemptManager, fork: ForkPoint | None = None, exact_cases: bool = False
) -> list[PlannedExperiment]:
    """With `exact_cases`, a prefix that is a case's whole id means that case alone."""
    if not spec.agents:
        mend = "Give one with --agent, such as `--agent reference`, or under `agents`."
        raise EvalEnvError(f"no agent is named\n  {mend}")
    choices = [_Choice(fork.loaded_env, None, [fork.case])] if fork else _choose(spec, manager, exact_cases)
    agents = [await _prepare_agent(agent, spec, manager.home) for agent in agents_of(spec).values()]
    for agent, choice in product(agents, choices):
        _check_fit(agent, choice, spec)
    experiments, inputs = [], Inputs(manager.home)
    of_agents = {agent: inputs.of_agent(agent.agent, agent.settings, agent.version) for agent in agents}
    for choice in choices:
        compiled = choice.loaded_env.compiled
        fingerprinter, handlers = Fingerprinter(compiled), inputs.of_handlers(compiled)
        of_cases = {case: fingerprinter.of_case(case) | handlers.parts for case in choice.cases}
        for case, parts in of_cases.items():
            if (user := compiled.case(case).user) and user.persona:
                parts["user model"] = inputs.of_user_model(spec.user_model)
        for agent, own in of_agents.items():
            record = _record(choice, {case: parts | own.parts for case, parts in of_cases.items()}, agent, spec, fork)
            doubts = [*own.doubts, *handlers.doubts]
            experiments.append(PlannedExperiment(record, choice.loaded_env, agent, fork, doubts))
    return experiments


@contextmanager
def _placed(place: str) -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except EvalEnvError as error:
        raise EvalEnvError(f"{place}{error}") from None


def _choose(spec: RunSpec, manager: AttemptManager, exact_cases: bool) -> list[_Choice]:
    if not spec.environments:
        raise EvalEnvError("no environment is named\n  List one or more under `environments`.")
    loaded: dict[str, tuple[LoadedEnvironment, str]] = {}
    for index, given in enumerate(spec.environments):
        with _placed(spec.place_of("environments", index)):
            path = find_spec(spec.folder / given if os.path.exists(spec.folder / given) else given)  # noqa: PTH110
            loaded_env = manager.load(path)
            if (name := loaded_env.manifest.name) in loaded:
                raise EvalEnvError(f"two environments are named {name}\n  Rename one, or list it once.")
        loaded[name] = loaded_env, str(path.resolve())
    every = [(name, stored) for loaded_env, _ in loaded.values() for name, stored in loaded_env.manifest.cases.items()]
    ids, tags = [name for name, _ in every], {tag for _, stored in every for tag in stored.get("tags", ())}
    whole = {prefix for prefix in spec.cases if exact_cases and prefix in ids}
    prefixes = tuple(prefix for prefix in spec.cases if prefix not in whole)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in ids):
            mend = suggestion(prefix, ids, "Cases")
            raise EvalEnvError(f"{spec.place_of('cases')}no case's id starts with {show(prefix)}\n  {mend}")
    for tag in set(spec.tags) - tags:
        mend = suggestion(tag, sorted(tags), "Tags")
        raise EvalEnvError(f"{spec.place_of('tags')}no case has the tag {show(tag)}\n  {mend}")

    def is_wanted(name: str, stored: Mapping[str, Any]) -> bool:
        named = not spec.cases or name in whole or name.startswith(prefixes)
        return named and (not spec.tags or any(tag in stored.get("tags", ()) for tag in spec.tags))

    choices = [
        _Choice(loaded_env, source, cases)
        for loaded_env, source in loaded.values()
        if (cases := [name for name, stored in loaded_env.manifest.cases.items() if is_wanted(name, stored)])
    ]
    if not choices:
        raise EvalEnvError("no case is left to run\n  A case must fit both the prefixes and the tags.")
    return choices


async def _prepare_agent(named: NamedAgent, spec: RunSpec, home: Home) -> ReadyAgent:
    settings = named.settings.in_sandbox(spec.sandbox)
    with _placed(without_keys(named.place)):
        if unset := named.unset_variables():
            raise EvalEnvError(unset)
        agent, version = await load_agent(settings)
        sandbox = await ready_sandbox(agent, settings, lambda: answer_paths(home))
        if sandbox:
            sandbox.check_reach(spec.server.public_url or spec.server.url)
    return ReadyAgent(Redactor()(named.name), settings, agent, version, settings.timeout or spec.timeout, sandbox)


def _check_fit(ready_agent: ReadyAgent, choice: _Choice, spec: RunSpec) -> None:
    cases = {name: choice.loaded_env.compiled.case(name) for name in choice.cases}
    with_files = [name for name, case in cases.items() if case.files]
    if with_files and ready_agent.settings.kind in _WITHOUT_FILE_TOOLS:
        raise EvalEnvError(
            f"the agent {show(ready_agent.name)} has no file tools, and these cases have files: {listing(with_files)}\n"
            "  Choose other cases with --case or --tag, or offer the files' text through a tool."
        )
    is_set_up = ready_agent.sandbox or ready_agent.is_scripted
    if not is_set_up and (with_setup := [name for name, case in cases.items() if case.setup]):
        raise EvalEnvError(
            f"the agent {show(ready_agent.name)} starts no process here, and these cases have a `setup`: "
            f"{listing(with_setup)}\n  Choose other cases with --case or --tag."
        )
    if isinstance(agent := ready_agent.agent, ScriptedAgent):
        if lacking := [name for name, case in cases.items() if agent.script_for(case) is None]:
            mend = "Add one, or choose with --case."
            raise EvalEnvError(f"these cases have no reference to play: {listing(lacking)}\n  {mend}")
    elif played := [name for name, case in cases.items() if case.user and case.user.persona]:
        if spec.user_model is None:
            mend = "Name one with --user-model PROVIDER:NAME, or `user_model` in a RunSpec."
            raise EvalEnvError(f"a model must play the user in {listing(played)}\n  {mend}")
        try:
            load_model(spec.user_model)
        except ModelSetupError as error:
            raise EvalEnvError(f"{spec.place_of('user_model')}the simulated user cannot start: {error}") from None


def _record(
    choice: _Choice, of_cases: dict[str, dict[str, str]], ready_agent: ReadyAgent, spec: RunSpec, fork: ForkPoint | None
) -> Experiment:
    manifest = choice.loaded_env.manifest
    settings = Redactor()(stored_form(ready_agent.settings))
    bearing = {key: value for key, value in settings.items() if key not in ("concurrency", "timeout")}
    shared = {
        "agent's settings": digest(bearing),
        "agent's version": digest(ready_agent.version),
        "run's settings": digest([float(ready_agent.timeout), spec.strict]),
    }
    if ready_agent.sandbox:
        shared["sandbox"] = digest(ready_agent.sandbox.name)

    return Experiment(
        # Trials that start halfway are no results of the case itself.
        id=f"{manifest.name}/{ready_agent.name}" + (f" from {fork.attempt.id} at {fork.at}" if fork else ""),
        environment=manifest.name,
        agent=ready_agent.name,
        settings=settings,
        agent_version=ready_agent.version,
        sandbox=ready_agent.sandbox.name if ready_agent.sandbox else None,
        spec_hash=manifest.spec_hash,
        compiled=choice.loaded_env.compiled.id,
        source=choice.source,
        cases=choice.cases,
        cases_in_environment=len(choice.cases if fork else manifest.cases),
        fingerprints={name: parts | shared for name, parts in of_cases.items()},
    )
