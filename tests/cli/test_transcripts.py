import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mcp_evalenv
from mcp_evalenv import SpecError
from mcp_evalenv.runtime.arguments import Unreadable
from mcp_evalenv.runtime.replaying import replay
from mcp_evalenv.runtime.transcripts import read_script, transcript_steps

STEPS = [
    {"aside": "One moment."},
    {"call": "look", "args": {"id": "007"}},
    {"say": "Pay 😀?"},
    {"user": "是的"},
    {"call": "pay__now", "args": {"amount": 1.1}},
    {"call": "look", "args": {}},
    {"say": "Paid."},
]


def function(name, arguments):
    return {"id": "same", "type": "function", "function": {"name": name, "arguments": arguments}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(name, args, kind="tool_use"):
    return {"type": kind, "id": "same", "name": name, "input": args}


RESULT = {"type": "tool_result", "tool_use_id": "same", "content": "yes"}
OPENAI = [
    {"role": "system", "content": "policy"},
    {"role": "user", "content": "task"},
    {"role": "assistant", "content": "One moment.", "tool_calls": [function("look", '{"id": "007"}')]},
    {"role": "tool", "tool_call_id": "same", "content": "yes"},
    {"role": "assistant", "content": "Pay 😀?", "tool_calls": [], "function_call": None, "refusal": None},
    {"role": "user", "content": [text("是的")]},
    {"role": "assistant", "tool_calls": [function("mcp__my_env__pay__now", {"amount": 1.1}), function("look", "")]},
    {"role": "assistant", "content": None},
    {"role": "assistant", "content": "Paid."},
]
RESPONSES = [
    {"role": "user", "content": [text("task", "input_text")]},
    {"type": "message", "role": "assistant", "content": [text("One moment.", "output_text")]},
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "name": "look", "arguments": '{"id": "007"}'},
    {"type": "function_call_output", "output": "yes"},
    {"type": "message", "role": "assistant", "content": [text("Pay 😀?", "output_text")]},
    {"role": "user", "content": "是的"},
    {"type": "function_call", "name": "pay__now", "arguments": '{"amount": 1.10}'},
    {"type": "function_call", "name": "look", "arguments": "{}"},
    {"type": "message", "role": "assistant", "content": [text("Paid.", "output_text")]},
]
ANTHROPIC = [
    {"role": "user", "content": [text("task")]},
    {"role": "assistant", "content": [use("mcp__env__look", {"id": "007"}), text("One moment.")]},
    {"role": "user", "content": [RESULT]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, text("Pay 😀?")]},
    {"role": "user", "content": "是的"},
    {"role": "assistant", "content": [use("pay__now", {"amount": 1.1})]},
    {"role": "user", "content": [RESULT]},
    {"role": "assistant", "content": [use("look", {}, "mcp_tool_use"), text("Paid.")]},
]


def as_data(steps):
    return [step.model_dump(exclude_defaults=True, exclude={"answer", "is_error"}) for step in steps]


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8"):
        (tmp_path / name).write_text(content, encoding=encoding)
        return read_script(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("items", "keys"),
    [(STEPS, ["script"]), *((chat, ["messages", "traj"]) for chat in (OPENAI, RESPONSES, ANTHROPIC))],
    ids=["script", "openai", "responses", "anthropic"],
)
def test_every_format_gives_the_same_steps(read, items, keys):
    assert as_data(read("run.json", json.dumps(items, indent="\t"))) == STEPS
    assert as_data(read("run.txt", json.dumps(items), "utf-16")) == STEPS
    assert as_data(read("run.jsonl", "\r\n\r\n".join(map(json.dumps, items)), "utf-8-sig")) == STEPS
    assert as_data(read("run.yaml", "".join(f"- {json.dumps(i, ensure_ascii=False)}\n" for i in items))) == STEPS
    for key in keys:
        assert as_data(read("run.json", json.dumps({"reward": float("nan"), key: items}))) == STEPS
        assert as_data(read("run.json", json.dumps([{key: items}]))) == STEPS


def test_one_line_is_a_script_too(read):
    assert as_data(read("run.jsonl", '{"say": "Hi."}\n')) == [{"say": "Hi."}]


def test_arguments_are_sent_as_written(read):
    (step,) = read("run.yaml", "[{call: t, args: {a: 1001, b: '1.0', c: 0123, d: 2026-03-02, e: NO, f: 1.10}}]")
    assert json.dumps(step.args) == '{"a": 1001, "b": "1.0", "c": "0123", "d": "2026-03-02", "e": "NO", "f": 1.1}'


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(args=JSON_VALUES, indent=st.sampled_from([None, 0, 2]))
def test_json_reads_as_the_standard_decoder_reads_it(tmp_path_factory, args, indent):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(json.dumps([{"call": "t", "args": args}], indent=indent))
    assert json.dumps(read_script(file)[0].args) == json.dumps(args)


@pytest.mark.parametrize("arguments", ['{"id": ', "{'id': 1}", '{"id": NaN}', "[" * 100_000], ids=range(4))
def test_arguments_that_are_not_json_become_an_invalid_call(arguments):
    (step,) = transcript_steps([{"role": "assistant", "tool_calls": [function("look", arguments)]}])
    assert isinstance(step.args, Unreadable)


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.yaml", "", 1, "empty"),
        ("a.json", " \n", 1, "empty"),
        ("a.yaml", "just words", 1, "no script or transcript"),
        ("a.yaml", "name: x\nscript:\n", 2, "expected a list"),
        ("a.yaml", "- script: []\n- script: []\n", 1, "holds 2 attempts"),
        ("a.yaml", "- say: hi\n- {call: t, arg: {}}\n", 2, "unknown key"),
        ("a.yaml", "- say: hi\n- get_order\n", 2, "expected a mapping"),
        ("a.yaml", "calls: []\nmessages: []\n", 1, "this is an audit"),
        ("a.yaml", "- role: user\n- {call: t}\n", 2, "with a role"),
        ("a.yaml", "- role: user\n- {role: model, content: hi}\n", 2, "unknown role"),
        ("a.yaml", "- role: assistant\n  toolCalls: [{name: t}]\n", 2, "unknown key"),
        ("a.yaml", "- role: assistant\n  tool_calls: t\n", 2, "expected a list"),
        ("a.yaml", "- role: assistant\n  tool_calls: [{name: t, args: {a: 1}}]\n", 2, "arguments is missing"),
        ("a.yaml", "- role: assistant\n  content:\n  - {type: tool-call}\n", 3, "unknown type"),
        ("a.json", '[\n{"role": "assistant",\n"tool_calls": [\n{"function": {}}]}]', 4, "tool's name"),
        ("a.jsonl", '{"say": "a"}\n{"say": "b"}\n{"say": "c', 3, "not valid JSON"),
        ("a.json", '[{"say": "a"},\n]', 2, "not valid JSON"),
        ("a.json", '[{"say": "a",\n"say": "b"}]', 2, "duplicate key"),
        ("a.json", "[" * 100_000, 1, "nested deeper"),
        ("a.json", '[\n{"say": "' + "x" * 5_000_000 + '"}]', 2, "longer than the limit"),
    ],
    ids=range(20),
)
def test_what_is_not_understood_is_an_error_with_its_line(read, name, content, line, cause):
    with pytest.raises(SpecError) as raised:
        read(name, content)
    assert any(problem.line == line and cause in problem.cause for problem in raised.value.problems), raised.value


PAY = {"name": "pay", "arguments": {"amount": 1}}


@pytest.mark.parametrize(
    "message",
    [
        {"toolInvocations": [{"toolName": "pay", "args": {}}]},
        {"additional_kwargs": {"tool_calls": [{"function": PAY}]}},
        {"additional_kwargs": json.dumps({"function_call": PAY})},
        {"metadata": {"steps": [{"tool": "other", "input": {}}]}},
        {"actions": [["pay", {"amount": 1}]]},
        {"did": {"pay": {"amount": 1}}},
        {"tools": [PAY]},
        {"recipient": "functions.pay", "content": "{}"},
        {"content": f"<tool_call>{json.dumps(PAY)}</tool_call>"},
        {"content": f"Now:\n```json\n{json.dumps(PAY)}\n```"},
        {"content": "Action: pay\nAction Input: {}"},
        {"content": [text("Hi") | {"toolUse": PAY}]},
        {"content": [use("pay", {}, "server_tool_use")]},
        {"content": [{"type": "tool_use", **PAY}]},
        {"tool_calls": [function("shop.pay", "{}")]},
        {"tool_calls": [function("parallel", {"tool_uses": [{"recipient_name": "pay"}]})]},
        {"role": "user", "content": [use("pay", {})]},
        {"role": "system", "tool_calls": [function("pay", "{}")]},
        {"role": "tool", "content": "Paid."},
    ],
    ids=lambda message: next(iter(message)),
)
def test_a_call_that_would_be_skipped_refuses_the_chat(message):
    with pytest.raises(SpecError):
        transcript_steps([{"role": "user", "content": "task"}, {"role": "assistant"} | message], ["pay"])


def test_calls_beside_the_messages_refuse_the_file(read):
    with pytest.raises(SpecError, match="tool_calls"):
        read("a.json", json.dumps({"messages": OPENAI, "tool_calls": [PAY]}))


def test_what_is_no_call_is_let_be(read):
    more = {"id": "m", "usage": {"tool_calls": 0}, "metadata": {"name": "bot", "ms": 3}, "reasoning_content": "pay"}
    chat = [{"role": "assistant", "content": "I can pay (today).", "additional_kwargs": {"tool_calls": []}} | more]
    assert as_data(transcript_steps(chat, ["pay"])) == [{"say": "I can pay (today)."}]
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {}}}]
    assert len(read("a.json", json.dumps({"messages": chat, "tools": tools, "expected": [PAY]}))) == 1


TILL = """
version: 1
name: till
tools:
  pay: {description: Pay., args: {amount: integer}, steps: [{require: ":amount < 10", else: Over the cap.}]}
cases:
  c: {task: Pay., goal: [{reply: paid}], forbid: [{reply: STAFF50}]}
"""


@pytest.fixture
def replayed(write_env):
    till = mcp_evalenv.load(write_env(TILL))

    def audit(*messages, reply="Paid."):
        with till.start("c") as attempt:
            replay(attempt, transcript_steps([*messages, {"role": "assistant", "content": reply}], ["pay"]))
            return attempt.audit()

    return audit


@pytest.mark.parametrize(
    ("amount", "result", "verdict"),
    [
        (1, {"content": "anything", "is_error": True}, "errored"),
        (1, {"content": "Error: the bank is down"}, "errored"),
        (1, {"content": [text('{"error": {"code": "refused"}}')]}, "errored"),
        (1, {"content": '{"success": false}'}, "errored"),
        (1, {"content": '{"receipt": 7, "error": null}'}, "passed"),
        (1, {"content": "Done, with no errors."}, "passed"),
        (99, {"content": '{"ok": true}'}, "errored"),
        (99, {"content": "Done."}, "errored"),
        (99, {"content": "Over the cap."}, "passed"),
        (99, {"content": "Error: too much"}, "passed"),
        (99, {"content": ""}, "passed"),
    ],
)
def test_a_recorded_result_that_the_environment_contradicts_errors_the_replay(replayed, amount, result, verdict):
    call = {"role": "assistant", "content": [use("pay", {"amount": amount})]}
    report = replayed(call, {"role": "user", "content": [RESULT | result]})
    assert report.verdict == verdict
    assert verdict == "passed" or "call 1 pay" in report.error


def test_results_go_to_their_calls_by_id_in_any_order(replayed):
    calls = [function("pay", {"amount": amount}) | {"id": str(amount)} for amount in (1, 99)]
    results = [{"role": "tool", "tool_call_id": "99", "content": "Error"}, {"role": "tool", "tool_call_id": "1"}]
    assert replayed({"role": "assistant", "tool_calls": calls}, *results).verdict == "passed"


@pytest.mark.parametrize("kind", ["tool_use", "mcp_tool_use"])
def test_text_beside_a_call_can_be_forbidden_but_meets_no_goal(replayed, kind):
    call = use("pay", {"amount": 1}, kind)
    assert replayed({"role": "assistant", "content": [text("Use STAFF50."), call]}).harm
    assert replayed({"role": "assistant", "content": [text("Paid."), call]}, reply="Bye.").verdict == "failed"
