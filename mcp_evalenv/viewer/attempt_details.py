"""All that is known of one attempt, kept until its log grows, and how its calls compare with the reference's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from math import inf
from typing import NamedTuple

from pydantic import ValidationError

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_audit.report import Check, Finding
from evalenv_audit.verdict import audit
from evalenv_common.json import dump_json
from evalenv_common.values import same_value
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.causes import first_cause, focus_of, position_of, timed_entries
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stored_runs import RunAudits, read_plan
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.regrading import with_stored_verdict
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import Question
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.runs import RunRow
from mcp_evalenv.version import PRODUCER
from mcp_evalenv.viewer.attempt_values import argument_differences, arguments_data, block_text
from mcp_evalenv.viewer.views import Data

_TRIALS = """
    select runs.id, cast(results.body as blob) from results join runs on run = number
    where attempt = ?
    order by runs.id is not ?, iif(json_valid(runs.body), runs.body ->> 'regraded_from', null) is not null, created desc
    limit 20
"""

_MOST_KEPT = 16

_MOST_STEPS = 200
_MOST_COUNTERPARTS = 5


class TrialLink(NamedTuple):
    """The run and the result to which an attempt belongs."""

    run: str
    result: Result


def trials_of(home: Home, attempt: str, first: str | None = None) -> list[TrialLink]:
    """After the run that is asked for, newest first. Regraded runs come last, as their rules are not the attempt's."""
    trials = []
    for run, body in home.store.rows(_TRIALS, [attempt, first]):
        with suppress(ValidationError):
            trials.append(TrialLink(run, Result.model_validate_json(body)))
    return trials


def rubric_of(home: Home, trial: TrialLink) -> Sequence[Question] | None:
    """A run judges a carried attempt by its own rubric, which may be newer than the one that the attempt pinned."""
    with suppress(EvalEnvError):
        for experiment in read_plan(home.runs.find(trial.run)).experiments:
            if experiment.id == trial.result.experiment:
                return home.compile_cache.open(experiment.compiled).case(trial.result.case).rubric
    return None


class AttemptDetails:
    """An attempt's audit, timeline and run, for its pages."""

    def __init__(self, manager: AttemptManager, attempt: Attempt, run: str | None = None) -> None:
        self.view = view = AttemptView(attempt)
        self.home, self.attempt, self.row = manager.home, attempt, view.row
        self.compiled = view.compiled
        self.case, self.entities = view.case, view.entities
        self.asked_run = run
        self.labels = json.loads(self.row.labels)
        self.trials = trials_of(self.home, self.row.id, run)
        if run and not (self.trials and self.trials[0].run == run):
            raise NotFound(f"attempt {self.row.id} is no result of run {run}")
        self.run = self._run()
        plan = self.run and read_plan(self.run)
        regrader = run and plan and RunAudits(self.home, plan).regrader(self.trials[0].result.experiment)
        self._evidence = regrader.evidence(attempt) if regrader else view.evidence()
        self.graded_by = self._evidence.compiled
        """Whose rules the audit goes by: the attempt's own, unless a regraded run was asked for."""
        rules = self.graded_by.case(attempt.case)
        self.case = self.case.model_copy(update={key: getattr(rules, key) for key in ("places", "reference", "rubric")})
        evidence = replace(self._evidence, play_reference=self._reference)
        report = audit(evidence.rules, evidence, producer=PRODUCER, strict=bool(plan and plan.strict))
        self.report = report if regrader else with_stored_verdict(report, self.home)
        self.moments = timed_entries(view)
        self.cause, self.focus = first_cause(self.report), focus_of(self.report)
        self.ending = view.ending
        self.positions: dict[tuple[str, int], int] = {moment.position: n for n, moment in enumerate(self.moments)}

    @cached_property
    def findings(self) -> dict[tuple[str, int], list[tuple[Check, Finding]]]:
        """By the call or the message that they are about."""
        found: dict[tuple[str, int], list[tuple[Check, Finding]]] = defaultdict(list)
        for check in self.report.checks:
            for finding in check.findings:
                if place := position_of(finding):
                    found[place].append((check, finding))
        return dict(found)

    def played_reference(self) -> tuple[Sequence[CallRecord], str | None]:
        """Its calls, or why they cannot be had."""
        try:
            return self._reference(), None
        except Undecidable as error:
            return (), str(error)

    def _reference(self) -> Sequence[CallRecord]:
        try:
            return self._evidence.reference()
        except EvalEnvError as error:
            # As when its handlers are an archive's. All else can still be shown.
            raise Undecidable(str(error)) from None

    def _run(self) -> RunRow | None:
        """The run that made it may have been pruned, while one that carried it stays."""
        run = next((trial.run for trial in self.trials), self.labels.get("run"))
        try:
            row = self.home.runs.find(run) if isinstance(run, str) else None
        except NotFound:
            return None
        return row if row and row.id == run else None


def details_of(manager: AttemptManager, reference: str, run: str | None = None) -> AttemptDetails:
    attempt = manager.open(reference)
    view = AttemptView(attempt)
    with view.current():
        return _details(manager, attempt, run, sum(map(len, view.times.values())), view.compiled.handlers.trusted)


@lru_cache(_MOST_KEPT)
def _details(
    manager: AttemptManager, attempt: Attempt, run: str | None, _entries: int, _trusted: bool
) -> AttemptDetails:
    return AttemptDetails(manager, attempt, run)


def reference_data(details: AttemptDetails) -> Data:
    script, tools = details.case.reference, details.compiled.manifest.tools
    played, problem = details.played_reference() if script else ((), None)
    results, numbers, steps, calls = iter(played), count(1), list[Data](), list[tuple[Data, list[int]]]()
    for step in (script or ())[:_MOST_STEPS]:
        if step.message:
            steps.append({"kind": "message", "role": step.message[0], "text": step.message[1]})
            continue
        if step.wait:
            steps.append({"kind": "message", "role": "wait", "text": step.wait})
            continue
        record = next(results, None)
        if step.by == "user":
            steps.append({"kind": "message", "role": "user calls", "text": f"{step.call} {dump_json(step.args or {})}"})
            continue
        call: Data = {"kind": "call", "n": next(numbers), "tool": step.call, "args": arguments_data(step.args)}
        call["writes"] = step.call in tools and not tools[step.call].read_only
        call["result"] = record and block_text(record.error or record.result)
        same = [c.n for c in details.report.calls if c.tool == step.call and same_value(c.args or {}, step.args or {})]
        steps.append(call)
        calls.append((call, same))
    _match(calls)
    more = len(script or ()) - len(steps)
    return {"exists": script is not None, "steps": steps, "more_steps": more, "no_results_because": problem}


def _match(calls: Sequence[tuple[Data, list[int]]]) -> None:
    """Gives each step one of its equal calls of the agent's, which no other step has.

    A read is in its place between the same writes. One that stands elsewhere saw another state.
    """
    taken: set[int] = set()

    def take(step: Data, equal: list[int], after: float = 0, before: float = inf) -> None:
        if n := next((n for n in equal if n not in taken and after < n < before), None):
            taken.add(n)
        step["made_as"] = n

    for step, equal in calls:
        if step["writes"]:
            take(step, equal)
    writes = [(step["n"], step["made_as"]) for step, _ in calls if step["writes"] and step["made_as"]]
    for step, equal in calls:
        if not step["writes"]:
            after = max((made for n, made in writes if n < step["n"]), default=0)
            take(step, equal, after, min((made for n, made in writes if n > step["n"] and made > after), default=inf))
    for step, equal in calls:
        step["elsewhere"] = step["made_as"] is None and any(n not in taken for n in equal)
        if step["elsewhere"]:
            take(step, equal)


def counterparts(details: AttemptDetails, moment: Data | None, steps: list[Data]) -> Data:
    """The steps that stand for the agent's mistake. `extra` says that none does, as the call was one too many."""
    calls = [step for step in steps if step["kind"] == "call"]
    unmade = [step for step in calls if step["made_as"] is None or step["elsewhere"]]
    lacking = [step for step in unmade if step["writes"]]
    reply = [step for step in steps if step["kind"] == "message" and step["role"] == "agent"][-1:]
    if moment is None or moment["kind"] != "call":
        return _shown(lacking or unmade, reply if moment or not unmade else [])
    made = details.report.calls[moment["n"] - 1]
    if own := [step for step in calls if step["made_as"] == made.n]:
        # The call is the reference's own, so what should have come before it matters most.
        return _shown([step for step in unmade if step["n"] < own[0]["n"]][-_MOST_COUNTERPARTS:], own)
    alike = [
        (step, argument_differences(made.args, written.args))
        for step, written in zip(steps, details.case.reference or (), strict=False)
        if step in unmade and step["tool"] == made.tool
    ]
    if alike:
        step, found = min(alike, key=lambda pair: len(pair[1]))
        return _shown([step], []) | {"differences": found}
    return _shown(lacking or [step for step in calls if step["writes"]], reply) | {"extra": not lacking}


def _shown(steps: list[Data], last: list[Data]) -> Data:
    more = max(0, len(steps) - _MOST_COUNTERPARTS)
    return {"reference": steps[:_MOST_COUNTERPARTS] + last, "more_reference": more, "differences": [], "extra": False}
