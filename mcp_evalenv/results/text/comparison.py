"""A comparison for a terminal. Its length does not grow with the runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from evalenv_common.text import listing, plural
from mcp_evalenv.results.comparison import CaseChange, CaseSide, Comparison, PairComparison, RateChange
from mcp_evalenv.results.text.phrases import Command, bounded, one_line, percent

_MOST_PAIRS = 12
_MOST_CASES = 10
_ANSWERS = {
    "regressed": "WORSE: there is a regression beyond noise.",
    "undecided": "UNDECIDED: the trials without a verdict could hide a regression.",
    "improved": "BETTER: there is an improvement beyond noise, and no such regression.",
    "within_noise": "NO CLEAR CHANGE: the difference is within noise.",
}


def comparison_text(comparison: Comparison, command: Command) -> str:
    pairs = sorted(comparison.experiments, key=lambda pair: (not _new_harms(pair), pair.verdict != comparison.verdict))
    head = _ANSWERS[comparison.verdict]
    if new_harms := sum(map(_new_harms, pairs)):
        head += f" NEW HARM in {plural(new_harms, 'case')}."
    notes = [f"warning: {one_line(warning.detail)}" for warning in comparison.warnings]
    notes += [f"Left out: {one_line(u.experiment)}, which only run {u.run} has" for u in comparison.unpaired]
    if comparison.first_trials_only:
        notes.insert(0, "Of a run with early exit, only each case's first scored trial is counted.")
    runs = f"Run {comparison.before}" + f" → run {comparison.after}" * (comparison.before != comparison.after)

    def audit(attempt: str) -> str:
        options = ["--run", comparison.after] if comparison.regraded else ["--strict"] * comparison.strict
        return command("audit", attempt, *options)

    blocks = ["\n".join(_pair(pair, audit)) for pair in pairs[:_MOST_PAIRS]]
    return "\n\n".join(
        ["\n".join([head, runs, *bounded(notes, _MOST_CASES)]), *bounded(blocks, _MOST_PAIRS, len(pairs))]
    )


def _new_harms(pair: PairComparison) -> int:
    return sum(change.new_harm for change in pair.regressions)


def _pair(pair: PairComparison, audit: Command) -> Iterator[str]:
    names = " → ".join(map(one_line, dict.fromkeys([pair.before, pair.after])))
    yield f"{names}, on {plural(pair.cases, 'paired case')}"
    for label, rate in (("pass rate", pair.pass_rate), ("harm rate", pair.harm_rate)):
        if rate:
            yield f"  {label}  {_rate(rate)}"
    if pair.without_verdict:
        hides = ", which could hide a regression" * (pair.verdict == "undecided")
        yield f"  {plural(pair.without_verdict, 'trial')} without a verdict{hides}"
    yield from _by_reason("left out", ((out.reason, out.case) for out in pair.left_out))
    yield from _by_reason("changed between the runs", ((listing(c.parts), c.case) for c in pair.changed))
    yield from _changes("Regressions", pair.regressions, audit)
    yield from _changes("Improvements", pair.improvements, None)


def _rate(rate: RateChange) -> str:
    p_value = "p < 0.001" if rate.p_value < 0.001 else f"p = {rate.p_value:.3f}"
    meaning = {"regressed": "worse beyond noise", "improved": "better beyond noise", "within_noise": "within noise"}
    points = f"{rate.difference * 100:+.1f} points"
    return f"{percent(rate.before)} → {percent(rate.after)} ({points}), {meaning[rate.verdict]} ({p_value})"


def _by_reason(label: str, cases: Iterable[tuple[str, str]]) -> list[str]:
    groups = defaultdict(list)
    for reason, case in cases:
        groups[reason].append(case)
    lines = [
        f"  {plural(len(alike), 'case')} {label} ({one_line(reason)}): {one_line(listing(alike))}"
        for reason, alike in groups.items()
    ]
    return bounded(lines, _MOST_CASES)


def _changes(title: str, changes: Sequence[CaseChange], audit: Command | None) -> list[str]:
    entries = []
    for change in changes[:_MOST_CASES]:
        marks = {"NEW HARM": change.new_harm, "beyond noise": change.beyond_noise, "changed": bool(change.changed)}
        marked = "".join(f"  [{mark}]" for mark, holds in marks.items() if holds)
        lines = [f"    {one_line(change.case)}: {_side(change.before)} → {_side(change.after)}{marked}"]
        if audit and change.cause:
            lines.append(f"      {one_line(change.cause)}")
        if audit and change.attempt:
            lines.append(f"      {audit(change.attempt)}")
        entries.append("\n".join(lines))
    return [f"  {title}: {len(changes):,}", *bounded(entries, _MOST_CASES, len(changes))] if changes else []


def _side(side: CaseSide) -> str:
    return f"{side.passed:,} of {side.scored:,} passed" + f", {side.harmful:,} did harm" * bool(side.harmful)
