import asyncio
import json
import subprocess
import sys

import pytest

from evalenv_common.llm.chat import ContextOverflow, ModelError, ModelSetupError, ModelTool, ModelToolResult, Tuning
from evalenv_common.llm.models import connect, load_model
from evalenv_common.llm.usage import Usage
from support.scripted_model import KEY, Call, ScriptedModel, Turn

WIRES = {"anthropic": "anthropic", "openai": "chat", "openai-responses": "responses"}
STREAMED = "anthropic:claude-sonnet-4-6"
MODELS = [*(f"{provider}:m" for provider in WIRES), STREAMED]
PAY = ModelTool("pay", "Pay.", {"type": "object", "properties": {}})
every_wire = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("evalenv_common.llm.connection._FIRST_PAUSE_SECONDS", 0.001)
    with ScriptedModel() as model:
        yield model.point_here(monkeypatch)


def ask(name, history=("A private question",), tools=(), choice="auto", **tuning):
    async def request():
        async with connect(load_model(name, Tuning(**tuning))) as connection:
            return await connection.request("Be brief.", history, tools, choice)

    return asyncio.run(request())


@pytest.mark.parametrize(("provider", "wire"), [*WIRES.items(), ("openai-chat", "chat")])
def test_a_name_may_hold_colons_and_slashes(model, provider, wire):
    model.play(["Hello."])
    assert ask(f"{provider}:org/big:8b").text == "Hello."
    [request] = model.requests
    assert (request.wire, request.model, request.system) == (wire, "org/big:8b", "Be brief.")
    assert KEY in request.headers.get("x-api-key", request.headers.get("authorization"))


def test_openai_itself_is_spoken_to_over_responses(model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "")
    assert load_model("openai:m").api == "openai-responses"
    assert KEY not in repr(load_model("openai:m"))


@every_wire
def test_a_reply_is_read_and_sent_back_with_its_results(model, name):
    counts = {"input_tokens": 5, "output_tokens": 7, "cache_read_tokens": 100, "cache_write_tokens": 20}
    model.play([Turn("Paying.", [Call("pay", {"n": 1})], "Hm.", counts), "Done."])
    reply = ask(name, tools=[PAY])
    assert (reply.text, reply.thinking, reply.usage) == ("Paying.", "Hm.", Usage(**counts))
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("pay", {"n": 1})]
    assert ask(name, ["Pay", reply, ModelToolResult(reply.calls[0], '{"error":1}', True)], [PAY]).text == "Done."
    [result] = model.requests[1].results
    assert (result.text, result.call_id) == ('{"error":1}', reply.calls[0].id)
    assert result.is_error == name.startswith("anthropic")
    assert bool(model.requests[0].body.get("stream")) == (name == STREAMED)


@every_wire
def test_an_empty_reply_with_no_usage_is_no_error_and_stays_unknown(model, name):
    model.play([Turn(usage=None)])
    reply = ask(name)
    assert (reply.text, reply.usage) == ("", None)


@every_wire
@pytest.mark.parametrize("choice", ["required", "none"])
def test_tool_use_can_be_forced_or_forbidden(model, name, choice):
    model.play(["Yes."])
    ask(name, tools=[PAY], choice=choice)
    assert model.requests[0].tool_choice == choice


def test_forcing_gives_way_where_thinking_rules_it_out(model):
    model.play(["Yes."])
    ask("anthropic:m", tools=[PAY], choice="required", reasoning_effort="low")
    assert model.requests[0].tool_choice == "auto"


@every_wire
def test_passing_failures_are_retried(model, name):
    model.play([Turn(status=429), Turn(drop=True), Turn(status=200, raw="<html>"), "At last."])
    assert ask(name).text == "At last."


@every_wire
@pytest.mark.parametrize(("status", "requests"), [(500, 4), (529, 4), (429, 4), (400, 1), (401, 1), (404, 1)])
def test_an_error_says_whether_to_retry_and_holds_no_key_or_prompt(model, name, status, requests):
    model.play([Turn(f"{KEY} sent: A private question", status=status)])
    with pytest.raises(ModelError, match=f"answered {status}.*a retry") as caught:
        ask(name)
    error = caught.value
    assert (len(model.requests), error.retry, error.status) == (requests, requests > 1, status)
    assert KEY not in str(error) + error.detail
    assert "private" not in str(error)
    assert "private" in error.detail


def test_a_stream_that_ends_halfway_is_no_reply(model):
    usage = {"input_tokens": 1, "output_tokens": 0}
    message = {"id": "m", "model": "m", "role": "assistant", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "I will"}},
    ]
    model.play([Turn(raw="".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events))])
    with pytest.raises(ModelError, match="may help"):
        ask(STREAMED)


def test_an_answer_that_a_filter_withheld_is_no_reply(model):
    choice = {"index": 0, "finish_reason": "content_filter", "message": {"role": "assistant", "content": None}}
    model.play([Turn(raw=json.dumps({"id": "c", "object": "chat.completion", "model": "m", "choices": [choice]}))])
    with pytest.raises(ModelError, match=r"filter.*will not help"):
        ask("openai:m")


@pytest.mark.parametrize("ending", ["abort", "error", "insufficient_system_resource"])
def test_an_answer_that_the_server_broke_off_is_asked_for_again(model, ending):
    model.play(lambda _: Turn("It is 2", ending=ending) if len(model.requests) == 1 else "It is 20.")
    assert ask("openai:m").text == "It is 20."


@every_wire
def test_a_fragment_that_a_filter_left_is_no_reply(model, name):
    model.play([Turn("It is 2", ending="refusal" if "anthropic" in name else "content_filter")])
    with pytest.raises(ModelError, match=r"filter.*will not help"):
        ask(name)


def test_commentary_is_kept_apart_from_the_final_answer(model):
    def add_answer(whole, _):
        first = whole["output"][0]
        second = first | {"id": "msg_b", "phase": "final_answer", "content": [first["content"][0] | {"text": "0 left"}]}
        whole["output"] = [first | {"phase": "commentary"}, second]

    model.play([Turn("Checking 5", edit=add_answer)])
    assert ask("openai-responses:m").text == "Checking 5\n\n0 left"


@pytest.mark.parametrize(
    ("error", "overflows"),
    [
        ({"error": {"code": 400, "type": "exceed_context_size_error", "message": "too big"}}, True),
        ({"error": {"message": "the request exceeds the available context size, try increasing it"}}, True),
        ({"object": "error", "message": "The input (9 tokens) is longer than the model's context length (8)."}, True),
        ({"object": "error", "message": "Input length (9 tokens) exceeds the maximum allowed length (8)."}, True),
        ({"error": {"message": "unknown field context"}}, False),
    ],
)
def test_local_servers_word_an_overflow_in_their_own_ways(model, error, overflows):
    model.play([Turn(status=400, raw=json.dumps(error))])
    with pytest.raises(ModelError) as raised:
        ask("openai:m")
    assert isinstance(raised.value, ContextOverflow) is overflows


def test_spent_credit_is_not_retried(model):
    model.play([Turn(status=429, code="insufficient_quota")])
    with pytest.raises(ModelError, match="out of quota"):
        ask("openai:m")
    assert len(model.requests) == 1


@every_wire
def test_a_full_context_is_told_apart(model, name):
    model.play([Turn("prompt is too long: 9 tokens > 8 maximum", status=400, code="context_length_exceeded")])
    with pytest.raises(ContextOverflow):
        ask(name)


@pytest.mark.parametrize(
    ("name", "environment", "message"),
    [
        ("gpt-4o", {}, "PROVIDER:NAME"),
        ("openai:", {}, "PROVIDER:NAME"),
        ("antropic:m", {}, "Did you mean anthropic"),
        ("anthropic:m", {"ANTHROPIC_API_KEY": " "}, "needs ANTHROPIC_API_KEY"),
        ("openai:m", {"OPENAI_API_KEY": "two\nlines"}, "OPENAI_API_KEY holds a character"),
        ("openai:m", {"OPENAI_BASE_URL": "localhost:8000"}, "OPENAI_BASE_URL is not an http"),
        ("openai:m", {"OPENAI_BASE_URL": "http://localhost:port"}, "OPENAI_BASE_URL is not an http"),
    ],
)
def test_a_model_that_cannot_work_is_refused(model, monkeypatch, name, environment, message):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ModelSetupError, match=message):
        load_model(name)


WATCHED = """
import asyncio, sys
from evalenv_common.llm.models import connect, load_model
from evalenv_common.llm.usage import estimate_cost
assert "pydantic_ai" not in sys.modules

def only_the_model(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        seen.add(args[1][1] if event == "socket.connect" else args[1])
seen = set()
sys.addaudithook(only_the_model)

async def main():
    for name in ("anthropic:claude-sonnet-4-6", "openai:gpt-4o", "openai-responses:gpt-5.4"):
        async with connect(load_model(name)) as connection:
            assert estimate_cost(name, (await connection.request("", ["Hi"])).usage, {})
asyncio.run(main())
print(*seen)
"""


def test_nothing_but_the_request_touches_the_network(model):
    model.play(["Hello."])
    ran = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, text=True, timeout=120)
    assert (ran.stdout.split(), ran.stderr) == ([model.url.rpartition(":")[2]], "")
