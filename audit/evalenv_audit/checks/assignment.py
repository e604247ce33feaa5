"""Gives each change to at most one goal, in the way that is best for the agent."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from math import comb

from evalenv_audit.history import Unit
from evalenv_audit.patterns.bipartite import Groups, Matching

# Matching alone is exact unless counts or overlapping sets of fields interact. Below this many ways, try them all.
MOST_WAYS_TRIED = 5000
# Each way is weighed against all changes at stake, so with many changes fewer ways are tried.
MOST_CHANGES_WEIGHED = 500_000


@dataclass(eq=False, slots=True)
class Candidate:
    """One change that a goal could account for."""

    takes: Sequence[Unit]
    """What no other goal may claim too."""
    covers: Sequence[Unit]
    """All that the claim accounts for."""


@dataclass(eq=False, slots=True)
class Demand:
    """A goal's need for some of the changes that it could account for."""

    candidates: list[Candidate]
    counts: Sequence[int]
    """The numbers of claims that satisfy it, ascending. Empty if there are too few."""
    gate: bool = True
    weight: float = 1

    @property
    def most(self) -> int:
        return self.counts[-1] if self.counts else len(self.candidates)


Assignment = dict[Demand, list[Candidate]]


def assign(
    demands: Sequence[Demand], need: Callable[[Unit], int], unexpected: Callable[[Assignment], int], at_stake: int
) -> Assignment:
    """Meet the most gate demands, then leave the fewest unexpected changes, then meet the most soft ones.

    `need` says how badly a change needs a claim: 0 if it is allowed anyway. `at_stake` counts the changes.
    """

    def merit(assignment: Assignment) -> tuple[float, int, float]:
        met = [demand for demand in demands if len(assignment[demand]) in demand.counts]
        gates = sum(demand.weight for demand in met if demand.gate)
        return gates, -unexpected(assignment), sum(demand.weight for demand in met if not demand.gate)

    if uncontested(demands):
        return {demand: demand.candidates for demand in demands}
    best = _by_matching(demands, need)
    if all(len(best[demand]) in demand.counts for demand in demands) and not unexpected(best):
        return best
    budget = min(MOST_WAYS_TRIED, MOST_CHANGES_WEIGHED // max(at_stake, 1))
    contests = [rivals for rivals in _rivalries(demands) if not uncontested(rivals)]
    # Contests can bear on each other through the count of an `allow`, so settle them as one where that is possible.
    if _ways(everyone := [demand for rivals in contests for demand in rivals], budget) <= budget:
        contests = [everyone]
    for rivals in contests:
        if (ways := _ways(rivals, budget)) <= budget:
            budget -= ways
            best = max(chain([best], (best | way for way in _every_way(rivals, frozenset()))), key=merit)
    return best


def unsettled(demands: Sequence[Demand], need: Callable[[Unit], int], at_stake: int) -> list[Demand]:
    """Those for which `assign` may have missed a better way, as there are too many to try.

    Matching is exact, unless update goals name overlapping sets of fields or share rows with an `allow`'s count.
    """
    budget, found = min(MOST_WAYS_TRIED, MOST_CHANGES_WEIGHED // max(at_stake, 1)), []
    for rivals in _rivalries(demands):
        if uncontested(rivals):
            continue
        if (ways := _ways(rivals, budget)) <= budget:
            budget -= ways
            continue
        takes = {frozenset(candidate.takes) for demand in rivals for candidate in demand.candidates}
        units = [unit for taken in takes for unit in taken]
        # With more rows than the goals can take, or too few for one of them, no way passes.
        rows = {unit.history for unit in units if need(unit) > 1}
        could_pass = all(d.counts or not d.gate for d in rivals) and len(rows) <= sum(d.most for d in rivals)
        counted = any(unit.op == "update" and need(unit) == 1 for unit in units)
        if could_pass and (counted or len(units) > len(set(units))):
            found += rivals
    return found


def _rivalries(demands: Sequence[Demand]) -> list[list[Demand]]:
    groups = Groups()
    for demand in demands:
        for candidate in demand.candidates:
            for unit in candidate.takes:
                groups.link(demand, unit)
    rivals: dict[Hashable, list[Demand]] = {}
    for demand in demands:
        rivals.setdefault(groups.group_of(demand), []).append(demand)
    return list(rivals.values())


def uncontested(demands: Sequence[Demand]) -> bool:
    """Whether each can have all its candidates."""
    taken: list[Unit] = []
    for demand in demands:
        if demand.most != len(demand.candidates):
            return False
        for candidate in demand.candidates:
            taken += candidate.takes
    return len(taken) == len(set(taken))


def _by_matching(demands: Sequence[Demand], need: Callable[[Unit], int]) -> Assignment:
    overlaps = Groups()
    for demand in demands:
        for candidate in demand.candidates:
            for unit in candidate.takes:
                overlaps.link(candidate.takes[0], unit)
    offers = {
        demand: {overlaps.group_of(candidate.takes[0]): candidate for candidate in demand.candidates}
        for demand in demands
    }
    shares = _shares(offers)

    # With each demand's share fixed, hand out the changes that most need a claim first.
    bids: dict[Hashable, list[tuple[int, Demand]]] = {}
    for demand, candidates in offers.items():
        for change, candidate in candidates.items():
            bids.setdefault(change, []).append((sum(map(need, candidate.covers)), demand))
    for bid in bids.values():
        bid.sort(key=lambda pair: -pair[0])
    matching = Matching({change: [demand for _, demand in bid] for change, bid in bids.items()}, shares.__getitem__)
    for change in sorted(bids, key=lambda change: -bids[change][0][0]):
        matching.add(change)
    return {
        demand: [candidate for change, candidate in offers[demand].items() if change in matching.matched[demand]]
        for demand in demands
    }


def _shares(offers: dict[Demand, dict[Hashable, Candidate]]) -> Counter[Demand]:
    """How many changes each demand gets: needs first, by rank, and then whatever more each can take."""
    matching = Matching({demand: list(candidates) for demand, candidates in offers.items()})
    ranked = sorted(offers, key=lambda demand: (not demand.counts, not demand.gate, -demand.weight))
    shares: Counter[Demand] = Counter()
    needs = [(demand, demand.counts[0]) for demand in ranked if demand.counts]
    for demand, wanted in needs + [(demand, demand.most) for demand in ranked]:
        while shares[demand] < wanted and matching.add(demand):
            shares[demand] += 1
    for demand in ranked:
        shares[demand] = max((count for count in demand.counts if count <= shares[demand]), default=shares[demand])
    return shares


def _ways(demands: Sequence[Demand], most: int) -> int:
    """How many ways there are to choose, counted only until that exceeds `most`."""
    ways = 1
    for demand in demands:
        choices = 0
        for size in range(demand.most + 1):
            choices += comb(len(demand.candidates), size)
            if ways * choices > most:
                return most + 1
        ways *= choices
    return ways


def _every_way(demands: Sequence[Demand], taken: frozenset[Unit]) -> Iterator[Assignment]:
    if not demands:
        yield {}
        return
    first = demands[0]
    open_candidates = [candidate for candidate in first.candidates if taken.isdisjoint(candidate.takes)]
    for size in range(min(first.most, len(open_candidates)), -1, -1):
        for chosen in combinations(open_candidates, size):
            now_taken = taken.union(*(candidate.takes for candidate in chosen))
            for rest in _every_way(demands[1:], now_taken):
                yield {first: list(chosen), **rest}
