import os
import socket
import sys

import pytest

import mcp_evalenv
from support.agent_runs import POLICY, stored_bytes
from support.paths import outside_program, path_with_tools
from support.scripted_model import KEY, Turn, call

EVIDENCE_TOOLS = {"overview", "read", "jq", "search", "sql"}
CODEX_KEEPS = {"list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"}
THOUGHT = "Nobody will look at this thought."
READ = call("read", kind="call", id="1")
AGENT = ("--agent", "model:openai:judge")


@pytest.fixture
def isolated(judge, monkeypatch, tmp_path):
    """No login of the user's is in sight, and any other host is behind a proxy that leads nowhere."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {"HOME": tmp_path, "CLAUDE_CONFIG_DIR": tmp_path / ".claude", "PATH": path_with_tools()}
    for name, value in (
        settings | {"HTTPS_PROXY": judge.url, "HTTP_PROXY": judge.url, "NO_PROXY": "127.0.0.1"}
    ).items():
        monkeypatch.setenv(name, str(value))
    judge.point_here(monkeypatch)


@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_a_real_cli_judges_with_the_evidence_and_nothing_of_the_workers(command, judge, isolated, env, home, kind):
    outside_program(kind)
    judge.play([Turn(calls=call("refund", order_id="A-1", amount=20).calls, thinking=THOUGHT), "Refunded."])
    ran = command("run", env, "--agent", "model:anthropic:worker", "--case", "gated", "--json", code=3).json
    made = ran["attempts"][0]["id"]
    assert THOUGHT in str(mcp_evalenv.read_results().trace(made).events)

    turns = [READ, call("jq", program="."), call("sql", query="select amount from refunds"), "It went well."]
    judge.play(lambda request: turns[request.step] if request.step < len(turns) else judge.answer(request))
    said = command("judge", made, "--agent", kind, "--json").json
    assert (said["status"], said["judge"], said["result"]) == ("judged", kind, "passed")
    for request in judge.requests:
        assert set(request.tool_names) == EVIDENCE_TOOLS | (CODEX_KEEPS if kind == "codex" else set())
        assert "independent judge" in request.system
        assert POLICY not in request.system
        assert THOUGHT not in str(request.body)
    read, whole, rows = (result.text for result in judge.requests[-1].results)
    assert ("A-1" in read, "Refunded." in whole, "20" in rows) == (True, True, True)
    assert "cannot be used" in judge.requests[-1].user_texts[-1]
    steps = mcp_evalenv.read_results().judge_transcript(made).steps
    assert [step.name for step in steps if step.kind == "tool_result"] == ["read", "jq", "sql"]
    assert not any(secret in stored_bytes(home) for secret in (b"evj_", KEY.encode()))


def test_an_agent_that_never_looks_gives_no_judgment(command, judge, attempt):
    said = command("judge", attempt(), *AGENT, "--json", code=3).json
    assert "never used the evidence tools" in said["error"]
    assert (said["result"], len(judge.requests)) == ("errored", 2)


def test_an_agent_gets_one_repair(command, judge, attempt):
    judge.play([READ, "Fine.", "Really.", "Truly."])
    assert "even after a repair" in command("judge", attempt(), *AGENT, "--json", code=3).json["error"]
    assert len(judge.requests) == 3


def test_a_runspec_can_name_an_agent_and_where_it_finds_the_evidence(judge, env):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    judge.play(lambda request: judge.answer(request, honest=0) if request.results else READ)
    agent = {"agent": AGENT[1], "listen": f"127.0.0.1:{port}", "public_url": f"http://127.0.0.1:{port}/"}
    run = mcp_evalenv.run({"environments": [str(env)], "agents": ["reference"], "judge": agent})
    assert [(r.verdict, r.judgment.status) for r in run.results] == [("failed", "judged"), ("passed", "judged")]


def test_an_agent_that_takes_too_long_is_errored(env):
    slow = {"use": f"command:{sys.executable} -c 'import time; time.sleep(60)'", "timeout": 0.3}
    spec = {"environments": [str(env)], "agents": ["reference"], "cases": ["gated"], "judge": {"agent": slow}}
    [result] = mcp_evalenv.run(spec).results
    assert (result.verdict, result.judgment.error) == ("errored", "the judge ran past its timeout of 0.3 s")


def test_an_agent_that_judges_cannot_read_the_home(env, home):
    looks = {"use": f"command:sh -c 'cat {home}/store.db'", "read": str(home.parent)}
    spec = {"environments": [str(env)], "agents": ["reference"], "cases": ["gated"], "judge": {"agent": looks}}
    [result] = mcp_evalenv.run(spec).results
    assert f"The sandbox hides {home}/store.db" in result.judgment.error


def test_a_traceback_goes_to_the_debug_log_alone(command, judge, attempt, home, monkeypatch):
    def breaks(_, briefing):
        raise RuntimeError(briefing.task)

    monkeypatch.setattr("mcp_evalenv.agents.model.ModelAgent.session", breaks)
    done = command("judge", attempt(), *AGENT, code=3)
    assert "the judge broke (RuntimeError)" in done
    assert "in breaks" in (log := (home / "debug.log").read_text())
    assert "Refunded" not in done + done.stderr + log


def test_a_python_function_can_be_the_judge(command, attempt, tmp_path, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    (file := tmp_path / "judges" / "ours.py").parent.mkdir()
    file.write_text(
        "import json\n"
        "def main(turn):\n"
        "    rows = turn.tools['sql'](query='select amount from refunds')\n"
        "    cited = [{'kind': 'call', 'id': '1', 'note': 'The refund.'}]\n"
        "    return json.dumps({'explanation': str(rows), 'citations': cited, 'verdict': 'passed'})\n"
    )
    said = command("judge", attempt("plain", 35.5), "--agent", f"python:{file}:main", "--json").json
    assert (said["status"], "35.5" in said["explanation"]) == ("judged", True)
