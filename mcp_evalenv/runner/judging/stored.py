"""Judges an attempt or a run that is already in the home."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from evalenv_audit.report import AuditReport
from evalenv_common.text import plural, show
from evalenv_judge.judgment import Judgment
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.judgments import Combined, combined_verdict
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.stats.agreement import audit_verdict, disagree
from mcp_evalenv.results.stored_runs import RunAudits, read_run, write_result
from mcp_evalenv.results.text.phrases import dollars
from mcp_evalenv.runner.budget import Budget, cost_in_all
from mcp_evalenv.runner.judging.in_run import RunJudging, Source, TrialToJudge
from mcp_evalenv.runner.judging.judges import debug_log, prepare_judges
from mcp_evalenv.runner.judging.spec import JudgeSpec
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.runs import RunRow


class JudgedAttempt(NamedTuple):
    """An attempt's audit and judgment, and their combined verdict."""

    audit: AuditReport
    judgment: Judgment
    combined: Combined
    cached: bool

    def document(self) -> dict[str, Any]:
        """`verdict` stays the judge's own."""
        return self.judgment.model_dump(mode="json") | {
            "attempt": self.audit.attempt,
            "environment": self.audit.environment,
            "case": self.audit.case,
            "audit_verdict": self.audit.verdict,
            **self.audit.model_dump(include={"regraded"}),
            "result": self.combined.verdict,
            "decided_by": self.combined.decided_by,
            "failed_gates": list(self.combined.failed_gates),
            "disagrees": disagree(self.audit.verdict, self.judgment.verdict),
            "cached": self.cached,
        }


def find_target(home: Home, reference: str, *, only_runs: bool) -> AttemptRow | RunRow:
    if only_runs:
        return home.runs.find(reference)
    if reference == "latest":
        return home.attempts.find(reference)
    sql = "select 1 from {} where id >= ?1 and id < ?1 || '~' limit 1"
    is_attempt, is_run = (home.store.existing_rows(sql.format(table), [reference]) for table in ("attempts", "runs"))
    if not (reference.isalnum() and (is_attempt or is_run)):
        mend = "`mcp-evalenv attempt list` and `mcp-evalenv runs` show what a home has, and --home chooses another."
        raise NotFound(f"there is no attempt or run {show(reference)} in {home.path}\n  {mend}")
    if is_attempt and is_run:
        raise NotFound(f"{reference} is the start of an attempt and of a run\n  Give more of the id.")
    return home.attempts.find(reference) if is_attempt else home.runs.find(reference)


async def judge_attempt(
    manager: AttemptManager, row: AttemptRow, spec: JudgeSpec, *, strict: bool, force: bool
) -> JudgedAttempt:
    with manager.attempt_at(row) as attempt:
        if not attempt.finished:
            mend = f"Finish it first: mcp-evalenv attempt finish {row.id} --reply TEXT"
            raise EvalEnvError(f"attempt {row.id} is still open, so its evidence may change\n  {mend}")
        case = AttemptView(attempt).case
        judges = await prepare_judges(spec, [case], manager.home, {})
        audit, judge_evidence = attempt.audit(strict=strict), judge_evidence_of(attempt, strict=strict)
    stored = None if force else judges.reuse(judge_evidence, case)
    with debug_log(manager.home):
        judgment = stored or await judges.judge_and_store(judge_evidence, case)
    return JudgedAttempt(audit, judgment, combined_verdict(manager.home, audit, case.rubric)[0], stored is not None)


async def judge_run(
    manager: AttemptManager,
    row: RunRow,
    spec: JudgeSpec,
    notice: Callable[[str], None],
    *,
    concurrency: int,
    budget_usd: float | None,
    force: bool,
) -> Counter[Source]:
    """Each result is updated as its judgment arrives."""
    home, run = manager.home, read_run(manager.home, row)
    if run.status == "running":
        raise EvalEnvError(f"run {run.id} is still running\n  Judge it once it has ended.")
    compiled = {experiment.id: home.compile_cache.open(experiment.compiled) for experiment in run.experiments}
    cases = {(e.id, name): compiled[e.id].case(name) for e in run.experiments for name in e.cases}
    judges = await prepare_judges(spec, cases.values(), home, run.prices)
    judging = RunJudging(run.id, run.strict, judges, manager, notice)
    audits = RunAudits(home, run)
    every = (TrialToJudge(r, cases[r.experiment, r.case], audits.regrader(r.experiment)) for r in run.results)
    trials = list(filter(judging.wants, every))
    budget, done = Budget(_left_of_budget(run) if budget_usd is None else budget_usd), 0

    def keep(result: Result, source: Source) -> None:
        nonlocal done
        write_result(home, row.number, result)
        done += 1
        if source == "paid" and (said := result.judgment):
            verdicts = f"audit {audit_verdict(result)}, judge {said.verdict or said.status}"
            place = f"{result.experiment} {result.case} #{result.trial}"
            notice(f"[{done}/{len(trials)}] {result.verdict:<7}  {place}  {result.id}  {verdicts}")

    notice(f"Judging {len(trials):,} of {plural(len(run.results), 'trial')} of run {run.id}.")
    with debug_log(home):
        sources = await judging.judge_all(trials, concurrency, budget, keep, force=force)
    cost = f" for {dollars(budget.spent)}" if budget.spent else ""
    notice(f"Made {plural(sources['paid'], 'judgment')}{cost}, and reused {sources['cached']:,}.")
    if left := sources["unaffordable"]:
        notice(f"The budget does not cover {plural(left, 'more judgment')}. --budget-usd gives the judge a new one.")
    return sources


def _left_of_budget(run: Run) -> float | None:
    spent = sum(cost_in_all(result) for result in run.results if not result.carried_from)
    return None if run.budget_usd is None else max(run.budget_usd - spent, 0)
