"""The audits behind a run's results."""

from evalenv_audit.report import AuditReport
from mcp_evalenv.results.records import RunPlan
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.regrader import Regrader
from mcp_evalenv.store.home import Home


class RunAudits:
    """Audits attempts as one run graded them: a regraded run has other rules than its attempts pinned."""

    def __init__(self, home: Home, run: RunPlan) -> None:
        self._home, self._run = home, run
        self._regraders: dict[str, Regrader] = {}

    def regrader(self, experiment: str) -> Regrader | None:
        if self._run.regraded_from and experiment not in self._regraders:
            compiled = next(e.compiled for e in self._run.experiments if e.id == experiment)
            self._regraders[experiment] = Regrader(self._home.compile_cache.open(compiled))
        return self._regraders.get(experiment)

    def of(self, attempt: Attempt, experiment: str) -> AuditReport:
        regrader, strict = self.regrader(experiment), self._run.strict
        return regrader.audit(attempt, strict=strict) if regrader else attempt.audit(strict=strict)
