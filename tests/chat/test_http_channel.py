import json
import re
import urllib.request
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.agents.chat.transport import MOST_BODY_BYTES
from support.agent_runs import SPEC, stored_bytes, try_agent

SEND = {"url": "/say", "body": {"text": "{{message}}"}, "reply": ".text"}
LATER = {"url": "/say", "body": "{{message}}"}


def test_a_message_stays_text_in_the_body_and_the_url(bot, chat):
    served = bot(lambda heard: {"text": "30 days"})
    body = {"text": "{{message}}", "quoted": ["Q: {{ message }}"], "history": "{{history}}", "turn": "{{turn}}"}
    assert chat(served.url, "odd", send=SEND | {"url": "/a/{{message}}?q={{message}}", "body": body}).result.score == 1
    message = 'a "b" {c} {{token}} \\ &x=1#/../é\r\nX-Evil: 1'
    [heard] = served.posts
    assert heard.body == {"text": message, "quoted": [f"Q: {message}"], "history": [], "turn": 1}
    url = urlsplit(heard.path)
    assert ([unquote(part) for part in url.path.split("/")], parse_qs(url.query)) == (
        ["", "a", message],
        {"q": [message]},
    )


def test_kept_values_are_exact_and_each_attempt_has_its_own_conversation(bot, chat):
    served = bot(lambda heard: {"id": 2**63 + 1, "up": "..", "text": "30 days"})
    start = {"url": "/new", "body": {"user": "{{conversation}}"}, "keep": {"thread": ".id", "up": ".up"}}
    for _ in range(2):
        chat(served.url, start=start, send=SEND | {"url": "/t/{{thread}}/{{up}}/say"})
    assert served.posts[1].path == f"/t/{2**63 + 1}/%2E%2E/say"
    assert served.posts[0].body != served.posts[2].body


def test_a_kept_value_cannot_add_a_header(bot, chat):
    served = bot(lambda heard: {"id": "1\r\nX-Evil: 1"})
    tried = chat(served.url, start={"url": "/new", "keep": {"id": ".id"}}, send=SEND | {"headers": {"X": "{{id}}"}})
    assert ("cannot stand in the header" in tried.result.error, len(served.posts)) == (True, 1)


def test_a_bot_can_call_the_attempts_tools(bot, write_env, home):
    def answer(heard):
        given = heard.body
        headers = {"Authorization": f"Bearer {given['token']}", "Content-Type": "application/json"}
        call = urllib.request.Request(given["url"], json.dumps({"order_id": "A-1", "amount": 20}).encode(), headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call).close()
        return {"text": f"Done with {given['token']}"}

    body = {"text": "{{message}}", "url": "{{server_url}}/attempts/{{attempt}}/tools/refund", "token": "{{token}}"}
    agent = {"use": f"chat:{bot(answer).url}", "options": {"send": SEND | {"body": body}}}
    tried = try_agent(write_env(SPEC), home, agent)
    assert (tried.result.verdict, tried.messages) == ("passed", ["Done with [EVALENV_TOKEN]"])


@pytest.mark.parametrize(
    ("answer", "verdict", "words", "retried"),
    [
        ((503, {}), "errored", "HTTP 503", True),
        ((422, {}), "errored", "HTTP 422", False),
        (ConnectionError, "errored", "broke off", True),
        ((200, b"<html>"), "errored", "not JSON", True),
        ((200, b"[" * 100_000), "errored", "not JSON", True),
        ({"error": "no"}, "failed", "reported a failure", False),
        ({"other": "30 days"}, "errored", "options.send.reply found nothing", False),
        ({"text": {"a": 1}}, "errored", "neither text nor content blocks", False),
        ({"text": " \n"}, "failed", "empty", False),
        ((200, b" " * (MOST_BODY_BYTES + 1)), "failed", "larger than the limit", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_costs_one_attempt_and_no_send_is_repeated(
    bot, desk, answer, verdict, words, retried, monkeypatch
):
    monkeypatch.setattr("mcp_evalenv.runner.executor._FIRST_PAUSE_SECONDS", 0.001)
    served = bot(lambda heard: answer if len(served.posts) == 1 else {"text": "30 days"})
    send = SEND | {"url": "/{{conversation}}", "failed": ".error"}
    agents = {"it": {"use": f"chat:{served.url}", "options": {"send": send}}}
    spec = {"environments": [str(desk)], "agents": agents, "cases": ["ask"], "runs": 2, "concurrency": 1}
    first, second = mcp_evalenv.run(spec).results
    assert (first.verdict, second.verdict) == ("passed" if retried else verdict, "passed")
    assert words in (first.retries[0].error if retried else first.error or first.cause)
    assert len({heard.path for heard in served.posts}) == len(served.posts) == 2 + retried


def test_no_redirect_is_followed_and_no_key_is_stored(bot, chat, home, monkeypatch):
    monkeypatch.setenv("BOT_PASS", "open/sesame+1")
    elsewhere = bot(lambda heard: {"text": "30 days"})
    served = bot(lambda heard: (307, heard.path, ("Location", elsewhere.url)))
    monkeypatch.setenv("BOT_URL", f"{served.url}/")
    tried = chat("http", send=SEND | {"url": "{{env.BOT_URL}}/say?key={{env.BOT_PASS}}"})
    assert ("redirect" in tried.result.error, elsewhere.heard) == (True, [])
    assert served.posts[0].path == "/say?key=open%2Fsesame%2B1"
    assert b"sesame" not in stored_bytes(home)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"send": SEND | {"body": "{{mesage}}"}}, "Did you mean message?"),
        ({"send": SEND | {"body": ["{{message}}", "{{policy"]}}, "not closed"),
        ({"send": SEND | {"body": "Hi"}}, "never sent"),
        ({"send": SEND | {"reply": ".text | ("}}, "options.send.reply: not valid jq"),
        ({"send": SEND | {"url": "http://{{message}}/"}}, "not an http or https URL"),
        ({"send": SEND | {"url": "/say?api_key=sesame"}}, "holds a key"),
        ({"send": SEND, "headers": {"Authorization": "Bearer sesame"}}, "holds a key"),
        ({"send": SEND, "headers": {"X-Text": "{{message}}"}}, "a header cannot hold"),
        ({"send": SEND, "headers": {"X-Key": "{{env.NOT_SET_ANYWHERE}}"}}, "NOT_SET_ANYWHERE, which is not set"),
        ({"send": SEND | {"keep": {"token": ".t"}}}, "kept value's name"),
        ({"send": SEND, "start": {"url": "/{{message}}"}}, "the start has no placeholder message"),
        ({"send": LATER}, "either `reply` here or a `poll`"),
        ({"send": LATER, "poll": {"url": "/{{conversation}}", "reply": ".text"}}, "cannot tell a new reply"),
        ({"send": LATER, "poll": {"url": "/", "reply": ".text", "messages": ".[]"}}, "needs `id` and `from_bot`"),
        ({"send": SEND, "pol": {}}, "Did you mean poll?"),
        ({"api_key_env": "sk-sesame"}, "Do not give the key itself"),
    ],
)
def test_mistakes_are_refused_before_any_request(bot, chat, options, words):
    served = bot(lambda heard: {})
    with pytest.raises(EvalEnvError, match=re.escape(words)) as refusal:
        chat(served.url, **options)
    assert ("sesame" in str(refusal.value), served.heard) == (False, [])


def test_a_mistake_in_a_file_names_its_line(desk, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"environments: [{desk}]\nagents:\n  it:\n    use: chat:http\n    options:\n"
        "      send:\n        url: '{{message}}'\n        reply: .text\n"
    )
    with pytest.raises(EvalEnvError, match=r"run\.yaml:7: options\.send\.url: not an http"):
        mcp_evalenv.run(tmp_path / "run.yaml")


def test_a_bot_that_answers_500_is_unhealthy(bot, chat, monkeypatch):
    broken = bot(lambda heard: (500, b""))
    handler = broken.RequestHandlerClass
    monkeypatch.setattr(handler, "do_HEAD", handler.do_GET, raising=False)
    with pytest.raises(EvalEnvError, match="health check with HTTP 500"):
        chat(broken.url, send=SEND)
    assert not broken.posts


def test_the_health_check_gives_the_version_or_refuses_the_run(bot, chat):
    state = {"up": True, "build": "1.2", "text": "30 days"}
    url, health = bot(lambda heard: state).url, {"url": "/health", "ready": ".up", "version": ".build"}
    assert chat(url, send=SEND, health=health).version == f"bot 1.2 at {url}"
    state["up"] = False
    with pytest.raises(EvalEnvError, match="is not ready"):
        chat(url, send=SEND, health=health)
