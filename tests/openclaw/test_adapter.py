"""What needs no OpenClaw: settings, and how a turn's ending is read. The events are shaped as 2026.9.6 gives them."""

import asyncio
import json
import sys

import pytest

from mcp_evalenv import AgentError, AgentSettings, AgentStopped, Briefing, EvalEnvError
from mcp_evalenv.agents.base import Trace, total_usage
from mcp_evalenv.agents.openclaw import OpenClawEvents
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.sandbox.base import Finished

INSTRUCTED = {"type": "instructed"}
SENDING = {"type": "sending", "toolCallId": "c1"}
RECEIVED = {"type": "received", "toolCallId": "c1", "result": {"content": "no, not on 4111"}}


def answer(text="", stop="stop", **more):
    message = {"content": [{"type": "text", "text": text}], "stopReason": stop, "usage": {"input": 7, "output": 1}}
    return {"type": "assistant", "message": message | {"provider": "openai", "model": "m"} | more}


def refusal(**details):
    message = {"toolCallId": "c1", "toolName": "env__pay", "content": "no", "isError": True, "details": details}
    return {"type": "toolResult", "message": message}


def summary(*tools, payloads=(), **meta):
    report = {"tools": {"entries": [{"name": name} for name in tools]}}
    return {"payloads": list(payloads), "meta": {"systemPromptReport": report, **meta}}


@pytest.fixture
def trace():
    return Trace()


@pytest.fixture
def turn(tmp_path, trace):
    def turn(events, printed=None, code=0):
        lines = [json.dumps({"evalenv": 1} | event) for event in events]
        lines += json.dumps(printed or summary("env__pay"), indent=2).splitlines()
        reader = OpenClawEvents(Briefing("a1", "", "", "", [{"name": "pay"}], tmp_path, trace), 60)
        for line in lines:
            reader.take_line(line)
        return reader.reply(Finished(code, "", ""))

    return turn


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use": "openclaw:gpt-5.5"}, "Write openclaw:openai/MODEL"),
        ({"use": "openclaw:antropic/opus"}, "Did you mean anthropic"),
        ({"use": "openclaw", "reasoning_effort": "hihg"}, "Did you mean high"),
        ({"use": "openclaw", "options": {"program": "./none"}}, "npm install -g openclaw"),
        ({"use": "openclaw:anthropic/opus", "options": {"program": sys.executable}}, "Set ANTHROPIC_API_KEY"),
        ({"use": "openclaw", "options": {"program": "true"}}, "did not load the plugin"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run(settings, message, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "")
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with pytest.raises(EvalEnvError, match=message):
        asyncio.run(load_agent(AgentSettings(**settings)))


def test_a_refusal_by_the_server_is_no_error_and_a_tool_that_remains_is_recorded(turn, trace):
    events = [INSTRUCTED, SENDING, refusal(mcpServer="env"), answer("Sorry.")]
    assert turn(events, summary("env__pay", "exec")) == "Sorry."
    assert trace.tools_offered == ["exec", "pay"]


def test_tokens_that_only_the_summary_has_are_counted_once(turn, trace):
    whole = {"provider": "openai", "model": "m", "usage": {"input": 20, "output": 1}}
    turn([INSTRUCTED, answer("Done.")], summary("env__pay", agentMeta=whole))
    assert (total_usage(trace).input_tokens, total_usage(trace).output_tokens) == (20, 1)


def test_a_reply_that_was_cut_at_the_output_limit_fails(turn):
    with pytest.raises(AgentStopped, match="cut off"):
        turn([INSTRUCTED, answer("It is 2", stop="length")])


def test_stars_that_the_user_wrote_are_no_mask(turn):
    message = {"role": "user", "content": "It is ****1234."}
    assert (
        turn([INSTRUCTED, {"type": "user", "message": message}, {"type": "recalled", **message}, answer("So.")])
        == "So."
    )


def test_a_silent_model_has_replied_with_nothing(turn):
    printed = summary("env__pay", payloads=[{"text": "No answer", "isError": True}], error={"kind": "incomplete_turn"})
    assert turn([INSTRUCTED, answer()], printed, code=1) == ""


@pytest.mark.parametrize(
    ("events", "printed", "code", "message", "retry"),
    [
        ([INSTRUCTED, answer(stop="error", errorMessage="401 bad key")], None, 1, "401 bad key", False),
        ([INSTRUCTED, answer(stop="error", errorMessage="429 over 400 a day")], None, 1, "429", True),
        ([INSTRUCTED, SENDING, refusal()], None, 0, "could not make a call of pay", True),
        ([INSTRUCTED, answer("Done.")], summary("exec"), 0, "only 0 of the 1 tools", True),
        ([INSTRUCTED, answer("Done.")], None, 9, "exited with code 9", True),
        ([INSTRUCTED, answer(stop="toolUse")], None, 0, "exited with code 0", True),
        ([answer("Done.")], None, 0, "did not give its model the policy", False),
        ([INSTRUCTED, RECEIVED, refusal(mcpServer="env")], None, 0, "cut or masked a result of pay", False),
        ([{"type": "recalled", "role": "user", "content": "cvv=***"}], None, 0, "masked a part", False),
        ([INSTRUCTED, answer()], summary("env__pay", payloads=[{"text": "Paid."}]), 0, "without the policy", False),
        ([], {"error": {"message": "bad config"}}, 1, "bad config", True),
    ],
)
def test_a_failure_that_is_not_the_agents_is_an_error(turn, events, printed, code, message, retry):
    with pytest.raises(AgentError, match=message) as raised:
        turn(events, printed, code)
    assert raised.value.retry is retry


@pytest.mark.parametrize(("calls", "ending"), [([], AgentError), ([answer(stop="toolUse")], AgentStopped)])
def test_a_full_context_is_the_agents_doing_only_once_it_has_answered(turn, calls, ending):
    events = [INSTRUCTED, *calls, answer(stop="error", errorMessage="400 too long")]
    with pytest.raises(ending):
        turn(events, summary(error={"kind": "context_overflow"}), code=1)
