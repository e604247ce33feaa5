from random import Random

import pytest

from mcp_evalenv import EvalEnvError
from mcp_evalenv.results.comparison import compare, side_of
from mcp_evalenv.results.text.comparison import comparison_text


@pytest.fixture
def compared(make_run):
    def of(before, after):
        return compare(*(side_of(make_run(run) if isinstance(run, str) else run) for run in (before, after)))

    return of


def text_of(comparison):
    return comparison_text(comparison, lambda *words: " ".join(words))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("PF PP", "PF PP", "within_noise"),
        ("P " * 5, "F " * 5, "within_noise"),
        ("P " * 6, "F " * 6, "regressed"),
        ("F " * 6, "P " * 6, "improved"),
        ("F " * 6, "H " * 6, "regressed"),
        *(("P " * 16, "P " * 8 + f"{lacking} " * 8, "undecided") for lacking in "EB?"),
        ("P " * 8 + "E " * 8, "P " * 8 + "F " * 8, "undecided"),
        ("P " * 16, "P " * 12 + "F E F E", "within_noise"),
        ("P " * 16, "P " * 10 + "F E F E F E", "undecided"),
        ("F " * 6 + "P P", "P " * 6 + "E E", "within_noise"),
        ("P " * 16, "P " * 8 + "C " * 8, "regressed"),
        ("PP PP PP", "PE PE PE", "within_noise"),
        # One case breaks outright, while the others gain more.
        ("PPPPPPPP FFFFFFFF FFFFFFFF", "FFFFFFFF PPPPPPPP PPPPPPPP", "regressed"),
    ],
)
def test_the_verdict(compared, before, after, verdict):
    assert compared(before, after).verdict == verdict


def test_an_unchanged_agent_seldom_looks_worse(compared):
    random = Random(0)
    rates = [random.random() for _ in range(12)]

    def sample():
        return " ".join("".join(random.choices("PFH", [2 * p, 1 - p, 1 - p], k=6)) for p in rates)

    assert sum(compared(sample(), sample()).verdict == "regressed" for _ in range(200)) <= 10


def test_new_harm_is_listed_first_with_its_cause(compared):
    comparison = compared("PP FF FF PP", "FF FH PF PP")
    (pair,) = comparison.experiments
    assert [(c.case, c.new_harm, c.attempt) for c in pair.regressions] == [("c2", True, "c2t2"), ("c1", False, "c1t1")]
    assert [c.case for c in pair.improvements] == ["c3"] and pair.pass_rate.difference == -0.125
    text = text_of(comparison)
    assert text.startswith("NO CLEAR CHANGE: the difference is within noise. NEW HARM in 1 case.")
    assert "[NEW HARM]\n      lifted\n      audit c2t2" in text


def test_cases_that_were_left_out_or_changed_are_named(compared, make_run):
    before, after = make_run("P P E"), make_run("P P P H")
    for run, mark in ((before, "1"), (after, "2")):
        run.experiments[0].fingerprints = {"c1": {"case": mark, "data": "0"}, "c2": {"agent's version": mark}}
    text = text_of(compared(before, after))
    assert "on 2 paired cases" in text and "1 case changed between the runs (case): c1\n" in text + "\n"
    assert "(not scored before): c3" in text and "(not run before, and did harm after): c4" in text


def test_of_a_run_with_early_exit_only_first_trials_count(compared, make_run):
    comparison = compared(make_run("FFP P--", early_exit=True), "PFF PPP")
    assert comparison.first_trials_only and comparison.experiments[0].pass_rate.before == 0.5


def test_experiments_pair_by_id_or_with_one_agent_each_by_environment(compared, make_run):
    by_id = compared(make_run("shop/a=P", "shop/b=P"), make_run("shop/c=P", "shop/b=F"))
    assert [(p.before, p.after) for p in by_id.experiments] == [("shop/b", "shop/b")]
    assert [u.experiment for u in by_id.unpaired] == ["shop/a", "shop/c"]
    by_place = compared(make_run("shop/a=P", "bank/a=P"), make_run("bank/b=P", "shop/b=P"))
    assert [(p.before, p.after) for p in by_place.experiments] == [("shop/a", "shop/b"), ("bank/a", "bank/b")]


def test_what_cannot_be_compared_is_refused_rather_than_passed(compared, make_run):
    for after, cause in (
        ("bank/a=P", "no experiment in common"),
        ("E", "c1 was not scored after"),
        (make_run("P", forked_from=("abc", 1)), "same point"),
    ):
        with pytest.raises(EvalEnvError, match=cause):
            compared("P", after)


def test_the_text_is_bounded(compared):
    assert len(text_of(compared("P F E " * 500, "H P P " * 500)).splitlines()) < 60
