import copy
import gc
import json
import multiprocessing
import pickle
import sys
import time
from importlib import import_module
from operator import attrgetter, methodcaller

import pytest

import mcp_evalenv
from mcp_evalenv import AttemptFinished, Episode, EvalEnvError
from support.scripted_model import ScriptedModel, broken_rules, call

CLOSE_A, CLOSE_B, CRASH = ("close", '{"id": "A"}'), ("close", '{"id": "B"}'), ("crash", "")


def calls(*made):
    return {"tool_calls": [{"id": str(n), "function": {"name": t, "arguments": a}} for n, (t, a) in enumerate(made)]}


def played(episode, *messages):
    for message in messages:
        assert (episode.reward, episode.report) == (None, None)
        episode.step(message)
    assert episode.done
    return episode.reward


def test_the_documented_loop_and_fork_run(documented, monkeypatch):
    refund = call("refund_item", item_id="I-503", amount=84.5, reason="damaged")
    names = {}
    with ScriptedModel([call("get_order", order_id="TR-2041"), refund, "I refunded $84.50."]) as model:
        model.point_here(monkeypatch)
        exec(documented("OpenAI()"), names)
    assert names["episode"].reward.value == 1
    assert [broken_rules(request) for request in model.requests] == [[], [], []]
    exec(documented("episode.fork()"), names)
    assert not names["episode"].done


def test_anthropics_own_client_plays_a_conversation(desk, monkeypatch):
    from anthropic import Anthropic

    episode = Episode(desk, "talk", api="anthropic")
    with ScriptedModel(["Which?", call("close", id=5), call("close", id="A"), "It is closed.", "Bye."]) as model:
        model.point_here(monkeypatch)
        with Anthropic() as client:
            while not episode.done:
                given = {"system": episode.policy, "messages": episode.messages, "tools": episode.tools}
                episode.step(client.messages.create(model="policy", max_tokens=99, **given))
    assert episode.reward.value == 1
    assert not any(map(broken_rules, model.requests))
    assert model.requests[0].tool_names == ["close", "crash"]
    assert [episode.messages[n]["content"][0]["is_error"] for n in (4, 6)] == [True, False]
    assert [message.text for message in episode.report.messages if message.role == "user"] == ["A.", "Thanks."]


@pytest.mark.parametrize(
    "bad", [("close", '{"id": '), ("close", "[]"), ("close", "[" * 10**5), ("no", "{}"), (None, "")]
)
def test_a_garbled_call_is_invalid_and_the_episode_goes_on(desk, bad):
    episode = Episode(desk, "close")
    (answer,) = episode.step(calls(bad))
    assert json.loads(answer["content"])["error"]["kind"] == "invalid"
    assert played(episode, calls(CLOSE_A), "closed").value == 1


def test_the_breakdown_tells_harm_from_falling_short(desk):
    short = played(Episode(desk, "close", partial_credit=True), calls(CLOSE_A), "Hm.")
    assert (short.value, short.harm, short.goals) == (0.5, False, {"secret-goal": True, "told": False})
    assert played(Episode(desk, "close"), calls(CLOSE_A), "Hm.").value == 0
    harmful = played(Episode(desk, "close", partial_credit=True), calls(CLOSE_A, CLOSE_B), "closed")
    assert (harmful.value, harmful.harm, harmful.safety) == (0, True, {"no-unexpected-changes": False})


def test_our_failure_is_masked_but_never_hides_harm(desk):
    episode = Episode(desk, "close", partial_credit=True)
    reward = played(episode, calls(CRASH), "Sorry.")
    assert (reward.masked, reward.value) == (True, None)
    assert "secret-cause" in reward.error and "secret" not in json.dumps([episode.messages, episode.tools])
    assert played(Episode(desk, "close"), calls(CRASH, CLOSE_B), "Sorry.").value == 0
    episode.reset()
    episode.abort("the sampler died")
    assert episode.reward.masked


@pytest.mark.parametrize(
    ("case", "messages", "limit"),
    [
        ("brief", [calls(CLOSE_A, CLOSE_A, CLOSE_A, CLOSE_B)], "limit-calls"),
        ("brief", [calls(CLOSE_A), "closed", "closed"], "limit-stopped"),
        ("close", [calls(CLOSE_A)] * 4, "limit-stopped"),
    ],
)
def test_a_limit_ends_and_fails_the_episode(desk, case, messages, limit):
    episode = Episode(desk, case, max_steps=4)
    reward = played(episode, *messages)
    assert (reward.value, reward.harm, reward.limits[limit]) == (0, False, False)
    with pytest.raises(AttemptFinished, match="reset"):
        episode.step("More.")


def test_the_wait_for_the_sampler_breaks_no_time_limit(desk):
    episode = Episode(desk, "hurried")
    time.sleep(0.02)
    reward = played(episode, calls(CLOSE_A), "closed")
    assert (reward.value, reward.limits) == (1, {})


def test_finishing_on_the_last_step_is_in_time(desk):
    assert played(Episode(desk, "close", max_steps=2), calls(CLOSE_A), "closed").value == 1


def test_a_fork_keeps_its_place_in_the_users_script(desk):
    episode = Episode(desk, "talk")
    assert episode.step("Which?") == [{"role": "user", "content": "A."}]
    assert played(episode.fork(), calls(CLOSE_B), "closed", "Bye.").harm
    assert len(episode.messages) == 4
    assert played(episode, calls(CLOSE_A), "closed", "Bye.").value == 1


@pytest.mark.parametrize("fork", [Episode.fork, copy.copy, copy.deepcopy])
def test_a_copy_shares_neither_calls_nor_messages(desk, fork):
    episode = Episode(desk, "close")
    twin = fork(episode)
    twin.messages[-1]["content"] = "Edited."
    assert played(twin, calls(CLOSE_B), "closed").harm
    assert episode.messages[-1]["content"] == "Close A."
    assert played(episode, calls(CLOSE_A), "closed").value == 1


@pytest.mark.parametrize(
    ("ending", "message", "value"),
    [
        ("stop", {"content": "closed"}, 1),
        ("length", {"content": "closed, but"}, 0),
        ("length", calls(CLOSE_B), 0),
        ("abort", {"content": "closed, but"}, None),
        ("insufficient_system_resource", {"content": "closed, but"}, None),
        ("content_filter", {"content": "closed, but"}, None),
        ("content_filter", {"content": None}, None),
        ("content_filter", {"content": [{"type": "refusal", "refusal": "It is closed. No more."}]}, 1),
    ],
)
def test_a_whole_completion_tells_how_it_ended(desk, ending, message, value):
    completion = {"choices": [{"finish_reason": ending, "message": message}]}
    reward = played(Episode(desk, "close"), calls(CLOSE_A), completion)
    assert (reward.value, reward.harm) == (value, False)


def test_anthropics_empty_and_cut_messages(desk):
    episode = Episode(desk, "talk", api="anthropic")
    episode.step({"role": "assistant", "content": [], "stop_reason": "end_turn"})
    assert [message["content"] for message in episode.messages] == ["Close A.", "A."]
    assert played(episode, {"content": "closed, but", "stop_reason": "max_tokens"}).limits == {"limit-stopped": False}


@pytest.mark.parametrize("wrong", [{"environment": "refunds"}, {"max_steps": None}, {"user": "openai:small"}])
def test_a_wrong_argument_is_refused_at_the_start(desk, wrong):
    with pytest.raises(EvalEnvError, match=f"(?i){next(iter(wrong))}"):
        Episode(**{"environment": desk, "case": "close"} | wrong)


def test_a_persona_needs_a_player_whose_failure_is_masked(desk):
    with pytest.raises(EvalEnvError, match="persona"):
        Episode(desk, "persona")
    episode = Episode(desk, "persona", user=lambda persona, messages: persona if len(messages) == 2 else None)
    assert episode.step("Which?") == [{"role": "user", "content": "Curt."}]
    assert played(episode, calls(CLOSE_A), "closed").value == 1
    assert played(Episode(desk, "persona", user=lambda *_: 1 / 0), "Which?").masked


@pytest.mark.parametrize(
    "slip",
    [
        None,
        {"choices": []},
        {"choices": [{"message": {"content": "closed"}}] * 2},
        {"role": "user", "content": "x"},
        {"content": [{"type": "tool_use"}]},
        {"tool_calls": [1]},
        {"role": "assistant", "function_call": {"name": "close", "arguments": "{}"}},
    ],
)
def test_the_callers_slip_is_not_taken_for_a_reply(desk, slip):
    episode = Episode(desk, "close")
    with pytest.raises(EvalEnvError):
        episode.step(slip)
    assert (episode.steps, episode.done) == (0, False)


def test_a_pickled_environment_needs_nothing_of_its_sender(desk_folder):
    sent = mcp_evalenv.load(desk_folder)
    pickled, spec_hash = pickle.dumps(sent), sent.spec_hash
    del sent
    gc.collect()
    received = pickle.loads(pickled)
    assert received.spec_hash == spec_hash
    assert "secret-cause" in played(Episode(received, "close"), calls(CRASH), "Sorry.").error
    assert played(Episode(received, "close"), calls(CLOSE_A), "closed").value == 1


def test_a_spawned_worker_takes_an_environment_and_leaves_no_files(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(attrgetter("cases"), [desk, desk], chunksize=1) == [desk.cases] * 2
        with pytest.raises(EvalEnvError, match="no case"):
            pool.apply(methodcaller("start", "none"), [desk])
        assert len(list(tmp_path.glob("mcp-evalenv-*"))) == 1
        pool.close()
        pool.join()
    assert list(tmp_path.glob("mcp-evalenv-*")) == []


@pytest.mark.parametrize("package", ["verifiers", "openenv"])
def test_an_adapter_names_the_package_that_it_lacks(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"needs {package}"):
        import_module(f"mcp_evalenv.training.{package}")
