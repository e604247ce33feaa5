"""The audits behind a run's results, for the formats that show more than a cause."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from evalenv_audit.report import AuditReport
from evalenv_common.fields import Entity
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stats.figures import audit_verdict
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView


class Audited(NamedTuple):
    """One result's audit report, with what is needed to show it."""

    report: AuditReport | None
    entities: Mapping[str, Entity] = {}
    task: str = ""
    note: str = ""
    """Why there is no report, or why it is not to be taken for the run's."""


Audits = Callable[[Result], Audited]


def stored_audits(manager: AttemptManager, *, strict: bool) -> Audits:
    def audit(result: Result) -> Audited:
        if result.id is None:
            return Audited(None, note="No attempt was made.")
        try:
            with manager.open(result.id) as attempt:
                report = attempt.audit(strict=strict)
        except Exception:
            # One damaged attempt must not cost the whole report. The error may name paths, and a report is shared.
            return Audited(None, note="Its attempt cannot be read from the home. `mcp-evalenv audit` says why.")
        note = report.regraded.note if report.regraded else ""
        if report.verdict != audit_verdict(result):
            note = f"Audited again for this report it {report.verdict}, which is not what the run recorded."
        return Audited(report, AttemptView(attempt).entities, attempt.task, note)

    return audit
