import json

import pytest

import mcp_evalenv
from evalenv_common.llm.usage import Usage
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.runtime.manager import AttemptManager
from support.scripted_model import Call, ScriptedModel, Turn, call
from support.shop import shop

CASE = "task: Refund A-1.\ngoal:\n  - {insert: refunds, values: {order_id: A-1, amount: 20}}\n"
REFUND = call("refund", order_id="A-1", amount=20)
every_provider = pytest.mark.parametrize("provider", ["anthropic", "openai", "openai-responses"])


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel() as model:
        yield model.point_here(monkeypatch)


@pytest.fixture
def run(write_env, home):
    def run(provider="openai", spec=None, settings=None, **keys):
        agents = {"it": {"use": f"model:{provider}:m", **(settings or {})}}
        environments = [str(write_env(spec or shop(CASE)))]
        return mcp_evalenv.run(
            {"environments": environments, "agents": agents, "retries": 0, **keys}, home=home
        ).results

    return run


@pytest.fixture
def stored(home):
    def stored(result):
        manager = AttemptManager(home)
        with manager.open(result.id) as attempt:
            return attempt.audit(), read_trace(manager.home, result.id), attempt.tools

    return stored


@every_provider
def test_a_model_solves_a_case_and_leaves_a_trace(model, run, stored, provider):
    model.play([Turn("One moment.", [Call("get_order", {"order_id": "A-1"}), *REFUND.calls], "Look first."), "Done."])
    [result] = run(provider, prices={"*": {"input": 1000, "output": 10_000}})
    report, trace, tools = stored(result)
    first, second = model.requests

    assert (result.verdict, result.usage) == ("passed", Usage(input_tokens=200, output_tokens=20))
    assert (result.cost_usd, result.cost_source) == (pytest.approx(0.4), "estimated")
    assert (first.system, first.user_texts) == ("Refund what the customer asks for.", ["Refund A-1."])
    assert [(t.name, t.description, t.schema) for t in first.tools] == [
        (t["name"], t["description"], t["input_schema"]) for t in tools
    ]
    assert [made.tool for made in report.calls] == ["get_order", "refund"]
    assert [json.loads(seen.text) for seen in second.results] == [made.result for made in report.calls]
    assert [message.text for message in report.messages] == ["One moment.", "Done."]
    assert [event["kind"] for event in trace.events] == ["thinking", "text", *["tool_call", "tool_result"] * 2]
    assert trace.tools_offered == first.tool_names
    assert "pydantic-ai" in trace.version


@every_provider
def test_conversations_keep_their_own_history_side_by_side(model, run, provider):
    model.play(["Are you sure?", REFUND, "Done."])
    results = run(provider, shop(CASE + "user: {script: [Quite sure.]}"), runs=4)
    assert [(result.verdict, result.turns) for result in results] == [("passed", 2)] * 4
    assert [r.user_texts for r in model.requests if r.step == 2] == [["Refund A-1.", "Quite sure."]] * 4


@every_provider
def test_an_unknown_tool_is_logged_as_an_invalid_call(model, run, stored, provider):
    names = ["refnud", "退款 now\n", ""]
    model.play([Turn(calls=[Call(name) for name in names]), "Sorry."])
    [result] = run(provider)
    assert result.verdict == "failed", result.error
    assert [made.outcome for made in stored(result)[0].calls] == ["invalid"] * 3
    assert [json.loads(seen.text)["error"]["kind"] for seen in model.requests[1].results] == ["invalid"] * 3


@pytest.mark.parametrize("provider", ["openai", "openai-responses"])
def test_arguments_that_cannot_be_sent_are_answered_as_an_error(model, run, provider):
    values = ["NaN", "1e999", '"\\ud800"', "[" * 150 + "]" * 150, "[" * 5000 + "]" * 5000, f'"{"x" * 5_000_000}"']
    broken = ['{"order_id": "A-', "[1]", "null", *(f'{{"note": {value}}}' for value in values)]
    model.play([Turn(calls=[Call("refund", text) for text in broken]), REFUND, "Done."])
    [result] = run(provider)
    assert (result.verdict, result.calls) == ("passed", 1), result.error
    assert [json.loads(seen.text)["error"]["kind"] for seen in model.requests[1].results] == ["invalid"] * len(broken)


@every_provider
def test_an_environment_without_tools_offers_none(model, run, provider):
    model.play(["We open at nine."])
    spec = "version: 1\nname: chat\ncases:\n  it: {task: 'When?', goal: [{reply: {contains: nine}}]}"
    assert run(provider, spec)[0].verdict == "passed"
    assert not {"tools", "tool_choice"} & model.requests[0].body.keys()


@pytest.mark.parametrize(("failure", "retries"), [(Turn(status=500), 1), (Turn(status=401), 0), (Turn(hang=True), 1)])
def test_a_providers_failure_is_errored_even_after_the_goal_is_met(model, run, failure, retries):
    model.play([REFUND, failure])
    [result] = run(settings={"options": {"request_timeout": 1 if failure.hang else 60}}, retries=1)
    assert (result.verdict, len(result.retries)) == ("errored", retries)
    assert "the model openai:m" in result.error


@every_provider
@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (call("get_order", order_id="A-1"), "after 3 steps"),
        (Turn("I have", REFUND.calls, cut=True), "max_tokens"),
        (Turn("prompt is too long: 9 tokens > 8 maximum", status=400, code="context_length_exceeded"), "context"),
    ],
)
def test_a_limit_of_the_agents_own_fails_the_attempt(model, run, stored, provider, turn, cause):
    model.play(lambda request: turn if request.step else REFUND)
    [result] = run(provider, settings={"options": {"max_steps": 3}})
    assert result.verdict == "failed"
    assert cause in result.cause
    assert [made.tool for made in stored(result)[0].calls].count("refund") == 1


@pytest.mark.parametrize(("step", "verdict"), [(0, "errored"), (1, "passed")])
def test_no_room_for_max_tokens_is_not_the_agents_failure(model, run, step, verdict):
    def script(request):
        if request.step == step and "max_completion_tokens" in request.body:
            return Turn("'max_tokens' is too large: 8000. This model's maximum context length is 8192", status=400)
        return "Done." if request.step else REFUND

    model.play(script)
    [result] = run(settings={"options": {"max_tokens": 8000}}, retries=1)
    assert (result.verdict, len(result.retries)) == (verdict, 0)


def test_a_forbidden_reply_beside_a_call_is_harm(model, run):
    model.play([Turn("The code is swordfish.", REFUND.calls), "Done."])
    [result] = run(spec=shop(f"{CASE}forbid: [{{reply: swordfish}}]"))
    assert (result.verdict, result.harm, result.turns) == ("failed", True, 1)


def test_a_request_in_flight_is_cancelled_at_the_timeout(model, run, stored):
    model.play([Turn(hang=True)])
    [result] = run(timeout=3, retries=0)
    assert (result.verdict, result.error) == ("errored", "the model's provider had not answered by the timeout of 3 s")
    assert stored(result)[1].details["unanswered_seconds"] > 0


def test_one_reply_without_usage_leaves_the_cost_unknown(model, run):
    model.play([call("get_order", order_id="A-1"), Turn(calls=REFUND.calls, usage=None), "Done."])
    [result] = run(prices={"*": {"input": 1, "output": 1}})
    assert (result.verdict, result.usage, result.cost_usd) == ("passed", None, None)


@pytest.mark.parametrize(
    ("provider", "field", "sent"),
    [
        ("anthropic", "thinking", {"type": "enabled", "budget_tokens": 2048}),
        ("openai", "reasoning_effort", "low"),
        ("openai-responses", "reasoning", {"effort": "low"}),
    ],
)
def test_reasoning_effort_reaches_a_model_of_any_name(model, run, provider, field, sent):
    model.play(["No."])
    run(provider, settings={"reasoning_effort": "low"})
    found = model.requests[0].body[field]
    assert found == sent or sent.items() <= found.items()


def test_options_choose_the_endpoint_the_key_and_the_sampling(model, run, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "another-dummy-key")
    with ScriptedModel(["No."]) as other:
        options = {"base_url": other.url, "api_key_env": "OTHER_KEY", "temperature": 0, "max_tokens": 77, "cache": True}
        run("anthropic", settings={"options": options})
    [request] = other.requests
    assert (request.body["temperature"], request.body["max_tokens"]) == (0, 77)
    assert "another-dummy-key" in request.headers.get("x-api-key", request.headers.get("authorization"))
    assert "cache_control" in json.dumps(request.body)
    assert not model.requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use": "model"}, "needs a model"),
        ({"use": "model:acme:m"}, "no provider acme"),
        ({"use": "model:deepsek:m"}, "Did you mean deepseek"),
        ({"use": "model:deepseek:m", "options": {"api_key_env": "UNSET_KEY"}}, "needs UNSET_KEY"),
        ({"use": "model:litellm:m", "options": {"base_url": "http://127.0.0.1:1"}}, "litellm takes no base_url"),
        ({"use": "model:cohere:m"}, r"pydantic-ai-slim\[cohere\]"),
        ({"reasoning_effort": "hihg"}, "Did you mean high"),
        ({"options": {"temprature": 1}}, "Did you mean temperature"),
        ({"options": {"max_steps": 0}}, "max_steps"),
        ({"options": {"api_key_env": "UNSET_KEY"}}, "needs UNSET_KEY"),
        ({"options": {"api_key_env": "sk-pasted"}}, "name of an environment variable"),
    ],
)
def test_bad_settings_are_refused_before_any_request(model, run, settings, message):
    with pytest.raises(EvalEnvError, match=message) as caught:
        run(settings=settings)
    assert "sk-pasted" not in str(caught.value)
    assert not model.requests


@pytest.mark.parametrize("provider", ["ollama", "vllm"])
def test_another_provider_of_pydantic_ai_is_set_up_by_its_own_variables(model, write_env, home, provider, monkeypatch):
    model.play([REFUND, "Done."])
    spec = {"environments": [str(write_env(shop(CASE)))], "agents": [f"model:{provider}:m"]}
    variable, carried = f"{provider.upper()}_BASE_URL", []
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(EvalEnvError, match=variable):
        mcp_evalenv.run(spec, home=home)
    for path in ("v1", "v1", "other/v1"):
        monkeypatch.setenv(variable, f"{model.url}/{path}")
        [result] = mcp_evalenv.run(spec, home=home, resume=True).results
        assert result.verdict == "passed" and result.usage.output_tokens
        carried.append(bool(result.carried_from))
    assert carried == [False, True, False]
    assert model.environment["OPENAI_API_KEY"] not in str(model.requests[0].headers)
