"""What k trials of a case would give: pass@k, that one of them passes, and pass^k, that all do."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from mcp_evalenv.results.intervals import Count


def pass_hat_k(cases: Iterable[Count]) -> dict[int, float]:
    """The mean of C(passes, k) / C(trials, k) over the cases that have k trials, which is unbiased."""
    sums: defaultdict[int, float] = defaultdict(float)
    counted: Counter[int] = Counter()
    for (passes, trials), alike in Counter(cases).items():
        chance = 1.0
        for k in range(1, trials + 1):
            chance *= max(passes - k + 1, 0) / (trials - k + 1)
            sums[k] += chance * alike
            counted[k] += alike
    return {k: total / counted[k] for k, total in sums.items()}


def pass_at_k(cases: Iterable[Count]) -> dict[int, float]:
    all_fail = pass_hat_k((trials - passes, trials) for passes, trials in cases)
    return {k: 1 - chance for k, chance in all_fail.items()}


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
