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
from mcp_evalenv.results.causes import cause_of, focus_of
from mcp_evalenv.results.records import Result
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
    order by iif(json_valid(runs.body), runs.body ->> 'regraded_from', null) is not null, created desc
    limit 20
"""

_MOST_KEPT = 16


class TrialLink(NamedTuple):
    """The run and the result to which an attempt belongs."""

    run: str
    result: Result


def trials_of(home: Home, attempt: str) -> list[TrialLink]:
    """Newest first, but regraded runs last, as the page shows the audit by the attempt's own rules."""
    trials = []
    for run, body in home.store.rows(_TRIALS, [attempt]):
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

    def __init__(self, manager: AttemptManager, attempt: Attempt) -> None:
        self.view = view = AttemptView(attempt)
        self.home, self.attempt, self.row = manager.home, attempt, view.row
        self.compiled = view.compiled
        self.case, self.entities = view.case, view.entities
        self.labels = json.loads(self.row.labels)
        self.run = self._run()
        evidence = replace(view.evidence(), play_reference=self._reference)
        strict = self.run is not None and read_plan(self.run).strict
        self.report = with_stored_verdict(audit(evidence.rules, evidence, producer=PRODUCER, strict=strict), self.home)
        self.moments = timed_entries(view)
        self.cause, self.focus = cause_of(self.report), focus_of(self.report)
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
            return self.view.evidence().reference()
        except EvalEnvError as error:
            # As when its handlers are an archive's. All else can still be shown.
            raise Undecidable(str(error)) from None

    def _run(self) -> RunRow | None:
        """The run that made it may have been pruned, while one that carried it stays."""
        run = next((trial.run for trial in trials_of(self.home, self.row.id)), self.labels.get("run"))
        try:
            row = self.home.runs.find(run) if isinstance(run, str) else None
        except NotFound:
            return None
        return row if row and row.id == run else None


def details_of(manager: AttemptManager, reference: str) -> AttemptDetails:
    attempt = manager.open(reference)
    view = AttemptView(attempt)
    with view.current():
        return _details(manager, attempt, sum(map(len, view.times.values())), view.compiled.handlers.trusted)


@lru_cache(_MOST_KEPT)
def _details(manager: AttemptManager, attempt: Attempt, _entries: int, _trusted: bool) -> AttemptDetails:
    return AttemptDetails(manager, attempt)
