"""Whose failure an ending is. The events are shaped as Claude Code 2.1.358 and Codex 0.177.3 give them."""

import pytest

from mcp_evalenv import AgentError, AgentStopped, Briefing
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.claude import ClaudeEvents
from mcp_evalenv.agents.codex import CodexEvents
from mcp_evalenv.sandbox.base import Finished

INIT = {"type": "system", "subtype": "init", "tools": [], "mcp_servers": [{"name": "env", "status": "connected"}]}
PROMPTING = {"type": "user", "isSynthetic": True, "message": {"content": [{"type": "text", "text": "Go on."}]}}
SUCCESS = {"type": "result", "subtype": "success"}
COMPLETED = {"type": "turn.completed"}
NO_ROOM = "Codex ran out of room in the model's context window."


def claude_says(text, ending="end_turn"):
    yield {"type": "stream_event", "event": {"type": "message_start", "message": {"model": "m"}}}
    yield {"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}}
    if ending:
        yield {"type": "stream_event", "event": {"type": "message_delta", "delta": {"stop_reason": ending}}}


def claude_fails(cause, **fields):
    return SUCCESS | {"is_error": True, "result": cause, **fields}


def codex_item(kind, **fields):
    return {"type": "item.completed", "item": {"type": kind, **fields}}


def codex_fails(cause):
    return {"type": "turn.failed", "error": {"message": cause}}


SAID = codex_item("agent_message", text="It is 2")


@pytest.fixture
def read(tmp_path):
    def read(events):
        asides = []
        briefing = Briefing("a", "", "", "", [], tmp_path, Trace(), aside=asides.append)
        reader = ClaudeEvents(briefing, 1) if events[0] is INIT else CodexEvents(briefing, 1, "openai:m")
        try:
            for event in events:
                reader.take(event)
            return [*asides, reader.reply(Finished(0, "", ""))]
        except AgentStopped:
            return "failed"
        except AgentError as error:
            return "retried" if error.retry else "errored"

    return read


@pytest.mark.parametrize(
    ("events", "ending"),
    [
        ([claude_fails("Prompt is too long", terminal_reason="prompt_too_long")], "errored"),
        ([*claude_says("a"), claude_fails("Prompt is too long", terminal_reason="prompt_too_long")], "failed"),
        ([*claude_says("a"), claude_fails("API Error: output token maximum", api_error="max_output_tokens")], "failed"),
        ([*claude_says("a"), claude_fails("API Error: flagged", stop_reason="refusal")], "errored"),
        ([claude_fails("API Error: 529", api_error_status=529)], "retried"),
        ([*claude_says("It is 2", None), PROMPTING, *claude_says("0"), SUCCESS], ["It is 20"]),
        ([*claude_says("It is 2"), PROMPTING, *claude_says("0"), SUCCESS], ["It is 2\n\n0"]),
        ([*claude_says("It is 2", "refusal"), PROMPTING, *claude_says("No."), SUCCESS], ["It is 2", "No."]),
    ],
)
def test_claude_codes_endings(read, events, ending):
    assert read([INIT, *events]) == ending


@pytest.mark.parametrize(
    ("events", "ending"),
    [
        ([codex_fails(NO_ROOM)], "errored"),
        ([SAID, codex_fails(NO_ROOM)], "failed"),
        ([SAID, codex_fails('{"error": {"type": "exceed_context_size_error"}}')], "failed"),
        ([codex_fails("Incomplete response returned, reason: max_output_tokens")], "failed"),
        ([codex_fails('{"error": {"type": "invalid_request_error", "message": "bad"}}')], "errored"),
        ([codex_fails("Quota exceeded. Check your plan and billing details.")], "errored"),
        ([codex_fails("Selected model is at capacity. Please try a different model.")], "retried"),
        ([codex_item("error", message="model rerouted: m -> other (Risk)"), SAID, COMPLETED], "retried"),
        ([codex_item("error", message="model rerouted: m -> m-2026-04-23 (Risk)"), SAID, COMPLETED], ["It is 2"]),
        ([SAID, {"type": "error", "message": "Reconnecting (reason: content_filter)"}, COMPLETED], ["It is 2", ""]),
    ],
)
def test_codexs_endings(read, events, ending):
    assert read(events) == ending
