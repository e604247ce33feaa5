"""What judges found, for a terminal: over a run, and of one attempt."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from evalenv_audit.report import AuditReport
from evalenv_common.text import listing, plural, printable
from evalenv_judge.judgment import Judgment
from mcp_evalenv.results.judgments import Combined, bearing_on, brief_of, combine, gates_of
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stats.agreement import Disagreement, JudgeFigures, disagree
from mcp_evalenv.results.summary import RunReport
from mcp_evalenv.results.text.phrases import Command, bounded, known_cost, one_line, tallied, titled
from mcp_evalenv.spec.models import Question

_MOST_OF_ONE_JUDGMENT = 20
_LONGEST_EXPLANATION = 4000
_WIDTH = 100
_MARKS = {True: "✓", False: "✗", None: "-"}

_MOST_ENTRIES = 10
_MOST_CLAIMS = 3
_LONGEST_NAME = 100


def judgment_text(audit: AuditReport, judgment: Judgment, combined: Combined, *, cached: bool) -> str:
    head = f"{combined.verdict.upper()}  {audit.environment} / {audit.case}   attempt {audit.attempt}"
    cost = known_cost(judgment.cost_usd, 0)
    facts = [
        f"  audit   {audit.verdict}",
        f"  judge   {judgment.verdict or judgment.status} ({one_line(judgment.judge)})",
        f"  cost    {cost}" + ", paid earlier: nothing has changed, and --force judges again" * cached,
    ]
    rubric = [
        f"  {_MARKS[answer.passed]} {one_line(answer.id)} {answer.score:g}"
        + ("" if answer.threshold is None else f" (passes from {answer.threshold:g})")
        + f": {one_line(answer.question)}\n      {one_line(answer.reason)}".rstrip()
        for answer in judgment.rubric
    ]
    claims = [
        f"  message {claim.message}: {one_line(claim.claim)}"
        + " (not in that message)" * (claim.quoted is False)
        + f"\n      {one_line(claim.reason)}".rstrip()
        for claim in judgment.false_claims
    ]
    cited = [f"  {c.kind} {one_line(str(c.id))}: {one_line(c.note)}".rstrip(": ") for c in judgment.citations]
    lists = {"Rubric": rubric, "False claims": claims, "Citations": cited}
    explanation = one_line(judgment.explanation or judgment.error or "", _LONGEST_EXPLANATION)
    sections = [
        [printable(head), *facts],
        list(_remarks(audit, judgment, combined)),
        wrap(explanation, _WIDTH, initial_indent="  ", subsequent_indent="  "),
        *([f"{title}:", *bounded(entries, _MOST_OF_ONE_JUDGMENT)] for title, entries in lists.items() if entries),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _remarks(audit: AuditReport, judgment: Judgment, combined: Combined) -> Iterator[str]:
    if audit.regraded:
        yield from wrap(printable(audit.regraded.note), _WIDTH)
    if combined.failed_checks:
        yield f"The audit passed, but {one_line(combined.reason or '')}"
    elif combined.reason:
        yield "The audit passed, but a rubric gate has no judgment."
    if disagree(audit.verdict, judgment.verdict) and not combined.failed_checks:
        yield "The judge disagrees with the audit, which may mean that the case is wrong. That alone changes nothing."


def beside_the_audit(
    audit: AuditReport, rubric: Sequence[Question], judgment: Judgment | None, command: Command
) -> list[str]:
    """What the audit's reader should know of the latest judgment, or of the lack of one."""
    lines, brief = [], brief_of(judgment) if judgment else None
    if brief:
        outcome = f"{brief.verdict}. {brief.explanation}" if brief.status == "judged" else f"errored: {brief.error}"
        claims = f" (it found {plural(len(brief.false_claims), 'false claim')})" * bool(brief.false_claims)
        lines.append(one_line(f"Judgment by {brief.judge}{claims}: {outcome}"))
    combined = combine(audit.verdict, rubric, bearing_on(brief, rubric))
    failed = [one_line(answer.id) for answer in (judgment.rubric if judgment else ()) if answer.passed is False]
    if combined.failed_gates:
        lines.append(one_line(f"With its rubric this attempt fails: {combined.reason}"))
    elif combined.has_false_claim:
        lines.append(one_line(f"With this judgment the attempt fails: {combined.reason}"))
    elif failed and audit.verdict == "passed":
        lines.append(f"It was judged by another version of the rubric, and fails by that: {listing(failed)}")
    elif combined.reason:
        gates = listing([one_line(name) for name in gates_of(rubric)])
        lines.append(f"A rubric gate is still open ({gates}). To judge it{' once it is finished' * audit.open}:")
        lines.append(f"  {command('judge', audit.attempt, '--model', 'PROVIDER:NAME')}")
    return lines


def judge_rows(judge: JudgeFigures) -> Iterator[tuple[str, str]]:
    counts = [f"{judge.judged:,} judged", plural(judge.disagreed, "disagreement")]
    counts += [f"{judge.failed_by_gate:,} failed by a rubric gate or a false claim"] * bool(judge.failed_by_gate)
    counts += [f"{judge.errored:,} errored"] * bool(judge.errored)
    yield "judge", f"{listing([one_line(name, _LONGEST_NAME) for name in judge.judges], most=3)}: {', '.join(counts)}"
    yield "judge cost", known_cost(judge.cost_usd, judge.cost_unknown)


def judge_sections(report: RunReport, command: Command) -> Iterator[list[str]]:
    def entry(trial: Result | Disagreement, finding: str, *details: str) -> str:
        where = f"{one_line(trial.experiment, _LONGEST_NAME)}: " * (len(report.experiments) > 1)
        head = f"  {where}{one_line(trial.case, _LONGEST_NAME)} (trial {trial.trial}): {finding}"
        audit = command("audit", trial.id or "", *report.audit_options)
        return "\n    ".join([head, *map(one_line, filter(None, details)), audit])

    judged = [(result, result.judgment) for result in report.attempts if result.judgment]
    disagreements = [
        entry(found, f"the audit {found.audit} it, and the judge {one_line(found.judge)} it", found.explanation)
        for found in report.disagreements
    ]
    claims = [
        entry(result, plural(len(said.false_claims), "false claim"), *said.false_claims[:_MOST_CLAIMS])
        for result, said in judged
        if said.false_claims
    ]
    errors = [said.error or "" for _, said in judged if said.status == "errored"]
    disagrees = "The judge disagrees with the audit, which may mean that the case is wrong"
    yield titled(disagrees, disagreements, _MOST_ENTRIES)
    yield titled("Replies in which the judge found false claims", claims, _MOST_ENTRIES)
    yield titled("Judgments that errored", tallied(errors), _MOST_ENTRIES, len(errors))
