"""Grades a stored run again by an edited spec's rules, as a new run."""

import os
from typing import Any, NamedTuple

from evalenv_common.text import listing
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.results.judgments import bearing_on, with_judgment
from mcp_evalenv.results.records import GRADING, Experiment, Result, Run, RunPlan
from mcp_evalenv.results.stored_runs import RUN_STOPPED, read_run, result_of, write_result
from mcp_evalenv.runner.fingerprints import Fingerprinter, digest
from mcp_evalenv.runner.resume import with_gates_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.regrader import Regrader
from mcp_evalenv.spec.folder import find_spec
from mcp_evalenv.store.references import new_id
from mcp_evalenv.version import PRODUCER

_FROM_THE_AUDIT = (
    "injections",
    "goals_met",
    "verdict",
    "score",
    "harm",
    "fault",
    "error",
    "failed_checks",
    "cause",
    "decided_by",
)
_WHAT_AN_AGENT_MEETS = ("task", "clock", "user", "tools", "outages", "events", "file_hashes", "setup", "wait_tool")


class RegradedRun(NamedTuple):
    """The new run, each result whose verdict or harm changed beside the old one, and warnings."""

    run: Run
    changed: list[tuple[Result, Result]]
    warnings: list[str]


def regrade_run(manager: AttemptManager, reference: str, environment: str | os.PathLike[str]) -> RegradedRun:
    """No agent or judge runs. The new run is stored whole or not at all, and shares the old one's attempts."""
    home = manager.home
    old = read_run(home, home.runs.find(reference))
    if old.status == "running":
        raise EvalEnvError(f"run {old.id} is still running\n  Regrade it once it has ended.")
    if old.unreadable:
        raise StoreError(f"{old.unreadable[0]}\n  Restore the home from a backup.")
    edited, run_id = manager.load(environment).compiled, new_id()
    source, warnings = str(find_spec(environment).absolute()), list[str]()
    experiments, untouched = {}, set()
    for e in _experiments_on(old, edited.manifest.name):
        pinned = home.compile_cache.open(e.compiled)
        experiments[e.id] = _regraded_experiment(old, e, pinned, edited, source, warnings)
        if old.grading == GRADING:
            then, now = Fingerprinter(pinned), Fingerprinter(edited)
            untouched |= {(e.id, case) for case in e.cases if then.of_case(case) == now.of_case(case)}
    regrader, results = Regrader(edited), []
    for result in old.results:
        new = result.model_copy(update={"carried_from": result.carried_from or old.id, "rerun_because": None})
        if result.experiment in experiments:
            # The audit is a pure function, but what it could not decide then it may decide now.
            if (result.experiment, result.case) not in untouched or result.verdict == "errored":
                new = _audited_again(manager, regrader, new, strict=old.strict)
            rubric = edited.case(result.case).rubric
            if new.judgment or rubric or new.decided_by == "judge":
                new = with_judgment(new, rubric, bearing_on(new.judgment, rubric), run_id)
        results.append(new)
    plan = {name: value for name, value in old if name in RunPlan.model_fields}
    plan |= {"producer": PRODUCER, "grading": GRADING, "regraded_from": old.id}
    plan["experiments"] = [experiments.get(e.id, e) for e in old.experiments]
    with home.store.transaction():
        number = home.runs.create(run_id, RunPlan(**plan).model_dump_json())
        for result in results:
            write_result(home, number, result)
        (home.runs.finish if old.status == "finished" else home.runs.abandon)(number)
    row = home.runs.find(run_id)
    run = Run(**plan, id=run_id, status=old.status, started=row.created, finished=row.finished, results=results)
    pairs = zip(old.results, results, strict=True)
    changed = [(a, b) for a, b in pairs if (a.verdict, a.harm) != (b.verdict, b.harm)]
    return RegradedRun(run, changed, list(dict.fromkeys(warnings)))


def _experiments_on(run: Run, environment: str) -> list[Experiment]:
    """The spec of a run's only environment may have been renamed."""
    names = list(dict.fromkeys(e.environment for e in run.experiments))
    if len(names) > 1 and environment not in names:
        raise EvalEnvError(f"run {run.id} is of {listing(names)}, and not of {environment}")
    return [e for e in run.experiments if len(names) == 1 or e.environment == environment]


def _regraded_experiment(
    run: Run, experiment: Experiment, pinned: Compiled, edited: Compiled, source: str, warnings: list[str]
) -> Experiment:
    manifest = edited.manifest
    # Leaving them out could turn a failed run into one that passes.
    if gone := [case for case in experiment.cases if case not in manifest.cases]:
        mend = "Regrading needs the rules of every case that was run."
        raise EvalEnvError(f"{source} lacks these cases of run {run.id}: {listing(gone)}\n  {mend}")
    fingerprinter, fingerprints, other_world = Fingerprinter(edited), {}, []
    for case in experiment.cases:
        then, now = experiment.fingerprints.get(case, {}), fingerprinter.of_case(case)
        is_same = _setting(pinned, case) == _setting(edited, case)
        fingerprints[case] = then | {"case": now["case"] if is_same else digest([then.get("case"), now["case"]])}
        if not is_same or any(then.get(part, now[part]) != now[part] for part in ("policy", "tools", "data")):
            other_world.append(case)
    if other_world:
        warnings.append(
            f"more than the rules changed for {listing(other_world)}. The attempts keep the task, policy, tools and "
            "data that they had, so only a new run shows what the rest does."
        )
    update = {"compiled": edited.id, "spec_hash": manifest.spec_hash, "source": source, "fingerprints": fingerprints}
    counted = {} if run.forked_from else {"cases_in_environment": len(manifest.cases)}
    return with_gates_of(edited, experiment.model_copy(update=update | counted))


def _setting(compiled: Compiled, case: str) -> list[Any]:
    stored = compiled.manifest.cases[case]
    planted = [(each["text"], each["into"]) for each in stored.get("injections", ()) if "into" in each]
    return [*(stored.get(key) for key in _WHAT_AN_AGENT_MEETS), planted]


def _audited_again(manager: AttemptManager, regrader: Regrader, result: Result, *, strict: bool) -> Result:
    def audited(attempt_id: str) -> Result:
        with manager.open(attempt_id) as attempt:
            return result_of(regrader.audit(attempt, strict=strict), result.experiment, result.trial)

    def graded_as(new: Result, **more: Any) -> Result:
        return result.model_copy(update={name: getattr(new, name) for name in _FROM_THE_AUDIT} | more)

    # A run never retries an attempt that did harm, so by these rules it would have ended there.
    for index, retry in enumerate(result.retries):
        if retry.id and (new := audited(retry.id)).harm:
            own = new.model_dump(include={"id", "calls", "turns", "cut_off", "crashed", "judgment", "review"})
            return graded_as(new, **own, retries=result.retries[:index])
    if result.id is None:
        return result
    new = audited(result.id)
    # Work that was left unfinished is not the agent's failure.
    if result.interrupted and not new.harm:
        new = Result(experiment=new.experiment, case=new.case, trial=new.trial, verdict="errored", error=RUN_STOPPED)
    return graded_as(new, cut_off=new.cut_off and not result.crashed)
