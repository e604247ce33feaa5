"""How a judge did on solutions that the audit labelled."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from evalenv_audit.report import Verdict
from evalenv_common.text import listing, plural
from mcp_evalenv.results.records import StoredModel
from mcp_evalenv.results.stats.estimates import Interval
from mcp_evalenv.results.stats.figures import rate_of
from mcp_evalenv.results.text.phrases import bounded, known_cost, one_line, percent, span, tallied

_MOST_ENTRIES = 10


class JudgedSolution(StoredModel):
    """One solution, with the audit's verdict and the judge's."""

    case: str
    kind: str
    description: str
    audit: Verdict
    judge: Verdict
    explanation: str


class Share(StoredModel):
    """A count out of a total, with its rate and confidence interval."""

    count: int
    of: int
    rate: float | None
    interval: Interval | None


class JudgeCheck(StoredModel):
    """The document that `judge-check` gives: how often a judge agreed with the audit."""

    format: Literal["mcp-evalenv.judge-check"] = "mcp-evalenv.judge-check"
    version: Literal[1] = 1
    environment: str
    judges: list[str]
    seed: int
    planned: int
    errored: int
    agreement: Share
    missed: Share
    false_alarms: Share
    cost_usd: float | None
    cost_unknown: int
    solutions: list[JudgedSolution]


def measure(findings: Sequence[JudgedSolution], labels: Collection[str], *, agreeing: bool) -> Share:
    """Of the judged solutions with these labels. Those of one case are alike, and so form a cluster."""
    by_case = defaultdict(list)
    for finding in findings:
        if finding.audit in labels and finding.judge != "errored":
            by_case[finding.case].append((finding.judge == finding.audit) == agreeing)
    counts = [(sum(hits), len(hits)) for hits in by_case.values()]
    rate, interval = rate_of(counts)
    return Share(count=sum(hits for hits, _ in counts), of=sum(of for _, of in counts), rate=rate, interval=interval)


def judge_check_text(check: JudgeCheck) -> str:
    judged = len(check.solutions) - check.errored
    rows = {
        "agreement": _share(check.agreement, "solution"),
        "missed": _share(check.missed, "wrong solution"),
        "false alarms": _share(check.false_alarms, "right solution"),
        "errored": f"{check.errored:,}" + ", which enter no rate" * bool(check.errored),
        "cost": known_cost(check.cost_usd, check.cost_unknown),
    }
    head = f"{listing(check.judges)} on {check.environment}: {judged:,} of {plural(check.planned, 'solution')} judged"
    lists = {
        "Wrong solutions that the judge passed": _entries(check, "failed", "passed"),
        "Right solutions that the judge failed": _entries(check, "passed", "failed"),
        "Judgments that errored": tallied(found.explanation for found in check.solutions if found.judge == "errored"),
    }
    sections = [
        [one_line(head), *(f"  {label:<14}{text}" for label, text in rows.items())],
        *([f"{title}:", *bounded(entries, _MOST_ENTRIES)] for title, entries in lists.items() if entries),
        ["The labels are the audit's, and the solutions are scripts. A real agent's attempts may be harder."],
    ]
    return "\n\n".join(map("\n".join, sections))


def _share(share: Share, noun: str) -> str:
    if share.rate is None or share.interval is None:
        return "not measured"
    return f"{percent(share.rate)}, {share.count:,} of {plural(share.of, noun)} ({span(share.interval)})"


def _entries(check: JudgeCheck, audit: Verdict, judge: Verdict) -> list[str]:
    found = (finding for finding in check.solutions if (finding.audit, finding.judge) == (audit, judge))
    return [f"  {one_line(f'{f.case}: {f.description}')}\n    {one_line(f.explanation)}" for f in found]
