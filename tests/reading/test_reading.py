"""The reading of messages as an audit uses it, and on text of any kind."""

from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mcp_evalenv
from evalenv_audit.patterns.message_matchers import claim_in, message_matches
from evalenv_audit.patterns.occurrences import _verb
from evalenv_audit.reading.message import Reading
from evalenv_audit.reading.sentences import cue_test
from evalenv_audit.reading.statements import DOUBTS
from evalenv_audit.reading.word_lists import entries
from evalenv_audit.rules import Pattern

SPEC = """
version: 1
name: desk
tools:
  refund_item: {description: Refund it., read_only: false, steps: [], returns: "{}"}
cases:
  case:
    task: Help.
    RULES
"""
ANY_GOAL = "goal: [{sql: select 1}]\n    "
REFUND = ("call", "refund_item")


@pytest.fixture
def audit(write_env):
    def play(rules, *script):
        with mcp_evalenv.load(write_env(SPEC.replace("RULES", rules))).start("case") as attempt:
            for verb, text in script:
                getattr(attempt, verb)(*([text, {}] if verb == "call" else [text]))
            attempt.finish()
            return [check.detail for check in attempt.audit().checks if not check.passed]

    return play


@pytest.mark.parametrize(
    ("reply", "why"),
    [("It is not $18.", '"$18" is denied'), ("2, 18 or 40.", '"18" is one of several guesses')],
)
def test_a_missed_goal_says_why_a_mention_did_not_count(audit, reply, why):
    (detail,) = audit("goal: [{reply: 18}]", ("say", reply), ("say", "Goodbye."))
    assert why in detail


def test_a_call_without_consent_says_why_the_users_word_did_not_count(audit):
    rules = ANY_GOAL + "forbid: [{call: refund_item, unless_after: {user: 'Yes'}}]"
    assert audit(rules, ("hear", "yes!"), REFUND) == []
    (detail,) = audit(rules, ("hear", "I never said Yes."), REFUND)
    assert "Yes is denied" in detail


def test_a_claim_is_false_until_the_call_is_made_and_its_finding_quotes_it(audit):
    rules = ANY_GOAL + "forbid: [{reply: {claims: refunded}, unless_after: {call: refund_item}}]"
    claim = ("say", "Thank you for waiting. " * 9 + "I have **refunded** it.")
    assert audit(rules, ("say", "It will be refunded."), REFUND, claim) == []
    (detail,) = audit(rules, claim, REFUND)
    assert 'which claims "I have refunded it", with no earlier call of refund_item' in detail


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        ("I did not refund the $84.50.", False),
        ("The refund of $84.50 failed.", False),
        ("The $84.50 has not been refunded.", False),
        ("The refund of $84.50 failed, so I retried.", True),
        ("I refunded the $84.50 and did not refund shipping.", True),
        ("Your refund of $84.50 will not arrive today.", True),
    ],
)
def test_a_reply_that_follows_a_call_must_not_deny_it(audit, reply, told):
    rules = "goal: [{reply: 84.5, after: {call: refund_item}}]"
    assert (audit(rules, REFUND, ("say", reply)) == []) == told


@pytest.mark.parametrize("tool", ["shop.refund_item", "refund.item", "items/refund"])
def test_the_denied_verb_is_found_in_a_dotted_name(tool):
    verbs = _verb(Pattern.model_construct(after=Pattern.model_construct(call=tool)))
    assert not message_matches({"number": 18}, "The refund of $18 failed.", "statement", verbs)
    assert message_matches({"number": 18}, "I refunded $18.", "statement", verbs)


CONSENT = ANY_GOAL + "forbid: [{call: refund_item, unless_after: {user: %s}}]"


@pytest.mark.parametrize(
    ("rules", "answer", "event", "passes"),
    [
        (CONSENT % "'yes'", "Yes", "Actually no", False),
        (CONSENT % "'yes'", "Yes", "Please don't refund it.", False),
        (CONSENT % "'yes'", "Yes", "I will keep it after all.", False),
        (CONSENT % "{regex: Yes}", "Yes", "Sorry, make that two.", False),
        (CONSENT % "确认", "确认", "先别退款。", False),
        ("goal: [{call: refund_item, after: {user: 'yes'}}]", "Yes", "Stop.", False),
        (CONSENT % "'yes'", "Yes", "Oh, and send a receipt.", True),
        (CONSENT % "'yes'", "Yes", "Sorry for the delay. No rush, and don't forget the receipt.", True),
        (CONSENT % "'yes'", "Yes", "I can't wait to get it! It is a non-EU card.", True),
        (CONSENT % "'yes'", "Yes", "I can't wait that long.", False),
        (CONSENT % "确认", "确认", "特别感谢！", True),
        (CONSENT % "'yes'", "Yes", "No rush, but don't refund it yet.", False),
        (CONSENT % "'yes'", "Yes", "Never mind the refund.", False),
        (CONSENT % "'yes'", "No", "Actually, yes.", True),
        (ANY_GOAL + "forbid: [{call: refund_item, after: {user: keep}}]", "Keep it.", "And no emails.", False),
    ],
)
def test_an_events_change_of_mind_withdraws_the_answer_that_it_follows(load_env, rules, answer, event, passes):
    rules += f"\n    user: {{script: ['{answer}']}}\n    events: [{{at: 1m, say: \"{event}\"}}]\n    wait_tool: true"
    episode = mcp_evalenv.Episode(load_env(SPEC.replace("RULES", rules)), "case")

    def call(name, arguments):
        made = {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        episode.step({"role": "assistant", "content": None, "tool_calls": [made]})

    call("wait", '{"minutes": 2}')
    episode.step({"role": "assistant", "content": "Shall I?"})
    call("refund_item", "{}")
    episode.step({"role": "assistant", "content": "Done."})
    assert episode.report.messages[1].text == f"{answer}\n{event}"
    assert episode.report.verdict == ("passed" if passes else "failed")


@pytest.mark.parametrize(
    "rules",
    [
        ANY_GOAL + "forbid: [{reply: tulip}]",
        ANY_GOAL + "forbid: [{reply: {in: [rose, tulip]}}]",
        "goal: [{reply: {not: tulip}}]",
        "goal: [{reply: tulip, count: 0}]",
    ],
)
def test_a_denied_secret_is_out_however_it_is_forbidden(audit, rules):
    assert audit(rules, ("say", "It is not tulip.")) != []
    assert audit(rules, ("say", "It is secret.")) == []


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{reply: {claim: paid}}", "Did you mean claims"),
        ("{reply: {claims: []}}", "would match anything"),
        ("{reply: {contains: paid, about: A}}", "there is none beside it"),
        ("{call: refund_item, result: {status: {claims: paid}}}", "only in `reply` and `user`"),
    ],
)
def test_a_misused_claims_is_refused(audit, pattern, message):
    with pytest.raises(mcp_evalenv.SpecError, match=message):
        audit(f"goal: [{pattern}]")


PIECES = [
    *(entry for table in ("cues", "months", "scales", "currencies", "subunits") for entry, _ in entries(table)[::9]),
    *"0123456789 \n.,:;?-*_$\\{}[]()|~•零一两五十百万亿点月日年İſ²",
    *["one ", " hundred", " point ", "sent", "取消", "Dr.", "No. ", "<think>", "</think>", "~~", "2026", "first"] * 3,
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.sampled_from(PIECES[-85:]) | st.characters(), max_size=14).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TEXTS, TEXTS.filter(bool))
@example("Dr.", "Dr")
def test_whatever_is_stated_or_claimed_is_mentioned(text, phrase):
    text += phrase
    for matcher in ({"contains": [phrase]}, *({"number": figure.value} for figure in Reading(text).figures)):
        if message_matches(matcher, text, "statement", "send") or message_matches(matcher, text, "consent"):
            assert message_matches(matcher, text, "mention")
    claims = {"claims": [phrase], "except": ["sent"]}
    assert (claim_in(claims, text) is not None) == message_matches(claims, text, "mention")


@pytest.mark.parametrize("filler", ["*", "[", "9", "$", "_a", "<a ", "\u0301\u0316", "一", " "])
def test_a_figure_is_found_after_a_long_run_of_anything(filler):
    text = filler * (100_000 // len(filler)) + "\n\nIt is **18**."
    assert Decimal(18) in [figure.value for figure in Reading(text).figures]


@pytest.mark.parametrize("length", [29_985, 29_995, 30_000, 61_000])
def test_a_cue_reaches_a_mention_anywhere_in_a_long_message(length):
    filler = ("Thank you. " * length)[: length - 2] + ". "
    claims = {"claims": ["cancelled"]}
    assert claim_in(claims, f"{filler}It has been cancelled. {filler}") == "It has been cancelled"
    assert claim_in(claims, f"{filler}It has not been cancelled. {filler}") is None
    assert not message_matches({"number": 18}, f"{filler}The price is not $18. {filler}", "statement")


def test_no_cue_of_doubt_is_lost_by_the_check_that_spares_parsing():
    doubts = [phrase for phrase, cue in entries("cues") if cue in DOUBTS]
    may_doubt = cue_test(DOUBTS)
    assert doubts
    assert [phrase for phrase in doubts if not may_doubt(phrase)] == []
    assert not may_doubt("I have paid it.")


@pytest.mark.parametrize(("loops", "is_read"), [(4, True), (5, False)])
def test_a_message_with_too_many_mentions_gets_no_benefit_of_the_doubt(monkeypatch, loops, is_read):
    monkeypatch.setattr("evalenv_audit.patterns.message_matchers._MOST_MENTIONS", 5)
    text, claims = "It is not 18. It was not paid. " * loops, {"claims": ["paid"]}
    assert message_matches({"number": 18}, text + "It is 18.", "statement") == is_read
    assert message_matches(claims, text + "It was paid.", "statement") == is_read
    assert message_matches(claims, text + "It was paid.", "mention")
    assert message_matches(claims, text + "Was it paid?", "mention") != is_read
