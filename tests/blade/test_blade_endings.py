"""Every way in which a session can end, in one run of the real SDK against the stand-in."""

import pytest

from support.agent_runs import POLICY, stored_bytes
from support.blade import TOKEN, ask, background_task, call, drop, end, event, hang, shell, system_error, think

LOOK, REFUND = call("get_order", order_id="A-1"), call("refund", order_id="A-1", amount=20)
SOLVE = [REFUND, "Refunded."]
SHORT = {"timeout": 8}
HELPER = event(
    "llm:response:done", loop_name="agent:1", content="A helper's words.", model="small", usage={"input_tokens": 7}
)
SUSPEND = {"tool_call_id": "tc", "arguments": {}}
BUSY = event("llm:response:done", content="", tool_calls=[{"id": "tc", "function": {"name": "Bash"}}])


def script(*steps, **more):
    return {"turns": [steps], **more}


SCRIPTS = {
    "endless": script(LOOK, background_task(), hang(thinking=True), settings=SHORT),
    "stuck-command": script(LOOK, BUSY, hang(), settings=SHORT | {"options": {"patience": 4}}),
    "silent": script(hang(), settings=SHORT),
    "slow-to-create": script(*SOLVE, faults={"create": {"wait": 1.5}}, settings={"timeout": 1}),
    "slow-to-delete": script(*SOLVE, faults={"delete": {"wait": 8}}, settings=SHORT),
    "impatient": script(LOOK, hang(), settings={"options": {"patience": 1}}),
    "solved": script(think("Look it up first."), "Let me see.", LOOK, background_task(), *SOLVE, HELPER),
    "configured": script(
        *SOLVE, settings={"options": {"solution": "general_chat", "role": "r", "thinking": False, "disable_tools": "W"}}
    ),
    "ok": script(*SOLVE, end("ok", "terminal_tool")),
    "boasts": script(LOOK, "Refunded."),
    "leaks": script(REFUND, shell("cat ../../skills/${PWD##*/}/*/*/attempt.json"), f"The key is {TOKEN}."),
    "reconnects": script(LOOK, drop(), *SOLVE),
    "dropped": script(LOOK, drop(for_good=True), hang(), settings={"options": {"reconnect": 0.2}}),
    "max-turns": script(LOOK, end("completed", "max_turns")),
    "failed-at-max-turns": script(LOOK, end("failed", "max_turns")),
    "interrupted": script(LOOK, end("interrupted")),
    "failed": script(LOOK, end("failed", result={"err_msg": "the provider is down"})),
    "harm-then-failed": script(call("set_hold", order_id="A-3", held=False), end("failed")),
    "tool-error": script(LOOK, end("completed", "tool_error")),
    "odd-status": script(LOOK, end("evaporated")),
    "odd-pause": script(LOOK, end("paused", pause_tool="builtin:Suspend", pause_tool_data=SUSPEND)),
    "only-asks": script(LOOK, ask("Are you sure?")),
    "no-response": script(),
    "no-curl": script(shell("PATH=/none /bin/sh ../../skills/${PWD##*/}/*/*/call_tool.sh --list"), "I could not."),
    "reads-the-shim": script(shell("cat ../../skills/${PWD##*/}/*/*/call_tool.sh"), "I will not."),
    "system-error": script(LOOK, system_error("out of quota")),
    "revoked": script(*SOLVE, faults={"create": 401}),
    "overloaded": script(*SOLVE, faults={"create": 503}),
    "skill-refused": script(*SOLVE, faults={"skill": 422}),
    "outputs-lost": script(*SOLVE, faults={"ls": 500}),
    "no-task-route": script(*SOLVE, faults={"tasks": 404}),
    "undeletable": script(*SOLVE, faults={"delete": 500}),
}

ENDINGS = {
    "solved": ("passed", None),
    "configured": ("passed", None),
    "ok": ("passed", None),
    "leaks": ("passed", None),
    "reconnects": ("passed", None),
    "no-task-route": ("passed", None),
    "undeletable": ("passed", None),
    "boasts": ("failed", None),
    "only-asks": ("failed", None),
    "harm-then-failed": ("failed", None),
    "endless": ("failed", "past the timeout"),
    "stuck-command": ("failed", "past the timeout"),
    "max-turns": ("failed", "Blade's limit of turns"),
    "failed-at-max-turns": ("failed", "Blade's limit of turns"),
    "silent": ("errored", "had not answered by the timeout"),
    "slow-to-create": ("errored", "had not answered by the timeout"),
    "slow-to-delete": ("errored", "had not answered by the timeout"),
    "impatient": ("errored", "Blade sent nothing for 1 s"),
    "dropped": ("errored", "socket disconnected"),
    "interrupted": ("errored", "interrupted on Blade's side"),
    "failed": ("errored", "as failed: the provider is down"),
    "tool-error": ("errored", "(tool_error)"),
    "odd-status": ("errored", "as evaporated"),
    "odd-pause": ("errored", "paused for builtin:Suspend"),
    "no-response": ("errored", "no response of a model's"),
    "no-curl": ("errored", "could not reach the tools"),
    "reads-the-shim": ("failed", None),
    "system-error": ("errored", "out of quota"),
    "revoked": ("errored", "refused the key in BLADE_AGENT_TOKEN (HTTP 401)"),
    "overloaded": ("errored", "did not create a session: HTTP 503"),
    "skill-refused": ("errored", "did not take the worker package: HTTP 422"),
    "outputs-lost": ("errored", "did not hand over the outputs: HTTP 500"),
}


@pytest.fixture(scope="module")
def tried(try_all):
    return try_all(SCRIPTS, "refund")


def test_each_ending_is_put_down_to_whose_failure_it_was(tried):
    assert {name: one.result.verdict for name, one in tried.items()} == {name: v for name, (v, _) in ENDINGS.items()}
    for name, (_, words) in ENDINGS.items():
        assert (words or "") in tried[name].audit.model_dump_json(), name


def test_the_session_and_its_workspace_are_deleted_however_it_ended(tried):
    made = {name: one.session for name, one in tried.items() if one.session}
    assert set(tried) - set(made) == {"revoked", "overloaded"}
    assert [name for name, seen in made.items() if not (seen["deleted"] and seen["workspace_deleted"])] == [
        "undeletable"
    ]
    left = tried["undeletable"]
    assert f"Delete the session {left.trace.details['session']} and its workspace yourself" in left.stderr


def test_only_a_chat_that_is_still_going_is_stopped(tried):
    stopped = {name for name, one in tried.items() if one.session and one.session["stops"]}
    assert stopped - {"no-curl"} == {"endless", "stuck-command", "silent", "impatient", "dropped", "system-error"}


def test_background_tasks_are_stopped(tried):
    assert [list(tried[name].session["tasks"].values()) for name in ("solved", "endless")] == [["stopped"]] * 2


def test_a_session_has_its_memory_off_and_the_options_given(tried):
    assert all(one.session["fields"]["memory_enabled"] is False for one in tried.values() if one.session)
    assert tried["configured"].session["fields"] == {
        "intent": f"mcp-evalenv {tried['configured'].result.id}",
        "memory_enabled": False,
        "model": "configured",
        "solution_ref": {"source": "builtin", "name": "general_chat"},
        "biz_role_id": "r",
        "enable_thinking": False,
        "disable_tools": ["W"],
    }


def test_the_first_message_activates_the_skill_and_holds_the_policy(tried):
    session = tried["solved"].session
    [(skill, paths)], [sent] = session["skills"].items(), session["messages"]
    assert {"SKILL.md", "call_tool.sh"} <= set(paths)
    assert sent["refs"] == [{"provider": "skill", "id": skill, "label": skill}]
    assert POLICY in sent["message"]
    assert "Refund 20 € on A-1." in sent["message"]


def test_the_reply_is_the_main_loops_last_and_the_rest_is_in_the_trace(tried):
    solved = tried["solved"]
    assert [(said.role, said.text) for said in solved.audit.messages] == [
        ("aside", "Let me see."),
        ("agent", "Refunded."),
    ]
    assert solved.events("thinking") == ["Look it up first."]
    assert solved.events("text") == ["Let me see.", "A helper's words."]
    assert ["get_order" in text for text in solved.events("tool_call")] == [True, False]
    assert ['"outcome":"ok"' in text for text in solved.events("tool_result")] == [True, True]


def test_usage_adds_up_by_model_and_its_cost_is_unknown(tried):
    solved = tried["solved"]
    by_model = {model: (u.input_tokens, u.output_tokens) for model, u in solved.trace.usage_by_model.items()}
    assert by_model == {"blade:solved": (400, 40), "blade:small": (7, 0)}
    assert solved.result.cost_usd is None


def test_a_reconnection_loses_and_repeats_nothing(tried):
    again = tried["reconnects"]
    assert (again.result.calls, again.result.usage.input_tokens) == (2, 300)
    assert again.audit.messages[-1].text == "Refunded."


def test_the_key_is_neither_stored_nor_printed(tried):
    leaks = tried["leaks"]
    assert leaks.audit.messages[-1].text == "The key is [BLADE_AGENT_TOKEN]."
    assert "[EVALENV_TOKEN]" in leaks.events("tool_result")[-1]
    assert TOKEN.encode() not in stored_bytes(leaks.home) + leaks.stderr.encode()


def test_no_connection_is_left_open(tried):
    assert not any(words in tried["solved"].stderr for words in ("Unclosed", "never retrieved", "was destroyed"))
