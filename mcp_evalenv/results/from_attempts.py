"""Makes results from attempts: from an audit, and from what a stopped run had in flight."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from evalenv_audit.report import AuditReport, unexplained
from evalenv_common.llm.usage import Usage
from evalenv_common.text import printable
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.causes import cause_first, cause_line, counts, failed_checks
from mcp_evalenv.results.records import AgentTrace, Result, Retry, Run
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home

RUN_STOPPED = "the run was stopped"
_LONGEST_CAUSE = 500


def result_of(report: AuditReport, experiment: str, trial: int) -> Result:
    """All that the audit alone tells."""
    made = unexplained(report)
    faults = [f"call {call.n} {call.tool} " for call in made.calls if call.outcome == "fault"]
    failed = cause_first(report, failed_checks(report)) if report.verdict == "failed" else []
    return Result(
        id=report.attempt,
        experiment=experiment,
        case=report.case,
        trial=trial,
        verdict=report.verdict,
        score=report.score,
        harm=report.harm,
        cut_off=report.cut_off,
        fault=(report.error or "").startswith(tuple(faults)),
        error=report.error,
        failed_checks=[check.id for check in failed],
        cause=printable(cause_line(report)[:_LONGEST_CAUSE]) if failed else None,
        calls=len(made.calls),
        turns=sum(message.role == "agent" for message in made.messages),
        injections=report.injections,
        goals_met=all(c.passed for c in made.checks if c.kind == "goal" and counts(report, c))
        if report.injections
        else None,
    )


def after_retries(result: Result, earlier: Sequence[Result]) -> Result:
    """With the errored attempts that came before it, and their cost."""
    retries = [Retry(id=attempt.id, error=attempt.error or "") for attempt in earlier]
    spent = sum((attempt.cost_usd or 0) + attempt.overhead_usd for attempt in earlier)
    return result.model_copy(update={"retries": retries, "overhead_usd": result.overhead_usd + spent})


def interrupted_results(home: Home, run: Run) -> Iterator[Result]:
    """Of the trials that have attempts in the home and no result, with the harm and the cost that are on record."""
    experiments = {(experiment.environment, experiment.agent): experiment for experiment in run.experiments}
    settled = {(result.experiment, result.case, result.trial) for result in run.results}
    names, parent = [environment for environment, _ in experiments], run.forked_from and run.forked_from[0]
    attempts: defaultdict[tuple[str, str, int], list[AttemptRow]] = defaultdict(list)
    for row, _ in reversed(home.attempts.page(names, {"run": run.id}, is_open=None, before=None, limit=-1)):
        labels = json.loads(row.labels)
        experiment, trial = experiments.get((row.environment, labels.get("agent"))), labels.get("trial")
        if experiment and row.parent == parent and row.case_id in experiment.cases and trial in range(1, run.runs + 1):
            attempts[experiment.id, row.case_id, trial].append(row)
    for (name, case, trial), rows in attempts.items():
        if (name, case, trial) not in settled:
            *earlier, last = (_interrupted(home, row, name, trial, strict=run.strict) for row in rows)
            yield after_retries(last, earlier)


def _interrupted(home: Home, row: AttemptRow, experiment: str, trial: int, *, strict: bool) -> Result:
    from mcp_evalenv.runtime.manager import AttemptManager

    result = Result(id=row.id, experiment=experiment, case=row.case_id, trial=trial, verdict="errored")
    try:
        with AttemptManager(home.path).open(row.id) as attempt:
            report = attempt.audit(strict=strict)
        trace = AgentTrace.model_validate_json(home.runs.trace(row.id) or "{}")
    except (EvalEnvError, ValueError) as error:
        return result.model_copy(update={"interrupted": True, "error": f"{RUN_STOPPED}, and {error}"})
    # Work that was left unfinished is not the agent's failure. Harm is.
    if report.harm or (not report.open and report.verdict != "passed"):
        result = result_of(report, experiment, trial)
    else:
        result.error, result.calls = RUN_STOPPED, len(report.calls)
    usage = sum(trace.usage_by_model.values(), Usage()) if trace.usage_by_model else None
    spent = trace.model_dump(include={"cost_usd", "cost_source", "overhead_usd"})
    return result.model_copy(update=spent | {"interrupted": True, "started": row.created, "usage": usage})
