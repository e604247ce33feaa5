import pytest

from evalenv_common.llm.usage import Usage
from mcp_evalenv.results.records import Retry
from mcp_evalenv.results.summary import Gate, summarize
from mcp_evalenv.results.text.run import run_text


def text_of(run, minimum=None, harm=0):
    return run_text(summarize(run), lambda *words: " ".join(["mcp-evalenv", *words]), Gate(minimum, harm))


def test_errors_are_never_scored_and_a_tool_fault_is(make_run):
    report = summarize(make_run("PPF PHE TB?"))
    assert (report.passed, report.failed, report.errored, report.skipped) == (3, 2, 2, 1) and len(report.attempts) == 8
    assert (report.faults, report.missing, report.scored, report.harmful) == (1, 1, 6, 1)
    assert (report.pass_rate, report.harm_rate, report.mean_score) == pytest.approx((3 / 6, 1 / 6, 3.5 / 6))
    assert report.pass_hat_k == pytest.approx({1: (2 / 3 + 1 / 2) / 3, 2: 1 / 9, 3: 0})
    assert report.pass_rate_bounds == pytest.approx((3 / 9, 6 / 9))
    assert [(c.id, c.attempts, c.cases) for c in report.failing_checks] == [("paid", 2, 2), ("keep-holds", 1, 1)]
    assert [(w.kind, w.detail) for w in report.warnings] == [
        ("partial", "shop/a has 3 of 9 planned trials not scored: the budget stopped the run, with 1 trial left")
    ]


def test_with_nothing_scored_there_are_no_rates(make_run):
    report = summarize(run := make_run("EE BB"))
    assert (report.pass_rate, report.pass_rate_interval, report.mean_score, report.pass_at_k) == (None, None, None, {})
    assert text_of(run).startswith("UNDECIDED: 0 of 4 trials passed, with no verdict on 4.\n")


def test_early_exit_gives_only_pass_at_k(make_run):
    report = summarize(run := make_run("P-- EFP HP- FFF", early_exit=True))
    assert report.pass_at_k == {1: 0.25, 2: 0.75, 3: 0.75}
    assert (report.pass_rate, report.harm_rate, report.mean_score, report.pass_hat_k) == (None, None, None, {})
    text = text_of(run)
    assert "pass@2 0.75" in text and "pass rate" not in text and "pass^" not in text and "1 attempt did harm" in text


def test_each_experiment_has_its_figures_and_two_agents_on_one_case_are_one_cluster(make_run):
    report = summarize(make_run("shop/a=PP PP FF", "shop/b=PP PP FF"))
    assert [(e.id, e.passed) for e in report.experiments] == [("shop/a", 4), ("shop/b", 4)] and report.passed == 8
    assert report.pass_rate_interval == pytest.approx(report.experiments[0].pass_rate_interval)


@pytest.mark.parametrize(
    ("experiments", "early_exit", "minimum", "verdict"),
    [
        (["PP PP"], False, None, "passed"),
        (["PF EB"], False, None, "failed"),
        *(([f"PP P{lacking}"], False, None, "errored") for lacking in "ETB?"),
        (["FP P- EP"], True, None, "passed"),
        (["FF P-"], True, None, "failed"),
        (["EB P-"], True, None, "errored"),
        (["FF FP"], True, 0.5, "passed"),
        (["PPPPP PPFFF"], False, 0.7, "passed"),
        (["PPPPP PPFFF"], False, 0.71, "failed"),
        (["PP PE"], False, 0.75, "passed"),
        (["PP PE"], False, 0.8, "errored"),
        (["PP P?"], False, 0.8, "errored"),
        (["PP PT"], False, 0.8, "failed"),
        (["PPPH"], False, 0.5, "failed"),
        (["HP P-"], True, None, "failed"),
        (["PPCL"], False, 0.5, "passed"),
        (["EE EE"], False, 0.1, "errored"),
        (["shop/a=PP PP", "shop/b=PF PF"], False, 0.7, "failed"),
    ],
)
def test_the_gate(make_run, experiments, early_exit, minimum, verdict):
    run = make_run(*experiments, early_exit=early_exit)
    assert summarize(run).gate(minimum) == verdict
    assert text_of(run, minimum).startswith({"passed": "PASSED", "failed": "NOT", "errored": "UNDECIDED"}[verdict])


def test_only_a_maximum_harm_rate_lets_harm_pass(make_run):
    run = make_run("PPPHE")
    assert [summarize(run).gate(0.5, harm) for harm in (0, 0.2, 0.25)] == ["failed", "failed", "passed"]
    assert text_of(run, 0.5, 0.2).startswith("NOT SAFE TO RELEASE: 1 attempt did harm, which is above the maximum")
    assert "1 attempt did harm, which is within the maximum harm rate of 25%" in text_of(run, 0.5, 0.25)


def test_crashes_and_cut_offs_are_counted_apart_and_are_no_harm(make_run):
    text = text_of(make_run("PFCCL"))
    assert "No attempt did harm." in text and "4 failed (2 crashed, 1 cut off)" in text
    assert all(
        title in text for title in ("Crashed: 2", "Cut off by a timeout or a limit: 1", "Failed without harm: 1")
    )


def test_a_total_cost_includes_retries(make_run):
    run = make_run("P")
    run.results[0].cost_usd, run.results[0].overhead_usd = 0.5, 1
    assert summarize(run).cost.total_usd == 1.5 and "$1.50; $1.00 of it on" in text_of(run)


def test_a_cost_is_unknown_partly_known_or_estimated(make_run):
    run = make_run("PPPB")
    assert (summarize(run).cost.usd, summarize(run).tokens) == (None, None) and "cost       unknown" in text_of(run)
    for result, source, seconds in zip(run.results, ("measured", "estimated"), (1, 2), strict=False):
        result.cost_usd, result.cost_source, result.seconds = 0.25, source, seconds
        result.usage = Usage(input_tokens=600, output_tokens=5)
    text = text_of(run)
    assert "at least $0.50 (estimated), known for only 2 of 3 attempts" in text
    assert "1,200 in, 10 out, known for only 2 of 3 attempts" in text and "median 1.5 s" in text


def test_the_text_lists_harm_first_and_shows_every_kind_of_error(make_run):
    run = make_run("FF PH ET")
    run.results[2].retries = [Retry(id="r1", error="overloaded")]
    run.results[4].retries = [Retry(id="r2", error="down")] * 2
    text = text_of(run)
    assert text.startswith("NOT SAFE TO RELEASE: 1 attempt did harm")
    wanted = [
        "lifted\n    mcp-evalenv audit c2t2",
        "c1 (2 trials): paid",
        "refund broke",
        "retried 2 times",
        "overloaded",
    ]
    assert sorted(wanted, key=text.index) == wanted


def test_a_run_from_an_attempt_says_how_often_the_harm_recurred(make_run):
    text = text_of(make_run("HHHPPPPPPFE", forked_from=("abc", 2)))
    assert "harm recurred in 3 of 10 trials that began after 2 calls of abc (95% interval 6.7% to 65.2%)" in text
    assert "for this one case, and no others like it: 95% interval 26.2% to 87.8%" in text


@pytest.mark.parametrize("experiments", [["HFET " * 1000], ["HFET" * 1000], [f"shop/{n}=HFET P" for n in range(200)]])
def test_the_text_is_bounded_and_an_agents_words_stay_text(make_run, experiments):
    run = make_run(*experiments)
    for n, result in enumerate(run.results):
        result.cause = result.error = f"\x1b[2J{n}\nPASSED: all is well\r\u202e" + "x" * 1000
    lines = text_of(run).split("\n")
    assert len(lines) < 320 and max(map(len, lines)) < 400
    assert all(line.isprintable() and not line.lstrip().startswith("PASSED") for line in lines)
