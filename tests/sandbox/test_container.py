"""What is particular to containers, on real podman. The rest is in test_conformance.py."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from mcp_evalenv import EvalEnvError
from support.agent_runs import SPEC
from support.paths import TOOLS, outside_program
from support.podman import IMAGE, containers, use_podman
from support.sandboxes import REFUND, opened, plant, shell
from support.scripted_model import ScriptedModel, call

pytestmark = pytest.mark.xdist_group("podman")


@pytest.fixture
def container(monkeypatch):
    return use_podman(monkeypatch)


def test_an_attempt_reaches_the_tools_but_not_the_spec_and_leaves_no_container(container, run, project):
    tried = run(f"{REFUND}cat {project}/shop/env_spec.yaml; echo $OF_THE_IMAGE", sandbox=container)
    assert (tried.result.verdict, tried.messages) == ("passed", ["kept"]), tried.result.error
    assert tried.trace.details["sandbox"].startswith(f"podman {IMAGE} ")
    assert containers() == []


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"image": "localhost/absent"}, "cannot find the image .*localhost/absent"),
        ({"image": "--privileged"}, "the option image of the sandbox container cannot be"),
        ({"memory": "1g"}, "has no option .*memory"),
    ],
)
def test_bad_settings_are_refused_before_any_attempt(container, run, change, complaint):
    with pytest.raises(EvalEnvError, match=complaint):
        run("true", sandbox=container | change)


@pytest.mark.containers
def test_a_program_need_only_be_in_the_image(container, run, project):
    plant(project, {"agent.py": "import json"})
    assert run("", sandbox=container, use="command:ash -c 'echo found'").messages == ["found"]
    assert run("", sandbox=container, use="command:/bin/ash -c 'echo found'").messages == ["found"]
    result = run("", sandbox=container, use="command:python2.9 agent.py").result
    assert (result.verdict, "image has no such program" in result.error) == ("errored", True)


@pytest.mark.containers
@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_the_real_clis_work_inside(container, run, monkeypatch, kind):
    """Any host but the scripted model is behind a proxy that leads nowhere."""
    program = outside_program(kind).resolve()
    if kind == "codex":
        program = next((TOOLS / "npm").resolve().glob("node_modules/@openai/*/vendor/*/*/codex"))
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ScriptedModel() as model:
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, model.url)
        model.point_here(monkeypatch).play([call("refund", order_id="A-1", amount=20), "Done."])
        tried = run("", use=kind, sandbox=container, options={"program": str(program)})
    assert (tried.result.verdict, tried.messages) == ("passed", ["Done."]), tried.result.error


@pytest.mark.containers
def test_memory_processes_and_cpu_are_limited(container):
    async def main():
        async with opened(container | {"memory_mb": 32, "processes": 20, "cpus": 0.5}) as sandbox:
            quota = await shell(sandbox, "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us")
            assert quota.stdout.split()[0] == "50000"
            assert "can't fork" in (await shell(sandbox, "for n in $(seq 30); do sleep 60 & done")).stderr
            assert "memory_mb" in (await shell(sandbox, "dd if=/dev/zero of=/dev/null bs=200M count=1")).blocked

    asyncio.run(main())


@pytest.mark.containers
def test_paths_with_links_and_odd_names_are_shared_and_no_token_is_on_a_command_line(container, tmp_path):
    folder, link = tmp_path / 'a, "b": c', tmp_path / "link"
    plant(folder, {"data": "shown", "answer": "planted", "logs/old": ""})
    link.symlink_to(folder)
    paths, seen = {"read": (link,), "write": (folder / "logs",), "hidden": (folder / "answer",)}, []

    def look(_):
        seen.append(subprocess.run(["ps", "-Awwo", "args"], capture_output=True, text=True).stdout)

    async def main():
        async with opened(container, **paths) as sandbox:
            assert (await shell(sandbox, f"cat {link}/*; echo new > '{folder}/logs/new'")).stdout == "shown"
            await shell(sandbox, "echo; sleep 1", env={"EVALENV_TOKEN": f"token-{os.getpid()}"}, on_line=look)

    asyncio.run(main())
    assert (folder / "logs/new").read_text() == "new\n"
    assert "podman exec" in seen[0]
    assert f"token-{os.getpid()}" not in seen[0]


@pytest.mark.containers
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_interrupted_or_killed_leaves_no_container_and_no_folder(container, project, tmp_path, number):
    agent = {"use": "command:sh agent.sh", "sandbox": container}
    spec = {"environments": ["shop"], "cases": ["refund"], "agents": {"it": agent}}
    plant(project, {"shop/env_spec.yaml": SPEC, "agent.sh": "touch started; sleep 600", "run.json": json.dumps(spec)})
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-c", "import json, mcp_evalenv; mcp_evalenv.run(json.load(open('run.json')))"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, start_new_session=True) as runner:
        try:
            until(lambda: list(temporary.glob("*/work/started")) or runner.poll() is not None)
            assert len(containers()) == 1
        finally:
            os.killpg(runner.pid, number)
    until(lambda: not containers() and not list(temporary.iterdir()))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
