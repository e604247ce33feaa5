from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalenv_audit.reading.figures import stated_numbers
from evalenv_common import deadlines
from mcp_evalenv import SpecError

MATCHERS = [
    ("text", "0123", ["0123"], ["123"]),
    ("text", "1.10", ["1.10"], ["1.1"]),
    ("text?", "null", [None], ["null", ""]),
    ("text?", "{not: a}", ["A", None], ["a"]),
    ("text", "{in: [a, {regex: '^b'}]}", ["a", "bc"], ["ab"]),
    ("text?", "{contains: [STRASSE, can't, é]}", ["Straße can’t e\u0301"], ["strasse", None]),
    ("text?", r"{regex: 'n\w+l'}", ["a null b"], ["NULL", None]),
    ("text", "{number: 1786}", ["$1,786.00"], ["17860"]),
    ("text", "{gte: b, lt: d}", ["b", "cz"], ["a", "d"]),
    ("integer?", "{gt: 1, lte: 2.5}", [2], [1, 3, None]),
    ("integer", "{number: 2}", [2], [20]),
    ("number", "1", [1, 1.0], [1.01]),
    ("money", "'49.90'", [49.9], [49.91]),
    ("money?", "{not: {lt: 0.3}}", [0.3, None], [0.29]),
    ("boolean", "No", [False], [True]),
    ("date", "{gt: 2026-03-02}", ["20260303"], ["2026-03-02"]),
    ("datetime", "2026-03-02T10:00+01:00", ["2026-03-02 09:00"], ["2026-03-02T10:00Z"]),
    ("datetime", "{gt: 2026-03-02T09:00Z}", ["2026-03-02T09:00:00.5Z"], ["2026-03-02T10:00+01:00"]),
    ("json", "{is: {a: 1, b: [1]}}", [{"b": [1.0], "a": 1}], [{"a": True, "b": [1]}, {"a": 1}]),
    ("json", "[1, 2]", [[1, 2]], [[2, 1]]),
    ("json", "{unordered: [{gt: 0}, 1]}", [[1, 2], [1, 1]], [[2, 2], [1], [1, 2, 3], {"a": 1}]),
    ("json", "{some: {has: {a: {gt: 1}}}}", [[3, {"a": 2, "b": 0}]], [[{"a": 1}], [], {"a": 2}]),
    ("json", "{contains: 1}", [[2, 1]], [[11], [True]]),
    ("json", """{contains: 'say "hi"'}""", [{"a": ['I SAY "hi"']}], [["say hi"]]),
    ("json", "{regex: '^x@evil$'}", [["a@ours", "x@evil"]], [["x@evil.not"]]),
    ("{references: orders, optional: true}", "{row: {hold: true}}", ["B"], ["A", None]),
]


@pytest.mark.parametrize(("field", "matcher", "matching", "others"), MATCHERS)
def test_a_matcher_reads_fields_and_arguments_by_their_type(case, field, matcher, matching, others):
    additions = f"""
  things:
    fields:
      id: id
      it: {field}
tools:
  put:
    description: Put it.
    args:
      it: {field}
    steps: [do: "insert into things (it) values (:it)"]"""
    goals = f"goal: [{{insert: things, values: {{it: {matcher}}}}}, {{call: put, args: {{it: {matcher}}}}}]"
    audit = case(goals, edit=("\ntools:", additions))
    for value in matching:
        assert audit(("put", {"it": value})).failing == [], value
    for value in others:
        assert audit(("put", {"it": value})).failing == ["goal-1", "goal-2", "no-unexpected-changes"], value


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_regex_that_backtracks_for_ever_errors_the_attempt(case, monkeypatch, in_thread):
    monkeypatch.setattr(deadlines, "REGEX_SECONDS", 0.1)
    audit = case("forbid: [{reply: {regex: '^(a|a)+$'}}]")

    def results():
        return [audit(reply=text) for text in ("a" * 80 + "!", "aaa", "破\n")]

    with ThreadPoolExecutor(1) as pool:
        endless, found, clean = pool.submit(results).result() if in_thread else results()
    assert (endless.verdict, found.verdict, clean.verdict) == ("errored", "failed", "passed")
    assert "did not finish" in endless.report.error


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("$1,786.00, USD1786 or **1 786**.", "1786 1786 1786"),
        ("1.786,50 € or €1.786 or 12,5 or 1.786 or 1'786 or 1,78,600", "1786.5 1786 12.5 1.786 1786 178600"),
        ("-$5, $-5, −5, .5 and 5kg", "-5 -5 -5 0.5 5"),
        ("3-5 days, 10%-20%, 3天-5天, 1,2,3", "3 5 10 20 3 5 1 2 3"),
        ("2k, 1.5M, $2bn, 3 million", "2000 1500000 2000000000 3000000"),
        ("已退款1786元，共2件，余额为-50元", "1786 2 -50"),
        ("１，７８６元 100，200", "1786 100 200"),
        ("1.5万 1万5千 1万5 2万3000 5千克", "15000 15000 15000 23000 5"),
        ("O-1001 HAT136 v1.2.3 user_77 550e8400-e29b-41d4 555-123-4567 订单A12", ""),
        ("2026-03-02T09:00:00Z 3/2/2026 2026/3/2 02.03.2026 at 10:30", ""),
        ("March 2, 2026; 2nd of May; 2 Mar 2026; June 2026; 2026年3月2日", ""),
        ("In March 1786 was paid; on May 2, 49.90; item 1:49.90", "1786 49.9 1 49.9"),
        ("$1786¹ and 1½", "1786 1"),
        pytest.param("9" * 1_100_000, "", id="endless digits"),
    ],
)
def test_a_text_states_exactly_these_numbers(text, numbers):
    assert list(stated_numbers(text)) == [Decimal(number) for number in numbers.split()]


@given(
    cents=st.integers(0, 10**12),
    marks=st.sampled_from([",.", ".,", " ,", "\u202f,", "'.", ("", "."), ("", ",")]),
    frame=st.sampled_from(["${}.", "({} USD)", "EUR {}", "退款{}元。", "O-1001: **£{}**, on 2026-03-02", "{}€"]),
)
def test_a_formatted_amount_states_itself_and_nothing_else(cents, marks, frame):
    amount = Decimal(cents) / 100
    written = f"{amount:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]})
    assert list(stated_numbers(frame.format(written))) == [amount]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("goal: [{insert: payment}]", "Did you mean payments"),
        ("goal: [{insert: payments, values: {amont: 1}}]", "Did you mean amount"),
        ("goal: [{insert: payments, values: {id: 1}}]", "generated id"),
        ("goal: [{insert: payments, where: {amount: 1}}]", "where does not go with insert"),
        ("goal: [{insert: payments, call: pay}]", "has insert and call"),
        ("goal: [{insert: payments, values: {amount: {above: 1}}}]", "unknown operator above"),
        ("goal: [{insert: payments, values: {amount: {}}}]", "would match anything"),
        ("goal: [{insert: payments, values: {amount: lots}}]", "lots"),
        ("goal: [{insert: payments, values: {amount: null}}]", "never null"),
        ("goal: [{insert: payments, values: {amount: {row: {id: A}}}}]", "row needs a field"),
        ("goal: [{insert: payments, values: {amount: {some: 1}}}]", "for JSON values"),
        ("goal: [{update: orders, values: {hold: {gt: true}}}]", "have an order"),
        ("goal: [{update: orders, fields: touched}]", "ignores changes"),
        ("goal: [{update: orders, values: {id: A}}]", "a changed key"),
        ("goal: [{call: pai}]", "Did you mean pay"),
        ("goal: [{call: pay, args: {order: A}}]", "unknown argument order"),
        ("goal: [{call: pay, outcome: fine}]", "not one of its values"),
        ("goal: [{call: pay, when: ':nope'}]", "unknown parameter :nope"),
        ("goal: [{call: pay, after: {call: look, same: amount}}]", "look has no argument amount"),
        ("goal: [{reply: a, after: {call: look, same: order_id}}]", "only one call"),
        ("goal: [{call: pay, after: {insert: payments}}]", "cannot stand in after"),
        ("goal: [{call: pay, count: -1}]", "no number of matches"),
        ("goal: [{reply: ''}]", "would match anything"),
        ("goal: [{reply: {regex: '('}}]", "not a valid regular expression"),
        ("goal: [{sql: delete from orders}]", "expected a select"),
        ("goal: [{jq: '.a |'}]", "does not compile"),
        ("goal: [{any: [[]]}]", "would always hold"),
        ("goal: [{like_reference: true, ignore: memo}]\nreference: []", "ENTITY.FIELD"),
        ("forbid: [{any: [[{call: pay}]]}]", "cannot stand in forbid"),
        ("forbid: [{call: pay, count: 0}]", "always fails"),
        ("forbid: [{insert: payments, undone: true}]", "undone does not go"),
        ("forbid: [{call: look, result: {contians: x}}]", "Did you mean contains"),
        ("forbid: [{call: pay, after: null}]", "after is empty"),
        ("allow: [{update: orders, where: null}]", "where"),
        ("allow: [{insert: payments, count: null}]", "count is empty"),
        ("allow: [{like_reference: true}]", "cannot stand in allow"),
    ],
)
def test_a_pattern_that_cannot_do_its_job_does_not_compile(case, patterns, message):
    with pytest.raises(SpecError, match=r"env_spec\.yaml:\d+") as error:
        case(patterns)
    assert message in str(error.value)
