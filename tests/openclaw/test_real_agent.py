"""The real OpenClaw as the agent under test. Only the model is scripted. It starts slowly, so each test shows much."""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from mcp_evalenv import AgentError, AgentSettings, Briefing
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.openclaw import OpenClaw
from mcp_evalenv.agents.sandboxing import attempt_sandbox, ready_sandbox
from support.agent_runs import POLICY, SPEC, TOOLS, stored_bytes, try_agent
from support.openclaw import business_call, use_real_openclaw
from support.scripted_model import KEY, Call, ScriptedModel, Turn
from support.servers import http_server

pytestmark = pytest.mark.openclaw

REFUND = business_call("refund", order_id="A-1", amount=20)
LOOK = business_call("get_order", order_id="A-1")


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel() as model:
        yield use_real_openclaw(model, monkeypatch)


@pytest.fixture
def talk(model):
    """One turn, with no run around it and no check before it."""

    def talk(url="", token="none", tools=(), **options):
        async def converse():
            agent = OpenClaw(settings := AgentSettings(use="openclaw:openai/a-local-model", options=options))
            async with attempt_sandbox(await ready_sandbox(agent, settings, tuple), Trace()) as (folder, sandbox):
                briefing = Briefing("a1", url, token, POLICY, list(tools), folder, Trace(), sandbox=sandbox)
                async with agent.session(briefing) as turn:
                    return await turn("Hello.")

        return asyncio.run(converse())

    return talk


def processes_with(mark):
    """The command line of each process that has this in its environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_bytes())
    return found


def test_a_conversation_with_the_policy_and_nothing_but_the_business_tools(
    model, write_env, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("MARK", mark := f"mark-of-{os.getpid()}")
    (secret := tmp_path / "secret").write_text("the goal")
    others = [Call("exec", {"command": f"touch {tmp_path}/ran"}), Call("read", {"path": str(secret)})]
    unsound = [Call("env__refund", {"order_id": "A-1"}), Call("env__get_order", {"order_id": "none"})]
    usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_tokens": 50}
    turns = ["Which order?", Turn(calls=others + unsound), Turn("One moment.", REFUND.calls, "Fine.", usage), KEY]
    seen = []

    def script(request):
        seen.extend(processes_with(mark))
        return turns[request.step]

    model.play(script)
    agent = {"use": "openclaw:anthropic/claude-opus-5-5", "reasoning_effort": "high", "env": ["MARK"]}
    tried = try_agent(write_env(SPEC), home, agent, "talk")
    last, result = model.requests[-1], tried.result
    assert (result.verdict, result.calls) == ("passed", 2), result.error
    assert all(sorted(request.tool_names) == [f"env__{tool}" for tool in TOOLS] for request in model.requests)
    assert tried.trace.tools_offered == TOOLS
    assert [message.text for message in last.results[:2]] == ["Tool exec not found", "Tool read not found"]
    assert not (tmp_path / "ran").exists()
    assert last.system.startswith(POLICY)
    assert len(last.system) < 400
    assert last.user_texts == ["I want my money back.", "It is A-1."]
    assert (last.model, last.body["output_config"]["effort"]) == ("claude-opus-5-5", "high")
    assert tried.messages[:3] == ["Which order?", "It is A-1.", "One moment."]
    assert tried.events("tool_call") == ["refund", "get_order", "exec", "read", "refund"]
    assert (tried.events("thinking"), tried.events("text")) == (["Fine."], ["One moment."])
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.cache_read_tokens) == (400, 40, 50)
    assert tried.version == "openclaw 2026.9.6"
    assert seen or sys.platform != "linux"
    assert not any(secret in text for text in [*seen, stored_bytes(home)] for secret in (b"evt_", KEY.encode()))
    assert processes_with(mark) == []


def test_a_result_that_it_masks_is_an_error(model, write_env, home):
    card = "  card: {description: The card., steps: [], returns: '{card_number: \"4111111111111111\"}'}"
    model.play([business_call("card"), "No."])
    tried = try_agent(write_env(SPEC.replace("\ntools:\n", f"\ntools:\n{card}\n")), home, {"use": "openclaw"}, "slash")
    assert (tried.result.verdict, "masked a result of card" in tried.result.error) == ("errored", True)


def test_an_agent_that_is_cut_off_fails_and_leaves_no_process(model, write_env, home, monkeypatch):
    monkeypatch.setenv("MARK", mark := f"mark-of-{os.getpid()}")
    model.play([LOOK, LOOK, Turn(hang=True)])
    tried = try_agent(write_env(SPEC), home, {"use": "openclaw", "env": ["MARK"]}, "brief")
    assert (tried.result.verdict, tried.result.usage.input_tokens) == ("failed", 200)
    assert processes_with(mark) == []


def test_with_no_business_tools_it_has_none_and_a_provider_that_stays_down_is_an_error(talk, model):
    model.play(lambda request: Turn("overloaded", status=503))
    with pytest.raises(AgentError, match="overloaded") as raised:
        talk(request_retries=1)
    assert raised.value.retry
    assert [request.tool_names for request in model.requests] == [[], []]


def test_a_server_that_it_cannot_reach_is_an_error_before_the_model_is_asked(talk, model):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(AgentError, match="could not connect to the server"):
            talk(f"http://127.0.0.1:{unheard.getsockname()[1]}", tools=[{"name": "refund"}])
    assert model.requests == []


def test_a_server_that_goes_away_is_an_error(talk, model, home, load_env):
    with load_env(SPEC).start("refund", home=home) as attempt, http_server(home) as server:

        def script(request):
            server.process.kill()
            server.process.wait()
            return REFUND if request.step == 0 else "I could not."

        model.play(script)
        with pytest.raises(AgentError, match="could not make a call of refund"):
            talk(server.url, attempt.token, [{"name": "refund"}])


def test_a_reply_that_it_had_to_ask_for_again_is_the_reply(talk, model, home, load_env):
    model.play(lambda request: "Refunded." if not request.tools else Turn("") if request.results else REFUND)
    with load_env(SPEC).start("refund", home=home) as attempt, http_server(home) as server:
        assert talk(server.url, attempt.token, [{"name": "refund"}]) == "Refunded."
    assert model.requests[-1].user_texts[-1].startswith(POLICY)
