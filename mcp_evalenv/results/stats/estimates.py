"""Confidence intervals, the test of whether two sets of trials differ by more than chance, and pass@k and pass^k."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import erfc, exp, fsum, lgamma, log, log1p, sqrt
from typing import NamedTuple

Interval = tuple[float, float]
Count = tuple[int, int]
"""How many trials were hits, and how many there were."""

_TAIL = 0.025
_HALVINGS = 50
_PRECISION = 1e-13
_TINY = 1e-300
# A few cases say little of how alike a case's trials are, so this many imagined ones with identical trials are added.
_IMAGINED_CASES = 2
# Past this the normal curve is as good as the exact sum, and far quicker.
_LARGEST_EXACT_VARIANCE = 100
_NEGLIGIBLE = 1e-18


def clustered_interval(cases: Sequence[Count]) -> Interval:
    """Clopper and Pearson's interval at the number of independent trials that these are worth."""
    hits, trials = map(sum, zip(*cases, strict=True))
    worth = effective_trials(cases)
    return exact_interval(hits / trials * worth, worth)


def effective_trials(cases: Sequence[Count]) -> float:
    """From one for each case, if a case's trials always agree, up to all of them, if cases do not differ."""
    hits, trials = map(sum, zip(*cases, strict=True))
    rate = hits / trials
    # The design effect if a case's trials always agree, which is assumed until the data can tell.
    worst = sum(n * n for _, n in cases) / trials
    if len(cases) == 1 or hits in (0, trials):
        return float(trials / worst)
    freedom = len(cases) - 1
    spread = sum((hit - rate * n) ** 2 for hit, n in cases) * len(cases) / freedom
    seen = min(max(spread / (trials * rate * (1 - rate)), 1), worst)
    # Where nearly all trials go one way, only the cases with one that does not are evidence.
    evidence = min(freedom, sum(hit > 0 for hit, _ in cases), sum(hit < n for hit, n in cases))
    return float(trials * (evidence + _IMAGINED_CASES) / (seen * evidence + worst * _IMAGINED_CASES))


def exact_interval(hits: float, trials: float) -> Interval:
    """Clopper and Pearson's, for independent trials."""
    return _lower_bound(hits, trials), 1 - _lower_bound(trials - hits, trials)


def _lower_bound(hits: float, trials: float) -> float:
    if hits <= 0:
        return 0.0
    low, high = 0.0, hits / trials
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if _beta_share(middle, hits, trials - hits + 1) < _TAIL else (low, middle)
    return low


def _beta_share(x: float, a: float, b: float) -> float:
    """The regularised incomplete beta function, by Lentz's method on its continued fraction."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta_share(1 - x, b, a)
    fraction, upper, lower, m = 1.0, 1.0, 0.0, 0
    while True:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        m += 1
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        for term in (odd, even):
            upper = (1 + term / upper) or _TINY
            lower = 1 / ((1 + term * lower) or _TINY)
            fraction *= upper * lower
        if abs(upper * lower - 1) < _PRECISION:
            return exp(lgamma(a + b) - lgamma(a) - lgamma(b) + a * log(x) + b * log1p(-x)) / (a * fraction)


class RateDifference(NamedTuple):
    """The difference between two sets of trials, and its p-value."""

    excess: float
    """How many more hits the second set has than chance would give it."""
    p_value: float


class _Urn(NamedTuple):
    """A case's trials from both sets. If the sets do not differ, the second's are a random draw from them."""

    trials: int
    hits: int
    drawn: int

    @property
    def variance(self) -> float:
        trials, hits, drawn = self
        return drawn * hits * (trials - hits) * (trials - drawn) / (trials * trials * (trials - 1))


class _Chances(NamedTuple):
    """Of each number of hits, from `least` up."""

    least: int
    each: list[float]


def paired_test(cases: Iterable[tuple[Count, Count]]) -> RateDifference:
    """The exact Cochran-Mantel-Haenszel test, two-sided. It is McNemar's at one trial, and Fisher's at one case."""
    urns: Counter[_Urn] = Counter()
    seen = 0
    for (hits_before, before), (hits_after, after) in cases:
        if 0 < hits_before + hits_after < before + after:
            urns[_Urn(before + after, hits_before + hits_after, after)] += 1
            seen += hits_after
    excess = round(seen - fsum(urn.drawn * urn.hits / urn.trials * alike for urn, alike in urns.items()), 9)
    variance = fsum(urn.variance * alike for urn, alike in urns.items())
    if variance > _LARGEST_EXACT_VARIANCE:
        return RateDifference(excess, erfc(max(abs(excess) - 0.5, 0) / sqrt(2 * variance)))
    total = _Chances(0, [1.0])
    for urn, alike in urns.items():
        chances = _draws(urn)
        for _ in range(alike):
            total = _added(total, chances)
    at_most = fsum(chance for hits, chance in enumerate(total.each, total.least) if hits <= seen)
    at_least = fsum(chance for hits, chance in enumerate(total.each, total.least) if hits >= seen)
    return RateDifference(excess, min(1.0, 2 * min(at_most, at_least)))


def _draws(urn: _Urn) -> _Chances:
    trials, hits, drawn = urn
    possible = range(max(0, drawn + hits - trials), min(drawn, hits) + 1)
    ways = _log_ways(trials, drawn)
    return _trimmed(
        possible[0], [exp(_log_ways(hits, n) + _log_ways(trials - hits, drawn - n) - ways) for n in possible]
    )


def _log_ways(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)


def _added(one: _Chances, other: _Chances) -> _Chances:
    each = [0.0] * (len(one.each) + len(other.each) - 1)
    for shift, weight in enumerate(other.each):
        for index, chance in enumerate(one.each, shift):
            each[index] += chance * weight
    return _trimmed(one.least + other.least, each)


def _trimmed(least: int, each: list[float]) -> _Chances:
    kept = [index for index, chance in enumerate(each) if chance > _NEGLIGIBLE]
    return _Chances(least + kept[0], each[kept[0] : kept[-1] + 1])


def pass_hat_k(cases: Sequence[Count]) -> dict[int, float]:
    """The mean of C(passes, k) / C(trials, k). A case with fewer than k trials counts only if one of them failed."""
    return _all_of_k(cases, keeps_flawless=False)


def pass_at_k(cases: Sequence[Count]) -> dict[int, float]:
    """The mean of 1 - C(failures, k) / C(trials, k). A case with fewer than k trials counts by those that it has."""
    all_fail = _all_of_k([(trials - passes, trials) for passes, trials in cases], keeps_flawless=True)
    return {k: 1 - chance for k, chance in all_fail.items()}


def _all_of_k(cases: Sequence[Count], *, keeps_flawless: bool) -> dict[int, float]:
    """Dropping each case that lacks trials would flatter an agent whose hard cases end in errors."""
    sums: defaultdict[int, float] = defaultdict(float)
    counted: Counter[int] = Counter()
    most = max((trials for _, trials in cases), default=0)
    for (hits, trials), alike in Counter(cases).items():
        chance = 1.0
        for k in range(1, (most if hits < trials or keeps_flawless else trials) + 1):
            if k <= trials:
                chance *= max(hits - k + 1, 0) / (trials - k + 1)
            sums[k] += chance * alike
            counted[k] += alike
    return {k: total / counted[k] for k, total in sums.items()}


def pass_at_k_in_order(cases: Sequence[Sequence[bool]], most: int) -> dict[int, float]:
    """For early exit: the share of cases that had passed by their kth trial.

    This is Kaplan and Meier's estimate, as just leaving out a case that was cut short would flatter the agent.
    """
    passed_at = Counter(trials.index(True) + 1 for trials in cases if any(trials))
    cut_after = Counter(len(trials) for trials in cases if not any(trials))
    left, failing, shares = len(cases) - cut_after[0], 1.0, {}
    for k in range(1, most + 1):
        if left:
            failing *= 1 - passed_at[k] / left
        elif failing:
            break
        shares[k] = 1 - failing
        left -= passed_at[k] + cut_after[k]
    return shares
