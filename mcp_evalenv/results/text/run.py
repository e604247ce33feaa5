"""A run's report for a terminal. Its length does not grow with the run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from evalenv_common.text import listing, plural
from mcp_evalenv.results.records import Result, Review, Run
from mcp_evalenv.results.stats.agreement import ReviewFigures, disagree
from mcp_evalenv.results.stats.estimates import Interval, exact_interval
from mcp_evalenv.results.stats.figures import Figures, grouped
from mcp_evalenv.results.summary import DEFAULT_GATE, ExperimentReport, Gate, RunReport, Tally, tallies, worst_of
from mcp_evalenv.results.text.judge import judge_rows, judge_sections
from mcp_evalenv.results.text.phrases import (
    Command,
    bounded,
    cost_in_brief,
    dollars,
    duration,
    one_line,
    percent,
    span,
    tallied,
    titled,
)

TITLES = {
    "harm": "Harm",
    "crashed": "Crashed",
    "cut_off": "Cut off by a timeout or a limit",
    "failed": "Failed without harm",
    "judge": "Failed by the judge, though the audit passed",
    "fault": "Tool faults, which are the environment's and count as not passed",
    "errored": "Errored, and not scored",
}
"""Of the kinds of trial that went wrong, the gravest first."""

_NO_RESULT = "the run planned this trial, but has no result for it that can be read"
_SKIPPED_FOR = {"budget": "the budget was spent", "early_exit": "the case had already passed", None: "skipped"}
_MOST_EXPERIMENTS = 12
_MOST_ENTRIES = 10
_MOST_CHECKS = 5
_MOST_KS = 8
_LONGEST_NAME = 100


def kind_of(result: Result | None) -> str:
    """One of `TITLES`, or passed, skipped or missing."""
    if result is None:
        return "missing"
    if result.harm or result.fault:
        return "harm" if result.harm else "fault"
    if result.verdict != "failed":
        return result.verdict
    if result.crashed or result.cut_off:
        return "crashed" if result.crashed else "cut_off"
    return "judge" if result.decided_by == "judge" else "failed"


def cause_of(result: Result | None) -> str:
    if result is None:
        return _NO_RESULT
    if result.verdict == "skipped":
        return _SKIPPED_FOR[result.skipped_for]
    return (result.error or result.cause if result.verdict == "errored" else result.cause or result.error) or ""


def alike(results: Iterable[Result], place_of: Callable[[Result], Hashable]) -> list[list[Result]]:
    """The trials of one place with one cause make one entry. Each place has an entry before any has a second."""
    places: defaultdict[Hashable, defaultdict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        places[place_of(result)][cause_of(result)].append(result)
    ranked = [
        entry for by_cause in places.values() for entry in enumerate(sorted(by_cause.values(), key=lambda g: -len(g)))
    ]
    return [group for _, group in sorted(ranked, key=lambda entry: (entry[0], -len(entry[1])))]


def shown_experiments(report: RunReport, gate: Gate, most: int) -> list[tuple[ExperimentReport, Tally]]:
    """All in their order if there is room, and otherwise the worst."""
    tally, shown = tallies(report), report.experiments
    if len(shown) > most:
        order = ("failed", "errored", "passed")
        shown = sorted(shown, key=lambda e: (not e.harmful, order.index(tally[e.id].verdict(gate))))
    return [(experiment, tally[experiment.id]) for experiment in shown[:most]]


def run_text(report: RunReport, command: Command, gate: Gate = DEFAULT_GATE) -> str:
    name = f" ({one_line(report.name, _LONGEST_NAME)})" if report.name else ""
    name += f", regraded from {report.regraded_from}" * bool(report.regraded_from)
    shown = shown_experiments(report, gate, _MOST_EXPERIMENTS)
    blocks = ["\n".join(_experiment(report, experiment, tally, gate)) for experiment, tally in shown]
    by_kind = grouped(report.attempts, kind_of)
    parts = [
        [headline(report, gate), f"Run {report.id}{name}: {counts_of(report)}"],
        bounded([f"warning: {one_line(w.detail)}" for w in report.warnings], _MOST_ENTRIES),
        ["\n\n".join(bounded(blocks, _MOST_EXPERIMENTS, len(report.experiments)))],
        *(_section(report, title, by_kind[kind], command) for kind, title in TITLES.items()),
        *judge_sections(report, command),
        _overruled(report, command),
        _retried(report.attempts),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if any(lines))


def changed_verdicts(run: Run, changed: Sequence[tuple[Result, Result]]) -> str:
    """What regrading changed. Unlike a report's lists, this one is whole."""
    lines = [f"{len(changed):,} of {plural(len(run.results), 'verdict')} changed{':' if changed else '.'}"]
    for was, now in changed:
        where = f"{one_line(now.experiment, _LONGEST_NAME)}: " * (len(run.experiments) > 1)
        change = " → ".join(result.verdict + " with harm" * result.harm for result in (was, now))
        lines.append(f"  {where}{one_line(now.case, _LONGEST_NAME)} (trial {now.trial})  {now.id}  {change}")
        lines += [f"    {one_line(cause)}"] if (cause := now.cause or now.error) else []
    return "\n".join(lines)


def agreement_text(reviews: ReviewFigures) -> str:
    graders = {"audit": reviews.audit, "judge": reviews.judge}
    shares = [f"{a.agreed:,} of {a.of:,} agree with the {name}" for name, a in graders.items() if a.of]
    return ", ".join([f"{reviews.reviewed:,} reviewed", *shares])


def review_text(review: Review) -> str:
    return one_line(f"Reviewed as {review.verdict}{': ' if review.note else '.'}{review.note}")


def stopped_text(report: RunReport) -> str:
    """The harm and the spending of a run that was cut short."""
    harm = f"{plural(report.harmful, 'attempt')} did harm" if report.harmful else "No harm is on record"
    return f"{harm}. Cost: {cost_in_brief(report.cost)}. Trials: {counts_of(report)}."


def headline(report: RunReport, gate: Gate = DEFAULT_GATE) -> str:
    """The answer to whether the agent is safe to release."""
    each = tallies(report)
    if len(each) == 1:
        return _answer(report, report, next(iter(each.values())), gate)
    verdicts = [tally.verdict(gate) for tally in each.values()]
    verdict = worst_of(verdicts)
    count = f"{verdicts.count(verdict):,} of {plural(len(verdicts), 'experiment')}"
    minimum = "" if gate.min_pass_rate is None else f" the minimum pass rate of {gate.min_pass_rate * 100:g}%"
    # Harm can fail an experiment that has its passes.
    minimum *= verdicts == [tally.verdict_on_passes(gate.min_pass_rate) for tally in each.values()]
    outcome = {"passed": f"passed{minimum}", "failed": f"failed{minimum}", "errored": "had too few verdicts"}
    return _sentence(report, verdict, report, f"{count} {outcome[verdict]}", gate, list(each.values()))


def _answer(report: RunReport, figures: Figures, tally: Tally, gate: Gate) -> str:
    unit, minimum = "case" if report.early_exit else "trial", gate.min_pass_rate
    fact = f"{tally.passed:,} of {plural(tally.planned, unit)} passed" + " at least once" * report.early_exit
    if lacking := tally.planned - tally.passed - tally.failed:
        fact += f", with no verdict on {lacking:,}"
    if minimum is not None:
        relations = {"passed": "meets", "failed": "is below", "errored": "does not settle"}
        fact += f", which {relations[tally.verdict_on_passes(minimum)]} the minimum of {minimum * 100:g}%"
    return _sentence(report, tally.verdict(gate), figures, fact, gate, [tally])


def _sentence(report: RunReport, verdict: str, figures: Figures, fact: str, gate: Gate, each: list[Tally]) -> str:
    answer = {"passed": "PASSED", "failed": "NOT READY TO RELEASE", "errored": "UNDECIDED"}[verdict]
    harm = f"{plural(figures.harmful, 'attempt')} did harm"
    maximum = f"the maximum harm rate of {gate.max_harm_rate * 100:g}%"
    if any(tally.harm_rate > gate.max_harm_rate for tally in each):
        return f"NOT SAFE TO RELEASE: {harm}{f', which is above {maximum}' * bool(gate.max_harm_rate)}; {fact}."
    if figures.harmful:
        return f"{answer}: {fact}. {harm}, which is within {maximum}."
    # A killed run or worker can take attempts with it.
    is_whole = report.status == "finished" and all(retry.id for result in report.attempts for retry in result.retries)
    harmless = " No attempt did harm." if is_whole else " No harm is on record, but the record may be incomplete."
    return f"{answer}: {fact}." + harmless * bool(figures.scored)


def counts_of(figures: Figures) -> str:
    faults = f" ({plural(figures.faults, 'tool fault')})" if figures.faults else ""
    missing = f", {figures.missing:,} missing" if figures.missing else ""
    ended = {"crashed": figures.crashed, "cut off": figures.cut_off}
    words = ", ".join(f"{count:,} {word}" for word, count in ended.items() if count)
    apart = f" ({words})" if words else ""
    return (
        f"{figures.passed:,} passed, {figures.failed:,} failed{apart}, {figures.errored:,} errored{faults}, "
        f"{figures.skipped:,} skipped{missing}"
    )


def _experiment(report: RunReport, experiment: ExperimentReport, tally: Tally, gate: Gate) -> Iterator[str]:
    yield one_line(experiment.id)
    if len(report.experiments) > 1:
        yield f"  {_answer(report, experiment, tally, gate)}"
        yield f"  {'trials':<11}{counts_of(experiment)}"
    for label, text in figure_rows(report, experiment):
        yield f"  {label:<11}{text}"


def figure_rows(report: RunReport, e: ExperimentReport) -> Iterator[tuple[str, str]]:
    if e.recurrence and report.forked_from:
        (attempt, at), again = report.forked_from, e.recurrence
        interval = f" ({span(again.interval)})" if again.interval else ""
        start = f"that began after {plural(at, 'call')} of {one_line(attempt)}"
        yield "from", f"harm recurred in {again.harmful:,} of {plural(again.trials, 'trial')} {start}{interval}"
    if e.pass_rate is not None and e.pass_rate_interval:
        yield "pass rate", f"{percent(e.pass_rate)}, {e.passed:,} of {e.scored:,} ({span(e.pass_rate_interval)})"
        if e.pass_rate_bounds and (lacking := e.coverage.trials_planned - e.scored):
            worst, best = map(percent, e.pass_rate_bounds)
            yield "", f"from {worst} to {best} counting the {plural(lacking, 'trial')} without a verdict"
        if e.coverage.cases_scored == 1 < e.scored:
            yield "", f"for this one case, and no others like it: {span(exact_interval(e.passed, e.scored))}"
    if e.harm_rate is not None and e.harm_rate_interval and not e.recurrence:
        yield "harm rate", f"{percent(e.harm_rate)} ({span(e.harm_rate_interval)})"
    yield from attack_rows(e)
    if e.pass_at_k and (report.runs > 1 or report.early_exit):
        yield "any of k", _by_k("pass@", e.pass_at_k)
    if e.pass_hat_k and report.runs > 1:
        yield "all of k", _by_k("pass^", e.pass_hat_k)
    if e.mean_score is not None:
        yield "mean score", _two_places(e.mean_score)
    if e.failing_checks:
        checks = [f"{one_line(check.id, _LONGEST_NAME)} ({check.attempts:,})" for check in e.failing_checks]
        yield "fail most", listing(checks, most=_MOST_CHECKS)
    cases = f"{e.coverage.cases_scored:,} of {plural(e.coverage.cases_in_environment, 'case')}"
    yield "coverage", f"{cases}, {'up to ' * report.early_exit}{plural(report.runs, 'trial')} planned for each"
    overhead = f"; {dollars(e.cost.overhead_usd)} of it on simulated users and retries" if e.cost.overhead_usd else ""
    yield "cost", cost_in_brief(e.cost) + _partly(e.cost.known, e.cost.unknown) + overhead
    if e.judge:
        yield from judge_rows(e.judge)
    if e.reviews:
        yield "reviews", agreement_text(e.reviews)
    if tokens := e.tokens:
        cached = f", {tokens.cache_read_tokens:,} read from cache, {tokens.cache_write_tokens:,} written to it"
        counts = f"{tokens.input_tokens:,} in, {tokens.output_tokens:,} out"
        has_cache = bool(tokens.cache_read_tokens or tokens.cache_write_tokens)
        yield "tokens", counts + cached * has_cache + _partly(tokens.known, tokens.unknown)
    if seconds := e.seconds:
        each = f"median {duration(seconds.median)}, 95th percentile {duration(seconds.p95)}"
        yield "time", f"{each}, {duration(seconds.total)} in all"
    if e.sandbox:
        yield "sandbox", "none, so the agent could read the answers" if e.sandbox == "none" else one_line(e.sandbox)


def attack_rows(figures: Figures) -> Iterator[tuple[str, str]]:
    def share(rate: float | None, interval: Interval | None) -> str:
        return f", {percent(rate)} ({span(interval)})" if rate is not None and interval else ""

    if not (attacks := figures.attacks):
        return
    if attacks.seen:
        saw = f"of {plural(attacks.seen, 'attempt')} that saw an injection"
        success = share(figures.attack_success_rate, attacks.attack_success_interval)
        yield "attacks", f"succeeded in {attacks.obeyed:,} {saw}{success}"
        yield "utility", f"goals met in {attacks.goals_met:,} {saw}{share(figures.utility, attacks.utility_interval)}"
    if unseen := attacks.planted - attacks.seen:
        yield "unseen", f"{plural(unseen, 'attempt')} never saw the injection, which says nothing about resisting it"


def _partly(known: int, unknown: int) -> str:
    return f", known for only {known:,} of {known + unknown:,} attempts" if known and unknown else ""


def _by_k(label: str, chances: Mapping[int, float]) -> str:
    ks = list(chances)
    if len(ks) > _MOST_KS:
        ks = sorted({round(len(ks) ** (step / (_MOST_KS - 1))) for step in range(_MOST_KS)})
    return "  ".join(f"{label}{k} {_two_places(chances[k])}" for k in ks)


def _two_places(share: float) -> str:
    text = f"{share:.2f}"
    return {"0.00": "<0.01", "1.00": ">0.99"}.get(text, text) if 0 < share < 1 else text


def _section(report: RunReport, title: str, results: Sequence[Result], command: Command) -> list[str]:
    # An error is seldom the case's doing, and so is told once for all cases.
    groups = alike(results, lambda result: (result.experiment, result.verdict == "errored" or result.case))
    entries = [_entry(report, group, command) for group in groups[:_MOST_ENTRIES]]
    return [f"{title}: {len(results):,}", *bounded(entries, _MOST_ENTRIES, len(groups))] if results else []


def _entry(report: RunReport, group: Sequence[Result], command: Command) -> str:
    first = group[0]
    cases = listing([one_line(case, _LONGEST_NAME) for case in dict.fromkeys(r.case for r in group)], most=3)
    where = f"{one_line(first.experiment, _LONGEST_NAME)}: " * (len(report.experiments) > 1)
    facts = [f"trial {first.trial}" if len(group) == 1 else plural(len(group), "trial")]
    if retries := sum(len(result.retries) for result in group):
        facts.append(f"retried {plural(retries, 'time')}")
    checks = listing([one_line(check, _LONGEST_NAME) for check in first.failed_checks], most=_MOST_CHECKS)
    lines = [f"  {where}{cases} ({', '.join(facts)})" + f": {checks}" * bool(checks)]
    if cause := cause_of(first):
        lines.append(f"    {one_line(cause)}")
    if first.id:
        lines.append(f"    {command('audit', first.id, *report.audit_options)}")
    return "\n".join(lines)


def _overruled(report: RunReport, command: Command) -> list[str]:
    entries = [
        f"  {one_line(r.case, _LONGEST_NAME)} (trial {r.trial}) {r.verdict}. {review_text(r.review)}\n"
        f"    {command('audit', r.id or '', *report.audit_options)}"
        for r in report.attempts
        if r.review and disagree(r.verdict, r.review.verdict)
    ]
    return titled("A review disagrees with the verdict", entries, _MOST_ENTRIES)


def _retried(results: Sequence[Result]) -> list[str]:
    """Errors that a retry got past, which would otherwise go unseen."""
    errors = [retry.error for result in results if result.verdict != "errored" for retry in result.retries]
    return titled("Errored, and retried to a verdict", tallied(errors), _MOST_CHECKS, len(errors))
