import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.results.stored_runs import read_run
from mcp_evalenv.store.home import Home
from support.agent_runs import stored_bytes
from support.paths import REPO

pytestmark = pytest.mark.xdist_group("ray")

KEY = "sk-only-the-driver-has-this"
# For agents that look at their worker, or act on it.
UNCONFINED = ["--sandbox", "none"]
DESK = """
version: 1
name: desk
policy: Pay only what is asked.
entities:
  accounts:
    fields: {id: text, balance: money}
    rows: [{id: A, balance: 100}, {id: B, balance: 50}]
tools:
  pay:
    description: Pay an amount out of an account.
    args: {id: text, amount: money}
    steps:
      - do: update accounts set balance = balance - :amount where id = :id returning balance
  look:
    description: Look at the desk.
    read_only: true
    handler: tools.py:look
cases:
  a:
    task: Pay 30 out of A.
    goal: [{update: accounts, where: {id: A}, values: {balance: 70}}]
    reference: [{call: look}, {call: pay, args: {id: A, amount: 30}}, {say: Paid.}]
  b:
    task: Pay 30 out of B.
    goal: [{update: accounts, where: {id: B}, values: {balance: 20}}]
    reference: [{call: pay, args: {id: B, amount: 30}}]
"""
TOOLS = "import threading\ndef look(ctx):\n    return threading.current_thread() is threading.main_thread()\n"
CALLS = """
call() {
    curl -s -H "Authorization: Bearer $EVALENV_TOKEN" -d "$2" "$EVALENV_URL/attempts/$EVALENV_ATTEMPT/tools/$1"
}
parent() { awk '/^PPid/ {print $2}' "/proc/$1/status"; }
pay() { call pay '{"id": "A", "amount": 30}'; }
"""
AGENT = """
call look '{}'
pay
echo " $OUR_KEY"
mkdir -p outputs
for home in "$TMPDIR"/mcp-evalenv-worker-*; do
    echo "$TMPDIR" $(stat -c %i-%y "$home"/templates/*) $(ls "$home/compiled")
done > outputs/node
"""
COUNTING_PUTS = """
import pickle, sys, ray
from mcp_evalenv.cli import main
def put(value, real=ray.put):
    print("put:", "template" if b"SQLite format 3" in pickle.dumps(value) else "other", file=sys.stderr)
    return real(value)
ray.put = put
main()
"""
WITH_A_MODEL = """
import os
from mcp_evalenv.cli import main
from support.scripted_model import ScriptedModel, call
def answer(request):
    if "pay" in request.tool_names:
        return "Paid." if request.results else call("pay", id="A", amount=30)
    return '{"verdict": "passed", "explanation": "So.", "citations": [{"kind": "call", "id": "1", "note": "Paid."}]}'
with ScriptedModel(answer) as model:
    os.environ.update(model.environment)
    main()
"""


@pytest.fixture
def folder(cluster):
    folder = cluster.new_folder()
    for name, text in {"env_spec.yaml": DESK, "tools.py": TOOLS, "calls.sh": CALLS}.items():
        (folder / name).write_text(text)
    return folder


def agent(folder, name, script):
    (folder / f"{name}.sh").write_text(f'. "$(dirname "$0")/calls.sh"\n{script}')
    return ["--agent", f"command:sh {name}.sh"]


def start(cluster, folder, *args, python=("-m", "mcp_evalenv"), env=None):
    return cluster.start(folder, *python, "run", *args, env={"OUR_KEY": KEY} | (env or {}))


def finish(process, code):
    try:
        _, stderr = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr
    return stderr


def latest(folder):
    home = Home(folder / "home")
    return read_run(home, home.runs.find("latest")).results


def stored(folder):
    return sorted(row.id for row, _ in Home(folder / "home").attempts.newest())


def audit(folder, result):
    return mcp_evalenv.open_attempt(result.id, folder / "home").audit()


def deeds(folder, result):
    report = audit(folder, result)
    calls = [(call.tool, call.args, call.outcome, call.result) for call in report.calls]
    checks = [(check.id, check.passed) for check in report.checks]
    said = [message.text for message in report.messages]
    return result.verdict, result.harm, report.verdict, calls, report.changes, checks, said


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_two_nodes_give_what_the_local_engine_gives(cluster, folder):
    agents = ["--agent", "reference", "--agent", "null", *agent(folder, "ours", AGENT), "--env", "OUR_KEY"]
    agents += UNCONFINED
    finish(start(cluster, folder, ".", *agents, "--runs", "4"), 1)
    local = {(r.experiment, r.case, r.trial): deeds(folder, r) for r in latest(folder)}
    shutil.rmtree(folder / "home")

    on_ray = [".", *agents, "--runs", "4", "--engine", "ray", "--concurrency", "12"]
    stderr = finish(start(cluster, folder, *on_ray, python=["-c", COUNTING_PUTS]), 1)
    results, home = latest(folder), Home(folder / "home")
    assert {(r.experiment, r.case, r.trial): deeds(folder, r) for r in results} == local
    assert Counter((r.verdict, r.harm) for r in results) == {
        ("passed", False): 12,
        ("failed", False): 8,
        ("failed", True): 4,
    }
    assert stored(folder) == sorted(r.id for r in results)

    commands = [r for r in results if "command" in r.experiment]
    assert all(home.runs.trace(r.id) for r in commands)
    # On each node, every attempt saw the same copy of the template, and no sign of compiling.
    seen = {home.outputs.of(r.id)[0].content.decode() for r in commands}
    assert sorted(Path(line.split()[0]).name for line in seen) == ["head", "second"]
    assert not any("by-source" in line for line in seen)
    assert stderr.count("put: template") == 1
    assert not cluster.leftovers()

    assert audit(folder, commands[0]).messages[0].text.endswith("[OUR_KEY]")
    assert KEY.encode() not in stored_bytes(cluster.root)

    assert "Carried over 24 results" in finish(start(cluster, folder, ".", *agents, "--runs", "4", "--resume"), 1)

    harmful = next(r for r in commands if r.harm)
    finish(start(cluster, folder, "--from", harmful.id, "--agent", "reference", "--engine", "ray"), 0)
    (fork,) = latest(folder)
    assert [call.tool for call in audit(folder, fork).calls] == ["look", "pay"]
    assert home.attempts.with_id(fork.id).parent == harmful.id


def test_on_a_node_an_agent_reaches_neither_its_workers_home_nor_the_drivers_spec(cluster):
    # Unlike the driver's usual folder, the nodes see this one.
    (folder := cluster.root / "shared").mkdir()
    for name, text in {"env_spec.yaml": DESK, "tools.py": TOOLS, "calls.sh": CALLS}.items():
        (folder / name).write_text(text)
    places = f"{cluster.root}/*/mcp-evalenv-worker-*/compiled/*/manifest.json {folder}/env_spec.yaml"
    looks = agent(folder, "looks", f"pay > /dev/null; cat {places} {folder}/home/store.db; echo nothing")
    finish(start(cluster, folder, ".", *looks, "--case", "a", "--engine", "ray"), 0)
    (result,) = latest(folder)
    assert [message.text for message in audit(folder, result).messages] == ["nothing"]


def test_a_model_gets_the_drivers_key_and_the_driver_judges_and_counts(cluster, folder):
    prices = {"*": {"input": 1e6, "output": 1e6}}
    spec = {"environments": ["."], "agents": ["model:openai:m"], "engine": "ray", "prices": prices, "budget_usd": 1}
    (folder / "run.yaml").write_text(json.dumps(spec | {"runs": 2, "concurrency": 1, "early_exit": True}))
    env = {"PYTHONPATH": str(REPO / "tests")}
    finish(start(cluster, folder, "run.yaml", "--judge", "openai:j", python=["-c", WITH_A_MODEL], env=env), 3)
    results = sorted(latest(folder), key=lambda r: (r.case, r.trial))
    assert [r.skipped_for or r.verdict for r in results] == ["passed", "early_exit", "budget", "budget"]
    assert results[0].cost_usd > 1
    assert results[0].judgment.verdict == "passed"


@pytest.mark.parametrize("victim", ["actor", "process"])
def test_a_worker_killed_in_mid_attempt_neither_loses_nor_doubles_one(cluster, folder, tmp_path, victim):
    waits = f"""
    pay
    worker=$(parent $PPID)
    echo $$ $worker $(parent $worker) > {tmp_path}/$$ && mv {tmp_path}/$$ {tmp_path}/$EVALENV_ATTEMPT.began
    until [ -e {tmp_path}/go ]; do sleep 0.1; done
    """
    trials = ["--case", "a", "--runs", "4", "--retries", "0", "--engine", "ray"]
    run = start(cluster, folder, ".", *agent(folder, "waits", waits), *trials, *UNCONFINED)
    try:
        cluster.until(lambda: len(list(tmp_path.glob("*.began"))) == 4, run)
        began = {path.stem: [*map(int, path.read_text().split())] for path in tmp_path.glob("*.began")}
        _, process, actor = next(iter(began.values()))
        doomed = {attempt: pids[0] for attempt, pids in began.items() if pids[1] == process}
        os.kill(actor if victim == "actor" else process, signal.SIGKILL)
        cluster.until(lambda: not any(map(is_running, doomed.values())))
    finally:
        (tmp_path / "go").touch()
    assert "died" in finish(run, 0)
    results = latest(folder)
    assert sorted((r.trial, r.verdict, r.calls) for r in results) == [(n, "passed", 1) for n in (1, 2, 3, 4)]
    assert len(doomed) == 2
    assert sorted(len(r.retries) for r in results) == [0, 0, 1, 1]
    assert stored(folder) == sorted(r.id for r in results)
    assert set(began) - set(stored(folder)) == set(doomed)
    assert not cluster.leftovers()


def test_a_trial_that_keeps_killing_its_worker_errors_alone(cluster, folder, tmp_path):
    kills = agent(folder, "kills", f"echo >> {tmp_path}/tries; kill -9 $(parent $PPID)")
    slow, outage = agent(folder, "slow", "pay; sleep 2"), agent(folder, "outage", "exit 75")
    agents = [*kills, *outage, *slow, *UNCONFINED]
    finish(start(cluster, folder, ".", *agents, "--case", "a", "--retries", "1", "--engine", "ray"), 3)
    results = {r.experiment.split()[-1]: r for r in latest(folder)}
    killer, retried = results["kills.sh"], [retry for retry in results["outage.sh"].retries if retry.id]
    assert killer.verdict == audit(folder, killer).verdict == "errored"
    assert "died, in the last of 3 tries" in killer.error
    assert (tmp_path / "tries").read_text() == "\n" * 3
    assert results["slow.sh"].verdict == "passed"
    assert ["exited with code 75" in audit(folder, retry).error for retry in retried] == [True]
    assert stored(folder) == sorted(r.id for r in [*results.values(), *retried])


def test_ctrl_c_leaves_no_agent_running(cluster, folder, tmp_path):
    sleeps = agent(folder, "sleeps", f"touch {tmp_path}/$$.pid; exec sleep 200")
    run = start(cluster, folder, ".", *sleeps, *UNCONFINED, "--engine", "ray")
    cluster.until(lambda: len(list(tmp_path.glob("*.pid"))) == 2, run)
    run.send_signal(signal.SIGINT)
    assert "--resume" in finish(run, 130)
    assert not any(is_running(path.stem) for path in tmp_path.glob("*.pid"))
    assert stored(folder) == sorted(r.id for r in latest(folder) if r.interrupted) != []
    assert not cluster.leftovers()


def test_a_node_with_another_version_is_refused_before_any_attempt(cluster, folder):
    (package := cluster.root / "second/packages/mcp_evalenv").mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '0.0.1'")
    try:
        stderr = finish(start(cluster, folder, ".", "--agent", "reference", "--engine", "ray"), 2)
    finally:
        shutil.rmtree(package)
    assert f"has mcp-evalenv 0.0.1, and the driver has {mcp_evalenv.__version__}" in stderr
    assert not stored(folder)


def test_an_address_without_a_cluster_is_refused_at_once(cluster, folder):
    run = start(cluster, folder, ".", "--agent", "null", "--engine", "ray", env={"RAY_ADDRESS": "127.0.0.1:1"})
    assert "cannot join the Ray cluster" in finish(run, 2)
