"""Carries earlier results into a new run, one by one, where nothing that they depend on has changed."""

from collections.abc import Iterator, Sequence

from evalenv_common.text import listing
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.results.judgments import as_audited, bearing_on, rubric_hash, with_judgment
from mcp_evalenv.results.records import GRADING, Experiment, Result, Run
from mcp_evalenv.results.stored_runs import read_plan, read_run
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home

Key = tuple[str, str, int]

_GATES = "rubric gates"


def with_gates_of(compiled: Compiled, experiment: Experiment) -> Experiment:
    """`compare` must tell when a case's gates have changed, though that is no reason to run an agent again."""
    fingerprints = {}
    for name, parts in experiment.fingerprints.items():
        gates = [question for question in compiled.case(name).rubric if question.threshold is not None]
        fingerprints[name] = parts | {_GATES: rubric_hash(gates)}
    return experiment.model_copy(update={"fingerprints": fingerprints})


class Earlier:
    """The results of earlier runs that `--resume` may carry over.

    Of each trial, the newest result with the same fingerprint, so that none is picked for its verdict.
    """

    def __init__(self, home: Home, experiments: Sequence[PlannedExperiment]) -> None:
        self.unreadable: list[str] = []
        self._current = {experiment.record.id: experiment.record for experiment in experiments}
        self._matching: dict[Key, Result] = {}
        self._changed: dict[Key, list[str]] = {}
        self._regraded: set[Key] = set()
        manager = AttemptManager(home.path)
        for run, result, then in self._stored(home):
            key = result.experiment, result.case, result.trial
            now = self._current[result.experiment].fingerprints[result.case]
            if changed := [part for part in {**now, **then} if part != _GATES and now.get(part) != then.get(part)]:
                self._changed.setdefault(key, changed)
            elif key not in self._matching or _was_not_played(self._matching[key]):
                self._matching[key] = result.model_copy(update={"carried_from": result.carried_from or run.id})
                if run.grading != GRADING and _is_graded_otherwise(manager, result, strict=run.strict):
                    self._regraded.add(key)

    def carried(self, planned: PlannedTrial, run: str) -> Result | None:
        """The audit decides whether the agent's work is kept. The result is held to today's rubric."""
        result = self._matching.get(planned.key)
        if result is None or planned.experiment.doubts or as_audited(result).verdict not in ("passed", "failed"):
            return None
        if planned.key in self._regraded:
            return None
        rubric = planned.compiled_case.rubric
        judgment = bearing_on(result.judgment, rubric)
        return with_judgment(result.model_copy(update={"rerun_because": None}), rubric, judgment, run)

    def why_rerun(self, planned: PlannedTrial) -> str:
        if result := self._matching.get(planned.key):
            if planned.experiment.doubts:
                return f"a change cannot be ruled out: {planned.experiment.doubts[0]}"
            if planned.key in self._regraded:
                return "this version of mcp-evalenv grades it otherwise"
            if result.interrupted:
                return "it was interrupted"
            return "it errored" if result.verdict == "errored" else "it was skipped"
        if changed := self._changed.get(planned.key):
            return f"the {listing(changed, ' and the ')} changed"
        return "it has no earlier result"

    def _stored(self, home: Home) -> Iterator[tuple[Run, Result, dict[str, str]]]:
        for row in home.runs.newest():
            try:
                plan = read_plan(row)
            except StoreError as error:
                self.unreadable.append(str(error))
                continue
            experiments = {e.id: e for e in plan.experiments if e.id in self._current}
            # A regraded run's attempts may have met other limits and handlers than the spec that it names.
            if experiments and not plan.regraded_from:
                run = read_run(home, row)
                self.unreadable += run.unreadable
                for result in run.results:
                    then = experiments.get(result.experiment)
                    if then and result.case in self._current[then.id].fingerprints:
                        yield run, result, then.fingerprints.get(result.case, {})


def _is_graded_otherwise(manager: AttemptManager, result: Result, *, strict: bool) -> bool:
    if result.id is None or as_audited(result).verdict not in ("passed", "failed"):
        return False
    try:
        with manager.open(result.id) as attempt:
            return attempt.audit(strict=strict).regraded is not None
    except EvalEnvError:
        return True


def _was_not_played(result: Result) -> bool:
    return result.verdict == "skipped" or (result.interrupted and result.verdict == "errored")
