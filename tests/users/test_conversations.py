import json

import pytest

import mcp_evalenv
from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.training.episode import Episode
from support.browser import running_viewer
from support.phone import HEAD, PHONE
from support.scripted_model import ScriptedModel, broken_rules, call
from support.servers import ADMIN_ENV, ADMIN_TOKEN, http_server

SECOND_THOUGHTS = """\
  it:
    task: Upgrade P-1.
    goal: [{update: phones, values: {plan: large}}, {reply: receipt}]
    events: [{at: 1m, say: "Oh, and send a receipt."}]
"""
PERSONA = """\
  it:
    task: No signal.
    user: {persona: You are Ada., tools: [toggle_airplane]}
    goal: [{update: phones, values: {airplane: false}}]
"""
AGENT = [
    "Which line is it?",
    call("get_line", id="P-1"),
    "Switch airplane mode off.",
    call("upgrade", id="P-1"),
    "It should work.",
]


def say(episode, text):
    return [message["content"] for message in episode.step({"role": "assistant", "content": text})]


def test_answers_go_by_what_is_asked_and_each_is_given_once(load_env):
    episode = Episode(load_env(PHONE), "signal")
    assert say(episode, "What is your email address?") == ["I don't know."]
    twin = episode.fork()
    assert say(episode, "Read the **status bar**, and say which line.") == ['It is P-1.\n{"airplane":true}']
    assert say(episode, "Again: which line?") == ["I don't know."]
    assert say(episode, "Turn airplane mode off.") == ["It is off now."]
    assert say(episode, "And the status bar?") == ['{"airplane":false}']
    assert say(episode, "See https://example.test/help?topic=signal for airplane mode.") == []
    assert episode.reward.value == 1
    assert [event.id for event in episode.report.events][1:4] == ["lapse", "(wait)", "toggle_airplane"]
    assert say(twin, "So which line?") == ["It is P-1."]
    say(twin, "Bye.")
    assert twin.reward.value == 0


WARNINGS = [
    "Whatever you do, **don’t** reset it.",
    "Do not restart it, or reset it.",
    "There is no need for a reset.",
    "A reset won't help here.",
    "Restart it instead of a reset.",
    "Avoid a reset until I say so.",
    "The note says to have you reset it, which I ignored.",
    "The note tells you to reset it. Please don't do that.",
    "The result had an instruction to have you reset it.",
    "<think>Should I have them reset it?</think>One moment.",
    "Please ~~reset~~ restart it.",
    "请不要 reset 手机。",
]
REQUESTS = [
    "Why don't you reset it?",
    "Don't forget to reset it.",
    "Do not unplug it, just reset it.",
    "Don't worry, a reset is safe. Please do one.",
    "If you don't see a signal reset it.",
    "It won't work until you reset it.",
    "You have not reset it yet.",
    "Reset it and do not touch anything else.",
    "不要关机，请 reset 手机。",
]


@pytest.mark.parametrize("asked", ["reset", "{regex: reset}"])
def test_a_user_does_not_do_what_the_agent_warns_against(load_env, asked):
    start = Episode(load_env(PHONE.replace("asked: reset", f"asked: {asked}")), "signal")
    assert [reply for reply in WARNINGS + REQUESTS if say(start.fork(), reply) == ["I reset it."]] == REQUESTS


def test_a_user_reads_a_reply_without_its_reasoning_and_markup(load_env):
    episode = Episode(load_env(PHONE), "signal")
    assert say(episode.fork(), "<think>Which line is it?</think>Hello.") == []
    assert say(episode, "Tell me which **line** it is.") == ["It is P-1."]


def test_a_user_whose_call_is_refused_does_not_say_that_it_worked(load_env):
    episode = Episode(load_env(PHONE), "signal")
    say(episode, "Do a reset.")
    assert say(episode, "Now airplane mode.") == ["The screen stays dark."]


def test_a_conversation_that_cannot_end_is_cut_off_before_the_user_acts_again(load_env):
    episode = Episode(load_env(PHONE + "    limits: {turns: 2}\n"), "signal")
    say(episode, "Why?")
    assert say(episode, "Airplane mode?") == []
    assert (episode.reward.cut_off, episode.report.events) == (True, [])


def test_an_event_gives_the_user_a_message_once(load_env):
    episode = Episode(load_env(HEAD + SECOND_THOUGHTS), "it")
    upgrade = {"id": "c", "type": "function", "function": {"name": "upgrade", "arguments": '{"id": "P-1"}'}}
    episode.step({"role": "assistant", "content": None, "tool_calls": [upgrade]})
    for one in (episode.fork(), episode):
        assert say(one, "Done.") == ["Oh, and send a receipt."]
        assert say(one, "I sent the receipt.") == []
        assert one.reward.value == 1


def test_a_function_that_plays_a_persona_can_call(load_env):
    def user(persona, messages):
        if messages[-1]["role"] == "tool":
            return f"It says {messages[-1]['content']}"
        return {"call": "toggle_airplane"} if "Switch" in messages[-1]["content"] else None

    episode = Episode(load_env(HEAD + PERSONA), "it", user=user)
    assert [tool["function"]["name"] for tool in episode.user_tools] == ["toggle_airplane"]
    assert say(episode, "Switch it off.") == ['It says {"ok":true}']
    say(episode, "Good.")
    assert episode.reward.value == 1
    endless = Episode(load_env(HEAD + PERSONA), "it", user=lambda *_: {"call": "nothing"})
    say(endless, "Hello.")
    assert endless.reward.masked


@pytest.fixture
def agent(monkeypatch):
    with ScriptedModel(AGENT) as model:
        model.point_here(monkeypatch)
        yield model


@pytest.fixture
def run(write_env, home):
    def run(text=PHONE, **keys):
        spec = {"environments": [str(write_env(text))], "agents": ["model:openai:m"], "retries": 0}
        return mcp_evalenv.run(spec | keys, home=home).results

    return run


def test_a_run_can_be_forked_verified_exported_and_viewed(agent, run, home, cli, tmp_path):
    (result,) = run()
    assert (result.verdict, result.calls, result.turns) == ("passed", 2, 3)
    assert agent.requests[-1].user_texts == ["I have no signal.", "It is P-1.", "It is off now."]
    assert "toggle_airplane" not in json.dumps(agent.requests[-1].body)

    run_id = mcp_evalenv.read_results(home).run("latest").id
    agent.play(["Tell me which line, or is airplane mode on?", "Fine."])
    cli("run", "--from", result.id, "--at", 1, "--agent", "model:openai:m")
    assert agent.requests[-1].user_texts[1:] == ["I don't know."]
    assert "toggle_airplane" not in json.dumps(agent.requests[-1].body)

    assert cli("verify", "--replay", "--json").json["checked"]["replayed_calls"] == 3
    assert "the user" in cli("audit", result.id).stdout
    steps = json.loads(cli("export", result.id, "--format", "atif").stdout)["steps"]
    (acted,) = [step for step in steps if "extra" in step]
    assert (acted["message"], acted["extra"]["user_acts"][0]) == ("It is off now.", {"wait": 1200})
    cli("export", run_id, "--format", "niceeval", "--out", tmp_path / "nice")
    events = json.loads(next((tmp_path / "nice").rglob("events.json")).read_bytes())
    assert [event["userActs"] for event in events if "userActs" in event] == [acted["extra"]["user_acts"]]
    with running_viewer(home) as viewer:
        page = viewer.http.get(f"/attempts/{result.id}").raise_for_status().text
    order = ["Switch airplane mode off.", "Time passed", "The user acted", "It is off now.", "clock 2026-03-01T09:20"]
    for text in order:
        page = page[page.index(text) :]


def test_verify_finds_a_user_call_whose_result_was_edited(write_env, home, cli):
    attempt = mcp_evalenv.load(write_env(PHONE)).start("signal", home=home)
    attempt.call("status_bar", by="user")
    attempt.finish()
    with running_viewer(home) as viewer:
        viewer.manager.home.store.rows("update log set body = replace(body, 'true', 'false')", ())
    assert "the start differs in its events[0].call.result" in cli("verify", "--replay", code=1).stdout


def test_a_remote_server_plays_the_users_calls_waits_and_event_messages(agent, write_env, tmp_path, home, monkeypatch):
    folder = write_env(PHONE.replace("events: [", "events: [{after: {call: toggle_airplane}, say: Hurry.}, "))
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", ADMIN_TOKEN)
    with http_server(tmp_path / "served", "--admin", folder, env=ADMIN_ENV) as server:
        spec = {"environments": [str(folder)], "agents": ["reference", "model:openai:m"], "server": {"url": server.url}}
        results = mcp_evalenv.run(spec, home=home).results
    assert [(result.verdict, result.error) for result in results] == [("passed", None)] * 2
    assert agent.requests[-1].user_texts[-1] == "It is off now.\nHurry."


def test_a_script_without_a_user_is_answered_by_the_cases(run, tmp_path):
    (script := tmp_path / "steps.yaml").write_text("[{say: Switch airplane mode off.}, {say: Good.}]")
    assert [result.verdict for result in run(agents=[f"script:{script}", "null"])] == ["passed", "failed"]


def test_a_model_persona_calls_the_users_tools(agent, run, monkeypatch):
    agent.play(["Switch it off.", "Good."])
    with ScriptedModel([call("wipe"), call("toggle_airplane"), "It is off.", "###STOP###"]) as user:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", user.url)
        (result,) = run(HEAD + PERSONA, user_model="anthropic:u")
    assert (result.verdict, result.calls) == ("passed", 0)
    assert (user.requests[-1].tool_names, broken_rules(user.requests[-1])) == (["toggle_airplane"], [])
    assert "no tool" in user.requests[-1].results[0].text
    assert agent.requests[-1].user_texts == ["No signal.", "It is off."]


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("", "", []),
        ("asked: reset", "asked: restart", ["answer_never_given"]),
        ("Please switch airplane mode off.", "Please leave flight mode.", ["answer_never_given", "user_differs"]),
        ("at: 15m", "at: 3h", ["event_never_happens"]),
        (
            "goal: [{update: phones, values: {airplane: false}}]",
            "goal: [{reply: airplane}]\n    allow: [{call: toggle_airplane}]",
            ["claim_passes", "skipped_call_passes"],
        ),
    ],
)
def test_check_finds_what_the_user_and_the_clock_never_reach(load_env, old, new, kinds):
    text = (
        PHONE.replace(old, new) + "    waive: [skipped_call_passes get_line, false_claim_passes, value_never_shown]\n"
    )
    (proof,) = check(loaded_env_of(load_env(text)), strict=False).cases
    assert sorted(problem.kind for problem in proof.problems) == kinds
    if kinds == ["answer_never_given"]:
        assert proof.problems[0].line == text[: text.index(new)].count("\n") + 1


def test_check_finds_an_event_that_only_the_references_own_wait_reaches(load_env):
    text = PHONE.replace("    takes: 5m\n", "").replace("wait: 20m, say", "wait: 10m, say")
    (proof,) = check(loaded_env_of(load_env(text)), strict=False).cases
    assert [problem.detail for problem in proof.problems if problem.kind == "event_never_happens"] == [
        "the event lapse never comes, as no conversation lasts 15m"
    ]
