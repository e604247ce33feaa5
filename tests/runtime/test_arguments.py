from decimal import Decimal
from functools import reduce

import pytest

ANY = {"let": "select 1 as one"}
ARGS = {
    "text": "text?",
    "count": "integer?",
    "amount": "money?",
    "flag": "boolean?",
    "day": "date?",
    "at": "datetime?",
    "kind": {"enum": ["a", "b"], "default": "a"},
    "legs": {"type": "list?", "items": {"type": "object", "fields": {"n": "integer"}}},
    "blob": "json?",
}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "amount": {"type": "number", "multipleOf": 0.01},
        "flag": {"type": "boolean"},
        "day": {"type": "string", "format": "date"},
        "at": {"type": "string", "format": "date-time"},
        "kind": {"enum": ["a", "b"], "default": "a"},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/leg"}},
        "blob": {},
    },
    "$defs": {"leg": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}},
}
LOOP = []
LOOP.append(LOOP)
BAD = {
    "undeclared": {"txet": "a"},
    "a list": ["a"],
    "a string": "{}",
    "number as text": {"text": 5},
    "text as number": {"count": "5"},
    "boolean as integer": {"count": True},
    "integer as boolean": {"flag": 1},
    "fraction": {"count": 1.5},
    "third decimal": {"amount": 1.005},
    "past 2^53": {"count": 2**53 + 1},
    "past 2^53 as a float": {"count": 1e18},
    "past 64 bits as a float": {"count": 1e300},
    "thousands of digits": {"blob": 10**5000},
    "nan": {"amount": float("nan")},
    "signalling nan": {"amount": Decimal("sNaN")},
    "infinity": {"blob": [float("inf")]},
    "surrogate": {"text": "\ud800"},
    "surrogate in a name": {"\ud800": 1},
    "nul": {"text": "a\0b"},
    "no date": {"day": "tomorrow"},
    "no time": {"at": "2026-02-30T00:00:00Z"},
    "enum": {"kind": "c"},
    "inner field": {"legs": [{}]},
    "huge": {"text": "x" * 2_000_000},
    "huge once escaped": {"text": "\1" * 500_000},
    "bomb": {"blob": reduce(lambda inner, _: [inner] * 10, range(20), "x" * 1000)},
    "deep": {"blob": reduce(lambda inner, _: [inner], range(5000), 1)},
    "loop": {"blob": LOOP},
    "bytes": {"text": b"a"},
}


@pytest.fixture(params=[{"args": ARGS}, {"input_schema": SCHEMA}], ids=["args", "input_schema"])
def attempt(request, with_steps):
    return with_steps(ANY, returns="del(.one)", **request.param)


def test_bad_arguments_are_invalid_and_logged(attempt):
    calls = {name: attempt.call("t", args) for name, args in BAD.items()}
    assert {name: call.outcome for name, call in calls.items()} == dict.fromkeys(BAD, "invalid")
    assert max(len(call.text.encode()) for call in calls.values()) < 1000
    assert "Did you mean text?" in calls["undeclared"].error.message
    report = attempt.audit()
    assert (len(report.calls), report.verdict) == (len(BAD), "failed")
    assert len(report.model_dump_json()) < 20_000


def test_an_omitted_argument_is_its_default_or_null(attempt):
    assert attempt.call("t").result == dict.fromkeys(ARGS) | {"kind": "a"}


def test_good_arguments_arrive_as_they_were_sent(attempt):
    sent = {"text": "'); drop table notes; -- 😀", "count": 2**53 - 1, "amount": 19.99, "flag": False}
    sent |= {"day": "2026-03-02", "at": "2026-03-02T10:00:00Z", "kind": "b", "legs": [{"n": 1}], "blob": {"a": [None]}}
    assert attempt.call("t", sent).result == sent
    assert '"count":3,' in attempt.call("t", {"count": 3.0}).text


def test_null_means_the_default_and_is_invalid_for_a_required_argument(with_steps):
    attempt = with_steps(ANY, args={"a": "text", "b": {"default": "x"}}, returns=".b")
    assert attempt.call("t", {"a": "", "b": None}).result == "x"
    assert attempt.call("t", {"a": None}).error.message == "a: must not be null."
    assert attempt.call("t", {}).error.message == "missing argument a."


def test_a_time_is_bound_in_utc_and_a_list_as_json(with_steps):
    attempt = with_steps(
        {"let": "select a.id from accounts a, json_each(:ids) i where a.id = i.value and seen = :at"},
        args={"at": "datetime", "ids": {"type": "list", "items": "text"}},
    )
    assert attempt.call("t", {"at": "2026-03-01T18:00+08:00", "ids": ["A", "B"]}).result == {"id": "A"}


@pytest.mark.parametrize("name", ["nope", "", "\ud800", "x" * 100_000, None, "notes"], ids=range(6))
def test_a_tool_that_is_not_on_offer_is_unknown(bank, name):
    call = bank(case={"tools": ["note"]}).start("c").call(name)
    assert (call.outcome, call.error.code) == ("invalid", "unknown_tool")
    assert call.error.message.endswith("Tools: note")


def test_an_undeclared_argument_cannot_stand_in_for_a_column(with_steps, fails_cleanly):
    schema = {"properties": {"who": {"type": "string"}}, "additionalProperties": True}
    steps = [{"let": "select vip from accounts where id = :who"}, {"require": ":vip", "else": "Only for VIPs."}]
    for who in ("A", "nobody"):
        fails_cleanly(with_steps(*steps, input_schema=schema), "refused", {"who": who, "vip": True})
    attempt = with_steps(*steps, input_schema=schema, returns=".")
    assert attempt.call("t", {"who": "B", "vip": 7, "more": 1}).result == {"who": "B", "vip": True, "more": 1}


def test_an_undeclared_argument_cannot_clash_with_the_context(with_handler, fails_cleanly):
    fails_cleanly(with_handler("return args", input_schema={"additionalProperties": True}), "refused", {"ctx": 1})


@pytest.mark.parametrize(
    ("step", "kind", "value"),
    [
        ({"do": "insert into notes (account, body) values ('A', :x) returning body"}, "text", "x" * 50_000),
        ({"rows": "select id from notes where body like :x"}, "text", "x" * 60_000),
        ({"do": "update accounts set visits = :x * 5000"}, "integer", 2**53),
        ({"do": "update accounts set rate = :x * 10"}, "number", 1e308),
        ({"let": "select :x * 10 as y"}, "number", 1e308),
        ({"let": "select money(:x * 10) as y"}, "number", 1e308),
        ({"do": "update accounts set balance = balance + :x"}, "money", 9999999999999.99),
    ],
    ids=range(7),
)
def test_an_overflow_by_outsize_arguments_is_the_agents_failure(with_steps, fails_cleanly, step, kind, value):
    fails_cleanly(with_steps(step, args={"x": kind}), "refused", {"x": value})


def test_an_agent_cannot_plant_a_text_that_makes_a_later_call_a_fault(bank):
    attempt = bank().start("c")
    assert attempt.call("note", {"body": "x" * 50_000}).outcome == "ok"
    assert attempt.call("notes").error.code == "too_large"


def test_outsize_arguments_do_not_excuse_another_fault(with_steps, fails_cleanly):
    attempt = with_steps({"do": "update accounts set balance = null"}, args={"x": "text", "n": "number"})
    fails_cleanly(attempt, "fault", {"x": "x" * 50_000, "n": 1e300})
