"""What the formats share: a run's planned trials, the audits behind its results, and text that is safe to show."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from evalenv_audit.report import AuditReport
from evalenv_common.fields import Entity
from evalenv_common.text import printable
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.stats.agreement import audit_verdict
from mcp_evalenv.results.stored_runs import RunAudits
from mcp_evalenv.results.text.run import TITLES, kind_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView

# Line breaks, tabs, and the joiners that emoji and Persian need.
_KEPT = "\n\t\u200c\u200d"


class Audited(NamedTuple):
    """One result's audit report, with what is needed to show it."""

    report: AuditReport | None
    entities: Mapping[str, Entity] = {}
    task: str = ""
    note: str = ""
    """Why there is no report, or why it is not to be taken for the run's."""


Audits = Callable[[Result], Audited]


def stored_audits(home: Path, run: Run) -> Audits:
    manager = AttemptManager(home)
    audits = RunAudits(manager.home, run)

    def audit(result: Result) -> Audited:
        if result.id is None:
            return Audited(None, note="No attempt was made.")
        try:
            with manager.open(result.id) as attempt:
                report = audits.of(attempt, result.experiment)
        except Exception:
            # One damaged attempt must not cost the whole report. The error may name paths, and a report is shared.
            return Audited(None, note="Its attempt cannot be read from the home. `mcp-evalenv audit` says why.")
        note = report.regraded.note if report.regraded else ""
        if report.verdict != audit_verdict(result):
            note = f"Audited again for this report it {report.verdict}, which is not what the run recorded."
        return Audited(report, AttemptView(attempt).entities, attempt.task, note)

    return audit


class TrialOutline(NamedTuple):
    """One trial's result, with its experiment, case and number."""

    experiment: str
    case: str
    number: int
    result: Result | None


def planned_trials(run: Run) -> Iterator[TrialOutline]:
    """Also those without a result: leaving them out would make a run that was cut short look clean."""
    results = {(result.experiment, result.case, result.trial): result for result in run.results}
    for experiment in run.experiments:
        for case in experiment.cases:
            for number in range(1, run.runs + 1):
                yield TrialOutline(experiment.id, case, number, results.get((experiment.id, case, number)))


def gone_wrong(results: Iterable[Result]) -> list[Result]:
    """In the order in which to spend scarce room: each case has one of each kind before any has a second."""
    seen: Counter[tuple[str, str, str]] = Counter()
    ranked: list[tuple[int, int, int, Result]] = []
    for result in results:
        if (kind := kind_of(result)) in TITLES:
            seen[place := (kind, result.experiment, result.case)] += 1
            ranked.append((seen[place], list(TITLES).index(kind), len(ranked), result))
    return [result for *_, result in sorted(ranked)]


def legible(text: str, longest: int) -> str:
    """Bounded, with all that is invisible or that XML forbids spelled out. Keeps its lines."""
    text = text[: longest + 1]
    if not text.isprintable():
        text = "".join(c if c in _KEPT or unicodedata.category(c) == "Zs" else printable(c) for c in text)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def on_one_line(text: str, longest: int) -> str:
    return legible(" ".join(text.split()), longest)


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
