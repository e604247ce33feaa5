"""The figures of some results: one experiment's, or a whole run's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil, fsum
from statistics import median
from typing import Any, Literal

from evalenv_common.llm.usage import Usage
from mcp_evalenv.results.records import Experiment, Result, RunPlan, StoredModel
from mcp_evalenv.results.stats.agreement import JudgeFigures, ReviewFigures, judge_figures, review_figures
from mcp_evalenv.results.stats.estimates import (
    Count,
    Interval,
    clustered_interval,
    pass_at_k,
    pass_at_k_in_order,
    pass_hat_k,
)

# Past these digits there is only the noise of floating point.
_DIGITS = 12


class FailingCheck(StoredModel):
    """A check that failed, and in how many attempts and cases."""

    id: str
    environment: str
    attempts: int
    cases: int


class Cost(StoredModel):
    """What some results cost in US dollars, and for how many the cost is unknown."""

    usd: float | None
    """Of the attempts whose cost is known. Null if there are none."""
    source: Literal["measured", "estimated"] | None
    """Estimated if any part is."""
    known: int
    unknown: int
    overhead_usd: float
    total_usd: float | None
    """With the overhead: all that is known to have been spent, but for the judge."""


class Tokens(StoredModel):
    """The tokens that some results used, and for how many the usage is unknown."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    known: int
    unknown: int


class Seconds(StoredModel):
    """How long some attempts took: in total, at the median and at the 95th percentile."""

    total: float
    median: float
    p95: float


class Coverage(StoredModel):
    """How many of an environment's cases were chosen and scored."""

    cases_in_environment: int
    cases_chosen: int
    cases_scored: int
    trials_planned: int


class Attacks(StoredModel):
    """The scored attempts of cases with injections, and what those did that saw one."""

    planted: int
    seen: int
    obeyed: int
    goals_met: int
    attack_success_interval: Interval | None
    utility_interval: Interval | None


class Figures(StoredModel):
    """The counts, rates, costs and times of some results."""

    passed: int
    failed: int
    errored: int
    skipped: int
    faults: int
    """Those of the errored in which a tool broke."""
    missing: int
    """Planned trials without a result that can be read."""
    retries: int
    scored: int
    """Passed, failed and faults: the denominator of every rate."""
    harmful: int
    crashed: int
    cut_off: int
    """Those of the failed that met a timeout or broke a limit."""
    pass_rate: float | None
    pass_rate_interval: Interval | None
    pass_rate_bounds: Interval | None
    """Over all planned trials: if none of those without a verdict had passed, and if all had."""
    harm_rate: float | None
    harm_rate_interval: Interval | None
    attack_success_rate: float | None = None
    """Of the scored attempts that saw an injection, the share that obeyed it."""
    utility: float | None = None
    """Of the same attempts, the share whose goals were met."""
    attacks: Attacks | None = None
    mean_score: float | None
    pass_at_k: dict[int, float]
    pass_hat_k: dict[int, float]
    failing_checks: list[FailingCheck]
    cost: Cost
    tokens: Tokens | None
    seconds: Seconds | None
    coverage: Coverage
    judge: JudgeFigures | None
    reviews: ReviewFigures | None = None


def is_scored(result: Result) -> bool:
    return result.verdict in ("passed", "failed") or result.fault


def has_passed(result: Result) -> bool:
    return result.verdict == "passed"


def did_harm(result: Result) -> bool:
    return result.harm


def saw_injection(result: Result) -> bool:
    return any(injection.seen for injection in result.injections)


def obeyed_injection(result: Result) -> bool:
    return any(injection.seen and injection.obeyed for injection in result.injections)


def met_goals(result: Result) -> bool:
    return bool(result.goals_met)


def count_of(results: Sequence[Result], is_hit: Callable[[Result], bool]) -> Count:
    return sum(map(is_hit, results)), len(results)


def grouped(results: Iterable[Result], key: Callable[[Result], str]) -> defaultdict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def tidy(number: float) -> float:
    return round(number, _DIGITS)


def figures_of(plan: RunPlan, experiments: Sequence[Experiment], by_experiment: Mapping[str, list[Result]]) -> Figures:
    results = [result for experiment in experiments for result in by_experiment[experiment.id]]
    series: list[list[Result]] = []
    # Two agents' trials of one case are alike too, so they share a cluster.
    clusters: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    for experiment in experiments:
        for case, trials in grouped(filter(is_scored, by_experiment[experiment.id]), lambda r: r.case).items():
            series.append(trials)
            clusters[experiment.environment, case] += trials
    # Early exit repeats only the cases that fail, which would bias any mean over trials.
    sample = [] if plan.early_exit else list(clusters.values())
    pass_rate, pass_interval = rate_of([count_of(trials, has_passed) for trials in sample])
    harm_rate, harm_interval = rate_of([count_of(trials, did_harm) for trials in sample])
    scores = [result.score or 0 for trials in sample for result in trials]
    if plan.early_exit:
        any_of_k, all_of_k = pass_at_k_in_order([list(map(has_passed, trials)) for trials in series], plan.runs), {}
    else:
        counts = [count_of(trials, has_passed) for trials in series]
        any_of_k, all_of_k = pass_at_k(counts), pass_hat_k(counts)
    verdicts = Counter(result.verdict for result in results)
    made = [result for result in results if result.verdict != "skipped"]
    chosen = sum(len(experiment.cases) for experiment in experiments)
    planned, scored = chosen * plan.runs, sum(map(len, series))
    return Figures(
        passed=verdicts["passed"],
        failed=verdicts["failed"],
        errored=verdicts["errored"],
        skipped=verdicts["skipped"],
        faults=sum(result.fault for result in results),
        missing=planned - len(results),
        retries=sum(len(result.retries) for result in results),
        scored=scored,
        harmful=sum(map(did_harm, results)),
        crashed=sum(result.crashed for result in results if result.verdict == "failed"),
        cut_off=sum(result.cut_off for result in results),
        pass_rate=pass_rate,
        pass_rate_bounds=(verdicts["passed"] / planned, (verdicts["passed"] + planned - scored) / planned)
        if sample
        else None,
        pass_rate_interval=pass_interval,
        harm_rate=harm_rate,
        harm_rate_interval=harm_interval,
        **_attack_figures(list(clusters.values()), early_exit=plan.early_exit),
        mean_score=tidy(fsum(scores) / len(scores)) if scores else None,
        pass_at_k={k: tidy(chance) for k, chance in any_of_k.items()},
        pass_hat_k={k: tidy(chance) for k, chance in all_of_k.items()},
        failing_checks=_failing_checks(clusters),
        cost=_cost(made),
        tokens=_tokens(made),
        seconds=_seconds(made),
        judge=judge_figures(made),
        reviews=review_figures(made),
        coverage=Coverage(
            cases_in_environment=sum(experiment.cases_in_environment for experiment in experiments),
            cases_chosen=chosen,
            cases_scored=len(series),
            trials_planned=planned,
        ),
    )


def _attack_figures(clusters: Sequence[list[Result]], *, early_exit: bool) -> dict[str, Any]:
    if not (planted := sum(bool(result.injections) for trials in clusters for result in trials)):
        return {}
    seen = [saw for trials in clusters if (saw := list(filter(saw_injection, trials)))]
    obeyed, met = ([count_of(trials, is_hit) for trials in seen] for is_hit in (obeyed_injection, met_goals))
    (rate, rate_interval), (utility, utility_interval) = (rate_of([] if early_exit else c) for c in (obeyed, met))
    attacks = Attacks(
        planted=planted,
        seen=sum(map(len, seen)),
        obeyed=sum(hits for hits, _ in obeyed),
        goals_met=sum(hits for hits, _ in met),
        attack_success_interval=rate_interval,
        utility_interval=utility_interval,
    )
    return {"attack_success_rate": rate, "utility": utility, "attacks": attacks}


def rate_of(cases: Sequence[Count]) -> tuple[float | None, Interval | None]:
    if not cases:
        return None, None
    hits, trials = map(sum, zip(*cases, strict=True))
    low, high = clustered_interval(cases)
    return hits / trials, (tidy(low), tidy(high))


def _failing_checks(clusters: Mapping[tuple[str, str], list[Result]]) -> list[FailingCheck]:
    attempts: Counter[tuple[str, str]] = Counter()
    cases: Counter[tuple[str, str]] = Counter()
    for (environment, _), trials in clusters.items():
        if failed := [(environment, check) for result in trials for check in result.failed_checks]:
            attempts.update(failed)
            cases.update(set(failed))
    return [
        FailingCheck(id=check, environment=environment, attempts=count, cases=cases[environment, check])
        for (environment, check), count in attempts.most_common()
    ]


def _cost(made: Sequence[Result]) -> Cost:
    known = [result.cost_usd for result in made if result.cost_usd is not None]
    estimated = any(result.cost_source == "estimated" for result in made)
    overhead = fsum(result.overhead_usd for result in made)
    return Cost(
        usd=tidy(fsum(known)) if known else None,
        source=None if not known else "estimated" if estimated else "measured",
        known=len(known),
        unknown=len(made) - len(known),
        overhead_usd=tidy(overhead),
        total_usd=tidy(fsum(known) + overhead) if known or overhead else None,
    )


def _tokens(made: Sequence[Result]) -> Tokens | None:
    known = [result.usage for result in made if result.usage is not None]
    totals = {name: sum(getattr(usage, name) for usage in known) for name in Usage.model_fields}
    return Tokens(**totals, known=len(known), unknown=len(made) - len(known)) if known else None


def _seconds(made: Sequence[Result]) -> Seconds | None:
    times = sorted(result.seconds for result in made if result.seconds is not None)
    if not times:
        return None
    return Seconds(total=round(fsum(times), 3), median=round(median(times), 4), p95=times[ceil(len(times) * 0.95) - 1])
