import re

import pytest

from evalenv_judge.settings import JudgeSettings, route
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from support.scripted_model import Turn, call

NO_TOOLS = Turn("llama2 does not support tools", status=400)
OVERFLOW = Turn("This model's maximum context length is 8192 tokens", status=400, code="context_length_exceeded")


@pytest.mark.parametrize(
    ("characters", "mode", "supports_tools", "expected"),
    [
        (200_000, "auto", True, ("inline", "small", False)),
        (200_001, "auto", True, ("tools", "large", False)),
        (200_000, "auto", False, ("inline", "small", False)),
        (200_001, "auto", False, ("inline", "no_tool_support", True)),
        (10, "inline", True, ("inline", "forced", False)),
        (900_000, "inline", True, ("inline", "forced", False)),
        (900_000, "inline", False, ("inline", "forced", False)),
        (10, "tools", True, ("tools", "forced", False)),
        (900_000, "tools", True, ("tools", "forced", False)),
        (10, "tools", False, ("inline", "no_tool_support", False)),
        (900_000, "tools", False, ("inline", "no_tool_support", True)),
    ],
)
def test_the_routing_table(characters, mode, supports_tools, expected):
    routing = route(characters, JudgeSettings(model="openai:m", mode=mode, supports_tools=supports_tools))
    assert (routing.mode, routing.reason, routing.cut) == expected
    assert routing == route(characters, JudgeSettings(model="openai:m", mode=mode), refused_tools=not supports_tools)


def test_small_evidence_goes_whole_in_one_request(judged, model, name, answer, judge_evidence):
    judgment = judged([answer()], name)
    [request] = model.requests
    assert judge_evidence.inline_text() in request.user_texts[0]
    assert not request.tools
    assert (judgment.status, judgment.verdict, judgment.judge) == ("judged", "failed", name)
    assert (judgment.routing.reason, judgment.routing.characters) == ("small", len(judge_evidence.inline_text()))
    assert (judgment.rounds, judgment.stopped, judgment.warnings) == (0, None, [])


def test_evidence_past_the_threshold_gets_the_tools(judged, model, name, answer):
    judgment = judged([call("overview"), "Done.", answer()], name, threshold_tokens=10)
    assert model.requests[0].tool_names == ["overview", "read", "jq", "search", "sql"]
    assert (judgment.status, judgment.routing.mode, judgment.routing.reason) == ("judged", "tools", "large")


@pytest.mark.parametrize("declared", [True, False])
def test_a_model_without_tools_gets_cut_evidence_and_a_warning(judged, model, name, answer, attempt, declared):
    for _ in range(400):
        attempt.call("get_order", {"order_id": "A-2"})
    attempt.finish(reply="Nothing to do.")
    judge_evidence = judge_evidence_of(attempt)

    def script(request):
        return NO_TOOLS if request.tools else answer()

    judgment = judged(script, name, of=judge_evidence, threshold_tokens=2000, supports_tools=not declared)
    assert (judgment.status, judgment.routing.reason, judgment.routing.cut) == ("judged", "no_tool_support", True)
    assert len(model.requests) == (1 if declared else 3)
    sent = model.requests[-1].user_texts[0]
    assert "Nothing to do." in sent
    assert "only a part" in sent
    assert len(sent) < 8000 + 4000 < len(judge_evidence.inline_text())
    [warning] = judgment.warnings
    assert attempt.id in warning
    assert re.search(r"leaving out .*3\d\d of 400 other calls", warning)
    assert f"from {len(judge_evidence.inline_text()):,} to" in warning


def test_a_refusal_that_is_not_about_tools_is_no_reason_to_cut_evidence(judged, name):
    judgment = judged([Turn("temperature is out of range", status=400)], name, mode="tools")
    assert (judgment.status, judgment.routing.mode) == ("errored", "tools")


def test_small_evidence_that_overflows_a_small_context_gets_the_tools(judged, answer):
    def script(request):
        if not request.step:
            return call("overview") if request.tools else OVERFLOW
        return answer()

    judgment = judged(script)
    assert (judgment.status, judgment.routing.mode, judgment.routing.reason) == ("judged", "tools", "context_overflow")


@pytest.mark.parametrize("settings", [{}, {"mode": "inline"}, {"supports_tools": False}])
def test_a_context_that_nothing_fits_in_is_an_error(judged, settings):
    judgment = judged([OVERFLOW], **settings)
    assert judgment.status == "errored"
    assert "context" in judgment.error
