"""Attempts that were recorded elsewhere, played again and stored as a run."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.results.judgments import with_judgment
from mcp_evalenv.results.records import GRADING, Experiment, Run, RunPlan
from mcp_evalenv.results.stored_runs import read_run, result_of, write_result
from mcp_evalenv.runner.fingerprints import Fingerprinter
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.environment import Environment, PathLike, loaded_env_of
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.replaying import replay
from mcp_evalenv.runtime.starting import AttemptOptions
from mcp_evalenv.runtime.transcripts import read_script, transcript_steps
from mcp_evalenv.spec.folder import find_spec
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.validation import validated
from mcp_evalenv.store.references import new_id
from mcp_evalenv.version import PRODUCER


@dataclass(frozen=True)
class Recording:
    """One recorded attempt: its case, its steps and how it ended."""

    case: str
    trial: int
    """From 1."""
    steps: PathLike | Sequence[Mapping[str, Any]]
    """A file that `replay` reads, a script's steps, or a chat's messages."""
    stopped: str | None = None
    """Why the agent was cut off, if it was."""


def record_run(
    environment: Environment | PathLike,
    agent: str,
    recordings: Iterable[Recording],
    *,
    home: PathLike | None = None,
    name: str | None = None,
    strict: bool = False,
) -> Run:
    """Play and audit each recording, as a run of the agent of this name. All are checked before any is stored."""
    manager, recorded = AttemptManager(home), list(recordings)
    if isinstance(environment, Environment):
        loaded_env, source = loaded_env_of(environment), None
    else:
        loaded_env, source = manager.load(environment), str(find_spec(environment).resolve())
    _check_places(loaded_env, recorded)
    scripts = [_script_of(recording, loaded_env.manifest.tools) for recording in recorded]
    experiment = _experiment(loaded_env, source, agent, {recording.case for recording in recorded})
    trials = max(recording.trial for recording in recorded)
    plan = RunPlan(name=name, producer=PRODUCER, grading=GRADING, runs=trials, strict=strict, experiments=[experiment])
    run_id, store = new_id(), manager.home
    store.prepare()
    number = store.runs.create(run_id, plan.model_dump_json())
    try:
        for recording, script in zip(recorded, scripts, strict=True):
            options = AttemptOptions(store, labels={"run": run_id, "agent": agent, "trial": recording.trial})
            with start_attempt(loaded_env, recording.case, options) as attempt:
                replay(attempt, script, recording.stopped)
                result = result_of(attempt.audit(strict=strict), experiment.id, recording.trial)
            rubric = loaded_env.compiled.case(result.case).rubric
            write_result(store, number, with_judgment(result, rubric, None, run_id))
            store.runs.beat(number)
    except BaseException:
        with suppress(EvalEnvError):
            store.runs.abandon(number)
        raise
    store.runs.finish(number)
    return read_run(store, store.runs.find(run_id))


def _check_places(loaded_env: LoadedEnvironment, recordings: Sequence[Recording]) -> None:
    if not recordings:
        raise EvalEnvError("there are no recordings to make a run of")
    for (case, trial), count in Counter((recording.case, recording.trial) for recording in recordings).items():
        loaded_env.compiled.case(case)
        if not isinstance(trial, int) or trial < 1:
            raise EvalEnvError(f"a recording of {case} has the trial {show(trial)}\n  Number trials from 1.")
        if count > 1:
            raise EvalEnvError(f"{count} recordings are trial {trial} of {case}\n  Give each a number of its own.")


def _script_of(recording: Recording, tools: Collection[str]) -> list[ScriptStep]:
    steps = recording.steps
    if isinstance(steps, str | os.PathLike):
        return read_script(steps, tools)
    try:
        if any(isinstance(step, Mapping) and ("role" in step or "type" in step) for step in steps):
            return transcript_steps(steps, tools)
        problems = Problems()
        node = SpecNode.root(list(steps), "script", problems)
        script = [validated(ScriptStep, node / index) for index in range(len(steps))]
        problems.raise_any()
    except SpecError as error:
        raise EvalEnvError(f"{recording.case} trial {recording.trial}: {error}") from None
    return [step for step in script if step]


def _experiment(loaded_env: LoadedEnvironment, source: str | None, agent: str, recorded: set[str]) -> Experiment:
    manifest, fingerprinter = loaded_env.manifest, Fingerprinter(loaded_env.compiled)
    cases = [case for case in manifest.cases if case in recorded]
    return Experiment(
        id=f"{manifest.name}/{agent}",
        environment=manifest.name,
        agent=agent,
        settings={},
        agent_version="recorded",
        spec_hash=manifest.spec_hash,
        compiled=loaded_env.compiled.id,
        source=source,
        cases=cases,
        cases_in_environment=len(manifest.cases),
        # Without the agent's parts, these never match a live run's, and so `--resume` carries none over.
        fingerprints={case: fingerprinter.of_case(case) for case in cases},
    )
