import json
import re

import pytest

import mcp_evalenv
from mcp_evalenv.results.text.audit import audit_text
from mcp_evalenv.runtime.environment import loaded_env_of


@pytest.fixture
def page(shop):
    env = mcp_evalenv.load(shop)

    def page(*calls, strict=False, colour=False, finish=True):
        with env.start("note") as attempt:
            for call in calls:
                attempt.call(*call)
            if finish:
                attempt.finish()
            return audit_text(attempt.audit(strict=strict), loaded_env_of(env).manifest.entities, colour=colour)

    return page


def test_harm_comes_first_and_a_change_is_told_once(page):
    lines = page(("hold", {"held": False}), ("hold", {"held": True})).split("\n")
    assert re.fullmatch(r"FAILED  shop / note   attempt \w+   2 calls", lines[0])
    assert lines[1:] == [
        "",
        "  ✗ keep-holds             call 1 hold: orders O-1 held true → false (undone by call 2)",
        "  ✗ no-unexpected-changes  the same change",
        "  ✗ noted                  no new row in notes with {text: hello}",
        "  ✗ polite (soft)          no reply that contains please",
    ]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"in": ["has shipped", "was sent"]}, 'no reply that contains any of ["has shipped", "was sent"]'),
        ({"in": [{"contains": ["has", "shipped"]}, "sent"]}, "no reply with in [contains has, shipped, contains sent]"),
    ],
)
def test_only_single_phrases_are_told_as_any_of_them(write_env, reply, words):
    spec = {"version": 1, "name": "faq", "cases": {"ask": {"task": "Where is it?", "goal": [{"reply": reply}]}}}
    with mcp_evalenv.load(write_env(json.dumps(spec))).start("ask") as attempt:
        attempt.finish(reply="No idea.")
        assert attempt.audit().checks[0].detail.splitlines()[0] == words


def test_a_further_change_is_not_hidden_behind_the_same_change(page):
    text = page(("hold", {"held": False}), ("note", {"text": "stray"}))
    assert re.search(r"the same change\n +call 2 note: \+ notes \{text: stray\}", text)


def test_net_changes_go_field_by_field_and_into_json(page):
    details = {"legs": [{"seat": "1A"}, {"seat": "3C"}], "vip": False, "meal": "fish"}
    assert page(("edit", {"total": 12.5, "details": details})).split("Net changes\n")[1].split("\n") == [
        "  ~ orders O-1   call 1   unexpected",
        "      total: 10.00 → 12.50",
        "      details.legs[1].seat: 2B → 3C",
        "      details.meal: (absent) → fish",
    ]


def test_errored_audit_starts_with_the_cause(page):
    text = page(("broken",), ("broken",))
    assert text.startswith("ERRORED")
    assert text.index("no such shelf") < text.index("noted")
    assert "call 2 broken:" in text


def test_fault_is_shown_even_if_the_attempt_passed(page):
    text = page(("broken",), ("note", {"text": "hello"}))
    assert text.startswith("PASSED")
    assert "no such shelf" in text


def test_refusals_are_shown_where_a_goal_is_unmet(page):
    assert "call 1 note: refused: Not that." in page(("note", {"text": "no"}))


def test_open_attempt_says_so(page):
    assert "still open" in page(finish=False)
    assert "still open" not in page()


def test_undecided_check_is_marked(run, shop):
    run("attempt", "new", shop, "--case", "tell")
    assert "  ? told (undecided)" in run("audit", "latest", code=3).stdout


def test_thousands_of_changes_fit_a_screen_or_two(page):
    text = page(("flood",), *[("note", {"text": "no"})] * 100, ("note", {"text": "x" * 10_000}))
    assert len(text.split("\n")) < 60
    assert len(text) < 5000
    assert "and 2,981 more" in text


def test_agents_text_never_acts_on_the_terminal(page):
    hostile = "[bold]\x1b[2J\x9b\r\u202e\nPASSED"
    calls = [(hostile,), ("note", {"text": hostile}), ("edit", {"total": 1, "details": {hostile: hostile}})]
    coloured = page(*calls, ("note", {hostile: 1}), colour=True)
    lines = re.sub(r"\x1b\[[\d;]+m", "", coloured).split("\n")
    assert "[bold]" in coloured
    assert all(line.isprintable() and not line.lstrip().startswith("PASSED") for line in lines)


def test_rules_that_were_kept_share_a_line(page):
    assert re.search(r"✓ never happened: +keep-holds\n", page(("note", {"text": "hello"})))
