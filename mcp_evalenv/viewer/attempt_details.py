"""All that is known of one attempt, worked out once and kept until its log grows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_audit.report import Check, Finding
from evalenv_audit.verdict import audit
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.causes import first_cause, focus_of
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.run_audits import RunAudits
from mcp_evalenv.results.stored_runs import read_plan
from mcp_evalenv.results.timeline import position_of, timed_entries
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.regrading import with_stored_verdict
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import Question
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.runs import RunRow
from mcp_evalenv.version import PRODUCER

_TRIALS = """
    select runs.id, cast(results.body as blob) from results join runs on run = number
    where attempt = ?
    order by runs.id is not ?, iif(json_valid(runs.body), runs.body ->> 'regraded_from', null) is not null, created desc
    limit 20
"""

_MOST_KEPT = 16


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
