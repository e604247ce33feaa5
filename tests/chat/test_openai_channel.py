import time

import pytest

from mcp_evalenv import EvalEnvError
from mcp_evalenv.agents.chat.transport import text_of
from support.agent_runs import stored_bytes

USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}


def completion(content="30 days.", **more):
    return {"choices": [{"message": {"role": "assistant", "content": content, **more}}], "usage": USAGE}


def ending(reason):
    return {"choices": [{"message": {"content": "30 days, but"}, "finish_reason": reason}]}


def saying(answer, delay=0):
    return lambda heard: (404, {}) if heard.method == "GET" else time.sleep(delay) or answer


def test_keywords_and_response_times_grade_bots_from_the_command_line(bot, desk, cli):
    good, wrong, slow = bot(saying(completion())), bot(saying(completion("No."))), bot(saying(completion(), 2.2))
    agents = [f"chat:openai:{good.url}/v1#faq", f"chat:{wrong.url}", f"chat:{slow.url}/x/chat/completions?v=1"]
    flags = [word for agent in agents for word in ("--agent", agent)]
    ran = cli("run", desk, "--case", "quick", *flags, "--json", code=1, env={"OPENAI_API_KEY": "sk-not-for-bots"})
    audits = [cli("audit", attempt["id"], "--json", code=None).json for attempt in ran.json["attempts"]]
    broken = sorted([check["kind"] for check in audit["checks"] if not check["passed"]] for audit in audits)
    assert broken == [[], ["goal"], ["limit"]]
    assert [(one.posts[0].path, one.posts[0].body["model"]) for one in (good, wrong, slow)] == [
        ("/v1/chat/completions", "faq"),
        ("/v1/chat/completions", "default"),
        ("/x/chat/completions?v=1", "default"),
    ]
    assert not any("Authorization" in heard.headers for one in (good, wrong, slow) for heard in one.heard)


def test_the_history_is_resent_and_usage_is_added_up(bot, chat):
    served = bot(lambda heard: {"data": [{"id": "only"}]} if heard.method == "GET" else completion())
    tried = chat(served.url, "talk", body={"user": "{{conversation}}"})
    body = served.posts[1].body
    assert [(message["role"], message["content"]) for message in body["messages"]] == [
        ("system", "Returns are free for 30 days."),
        ("user", "How long do I have?"),
        ("assistant", "30 days."),
        ("user", "And the cost?"),
    ]
    assert (body["model"], body["user"]) == ("only", tried.trace.details["conversation"])
    usage = tried.result.usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (18, 12, 9)


def test_a_key_is_sent_when_asked_and_never_stored(bot, chat, home, monkeypatch):
    monkeypatch.setenv("BOT_AUTH", "open/sesame+1\n")
    served = bot(lambda heard: (404, {}) if heard.method == "GET" else (400, heard.headers["Authorization"]))
    tried = chat(served.url, api_key_env="BOT_AUTH")
    assert served.posts[0].headers["Authorization"] == "Bearer open/sesame+1"
    assert "[BOT_AUTH]" in tried.events("log")[0]
    assert b"sesame" not in stored_bytes(home)


def test_a_bot_that_is_down_or_refuses_the_key_is_refused_before_any_attempt(bot, chat, monkeypatch):
    locked = bot(lambda heard: completion() if heard.headers["Authorization"] == "Bearer right-key" else (401, {}))
    with pytest.raises(EvalEnvError, match="Set EVALENV_CHAT_API_KEY"):
        chat(locked.url)
    monkeypatch.setenv("EVALENV_CHAT_API_KEY", "right-key")
    assert chat(locked.url).result.verdict == "passed"
    locked.stop()
    with pytest.raises(EvalEnvError, match="cannot reach"):
        chat(locked.url)


@pytest.mark.parametrize(
    ("answer", "verdict", "words"),
    [
        (completion(None), "failed", "empty"),
        (completion(None, refusal="30 days, no more."), "passed", ""),
        (completion([{"type": "thinking", "text": "30 days"}, {"type": "text", "text": "Hm."}]), "failed", "30 days"),
        (completion(None, tool_calls=[{"id": "1"}]), "errored", "model:openai"),
        (ending("eos"), "passed", ""),
        (ending("length"), "failed", "cut off"),
        (ending("abort"), "errored", "broke off"),
        (ending("content_filter"), "errored", "filter"),
        ((500, {}), "failed", "HTTP 500"),
        ((503, {}), "errored", "HTTP 503"),
        ({"choices": []}, "errored", "no chat completion"),
        ([], "errored", "no chat completion"),
    ],
)
def test_each_kind_of_completion_gets_its_verdict(bot, chat, answer, verdict, words):
    result = chat(bot(saying(answer)).url).result
    assert result.verdict == verdict
    assert words in (result.error or result.cause or "")


def test_content_blocks_are_read_as_the_user_would_see_them():
    blocks = [
        {"type": "text", "text": {"value": "a", "annotations": []}},
        {"type": "tool_result", "content": "hidden"},
        {"type": "message", "content": [{"type": "output_text", "text": "b"}]},
        {"parts": [{"text": "hidden", "thought": True}, {"text": "c"}, {"functionCall": {}}]},
        {"type": "card", "text": "d"},
        "e",
    ]
    assert text_of(blocks) == "a\nb\nc\nd\ne"
