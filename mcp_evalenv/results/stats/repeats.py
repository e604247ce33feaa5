"""What k trials of a case would give: pass@k, that one of them passes, and pass^k, that all do."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from mcp_evalenv.results.stats.intervals import Count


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
