"""The judge's part of a run's report, for a terminal."""

from collections import Counter
from collections.abc import Iterator

from evalenv_common.text import listing, plural
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stats.judge_figures import Disagreement, JudgeFigures
from mcp_evalenv.results.summary import RunReport
from mcp_evalenv.results.text.phrases import Command, bounded, dollars, one_line

_MOST_ENTRIES = 10
_MOST_CLAIMS = 3
_LONGEST_NAME = 100


def judge_cost(usd: float | None, unknown: int) -> str:
    return "unknown" if usd is None else "at least " * bool(unknown) + dollars(usd)


def judge_rows(judge: JudgeFigures) -> Iterator[tuple[str, str]]:
    counts = [f"{judge.judged:,} judged", plural(judge.disagreed, "disagreement")]
    counts += [f"{judge.failed_by_gate:,} failed by a rubric gate or a false claim"] * bool(judge.failed_by_gate)
    counts += [f"{judge.errored:,} errored"] * bool(judge.errored)
    yield "judge", f"{listing([one_line(name, _LONGEST_NAME) for name in judge.judges], most=3)}: {', '.join(counts)}"
    yield "judge cost", judge_cost(judge.cost_usd, judge.cost_unknown)


def judge_sections(report: RunReport, command: Command) -> Iterator[list[str]]:
    def entry(trial: Result | Disagreement, finding: str, *details: str) -> str:
        where = f"{one_line(trial.experiment, _LONGEST_NAME)}: " * (len(report.experiments) > 1)
        head = f"  {where}{one_line(trial.case, _LONGEST_NAME)} (trial {trial.trial}): {finding}"
        audit = command("audit", trial.id or "", *["--strict"] * report.strict)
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
    errors = Counter(said.error or "" for _, said in judged if said.status == "errored")
    causes = [f"  {plural(count, 'time')}: {one_line(cause)}" for cause, count in errors.most_common()]
    for title, count, entries in (
        (
            "The judge disagrees with the audit, which may mean that the case is wrong",
            len(disagreements),
            disagreements,
        ),
        ("Replies in which the judge found false claims", len(claims), claims),
        ("Judgments that errored", errors.total(), causes),
    ):
        yield [f"{title}: {count:,}", *bounded(entries, _MOST_ENTRIES)] if entries else []
