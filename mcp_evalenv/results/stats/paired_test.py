"""Whether two sets of trials of the same cases differ by more than chance."""

from collections import Counter
from collections.abc import Iterable
from math import erfc, exp, fsum, lgamma, sqrt
from typing import NamedTuple

from mcp_evalenv.results.stats.intervals import Count

# Past this the normal curve is as good as the exact sum, and far quicker.
_LARGEST_EXACT_VARIANCE = 100
_NEGLIGIBLE = 1e-18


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
