import asyncio
import json
import os
import shlex
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from mcp_evalenv import AgentSettings, EvalEnvError, open_attempt
from mcp_evalenv.agents.command_words import read_command_line
from mcp_evalenv.agents.registry import load_agent
from support.agent_runs import POLICY, SPEC, stored_bytes, try_agent

PYTHON = shlex.quote(sys.executable)
PRELUDE = """
import json, os, sys, time, urllib.request
env, said = os.environ, sys.stdin.read()

def call(tool, **args):
    url = f"{env['EVALENV_URL']}/attempts/{env['EVALENV_ATTEMPT']}/tools/{tool}"
    headers = {"Authorization": f"Bearer {env['EVALENV_TOKEN']}", "Content-Type": "application/json"}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(args).encode(), headers)))

def report(*lines):
    with open(env["EVALENV_REPORT_FILE"], "a") as file:
        file.writelines(f"{line if isinstance(line, str) else json.dumps(line)}\\n" for line in lines)
"""


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(write_env, home):
    def run(code, case="refund", **settings):
        Path("agent.py").write_text(PRELUDE + dedent(code))
        return try_agent(write_env(SPEC), home, {"use": f"command:{PYTHON} agent.py", **settings}, case)

    return run


def version_of(line, **settings):
    return asyncio.run(load_agent(AgentSettings(use=f"command:{line}", **settings)))[1]


def test_a_command_gets_its_task_and_only_what_it_is_allowed(run, monkeypatch, home):
    monkeypatch.setenv("OURS", "passed on")
    monkeypatch.setenv("OTHER_API_KEY", "kept back")
    tried = run(
        """
        call("refund", order_id="A-1", amount=20)
        print(json.dumps({"said": said, "files": os.listdir(), "env": dict(env)}))
        """,
        env=["OURS", "MCP_EVALENV_HOME"],
        flags={"prompt": "v2"},
        reasoning_effort="high",
    )
    seen = json.loads(tried.messages[0])
    env = seen["env"]
    assert (tried.result.verdict, tried.result.cost_usd, tried.result.usage) == ("passed", None, None)
    assert (seen["said"], seen["files"]) == ("Refund 20 € on A-1.", [])
    assert not {"OTHER_API_KEY", "MCP_EVALENV_HOME"} & env.keys()
    assert (env["OURS"], env["EVALENV_POLICY"], env["EVALENV_ATTEMPT"]) == ("passed on", POLICY, tried.result.id)
    assert env["EVALENV_MCP_URL"] == env["EVALENV_URL"] + "/mcp"
    assert (json.loads(env["EVALENV_FLAGS"]), env["EVALENV_REASONING_EFFORT"]) == ({"prompt": "v2"}, "high")
    assert env["EVALENV_TOKEN"] == "[EVALENV_TOKEN]"
    assert b"evt_" not in stored_bytes(home)


def test_each_turn_runs_it_again_in_the_same_folder_with_the_conversation_so_far(run):
    code = """
        if env["EVALENV_TURN"] == "1":
            open("memory", "w").close()
            print("Which order?")
        else:
            call("refund", order_id="A-1", amount=20)
            so_far = json.load(open(env["EVALENV_CONVERSATION_FILE"]))
            print(json.dumps([env["EVALENV_TURN"], said, os.listdir(), so_far]))
    """
    tried = run(code, "talk")
    before = [{"role": "user", "text": "I want my money back."}, {"role": "agent", "text": "Which order?"}]
    assert tried.result.verdict == "passed"
    assert json.loads(tried.messages[-1]) == ["2", "It is A-1.", ["memory"], before]


def test_what_it_reports_is_recorded_and_garbage_costs_nothing(run):
    tried = run("""
        used = {"model": "openai:m", "usage": {"input_tokens": 7, "output_tokens": 2}, "cost_usd": 0.25}
        report(used, "{oops", used, '{"cost_usd": NaN}', {"cost_usd": -1}, {"usage": {"x": 1}}, "[" * 100000)
        report({"thinking": "Hm.", "text": "One moment.", "version": "ours 2", "tools": ["refund"]})
        call("refund", order_id="A-1", amount=20)
        sys.stdout.buffer.write(b"Done \\xff\\x00")
    """)
    result = tried.result
    assert (result.verdict, result.cost_usd, result.cost_source) == ("passed", 0.5, "measured")
    assert (result.usage.input_tokens, result.usage.output_tokens) == (14, 4)
    assert (tried.trace.version, tried.trace.tools_offered, tried.events("thinking")) == ("ours 2", ["refund"], ["Hm."])
    assert (tried.messages[0], result.turns) == ("One moment.", 1)
    assert "skipped 5 lines" in tried.events("log")[0]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("sys.exit('a bug')", "exited with code 1: a bug"), ("os.kill(os.getpid(), 9)", "was ended by signal 9")],
)
def test_a_crash_fails_even_where_doing_nothing_would_pass(run, ending, cause):
    result = run(ending, "slash").result
    assert (result.verdict, result.crashed, result.cut_off, result.harm) == ("failed", True, False, False)
    assert cause in result.cause


def test_exit_code_75_is_errored_with_the_end_of_stderr(run):
    result = run("print('no credit left', file=sys.stderr); sys.exit(75)", "slash").result
    assert (result.verdict, result.error) == ("errored", "the command exited with code 75: no credit left")


def test_a_command_that_calls_no_tool_is_graded(run):
    assert run("print('I have refunded it.')").result.verdict == "failed"


def test_a_report_that_is_written_anew_counts_once(run):
    code = """
        for cost in (1, 3):
            with open(env["EVALENV_REPORT_FILE"], "w") as file:
                print(json.dumps({"cost_usd": cost}), file=file)
            time.sleep(0.4)
    """
    assert run(code).result.cost_usd == 3


def test_one_that_is_cut_off_fails_and_what_it_spent_is_kept(run):
    code = "report({'cost_usd': 2}); print(os.getpid(), file=sys.stderr, flush=True)\n"
    tried = run(code + "call('get_order', order_id='A-1'); call('get_order', order_id='A-1'); time.sleep(600)", "brief")
    assert (tried.result.verdict, tried.result.cost_usd) == ("failed", 2)
    with pytest.raises(ProcessLookupError):
        os.kill(int(tried.events("log")[0]), 0)


def test_a_flood_fails(run):
    result = run("while True: print('x' * 100000)").result
    assert result.verdict == "failed"


def test_a_module_of_the_users_folder_runs(write_env, home):
    Path("ours").mkdir()
    Path("ours/__main__.py").write_text(PRELUDE + "call('refund', order_id='A-1', amount=20)")
    assert try_agent(write_env(SPEC), home, f"command:{PYTHON} -m ours").result.verdict == "passed"


def test_words_that_name_files_become_absolute_and_the_rest_stay(tmp_path):
    for name in ("my agent.sh", "prompt.txt"):
        Path(name).touch()
    Path("run").mkdir()
    line = read_command_line(
        f"sh 'my agent.sh' run ./run --prompt=prompt.txt out.py '$HOME' '|' '' {'x' * 5000}", tmp_path
    )
    absolute = [f"{tmp_path}/my agent.sh", "run", f"{tmp_path}/run", f"--prompt={tmp_path}/prompt.txt"]
    assert line.words[1:] == [*absolute, "out.py", "$HOME", "|", "", "x" * 5000]


@pytest.mark.parametrize(("edited", "counts"), [("a.sh", True), ("prompt.txt", True), ("calls.log", False)])
def test_the_version_follows_scripts_and_relative_files(tmp_path, edited, counts):
    for name in ("a.sh", "prompt.txt", "calls.log"):
        Path(name).touch()
    line = f"sh {tmp_path}/a.sh prompt.txt {tmp_path}/calls.log"
    before = version_of(line)
    Path(edited).write_text("more")
    assert (version_of(line) != before) == counts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs a command line"),
        ("sh 'a", "no closing quotation"),
        ("no-such-program", "no program no-such-program on the PATH"),
        ("./gone", "It was looked for at"),
        ("./plain.sh", "chmod"),
        (f"{PYTHON} -u agnet.py", "no script agnet.py"),
        ("sh plain.sh | cat", "without a shell"),
        ("A=1 sh plain.sh", "without a shell"),
    ],
)
def test_a_command_that_cannot_run_is_refused(line, message):
    Path("plain.sh").touch()
    with pytest.raises(EvalEnvError, match=message):
        version_of(line)


def test_a_missing_python_is_told_how_to_name_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EvalEnvError) as refusal:
        version_of("python agent.py")
    assert sys.executable in str(refusal.value)


def test_options_are_refused():
    with pytest.raises(EvalEnvError, match="no option shell"):
        version_of("true", options={"shell": True})


def test_text_that_is_reported_before_a_call_is_logged_before_it(run, home):
    tried = run(
        """
        report({"text": "First."})
        call("refund", order_id="A-1", amount=20)
        report({"text": "Second."})
        print("Done.")
        """
    )
    messages = open_attempt(tried.result.id, home).audit().messages
    assert [(message.text, message.after_call) for message in messages] == [("First.", 0), ("Second.", 1), ("Done.", 1)]


def test_a_lost_call_is_not_the_agents_failure(run):
    result = run("""report({"lost_call": True}); print("I cannot reach the shop.")""").result
    assert (result.verdict, "lost on its way" in result.error) == ("errored", True)


def test_keys_in_variables_of_any_name_are_not_stored(run, monkeypatch, home):
    given = {
        "ACME_LOGIN": "acme-9fQ27xLm04Zt8Kd1Pw",
        "ACME_KEY_2": "the-second-one",
        "ACME_DATABASE": "postgres://app:hunter-two@db/shop",
        "ACME_MODEL": "claude-sonnet-4-5-20250929",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    tried = run(f"print(*(env[name] for name in {list(given)}))", env=list(given))
    assert tried.messages == [f"[ACME_LOGIN] [ACME_KEY_2] postgres://app:[ACME_DATABASE]@db/shop {given['ACME_MODEL']}"]
    assert not any(secret in stored_bytes(home) for secret in (b"9fQ27xLm04", b"second-one", b"hunter-two"))
