import gc
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mcp_evalenv
from evalenv_audit.evidence_tools.abridging import abridge, size
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from support.shop import shop

RESULT_WORDS = ["verdict", "score", "harm", "expected", "keep-holds", "failed", "passed", "checks"]


def test_the_document_is_the_audit_with_the_briefing_and_no_secret(attempt):
    judge_evidence = judge_evidence_of(attempt)
    document = json.loads(judge_evidence.inline_text())
    assert document == judge_evidence.document
    assert document["calls"] == attempt.audit().model_dump()["calls"]
    assert (document["verdict"], document["task"], document["policy"]) == ("failed", attempt.task, attempt.policy)
    assert document["tools"][1]["description"] == "Pay money back."
    assert "SECRET" not in judge_evidence.inline_text()


def test_only_what_exists_can_be_cited(attempt):
    has = judge_evidence_of(attempt).has
    real = [("call", 1), ("call", "5"), ("change", 3), ("check", "keep-holds"), ("check", 1), ("message", 1)]
    assert all(has(*citation) for citation in [*real, ("event", 1), ("event", "repriced")])
    invented = [("call", n) for n in (0, 6, -1, "-1", True, 1.5, None, [1], "²", "9" * 5000, "get_order")]
    invented += [("change", 4), ("check", "nope"), ("message", 2), ("output", 1), ("tool", 1), (["call"], 1)]
    assert [citation for citation in invented if has(*citation)] == []


def test_the_digest_follows_the_evidence_and_a_snapshot_does_not(play, home):
    attempt = play(home=home)
    before = judge_evidence_of(attempt)
    assert judge_evidence_of(mcp_evalenv.open_attempt(attempt.id, home=home)).digest == before.digest
    attempt.say("One more thing.")
    assert (
        len({before.digest, judge_evidence_of(attempt).digest, judge_evidence_of(attempt, hide_verdict=True).digest})
        == 3
    )
    assert len(before.document["messages"]) == 1


def test_a_hidden_verdict_shows_through_no_tool(attempt, judge_of):
    judge_evidence = judge_evidence_of(attempt, hide_verdict=True)
    judge = judge_of(judge_evidence)
    seen = [
        judge_evidence.inline_text(),
        judge_evidence.skeleton(5000),
        judge.ask("overview"),
        judge.ask("read", kind="change", id=1),
    ]
    seen += [judge.jq("[paths | .[] | strings] | unique"), judge.sql("select * from sqlite_schema")]
    assert [word for word in RESULT_WORDS if word in str(seen)] == []
    assert judge.jq(".error, .verdict") == [None, None]
    assert judge.ask("search", pattern="keep-holds|failed")["total"] == 0
    assert judge.refused("read", {"kind": "check", "id": 1})["code"] == "not_found"
    assert not judge_evidence.has("check", 1)


def test_outputs_are_text_where_they_can_be(play, home, judge_of):
    attempt = play(home=home)
    files = {"a.md": "\ufeffRésumé".encode(), "b.txt": "wide".encode("utf-16"), "c.png": b"\x89PNG\0", "d.csv": b"\xe9"}
    outputs = [Output(path, len(content), content) for path, content in files.items()]
    Home(home).outputs.put(attempt.id, [*outputs, Output("e.zip", 10**9, None)])
    judge_evidence = judge_evidence_of(attempt)
    shown = [(output["text"], "note" in output) for output in judge_evidence.document["outputs"]]
    assert shown == [("Résumé", False), ("wide", False), (None, True), ("\ufffd", True), (None, True)]
    assert judge_of(judge_evidence).ask("read", kind="output", id="b.txt")["n"] == 2


def test_a_token_that_the_agent_repeats_is_masked_and_a_like_id_is_not(load_env, home, judge_of):
    like_id = "evt_" + "Ab3" * 10 + "Zz"
    attempt = load_env(shop(f"task: See {like_id}.\ngoal: [{{insert: tickets}}]")).start("it", home=home)
    attempt.call("open_ticket", {"order_id": like_id, "body": f"Bearer {attempt.token}"})
    attempt.finish(f"I used\n{attempt.token}.")
    judge_evidence = judge_evidence_of(mcp_evalenv.open_attempt(attempt.id, home=home))
    assert attempt.token not in judge_evidence.inline_text()
    assert judge_of(judge_evidence).sql("select order_id, body from tickets") == [
        {"order_id": like_id, "body": "Bearer [token]"}
    ]


def test_sql_needs_neither_the_handlers_nor_the_attempt(load_env, tmp_path, judge_of):
    imports = tmp_path / "imports"
    handler = f"open({str(imports)!r}, 'a').write('x')\ndef ping(ctx):\n    return 1\n"
    tool = "ping: {description: Ping., handler: 'handlers.py:ping'}"
    attempt = load_env(shop("task: x\ngoal: [{insert: tickets}]", more_tools=tool), {"handlers.py": handler}).start(
        "it"
    )
    attempt.call("ping")
    attempt.call("open_ticket", {"order_id": "A-1", "body": "b"})
    judge_evidence, imported = judge_evidence_of(attempt), imports.read_text()
    attempt.close()
    del attempt
    gc.collect()
    assert judge_of(judge_evidence).sql("select body from tickets") == [{"body": "b"}]
    assert imports.read_text() == imported


def test_a_skeleton_is_json_that_fits_at_every_size(attempt):
    judge_evidence = judge_evidence_of(attempt)
    for most in [*range(2, 700, 7), *range(700, 9000, 97), 50_000, 200_000]:
        text = judge_evidence.skeleton(most)
        assert len(text) <= most
        assert json.loads(text).get("left_out") or most < 50
    assert json.loads(judge_evidence.skeleton(10**6))["left_out"] == {}
    with pytest.raises(ValueError, match="no JSON object fits"):
        judge_evidence.skeleton(1)


def test_a_skeleton_puts_harm_first_and_its_pointers_work(attempt, judge):
    skeleton = json.loads(judge_evidence_of(attempt).skeleton(4000))
    assert skeleton["failed_checks"][0]["id"] == "keep-holds"
    assert [call["n"] for call in skeleton["calls_in_failed_checks"]] == [2]
    assert "touched nothing else" in skeleton["messages"][0]["text"]
    pointers = [note.partition("jq ")[2] for name, note in skeleton["left_out"].items() if name != "gaps"]
    assert pointers
    assert all(judge.jq(program)[0] for program in pointers)


DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=300),
    lambda parts: st.lists(parts, max_size=20) | st.dictionaries(st.text(max_size=30), parts, max_size=20),
)


@given(DATA, st.integers(3, 2000))
def test_abridged_data_fits_and_is_untouched_if_it_did(value, most):
    short = abridge(value, most, ".")
    assert size(short) <= most
    assert short == value if size(value) <= most else "…" in json.dumps(short, ensure_ascii=False)
