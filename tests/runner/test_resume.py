import os
import signal
import subprocess
import sys
import time

import pytest

import mcp_evalenv
from mcp_evalenv.results.stored_runs import read_run
from mcp_evalenv.store.home import Home
from support.puppet import Puppet


def edit(folder, old, new, name="env_spec.yaml"):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))


def test_passed_and_failed_are_carried_under_their_ids_and_the_rest_is_rerun(run_puppet, shop_env):
    env = shop_env()
    first = run_puppet("pay", "look", "denied", env=env, runs=3, concurrency=1)
    second = run_puppet("pay", "look", "denied", env=env, runs=4, concurrency=2, resume=True)
    assert [result.id for result in second.results[:2]] == [result.id for result in first.results[:2]]
    assert [result.carried_from for result in second.results] == [first.id, first.id, None, None]
    assert [result.rerun_because for result in second.results] == [None, None, "it errored", "it has no earlier result"]
    assert run_puppet("pay", "look", "denied", env=env, runs=2, resume=True).results[1].carried_from == first.id


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Refund order A-1.", "Refund A-1.", "the case changed"),
        ("Pay money back.", "Pay it back.", "the tools changed"),
        ("total: 35.50", "total: 36", "the data changed"),
        ("Refund what the", "Refund all that the", "the policy changed"),
        ("name: shop", "# A comment, which moves every line.\nname: shop\ndescription: A shop.", None),
        ("    task:", "    tags: [new]\n    task:", None),
    ],
)
def test_an_edit_reruns_a_trial_only_if_it_bears_on_it(shop_env, old, new, reason):
    env = shop_env()
    spec = {"environments": [str(env)], "agents": ["reference"]}
    mcp_evalenv.run(spec)
    edit(env, old, new)
    (result,) = mcp_evalenv.run(spec, resume=True).results
    assert (result.rerun_because, result.carried_from is None) == (reason, reason is not None)


def test_a_changed_handler_script_or_setting_is_rerun(shop_env, tmp_path):
    env = shop_env()
    edit(env, "steps: [{let: select id from orders}]", "handler: 'tools.py:broken'")
    (env / "tools.py").write_text("def broken(ctx): return 1")
    (tmp_path / "steps.yaml").write_text("- say: Hello.")
    agent = {"use": f"script:{tmp_path / 'steps.yaml'}"}

    def reason(**more):
        spec = {"environments": [str(env)], "agents": {"a": agent}, **more}
        return mcp_evalenv.run(spec, resume=True).results[0].rerun_because

    assert (reason(), reason(concurrency=9)) == ("it has no earlier result", None)
    edit(env, "return 1", "return 2", "tools.py")
    assert reason() == "the handlers changed"
    edit(tmp_path, "Hello", "Goodbye", "steps.yaml")
    assert reason() == "the agent's version changed"
    agent["flags"] = {"prompt": "v2"}
    assert reason() == "the agent's settings changed"
    assert reason(timeout=5) == "the run's settings changed"


def test_the_newest_result_is_carried_whatever_its_verdict(run_puppet, shop_env, monkeypatch):
    env = shop_env()
    assert run_puppet(env=env).results[0].verdict == "passed"
    with monkeypatch.context() as patch:
        patch.setattr(Puppet, "_do", lambda self, _, briefing, do=Puppet._do: do(self, "look", briefing))
        newer = run_puppet(env=env)
    (carried,) = run_puppet(env=env, resume=True).results
    assert (carried.id, carried.verdict) == (newer.results[0].id, "failed")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "asked"])
def test_a_stopped_run_keeps_what_was_finished_and_is_resumed(shop_env, tmp_path, cli, how):
    runspec = tmp_path / "run.yaml"
    agent = "{use: puppet, options: {does: [pay, pay, look hang]}}"
    runspec.write_text(f"environments: [{shop_env().name}]\nagents: {{p: {agent}}}\nruns: 4\nconcurrency: 1")
    with subprocess.Popen(
        [sys.executable, "-m", "mcp_evalenv", "run", runspec], stderr=subprocess.PIPE, text=True
    ) as running:
        next(line for line in running.stderr if line.startswith("[2/4]"))
        home = Home()
        assert read_run(home, home.runs.find("latest")).status == "running"
        if how == "asked":
            home.runs.ask_to_stop(home.runs.find("latest").number)
        else:
            os.kill(running.pid, how)
        assert "Traceback" not in running.stderr.read()
    assert running.returncode == (-9 if how == signal.SIGKILL else 130)
    stopped = read_run(home, home.runs.find("latest"))
    finished = [result for result in stopped.results if not result.interrupted]
    assert (stopped.status, len(finished)) == ("unfinished", 2)

    resumed = cli("run", runspec, "--resume", "--json")
    assert resumed.json["passed"] == 4
    assert [attempt["id"] for attempt in resumed.json["attempts"][:2]] == [result.id for result in finished]
    assert "Carried over 2 results" in resumed.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_tells_the_harm_and_the_cost_of_attempts_in_flight(shop_env, tmp_path, how):
    runspec, home = tmp_path / "run.yaml", Home()
    agent = "{use: puppet, options: {does: [outage, harm think hang], cost: 0.5}}"
    runspec.write_text(f"environments: [{shop_env().name}]\nagents: {{p: {agent}}}")
    with subprocess.Popen([sys.executable, "-m", "mcp_evalenv", "run", runspec], stderr=subprocess.PIPE) as running:
        running.stderr.readline()
        deadline = time.monotonic() + 60
        while not home.store.rows("select 1 from traces where body like '%acme%'") and time.monotonic() < deadline:
            time.sleep(0.05)
        running.send_signal(how)
        said = running.stderr.read().decode()
    report = mcp_evalenv.read_results().report()
    assert (report.harmful, report.retries, report.cost.total_usd, report.gate(0)) == (1, 1, 1.0, "failed")
    assert ("1 attempt did harm. Cost: $1.00" in said) == (how == signal.SIGTERM)
