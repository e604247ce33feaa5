from itertools import combinations, product
from math import comb, prod
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_evalenv.results.stats.estimates import (
    clustered_interval,
    exact_interval,
    paired_test,
    pass_at_k,
    pass_at_k_in_order,
    pass_hat_k,
)


def counts(most):
    return st.integers(1, most).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


def binomial(hits, trials, rate):
    return comb(trials, hits) * rate**hits * (1 - rate) ** (trials - hits)


@given(counts(200))
def test_each_bound_of_the_exact_interval_leaves_a_tail_of_two_and_a_half_percent(count):
    hits, trials = count
    low, high = exact_interval(hits, trials)
    above, below = range(hits, trials + 1), range(hits + 1)
    assert sum(binomial(n, trials, low) for n in above) == pytest.approx(0.025 if hits else 1)
    assert sum(binomial(n, trials, high) for n in below) == pytest.approx(0.025 if hits < trials else 1)


@given(st.lists(counts(1000), min_size=1, max_size=8))
def test_the_interval_holds_the_rate_and_is_no_narrower_than_for_independent_trials(cases):
    hits, trials = map(sum, zip(*cases, strict=True))
    (low, high), (inner_low, inner_high) = clustered_interval(cases), exact_interval(hits, trials)
    assert 0 <= low <= hits / trials <= high <= 1 and high - low > 0.0001
    assert low <= inner_low + 1e-9 and high >= inner_high - 1e-9


@pytest.mark.parametrize("passes", [[0] * 10, [1] * 10, [1] * 7 + [0] * 3, [1], [0]])
def test_repeating_identical_trials_buys_no_certainty(passes):
    assert clustered_interval([(50 * p, 50) for p in passes]) == pytest.approx(exact_interval(sum(passes), len(passes)))


def test_trials_that_vary_within_cases_narrow_the_interval():
    (low, high), (wide_low, wide_high) = (
        clustered_interval([(5, 10)] * 30),
        clustered_interval([(0, 10), (10, 10)] * 15),
    )
    assert high - low < (wide_high - wide_low) / 2


@pytest.mark.parametrize(("cases", "trials", "shape"), [(5, 10, (0.4, 0.1)), (12, 4, (1, 1)), (40, 10, (0.95, 0.05))])
def test_the_interval_covers_the_true_rate(cases, trials, shape):
    random, covered = Random(0), 0
    for _ in range(400):
        rates = [random.betavariate(*shape) for _ in range(cases)]
        low, high = clustered_interval([(sum(random.random() < p for _ in range(trials)), trials) for p in rates])
        covered += low <= shape[0] / sum(shape) <= high
    assert covered >= 0.94 * 400


@given(st.lists(counts(6), min_size=1, max_size=4))
def test_pass_at_k_and_pass_hat_k_are_means_over_every_choice_of_k_trials(cases):
    for estimate, rule in ((pass_at_k, any), (pass_hat_k, all)):
        expected = {
            k: fmean(
                fmean(rule(t < hits for t in some) for some in combinations(range(n), min(k, n)))
                for hits, n in cases
                if n >= k or rule is any or hits < n
            )
            for k in range(1, max(n for _, n in cases) + 1)
        }
        assert estimate(cases) == pytest.approx(expected)


def test_with_early_exit_a_case_that_was_cut_short_does_not_flatter():
    assert pass_at_k_in_order([[True], [False, True], [False] * 3, [False] * 3], 3) == {1: 0.25, 2: 0.5, 3: 0.5}
    assert pass_at_k_in_order([[True], [False]], 3) == {1: 0.5}
    assert pass_at_k_in_order([[True]], 2) == {1: 1, 2: 1}
    assert pass_at_k_in_order([], 2) == {}


@given(st.lists(st.tuples(counts(3), counts(3)), min_size=1, max_size=3))
def test_the_paired_test_agrees_with_dealing_each_cases_trials_out_in_every_way(cases):
    deals = [[sum(t < a + b for t in some) for some in combinations(range(m + n), n)] for (a, m), (b, n) in cases]
    totals, seen = [sum(deal) for deal in product(*deals)], sum(b for _, (b, _) in cases)
    tail = min(sum(total <= seen for total in totals), sum(total >= seen for total in totals)) / prod(map(len, deals))
    assert paired_test(cases) == pytest.approx((seen - fmean(totals), min(1, 2 * tail)), abs=1e-8)


@pytest.mark.parametrize(("worse", "better"), [(6, 0), (215, 180), (1050, 960)])
def test_with_one_trial_the_paired_test_is_mcnemars(worse, better):
    cases = [((1, 1), (0, 1))] * worse + [((0, 1), (1, 1))] * better + [((1, 1), (1, 1))] * 50
    exact = 2 * sum(comb(worse + better, n) for n in range(better + 1)) / 2 ** (worse + better)
    assert paired_test(cases).p_value == pytest.approx(exact, abs=1e-4)
