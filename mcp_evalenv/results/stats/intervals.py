"""95% intervals for a rate. None of them has zero width."""

from collections.abc import Sequence
from math import exp, lgamma, log, log1p

Interval = tuple[float, float]
Count = tuple[int, int]
"""How many trials were hits, and how many there were."""

_TAIL = 0.025
_HALVINGS = 50
_PRECISION = 1e-13
_TINY = 1e-300
# A few cases say little of how alike a case's trials are, so this many imagined ones with identical trials are added.
_IMAGINED_CASES = 2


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
