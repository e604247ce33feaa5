"""Conversations, files, the shared sandbox and Ctrl-C, with the real SDK against the stand-in."""

import os
import signal
import subprocess
import time

import pytest

from mcp_evalenv.limits import OUTPUT_FILE_BYTES
from mcp_evalenv.store.home import Home
from support.agent_runs import POLICY, SPEC
from support.blade import ask, background_task, call, end, event, hang, shell

LOOK, REFUND = call("get_order", order_id="A-1"), call("refund", order_id="A-1", amount=20)
ALONE = {"concurrency": None}
BINARY = bytes(range(256))
WITH_FILES = f"""{SPEC}
  filed:
    task: Refund what the letter asks for.
    files: [in/letter.txt, in/扫描 1.bin]
    goal: [{{insert: refunds, values: {{order_id: A-1, amount: 20}}}}]
"""


@pytest.fixture(scope="module")
def talks(try_all):
    fragments = [
        event("llm:tool_call:created", id="tc", function={"name": "Read"}),
        event("llm:tool_call:created", id="tc", arguments_delta='{"path":'),
        event("llm:tool_call:created", id="tc", arguments_delta=' "a"}'),
        event("llm:response:done", content=None, usage={"input_tokens": "many"}),
        event("tool:result:done", tool_call_id="tc", result={"text": "b"}),
        event("llm:response:done", content=[{"type": "text", "text": "Which one?"}]),
    ]
    scripts = {
        "plain": {"turns": [[LOOK, "Which order?"], [REFUND, "Done."]], "settings": ALONE},
        "asks": {"turns": [[ask("Which order?", "A-1", "A-2")], [REFUND, "Done."]], "settings": ALONE},
        "terse": {"turns": [fragments, [REFUND]], "settings": ALONE},
    }
    return try_all(scripts, "talk")


def said(tried):
    return [message.text for message in tried.audit.messages[-3:]]


def test_later_messages_go_to_the_same_session_as_they_are(talks):
    assert talks["plain"].result.verdict == "passed"
    assert said(talks["plain"]) == ["Which order?", "It is A-1.", "Done."]
    first, second = talks["plain"].session["messages"]
    assert POLICY in first["message"]
    assert second["message"] == "It is A-1."
    assert "askuser_answer" not in second


def test_a_question_is_the_reply_and_the_next_message_answers_it(talks):
    assert talks["asks"].result.verdict == "passed"
    assert said(talks["asks"]) == ["Which order?\n- A-1\n- A-2", "It is A-1.", "Done."]
    assert talks["asks"].session["messages"][1]["askuser_answer"]["custom"] == {"0": "It is A-1."}


def test_fragments_and_blocks_are_read_and_an_earlier_reply_is_not_repeated(talks):
    terse = talks["terse"]
    assert said(terse) == ["Which one?", "It is A-1.", ""]
    assert (terse.events("tool_call")[0], terse.events("tool_result")[0]) == ('{"path": "a"}', '{"text": "b"}')


def test_agents_with_one_server_and_key_take_turns(talks):
    assert [tried.session["beside"] for tried in talks.values()] == [0, 0, 0]


@pytest.fixture(scope="module")
def filed(try_all):
    copy = shell("mkdir -p outputs/deep && cp in/letter.txt outputs/ && cp in/*.bin 'outputs/deep/副本 #1.bin'")
    large = shell(f"head -c {OUTPUT_FILE_BYTES + 1} /dev/zero > outputs/large; ln -s nowhere outputs/link")
    odd = [{"name": name, "is_dir": False} for name in ("../in", "/abs", "..", "", None, "a\0b")]
    scripts = {
        "copies": {"turns": [[copy, large, REFUND, "Done."]], "faults": {"also_listed": odd}},
        "breaks": {"turns": [[copy, end("failed")]]},
        "refused": {"turns": [[REFUND]], "faults": {"upload": "failed"}},
    }
    return try_all(scripts, "filed", WITH_FILES, {"in/letter.txt": "20 € on A-1".encode(), "in/扫描 1.bin": BINARY})


@pytest.mark.parametrize("name", ["copies", "breaks"])
def test_a_cases_files_reach_the_workspace_and_outputs_come_back(filed, name):
    outputs = Home(filed[name].home).outputs.of(filed[name].result.id)
    assert {one.path: one.content for one in outputs} == {
        "letter.txt": "20 € on A-1".encode(),
        "deep/副本 #1.bin": BINARY,
    }
    assert "in/letter.txt" in filed[name].session["messages"][0]["message"]


def test_outputs_that_cannot_be_kept_are_named_and_cost_no_verdict(filed):
    notes = "\n".join(filed["copies"].events("log"))
    assert filed["copies"].result.verdict == "passed"
    assert "left out outputs/large: past the limit" in notes
    assert "left out outputs/link: Blade does not serve it" in notes
    assert 'left out "../in" in outputs: it is not a plain file name' in notes


def test_an_upload_that_reports_failure_errors_before_any_chat(filed):
    refused = filed["refused"]
    assert (refused.result.verdict, refused.result.error) == ("errored", "Blade failed to take the file in/letter.txt")
    assert (refused.session["messages"], refused.session["workspace_deleted"]) == ([], True)


def test_ctrl_c_stops_the_chat_and_deletes_the_only_open_session(blade, write_env):
    blade.play([LOOK, background_task(), hang(thinking=True)])
    command = blade.command("run", write_env(SPEC), "--agent", "blade", "--case", "refund", "--runs", 3)
    with subprocess.Popen(command, env=os.environ | blade.environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            until = time.monotonic() + 60
            while not any(session["tasks"] for session in blade.sessions):
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < until
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    [session] = blade.sessions
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert (session["stops"], list(session["tasks"].values()), session["workspace_deleted"]) == (1, ["stopped"], True)
