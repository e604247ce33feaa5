"""Audits stored attempts by an edited spec's rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from evalenv_audit.evidence import CallRecord
from evalenv_audit.report import AuditReport
from evalenv_audit.rules import Rules
from evalenv_audit.verdict import audit
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, logged_evidence, play_reference
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.regrading import fitted_rules
from mcp_evalenv.version import PRODUCER

_Reference = Callable[[], Sequence[CallRecord]]


class Regrader:
    """Audits by an edited spec's rules and references. The data and the tools stay those that each attempt pinned."""

    def __init__(self, edited: Compiled) -> None:
        self.edited = edited
        self._fitted: dict[tuple[str, str], tuple[Rules, _Reference | None]] = {}

    def audit(self, attempt: Attempt, *, strict: bool = False) -> AuditReport:
        with log_writer_of(attempt).lock:
            evidence = self.evidence(attempt)
            report = audit(evidence.rules, evidence, producer=PRODUCER, strict=strict)
            evidence.log.drop_decoded_cache()
        return report

    def evidence(self, attempt: Attempt) -> LogEvidence:
        log_writer = log_writer_of(attempt)
        if (key := (log_writer.loaded_env.compiled.id, attempt.case)) not in self._fitted:
            self._fitted[key] = self._fit(log_writer.loaded_env, attempt.case)
        with log_writer.lock:
            log_writer.current()
            return replace(logged_evidence(log_writer, *self._fitted[key]), compiled=self.edited)

    def _fit(self, pinned: LoadedEnvironment, case: str) -> tuple[Rules, _Reference | None]:
        """No reference if it is the attempt's own, which the home may have kept from a backend that is gone."""
        rules = fitted_rules(self.edited.rules(case), pinned.compiled.rules(case))
        script = self.edited.case(case).reference
        is_own = script == pinned.compiled.case(case).reference
        return rules, None if is_own else cache(partial(play_reference, pinned, case, script))
