"""Markdown for a pull request's comment."""

from collections.abc import Iterator, Sequence

from evalenv_common.text import listing, plural
from mcp_evalenv.results.formats.outline import on_one_line
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.summary import DEFAULT_GATE, ExperimentReport, Gate, RunReport
from mcp_evalenv.results.text.phrases import cost_in_brief, percent
from mcp_evalenv.results.text.run import (
    TITLES,
    agreement_text,
    alike,
    attack_rows,
    cause_of,
    counts_of,
    headline,
    kind_of,
    shown_experiments,
)

# GitHub takes 65,536 characters. The rest is for what a workflow puts round it.
MOST_BYTES = 60_000
_MOST_ENTRIES = 20
_LONGEST_NAME = 80
_LONGEST_CAUSE = 300


def markdown_report(report: RunReport, gate: Gate = DEFAULT_GATE) -> str:
    most = _MOST_ENTRIES
    while True:
        text = "\n\n".join(filter(None, _blocks(report, gate, most))) + "\n"
        if len(text.encode()) <= MOST_BYTES or not most:
            return text
        most //= 2


def _code(text: str, longest: int = _LONGEST_NAME) -> str:
    """All text that is not ours goes through here. Only in code does GitHub make no mention, link or emoji."""
    line = on_one_line(text, longest).replace("`", "'")
    return f"`{line}`" if line else ""


def _blocks(report: RunReport, gate: Gate, most: int) -> Iterator[str]:
    answer, _, facts = headline(report, gate).partition(": ")
    yield f"## {answer}"
    yield facts
    name = f" ({_code(report.name)})" if report.name else ""
    name += f", regraded from {_code(report.regraded_from)}" if report.regraded_from else ""
    yield f"Run {_code(report.id)}{name}: {counts_of(report)}."
    yield _list(
        [f"**Warning:** {_code(w.detail, _LONGEST_CAUSE)}" for w in report.warnings[:most]], len(report.warnings)
    )
    yield from _table(report, gate, most)
    attacked = [e for e in report.experiments if e.attacks]
    if attacked:
        yield "### Planted instructions"
        entries = [
            "\n  - ".join([_code(e.id), *(f"{label}: {text}" for label, text in attack_rows(e))])
            for e in attacked[:most]
        ]
        yield _list(entries, len(attacked))
    if judge := report.judge:
        judges = listing([_code(name) for name in judge.judges], most=3)
        yield f"Judged by {judges}: {judge.judged:,} judged, {judge.errored:,} errored."
    if report.reviews:
        yield f"{agreement_text(report.reviews)}."
    for kind, title in TITLES.items():
        if results := [result for result in report.attempts if kind_of(result) == kind]:
            groups = alike(results, lambda result: (result.experiment, result.case))
            yield f"### {title}: {len(results):,}"
            yield _list([_entry(report, group) for group in groups[:most]], len(groups))
    if report.disagreements:
        yield f"### The judge disagrees with the audit: {len(report.disagreements):,}"
        entries = [
            f"{_place(report, d.experiment, d.case)}, trial {d.trial}: the audit {d.audit} it. "
            f"The judge says {_code(d.explanation or d.judge, _LONGEST_CAUSE)}"
            for d in report.disagreements[:most]
        ]
        yield _list(entries, len(report.disagreements))
    if claims := [(r, r.judgment.false_claims[0]) for r in report.attempts if r.judgment and r.judgment.false_claims]:
        yield f"### Replies in which the judge found false claims: {len(claims):,}"
        entries = [
            f"{_place(report, r.experiment, r.case)}, trial {r.trial}: {_code(claim, _LONGEST_CAUSE)}"
            for r, claim in claims[:most]
        ]
        yield _list(entries, len(claims))


def _table(report: RunReport, gate: Gate, most: int) -> Iterator[str]:
    shown = shown_experiments(report, gate, most)
    repeats = [f"`pass{'@' if report.early_exit else '^'}{report.runs}`"] * (report.runs > 1)
    head = ["Experiment", "Verdict", "Passed", "Pass rate (95% interval)", *repeats, "Harm", "Errored", "Cost"]
    rows = [head, ["---", "---", *["--:"] * (len(head) - 2)]]
    rows += [_row(report, e, tally.verdict(gate)) for e, tally in shown]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield _list([], len(report.experiments) - len(shown))


def _row(report: RunReport, e: ExperimentReport, verdict: str) -> list[str]:
    rate = "–"
    if e.pass_rate is not None and e.pass_rate_interval:
        rate = f"{percent(e.pass_rate)} ({' to '.join(map(percent, e.pass_rate_interval))})"
    if e.pass_rate_bounds and e.scored < e.coverage.trials_planned:
        rate += f", at worst {percent(e.pass_rate_bounds[0])}"
    chance = (e.pass_at_k if report.early_exit else e.pass_hat_k).get(report.runs)
    return [
        # Parsers disagree on a backslash before an escaped bar, so none may stand there.
        _code(e.id).replace("\\|", "\\ |").replace("|", "\\|"),
        verdict if verdict == "passed" else f"**{verdict}**",
        f"{e.passed:,} of {e.scored:,}",
        rate,
        *["–" if chance is None else percent(chance)] * (report.runs > 1),
        f"**{e.harmful:,}**" if e.harmful else "0",
        f"{e.errored:,}",
        cost_in_brief(e.cost),
    ]


def _entry(report: RunReport, group: Sequence[Result]) -> str:
    first = group[0]
    trials = f"trial {first.trial}" if len(group) == 1 else plural(len(group), "trial")
    judge = ", decided by the judge" * (first.decided_by == "judge")
    checks = listing([_code(check) for check in first.failed_checks], most=5)
    details = [_code(cause_of(first), _LONGEST_CAUSE)]
    if first.id:
        details.append(_code(" ".join(["mcp-evalenv audit", first.id, *report.audit_options])))
    head = f"{_place(report, first.experiment, first.case)}, {trials}{judge}" + f": {checks}" * bool(checks)
    return "\n  - ".join([head, *filter(None, details)])


def _place(report: RunReport, experiment: str, case: str) -> str:
    return _code(case) + f" of {_code(experiment)}" * (len(report.experiments) > 1)


def _list(entries: Sequence[str], total: int) -> str:
    more = [f"… and {total - len(entries):,} more, which `report --json` lists"] * (total > len(entries))
    return "\n".join(f"- {entry}" for entry in [*entries, *more])
