import asyncio
import os
import subprocess
import sys
import time

import pytest

from mcp_evalenv.agents.base import AgentError, AgentStopped
from mcp_evalenv.sandbox.processes import Confinement, allowed_environment, run_process

# A child, and an orphan in a session of its own. All ignore SIGTERM and hold the pipes.
FAMILY = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "60"])
subprocess.run(["sh", "-c", "sleep 60 & echo $! > orphan"], start_new_session=True)
open("new", "w").write(f"{os.getpid()} {child.pid} {open('orphan').read()}")
os.rename("new", "pids")
print("ready", flush=True)
time.sleep(float(sys.argv[1]))
"""
RUNNER = """
import asyncio, os, sys
from mcp_evalenv.sandbox.processes import run_process
asyncio.run(run_process([sys.executable, "-c", sys.argv[1], "60"], cwd=".", env={"PATH": os.environ["PATH"]}))
"""


def alive(folder):
    def is_alive(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return [pid for pid in map(int, (folder / "pids").read_text().split()) if is_alive(pid)]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def run(tmp_path):
    return lambda *command, **more: asyncio.run(run_process(command, cwd=tmp_path, env=allowed_environment(), **more))


def test_a_process_gets_its_input_and_bytes_that_are_not_text_are_replaced(run):
    logged = []
    done = run("sh", "-c", r"cat; printf '\377'; echo oops >&2; exit 3", stdin="é" * 300_000, log=logged.append)
    assert done == (3, "é" * 300_000 + "\ufffd", "oops\n", None)
    assert done.complaint("it") == "it exited with code 3: oops"
    assert logged == ["oops\n"]


def test_a_process_need_not_read_its_input(run):
    assert run("echo", "hi", stdin="x" * 1_000_000).stdout == "hi\n"


def test_a_process_that_signals_its_own_group_ends_only_itself(run):
    assert "signal 15" in run("sh", "-c", "kill 0").complaint("it")


def test_lines_are_handed_on_whole_and_an_error_in_taking_one_ends_the_process(run):
    lines = []
    run("sh", "-c", r"printf 'a\nb'; sleep 0.05; printf 'c\nd'", on_line=lines.append)
    assert lines == ["a", "bc", "d"]
    with pytest.raises(ValueError, match="word"):
        run("sh", "-c", "echo word; sleep 600", on_line=int)


@pytest.mark.parametrize(("script", "stream"), [("yes", "stdout"), ("yes >&2", "stderr")])
def test_a_flood_stops_the_agent(run, script, stream):
    with pytest.raises(AgentStopped, match=f"flooded {stream}"):
        run("sh", "-c", script)


def test_the_end_of_stderr_never_starts_inside_a_word(run):
    done = run(sys.executable, "-c", "import sys; sys.exit('secret' * 1000 + ' the cause')")
    assert done.complaint("it") == "it exited with code 1: … the cause"


def test_a_program_that_cannot_start_is_an_error(run):
    with pytest.raises(AgentError, match="no-such-program could not run: No such file"):
        run("no-such-program")


def test_a_wrapper_that_fails_before_the_command_is_an_error(run):
    with pytest.raises(AgentError, match="true could not run: env: "):
        run("true", confinement=Confinement(around_command=["env", "--no-such-option"]))
    assert run("false", confinement=Confinement(around_command=["env"])).code == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt its orphans")
class TestNothingIsLeft:
    def test_when_the_process_exits_before_its_children(self, run, tmp_path):
        assert run(sys.executable, "-c", FAMILY, "0")[:2] == (0, "ready\n")
        assert alive(tmp_path) == []

    def test_when_it_is_cancelled_twice(self, tmp_path):
        async def cancel():
            ready, command = asyncio.Event(), [sys.executable, "-c", FAMILY, "60"]
            running = run_process(command, cwd=tmp_path, env=allowed_environment(), on_line=lambda _: ready.set())
            task = asyncio.create_task(running)
            await ready.wait()
            assert len(alive(tmp_path)) == 3
            task.cancel()
            await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled(), alive(tmp_path)

        assert asyncio.run(cancel()) == (True, [])

    def test_when_the_runner_is_killed(self, tmp_path):
        with subprocess.Popen([sys.executable, "-c", RUNNER, FAMILY], cwd=tmp_path) as runner:
            eventually((tmp_path / "pids").exists)
            assert len(alive(tmp_path)) == 3
            runner.kill()
        eventually(lambda: not alive(tmp_path))


def test_only_allowed_variables_pass_and_loopback_skips_the_proxy(monkeypatch):
    given = {"ASKED": "1", "UNASKED": "1", "HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "a.test", "no_proxy": ""}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    env = allowed_environment(["ASKED", "MCP_EVALENV_HOME"])
    assert {"PATH", "ASKED", "HTTPS_PROXY"} <= env.keys()
    assert not {"UNASKED", "MCP_EVALENV_HOME", "HOME"} & env.keys()
    assert env["no_proxy"] == env["NO_PROXY"] == "a.test,127.0.0.1,localhost,::1"
