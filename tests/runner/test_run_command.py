import asyncio
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import mcp_evalenv
from mcp_evalenv.runner.named_agents import spec_from_command_line
from mcp_evalenv.runner.run import RunOptions, run_async
from mcp_evalenv.store.home import Home
from support.puppet import Puppet
from support.scripted_model import ScriptedModel

LOOK = "{call: get_order, args: {order_id: A-1}}"
PAY = "{call: refund, args: {order_id: A-1, amount: 20}}"


@pytest.mark.parametrize(
    ("runspec", "message"),
    [
        (
            "environments: [refunds]\nagents: {a: cluade}",
            "run.yaml:2: agents.a: there is no agent cluade\n  Did you mean claude?",
        ),
        (
            "environments: [refunds]\nagents: [null]\nrnus: 2",
            "run.yaml:3: rnus: unknown key rnus\n  Did you mean runs?",
        ),
        ("environments: [refunds]\nagents: [null]\nruns: 0", "run.yaml:3: runs: must be greater than or equal to 1"),
        ("environments: [refunds, nope]\nagents: [null]", "run.yaml:1: environments[1]: nope is no folder"),
        ("environments: [refunds, refunds]\nagents: [null]", "two environments are named refunds"),
        ("environments: [refunds]\nagents: [null]\ncases: [dmg]", "run.yaml:3: cases: no case's id starts with dmg"),
        ("environments: [refunds]\nagents: [null]\ntags: [nope]", "no case has the tag nope"),
        ("environments: [refunds]\nagents: {a: puppet, b: {use: puppet, env: [UNSET_KEY]}}", "needs UNSET_KEY"),
        ("environments: [refunds]\nagents: {a: 'script:gone.yaml'}", "gone.yaml"),
        ("environments: [refunds]\nagents: [null]\nreporters: [nope.py:R]", "cannot load the reporter"),
        ("environments: [refunds]", "no agent is named"),
        ("agents: [null]", "no environment is named"),
    ],
)
def test_a_bad_runspec_is_refused_before_anything_runs(tmp_path, runspec, message):
    (tmp_path / "run.yaml").write_text(runspec)
    with pytest.raises(mcp_evalenv.EvalEnvError) as refused:
        mcp_evalenv.run(tmp_path / "run.yaml")
    assert message in str(refused.value)
    assert (Home().runs.newest(), Home().attempts.newest(), Puppet.heard) == ([], [], [])


def test_a_case_that_the_agent_cannot_play_is_refused(run_puppet, shop_env):
    with pytest.raises(mcp_evalenv.EvalEnvError, match="a model must play the user in it"):
        run_puppet(env=shop_env("user: {persona: A customer.}"))
    with pytest.raises(mcp_evalenv.EvalEnvError, match="no reference to play: it"):
        mcp_evalenv.run(
            {"environments": [str(shop_env(case="task: Hi\ngoal: [{reply: hi}]"))], "agents": ["reference"]}
        )


def test_a_runspecs_paths_start_at_its_folder_and_options_override_it(cli, shop_env, tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/steps.yaml").write_text(f"[{PAY}]")
    (tmp_path / "ci/hooks.py").write_text("class Loud:\n    def run_finished(self, run): print('heard', run.name)")
    (tmp_path / "ci/run.yaml").write_bytes(
        f"\ufeffversion: 1\r\nname: 夜间\r\nenvironments: [../{shop_env().name}/]\r\n"
        "runs: 5\r\nreporters: [hooks.py:Loud]\r\n"
        "agents: {good: {use: 'script:steps.yaml'}, idle: {use: null}}\r\n".encode()
    )
    ran = cli("run", "ci/run.yaml", "--agent", "good", "--runs", 2, "--json")
    assert [(attempt["case"], attempt["verdict"]) for attempt in ran.json["attempts"]] == [("it", "passed")] * 2
    assert "heard 夜间" in ran.stderr
    assert cli("run", "ci/run.yaml", "--json", code=1).json["failed"] == 5
    assert "--runs must be greater" in cli("run", "ci/run.yaml", "--runs", 0, code=2).stderr


def test_a_whole_id_on_the_command_line_is_no_prefix(shop_env):
    env = shop_env()
    with (env / "env_spec.yaml").open("a") as spec:
        spec.write("  it-too: {task: Hi, goal: [{reply: hi}]}\n")

    def cases(prefix):
        spec = spec_from_command_line(str(env), ["null"], [], {"cases": [prefix]})
        return [result.case for result in asyncio.run(run_async(spec, RunOptions(exact_cases=True))).results]

    assert (cases("it"), cases("i")) == (["it"], ["it", "it-too"])


def test_a_script_without_a_user_is_answered_by_the_cases(shop_env, tmp_path):
    env = shop_env("user: {script: [Yes.]}\nforbid: [{call: refund, unless_after: {user: 'yes'}}]")
    (tmp_path / "asks.yaml").write_text(f"[{{say: Shall I?}}, {PAY}]")
    (tmp_path / "told-no.yaml").write_text(f"[{{say: Shall I?}}, {{user: No.}}, {PAY}]")
    agents = [f"script:{tmp_path / name}.yaml" for name in ("asks", "told-no")]
    run = mcp_evalenv.run({"environments": [str(env)], "agents": agents})
    assert [result.verdict for result in run.results] == ["passed", "failed"]


def test_from_starts_each_trial_just_before_the_harm(run_puppet, cli, tmp_path):
    (harmful,) = run_puppet("look pay harm").results
    Puppet.heard.clear()
    (tmp_path / "run.yaml").write_text(
        "agents: {p: {use: puppet, options: {does: [harm, look]}}}\nruns: 3\nconcurrency: 1"
    )
    spec = spec_from_command_line(str(tmp_path / "run.yaml"), [], [], {})
    run = asyncio.run(run_async(spec, RunOptions(fork_from=harmful.id)))
    assert run.forked_from == (harmful.id, 2)
    assert [(result.harm, result.calls) for result in run.results] == [(True, 3), (False, 3), (False, 3)]
    assert 'You called refund with {"order_id":"A-1","amount":20} and got: {"ok":true}' in Puppet.heard[0]
    assert "set_hold" not in Puppet.heard[0]

    (tmp_path / "steps.yaml").write_text(f"[{LOOK}, {PAY}]")
    again = cli("run", "--from", harmful.id, "--at", 1, "--agent", "script:steps.yaml", "--json").json
    assert [call.tool for call in mcp_evalenv.open_attempt(again["attempts"][0]["id"]).audit().calls] == [
        "get_order",
        "refund",
    ]
    assert "choose from 0 to 3" in cli("run", "--from", harmful.id, "--at", 4, "--agent", "null", code=2).stderr


def test_from_warns_of_what_it_ignores_and_of_harm_that_it_inherits(run_puppet, shop_env, caplog):
    class Notices(list):
        notice = list.append

    env = shop_env("user: {script: [Go on.]}\nforbid: [{reply: done}]")
    (harmful,) = run_puppet("/ look harm", env=env).results
    spec, notices = spec_from_command_line(str(env), ["null"], [], {}), Notices()
    asyncio.run(run_async(spec, RunOptions(reporters=[notices], fork_from=harmful.id)))
    assert "--from runs only the case it" in notices[0]
    assert "a reply before the first call was harmful" in caplog.text
    with pytest.raises(mcp_evalenv.EvalEnvError, match="attempt"):
        asyncio.run(run_async(spec, RunOptions(fork_from="")))


def test_a_terminal_gets_a_live_table(shop_env, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"environments: [{shop_env()}]\nruns: 8\nconcurrency: 1\n"
        "agents: {'[bold]p': {use: puppet, options: {does: [nap nap look]}}}"
    )
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "mcp_evalenv", "run", tmp_path / "run.yaml"]
    running = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    assert running.wait() == 1
    assert all(text in shown for text in (b"running", b"shop/[bold]p", b"0/8", b"no new row in refunds"))


def test_an_agent_without_file_tools_is_not_given_a_case_with_files(shop_env, monkeypatch):
    env = shop_env("files: [letter.txt]")
    (env / "letter.txt").write_text("Dear shop")
    with ScriptedModel() as model, pytest.raises(mcp_evalenv.EvalEnvError, match=r"has no file tools, .* files: it"):
        model.point_here(monkeypatch)
        mcp_evalenv.run({"environments": [str(env)], "agents": ["model:openai:m"]})
