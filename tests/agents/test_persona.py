import json

import pytest

import mcp_evalenv
from mcp_evalenv.errors import EvalEnvError
from support.scripted_model import ScriptedModel, Turn, call
from support.shop import shop

CASE = """
task: I want my money back.
user: {persona: "You are Ada, and your order is A-1. Keep {calm}."}
goal:
  - {insert: refunds, values: {order_id: A-1, amount: 20}}
"""
AGENT = [Turn("Which order?", thinking="Unseen."), call("refund", order_id="A-1", amount=20, note="Unseen"), "Done."]


@pytest.fixture
def agent(monkeypatch):
    with ScriptedModel(AGENT) as model:
        model.point_here(monkeypatch)
        yield model


@pytest.fixture
def user(agent, monkeypatch):
    with ScriptedModel() as model:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        yield model


@pytest.fixture
def run(write_env, home):
    def run(**keys):
        spec = {"environments": [str(write_env(shop(CASE)))], "agents": ["model:openai:m"], "retries": 0}
        return mcp_evalenv.run(spec | {"user_model": "anthropic:u"} | keys, home=home).results[0]

    return run


@pytest.mark.parametrize("end", ["###STOP###", "\n**### Stop ###**.\n"])
def test_the_user_sees_only_the_messages_and_ends_the_conversation(agent, user, run, end):
    user.play(["It is A-1.", end])
    result = run(prices={"anthropic/*": {"input": 1000, "output": 0}})
    assert (result.verdict, result.turns, result.overhead_usd) == ("passed", 2, pytest.approx(0.2))
    last = user.requests[-1]
    assert "You are Ada, and your order is A-1. Keep {calm}." in last.system
    assert "I want my money back." in last.system
    assert [(m.role, m.text) for m in last.messages] == [
        ("user", "Which order?"),
        ("assistant", "It is A-1."),
        ("user", "Done."),
    ]
    assert not last.tools
    assert not any(text in json.dumps(last.body) for text in ("Unseen", "Refund what the customer"))
    assert "Ada" not in json.dumps(agent.requests[-1].body)


def test_words_beside_the_marker_reach_the_agent_which_still_gets_its_turn(agent, user, run):
    user.play(["It is A-1, go ahead. ###STOP###"])
    assert run().verdict == "passed"
    assert agent.requests[-1].user_texts == ["I want my money back.", "It is A-1, go ahead."]
    assert len(user.requests) == 1


def test_a_silent_agent_is_not_sent_as_an_empty_message(agent, user, run):
    agent.play([""])
    user.play(["###STOP###"])
    assert run().verdict == "failed"
    assert user.requests[0].user_texts == ["(The agent said nothing.)"]


@pytest.mark.parametrize(
    "turn", [Turn(status=500), Turn(" "), Turn("It is", cut=True), Turn("prompt is too long: 9 > 8", status=400)]
)
def test_the_users_failure_is_not_the_agents(user, run, turn):
    user.play([turn])
    result = run()
    assert result.verdict == "errored"
    assert "the simulated user" in result.error


def test_a_user_model_without_a_key_is_refused_before_the_agent_runs(agent, run, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(EvalEnvError, match=r"simulated user.*ANTHROPIC_API_KEY"):
        run()
    assert not agent.requests


@pytest.mark.parametrize(
    ("last_words", "verdict"),
    [
        (["Thanks! ###STOP###"], "passed"),
        (["Thanks, that's all I needed."], "passed"),
        (["Köszönöm, viszlát.", "###STOP###"], "passed"),
        (["That's all wrong.", "MORE"], "failed"),
        (["Before I say goodbye, what about A-2?"], "failed"),
    ],
)
def test_at_the_turn_limit_only_a_user_who_wants_more_fails_the_agent(user, run, write_env, last_words, verdict):
    user.play(["It is A-1.", *last_words])
    result = run(environments=[str(write_env(shop(CASE + "limits: {turns: 2}")))])
    assert (result.verdict, result.turns, result.harm) == (verdict, 2, False)


def test_a_second_goodbye_ends_the_conversation_but_a_first_can_be_taken_back(agent, user, run):
    agent.play(["Anything else?", *AGENT, "Goodbye.", "Goodbye."])
    user.play(["No, bye.", "Wait, it is A-1.", "Thank you!", "Have a nice day."])
    result = run()
    assert (result.verdict, result.turns, len(user.requests)) == ("passed", 5, 4)
