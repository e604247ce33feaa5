"""All that is known of one attempt, worked out once and kept until its log grows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_audit.report import Check, Finding
from evalenv_audit.values import freeze
from evalenv_audit.verdict import audit
from mcp_evalenv.engine.guard import ENGINE_LOCK
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.causes import failed_checks
from mcp_evalenv.results.stored_runs import read_plan
from mcp_evalenv.runtime.attempt import Attempt, evidence_of, journal_of
from mcp_evalenv.runtime.harness import Harness
from mcp_evalenv.store.runs import RunRow
from mcp_evalenv.version import PRODUCER
from mcp_evalenv.viewer.attempt_timeline import moments_of
from mcp_evalenv.viewer.attempt_trials import trials_of

_MOST_KEPT = 16


class Cause(NamedTuple):
    check: Check
    finding: Finding | None


class Story:
    def __init__(self, harness: Harness, attempt: Attempt) -> None:
        journal = journal_of(attempt)
        self.home, self.attempt, self.row = harness.home, attempt, journal.row
        self.compiled = journal.stage.compiled
        self.case = self.compiled.case(attempt.case)
        self.entities = self.compiled.manifest.entities
        self.labels = json.loads(self.row.labels)
        self.run = self._run()
        evidence = replace(evidence_of(attempt), play_reference=self._reference)
        strict = self.run is not None and read_plan(self.run).strict
        self.report = audit(evidence.rules, evidence, producer=PRODUCER, strict=strict)
        self.moments = moments_of(journal.log.entries)
        self.ending = journal.log.ending
        self.positions = {(moment.kind, moment.n): position for position, moment in enumerate(self.moments)}

    @cached_property
    def findings(self) -> dict[tuple[str, int], list[tuple[Check, Finding]]]:
        """By the call or the message that they are about."""
        found = defaultdict(list)
        for check in self.report.checks:
            for finding in check.findings:
                if place := place_of(finding):
                    found[place].append((check, finding))
        return dict(found)

    @cached_property
    def cause(self) -> Cause | None:
        """The first harm, or else the first goal that is not met."""
        if self.report.verdict != "failed":
            return None
        failed = failed_checks(self.report)
        harms = [Cause(c, f) for c in failed if c.kind != "goal" for f in c.findings or (None,)]
        goals = [
            Cause(c, f)
            for c in failed
            if c.kind == "goal"
            for f in [f for f in c.findings if f.status != "met"] or (None,)
        ]
        if not harms:
            return next(iter(goals), None)
        first = min(harms, key=self._when)
        if first.check.kind != "closed_world" or first.finding is None:
            return first
        # A change that is a goal's near miss is better explained by that goal.
        row = (first.finding.entity, freeze(first.finding.key))
        near = (g for g in goals if (f := g.finding) and f.status == "differs" and (f.entity, freeze(f.key)) == row)
        return next((goal for goal in near if self._when(goal)[0] == self._when(first)[0]), first)

    @cached_property
    def focus(self) -> tuple[str, int] | None:
        """The call or message on which the page opens."""
        if self.cause:
            return place_of(self.cause.finding)
        faults = (("call", call.n) for call in self.report.calls if call.outcome == "fault")
        return next(faults, None) if self.report.verdict == "errored" else None

    def played_reference(self) -> tuple[Sequence[CallRecord], str | None]:
        """Its calls, or why they cannot be had."""
        try:
            with ENGINE_LOCK:
                return self._reference(), None
        except Undecidable as error:
            return (), str(error)

    def _reference(self) -> Sequence[CallRecord]:
        try:
            return evidence_of(self.attempt).reference()
        except EvalEnvError as error:
            # As when its handlers are an archive's. All else can still be shown.
            raise Undecidable(str(error)) from None

    def _when(self, cause: Cause) -> tuple[int, bool]:
        place = place_of(cause.finding)
        return self.positions.get(place or ("", 0), len(self.moments)), cause.check.kind != "forbid"

    def _run(self) -> RunRow | None:
        """The run that made it may have been pruned, while one that carried it stays."""
        run = next((trial.run for trial in trials_of(self.home, self.row.id)), self.labels.get("run"))
        try:
            row = self.home.runs.find(run) if isinstance(run, str) else None
        except NotFound:
            return None
        return row if row and row.id == run else None


def place_of(finding: Finding | None) -> tuple[str, int] | None:
    if finding is None:
        return None
    if finding.message:
        return "message", finding.message
    return ("call", finding.call) if finding.call else None


def story_of(harness: Harness, reference: str) -> Story:
    attempt = harness.open(reference)
    with ENGINE_LOCK:
        journal = journal_of(attempt)
        return _story(harness, attempt, len(journal.current().entries), journal.stage.compiled.handlers.trusted)


@lru_cache(_MOST_KEPT)
def _story(harness: Harness, attempt: Attempt, _entries: int, _trusted: bool) -> Story:
    return Story(harness, attempt)
