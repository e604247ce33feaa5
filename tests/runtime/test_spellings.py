"""What depends on neither the client's spelling nor the host's time zone."""

import time

import pytest

import mcp_evalenv
from evalenv_audit.patterns.jq_program import run_jq
from mcp_evalenv.runtime.spellings import Spellings, lost_in_respelling
from support.shop import shop

UNIT = {"enum": ["m²", "kg"]}


def test_a_choice_is_taken_as_claude_code_spells_it_and_stored_as_the_author_did(write_env):
    spec = shop("task: Refund.\ngoal: [{insert: refunds, values: {way: 卡（旧）, note: m2}}]").replace(
        "voucher", "卡（旧）"
    )
    attempt = mcp_evalenv.load(write_env(spec)).start("it")
    assert attempt.call("refund", {"order_id": "A-1", "amount": 1, "way": "卡(新)"}).outcome == "invalid"
    assert attempt.call("refund", {"order_id": "A-1", "amount": 1, "way": "卡(旧)", "note": "m2"}).outcome == "ok"
    assert attempt.audit().verdict == "passed"


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        ({"items": {"$ref": "#/$defs/unit"}}, ["m2", "kg", "m3"], ["m²", "kg", "m3"]),
        ({"anyOf": [{"const": "m²"}, {"type": "null"}]}, "m2", "m²"),
        ({"anyOf": [UNIT, {"type": "string"}]}, "m2", "m2"),
        ({"enum": ["m²", "m2"]}, "m2", "m2"),
        ({"enum": ["m²", "m₂"]}, "m2", "m2"),
        ({"type": "string"}, "m2", "m2"),
        ({"enum": ["a\u200cb"]}, "ab", "a\u200cb"),
        ({"properties": {"m²": UNIT}}, {"m2": "m2"}, {"m²": "m²"}),
        ({"properties": {"m²": {}}}, {"m2": 1, "m²": 2}, {"m2": 1, "m²": 2}),
        ({"$ref": "#"}, {"a": {"a": "m2"}}, {"a": {"a": "m2"}}),
    ],
)
def test_only_what_has_one_meaning_is_respelled(schema, sent, meant):
    assert Spellings({"properties": {"a": schema}, "$defs": {"unit": UNIT}}).restore({"a": sent}) == {"a": meant}


def test_what_respelling_loses_is_named():
    assert lost_in_respelling({"properties": {"a": UNIT, "b": {"enum": ["m2"]}}}) is None
    assert "could not tell" in lost_in_respelling({"properties": {"a": {"enum": ["m²", "kg", "m2"]}}})
    assert "another pattern" in lost_in_respelling({"properties": {"a": {"pattern": "^m²$"}}})


def test_jq_keeps_to_utc(monkeypatch):
    program = '[strflocaltime("%H %s %%s"), localtime[3], (gmtime | strftime("%s")), ("3600" | strptime("%s")[3])]'
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            assert run_jq(program, 3600) == ["01 3600 %s", 1, "3600", 1]
    finally:
        time.tzset()
