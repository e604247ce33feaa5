"""The comparison of two runs or two agents: which experiments are paired, and how they differ case by case."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from math import fsum
from typing import Literal, NamedTuple

from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.records import Experiment, Result, Run, RunWarning, StoredModel
from mcp_evalenv.results.stats.estimates import Count, RateDifference, paired_test
from mcp_evalenv.results.stats.figures import count_of, did_harm, grouped, has_passed, is_scored, tidy
from mcp_evalenv.results.summary import unfinished_or_unreadable

Trend = Literal["regressed", "undecided", "improved", "within_noise"]
"""It is undecided if the trials without a verdict could hide a regression."""

_SIGNIFICANCE = 0.05


class Side(NamedTuple):
    """One side of a comparison: a run, and the experiments chosen from it."""

    run: Run
    experiments: list[Experiment]


def side_of(run: Run, agent: str | None = None) -> Side:
    """With `agent`, only that agent's experiments."""
    experiments = [experiment for experiment in run.experiments if agent in (None, experiment.agent)]
    if agent is not None and not experiments:
        raise NotFound(f"run {run.id} has no agent {show(agent)}\n  {suggestion(agent, agents_of(run), 'Its agents')}")
    return Side(run, experiments)


def agents_of(run: Run) -> list[str]:
    return list(dict.fromkeys(experiment.agent for experiment in run.experiments))


def pair_up(before: Side, after: Side) -> list[tuple[Experiment, Experiment]]:
    """By environment if each side has one agent, and otherwise by id."""
    if before.run.forked_from != after.run.forked_from:
        raise EvalEnvError(
            f"the trials of runs {before.run.id} and {after.run.id} did not start from the same point\n"
            "  A run made with --from compares only with one made from the same attempt and call."
        )
    one_agent_each = all(len({e.agent for e in side.experiments}) == 1 for side in (before, after))

    def key(experiment: Experiment) -> str:
        return experiment.environment if one_agent_each else experiment.id

    later = {key(experiment): experiment for experiment in after.experiments}
    pairs = [(experiment, later[key(experiment)]) for experiment in before.experiments if key(experiment) in later]
    if not pairs:
        had = [f"{side.run.id} has {listing([e.id for e in side.experiments])}" for side in (before, after)]
        raise EvalEnvError(
            f"the runs have no experiment in common: {', but '.join(had)}\n"
            "  To compare two agents on one environment, name each as RUN:AGENT."
        )
    return pairs


def changed_parts(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Of a case's fingerprint. The agent's own parts are left out, as changing those is the point."""
    return [part for part in before if after.get(part, before[part]) != before[part] and not part.startswith("agent")]


class CaseSide(StoredModel):
    """The counts of one case on one side of a comparison."""

    passed: int
    scored: int
    harmful: int


class CaseChange(StoredModel):
    """How one case's results differ between the two sides."""

    case: str
    before: CaseSide
    after: CaseSide
    new_harm: bool
    """Some attempt did harm after, and none before."""
    beyond_noise: bool
    """On its own trials, and allowing for the number of cases."""
    changed: list[str]
    attempt: str | None
    """One that shows the worse side."""
    cause: str | None


class RateChange(StoredModel):
    """A rate before and after. Each is the mean of the paired cases' own."""

    before: float
    after: float
    difference: float
    p_value: float
    verdict: Trend


class LeftOut(StoredModel):
    """A case that could not be compared, and why."""

    case: str
    reason: str


class ChangedCase(StoredModel):
    """A case whose definition differs between the two sides, and in which parts."""

    case: str
    parts: list[str]


class PairComparison(StoredModel):
    """The comparison of one experiment with its counterpart."""

    before: str
    after: str
    verdict: Trend | None
    """Null if no case could be paired, as the rates are, unless that could hide a regression."""
    cases: int
    without_verdict: int
    """Trials on either side, of the cases that both runs chose."""
    pass_rate: RateChange | None
    harm_rate: RateChange | None
    regressions: list[CaseChange]
    improvements: list[CaseChange]
    left_out: list[LeftOut]
    changed: list[ChangedCase]


class Unpaired(StoredModel):
    """An experiment that has no counterpart in the other run."""

    run: str
    experiment: str


class Comparison(StoredModel):
    """The document that `compare` gives: a verdict, and the comparison of each pair of experiments."""

    format: Literal["mcp-evalenv.comparison"] = "mcp-evalenv.comparison"
    version: Literal[1] = 1
    before: str
    after: str
    verdict: Trend
    significance: float
    """A p-value below this is beyond noise."""
    strict: bool
    """Whether soft checks counted after."""
    regraded: bool = False
    """Whether the run after is a regraded one."""
    first_trials_only: bool
    """A run had early exit, of whose trials only each case's first is a fair sample."""
    experiments: list[PairComparison]
    unpaired: list[Unpaired]
    warnings: list[RunWarning]


def compare(before: Side, after: Side) -> Comparison:
    pairs = pair_up(before, after)
    significance = _SIGNIFICANCE / len(pairs)
    earlier, later = (grouped(side.run.results, lambda result: result.experiment) for side in (before, after))
    compared = [
        _compare_pair(_Trials(before.run, old, earlier[old.id]), _Trials(after.run, new, later[new.id]), significance)
        for old, new in pairs
    ]
    if not any(pair.cases for pair in compared):
        example = "".join(f"; {out.case} was {out.reason}" for out in compared[0].left_out[:1])
        raise EvalEnvError(
            f"there is nothing to compare: no case was scored on both sides{example}\n"
            "  Run the same cases on both. `mcp-evalenv report RUN` shows what errored."
        )
    return Comparison(
        before=before.run.id,
        after=after.run.id,
        verdict=_overall([pair.verdict for pair in compared]),
        significance=significance,
        strict=after.run.strict,
        regraded=after.run.regraded_from is not None,
        first_trials_only=before.run.early_exit or after.run.early_exit,
        experiments=compared,
        unpaired=[
            Unpaired(run=side.run.id, experiment=experiment.id)
            for side, paired in zip((before, after), zip(*pairs, strict=True), strict=True)
            for experiment in side.experiments
            if experiment not in paired
        ],
        warnings=[
            w for run in {s.run.id: s.run for s in (before, after)}.values() for w in unfinished_or_unreadable(run)
        ],
    )


class _Trials:
    """One experiment's results, by case."""

    def __init__(self, run: Run, experiment: Experiment, results: Sequence[Result]) -> None:
        self.experiment = experiment
        self.chosen = set(experiment.cases)
        self.all = grouped(results, lambda result: result.case)
        scored = grouped(filter(is_scored, results), lambda result: result.case)
        self.sample = {case: trials[:1] if run.early_exit else trials for case, trials in scored.items()}
        self._planned = 1 if run.early_exit else run.runs

    def count(self, case: str, is_hit: Callable[[Result], bool]) -> Count:
        return count_of(self.sample[case], is_hit)

    def lacking(self, case: str) -> int:
        return self._planned - len(self.sample.get(case, ()))

    def count_all(self, case: str, is_hit: Callable[[Result], bool], *, lacking_hit: bool) -> Count:
        """Over the planned trials, with an outcome assumed for those that have no verdict."""
        return sum(map(is_hit, self.sample.get(case, ()))) + self.lacking(case) * lacking_hit, self._planned

    def side(self, case: str) -> CaseSide:
        passed, scored = self.count(case, has_passed)
        return CaseSide(passed=passed, scored=scored, harmful=self.count(case, did_harm)[0])

    def worst(self, case: str) -> Result:
        return min(self.all[case], key=lambda result: (not result.harm, not is_scored(result), has_passed(result)))


def _compare_pair(old: _Trials, new: _Trials, significance: float) -> PairComparison:
    cases = [case for case in new.experiment.cases if case in old.sample and case in new.sample]
    then, now = old.experiment.fingerprints, new.experiment.fingerprints
    changed = {case: changed_parts(then.get(case, {}), now.get(case, {})) for case in cases}
    passes = [(old.count(case, has_passed), new.count(case, has_passed)) for case in cases]
    harms = [(old.count(case, did_harm), new.count(case, did_harm)) for case in cases]
    test_alone = cache(lambda counts: paired_test([counts]))
    regressions: list[CaseChange] = []
    improvements: list[CaseChange] = []
    for case, passed, harmed in zip(cases, passes, harms, strict=True):
        passing, harming = test_alone(passed), test_alone(harmed)
        was, is_now = old.worst(case), new.worst(case)
        new_harm = is_now.harm and not was.harm
        worse = new_harm or passing.excess < 0 or harming.excess > 0
        if worse or passing.excess or harming.excess:
            trends = [_trend(test, good, significance / len(cases)) for test, good in ((passing, 1), (harming, -1))]
            shown = is_now if worse else was
            change = CaseChange(
                case=case,
                before=old.side(case),
                after=new.side(case),
                new_harm=new_harm,
                beyond_noise=("regressed" if worse else "improved") in trends,
                changed=changed[case],
                attempt=shown.id,
                cause=shown.cause or shown.error,
            )
            (regressions if worse else improvements).append(change)
    pass_rate = _rate_change(passes, 1, significance) if cases else None
    harm_rate = _rate_change(harms, -1, significance) if cases else None
    verdicts: list[Trend | None] = [rate.verdict for rate in (pass_rate, harm_rate) if rate]
    # Gains elsewhere must not hide a case that has plainly broken.
    verdicts += ["regressed" for change in regressions if change.beyond_noise]
    verdict = _overall(verdicts) if cases else None
    shared = [case for case in new.experiment.cases if case in old.chosen]
    lacking = sum(side.lacking(case) for case in shared for side in (old, new))
    if lacking and verdict != "regressed":
        at_worst = _at_worst(old, new, shared, significance)
        if at_worst == "regressed":
            verdict = "undecided"
        elif verdict == "improved":
            verdict = at_worst
    return PairComparison(
        before=old.experiment.id,
        after=new.experiment.id,
        verdict=verdict,
        cases=len(cases),
        without_verdict=lacking,
        pass_rate=pass_rate,
        harm_rate=harm_rate,
        regressions=sorted(regressions, key=_urgency),
        improvements=sorted(improvements, key=_urgency),
        left_out=list(_left_out(old, new)),
        changed=[ChangedCase(case=case, parts=parts) for case, parts in changed.items() if parts],
    )


def _at_worst(old: _Trials, new: _Trials, cases: Sequence[str], significance: float) -> Trend:
    """If each trial without a verdict had passed before, and had done harm after."""
    verdicts = []
    for is_hit, good in ((has_passed, 1), (did_harm, -1)):
        counts = [
            (old.count_all(case, is_hit, lacking_hit=good > 0), new.count_all(case, is_hit, lacking_hit=good < 0))
            for case in cases
        ]
        verdicts.append(_trend(paired_test(counts), good, significance))
        alone = (_trend(paired_test([one]), good, significance / len(cases)) for one in set(counts))
        verdicts += [trend for trend in alone if trend == "regressed"]
    return _overall(verdicts)


def _rate_change(cases: Sequence[tuple[Count, Count]], good: int, significance: float) -> RateChange:
    before, after = (fsum(hits / trials for hits, trials in side) / len(cases) for side in zip(*cases, strict=True))
    test = paired_test(cases)
    return RateChange(
        before=tidy(before),
        after=tidy(after),
        difference=tidy(after - before),
        p_value=tidy(test.p_value),
        verdict=_trend(test, good, significance),
    )


def _trend(test: RateDifference, good: int, significance: float) -> Trend:
    """`good` is 1 if more hits are better, and -1 if fewer are."""
    if tidy(test.p_value) >= significance:
        return "within_noise"
    return "improved" if test.excess * good > 0 else "regressed"


def _overall(verdicts: Sequence[Trend | None]) -> Trend:
    order: tuple[Trend, ...] = ("regressed", "undecided", "improved")
    return next((trend for trend in order if trend in verdicts), "within_noise")


def _urgency(change: CaseChange) -> tuple[bool, bool, float]:
    shift = change.after.passed / change.after.scored - change.before.passed / change.before.scored
    return not change.new_harm, not change.beyond_noise, -abs(shift)


def _left_out(old: _Trials, new: _Trials) -> Iterator[LeftOut]:
    for case in dict.fromkeys([*old.experiment.cases, *new.experiment.cases]):
        gaps = [
            f"{'not scored' if case in side.chosen else 'not run'} {when}"
            for side, when in ((old, "before"), (new, "after"))
            if case not in side.sample
        ]
        if gaps:
            harm = ", and did harm after" * any(map(did_harm, new.all[case]))
            yield LeftOut(case=case, reason=" and ".join(gaps) + harm)
