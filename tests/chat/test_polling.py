import re

import pytest

import mcp_evalenv
from mcp_evalenv.agents.chat.http_channel import POLL_TRIES, pause_after
from support.paths import REPO

SEND = {"url": "/say", "body": {"text": "{{message}}"}}
LIST = {"url": "/all", "messages": ".[]", "id": ".id", "from_bot": '.by == "bot"', "reply": ".text", "every": 0.001}
JOB = {"send": SEND | {"keep": {"job": ".job"}}, "poll": {"url": "/{{job}}", "reply": ".text", "every": 0.001}}


@pytest.fixture(autouse=True)
def settle_at_once(monkeypatch):
    monkeypatch.setattr("mcp_evalenv.agents.chat.http_channel._SETTLE_SECONDS", 0)


class Thread:
    """A conversation that grows by one step at each poll, so every stale state is shown."""

    def __init__(self, steps, view=lambda messages: messages):
        self.messages, self.due, self.steps, self.view, self.turn = [], [], steps, view, 0
        self.add("bot", "Welcome!")

    def add(self, by, text):
        self.messages.append({"id": len(self.messages), "by": by, "text": text})

    def __call__(self, heard):
        if heard.method == "POST":
            self.turn += 1
            self.due += self.steps(heard.body.get("text"), self.turn)
            return {}
        shown = self.view(list(self.messages))
        if self.due:
            self.add(*self.due.pop(0))
        return shown


def plain(text, turn):
    return [("user", text), ("bot", "30 days")]


@pytest.mark.parametrize(
    ("view", "poll"),
    [
        (lambda messages: messages, LIST),
        (lambda messages: messages[-2:], LIST),
        (lambda messages: messages, LIST | {"id": "$index", "messages": "."}),
        (lambda messages: [m for m in messages if m["by"] == "bot"], LIST),
        (lambda messages: messages[-1], {"url": "/last", "id": ".id", "reply": ".text", "every": 0.001}),
    ],
)
def test_no_greeting_earlier_reply_or_own_message_is_taken_for_the_reply(bot, chat, view, poll):
    thread = Thread(plain, view)
    tried = chat(bot(thread).url, "talk", send=SEND, poll=poll)
    assert tried.messages == ["30 days", "And the cost?", "30 days", "And the cost?", "30 days"]
    assert thread.due == []


def test_a_late_part_of_the_last_reply_is_not_the_next_reply(bot, chat):
    def steps(text, turn):
        return [("user", text), ("bot", "R1")] if turn == 1 else [("bot", "Late"), ("user", "***"), ("bot", f"R{turn}")]

    thread = Thread(steps)
    tried = chat(bot(thread).url, "talk", send=SEND, poll=LIST | {"ready": "true"})
    assert tried.messages == ["R1", "And the cost?", "Late", "R2", "And the cost?", "Late", "R3"]


def test_a_bot_that_goes_on_after_its_last_reply_is_not_graded_on_the_first_part(bot, chat):
    tried = chat(bot(Thread(lambda text, turn: [*plain(text, turn), ("bot", "Or 3.")])).url, send=SEND, poll=LIST)
    assert (tried.result.verdict, tried.messages) == ("errored", ["30 days", "Or 3."])


def test_a_reply_in_several_messages_is_gathered_until_ready_also_by_a_cursor(bot, chat):
    thread = Thread(lambda text, turn: [("user", text), ("bot", text), ("bot", f"End {turn}")])

    def answer(heard):
        after = int(heard.path.partition("=")[2] or -1)
        return thread(heard) if heard.method == "POST" else thread(heard)[after + 1 :]

    poll = LIST | {"url": "/all?after={{last}}", "keep": {"last": ".[-1].id"}, "ready": 'any(.text | test("End"))'}
    tried = chat(bot(answer).url, "talk", send=SEND, poll=poll)
    assert tried.messages[::2] == ["How long do I have?\n\nEnd 1", "And the cost?\n\nEnd 2", "And the cost?\n\nEnd 3"]


def test_without_look_first_the_message_is_the_first_request(bot, chat):
    served = bot(lambda heard: [{"id": 1, "by": "bot", "text": "30 days"}])
    assert chat(served.url, send=SEND, poll=LIST | {"look_first": False}).result.verdict == "passed"
    assert [heard.method for heard in served.heard] == ["POST", "GET"]


def test_a_list_with_the_newest_first_is_our_mistake_and_not_a_slow_bot(bot, chat):
    result = chat(bot(Thread(plain, lambda messages: messages[::-1])).url, send=SEND, poll=LIST).result
    assert (result.verdict, "newest first" in result.error) == ("errored", True)


def test_a_poll_that_is_the_same_for_each_turn_needs_an_id(bot, chat):
    tried = chat(bot(lambda heard: {"job": "same", "text": "30 days"}).url, "talk", **JOB)
    assert (tried.result.verdict, tried.result.turns, "poll.id" in tried.result.error) == ("errored", 1, True)


@pytest.mark.parametrize(
    ("polls", "more", "verdict", "words"),
    [
        ([(500, {}), ConnectionError, (200, b"<"), (204, b""), (404, {}), {"text": "30 days"}], {}, "passed", ""),
        ([{"text": "How long do I have?"}, {"text": ""}, {"text": "30 days"}], {}, "passed", ""),
        ([{"text": "30 days"}, {"text": "30 days, or not"}], {}, "errored", "poll.ready"),
        ([{"text": "30", "done": False}, {"text": "30 days", "done": True}], {"ready": ".done"}, "passed", ""),
        ([(500, {})] * POLL_TRIES, {}, "failed", "4 polls in a row failed"),
        ([(503, {})] * POLL_TRIES, {}, "errored", "4 polls in a row failed"),
        ([{"error": "down"}], {"failed": ".error"}, "failed", "reported a failure"),
        ([{"text": "", "done": True}], {"ready": ".done"}, "failed", "empty"),
        ([{"done": True}], {"ready": ".done"}, "errored", "found nothing"),
        ([{"text": "30 days", "done": "no"}], {"ready": ".done"}, "errored", "true or false"),
        ([{"text": "How long do I have?"}], {"ready": "true"}, "errored", "from_bot"),
        ([{"text": "How long do I have?"}], {"ready": "true", "from_bot": "true"}, "failed", "30 days"),
    ],
)
def test_each_course_of_a_job_gets_its_verdict(bot, chat, polls, more, verdict, words, monkeypatch):
    monkeypatch.setattr("mcp_evalenv.agents.chat.http_channel._FIRST_RETRY_SECONDS", 0.001)
    left = list(polls)
    served = bot(lambda heard: {"job": 1} if heard.method == "POST" else left.pop(0))
    result = chat(served.url, send=JOB["send"], poll=JOB["poll"] | more).result
    assert (result.verdict, left, len(served.posts)) == (verdict, [], 1)
    assert words in (result.error or result.cause or "")


def test_a_bot_that_never_answers_fails_at_the_timeout(bot, desk):
    agent = {"use": f"chat:{bot(lambda heard: {'job': 1}).url}", "options": JOB, "timeout": 0.3}
    [result] = mcp_evalenv.run({"environments": [str(desk)], "agents": {"it": agent}, "cases": ["ask"]}).results
    assert (result.verdict, "timeout" in result.cause) == ("failed", True)


def test_a_pause_is_a_small_share_of_the_wait():
    assert [pause_after(waited) for waited in (0, 2, 10, 1000)] == [0.05, 0.05, 0.2, 2]


def test_the_example_in_the_docs_runs(bot, write_env, tmp_path, monkeypatch):
    spec, _, runspec, *_ = re.findall(r"(?s)```yaml\n(.*?)```", (REPO / "docs/reference/chat.md").read_text("utf-8"))

    def answer(heard):
        assert heard.headers["Authorization"] == "Bearer the-key"
        blocks = [{"type": "text", "text": "You have 30 days."}]
        return {"id": "1", "job": "2", "build": "7", "state": "done", "answer": blocks}

    monkeypatch.setenv("BOT_URL", bot(answer).url)
    monkeypatch.setenv("BOT_KEY", "the-key")
    write_env(spec).rename(tmp_path / "faq")
    (tmp_path / "run.yaml").write_text(runspec)
    assert [result.verdict for result in mcp_evalenv.run(tmp_path / "run.yaml").results] == ["passed"]
