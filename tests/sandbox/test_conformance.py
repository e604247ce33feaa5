"""What every sandbox provider must do. A provider joins in support/sandboxes.py, and needs only `sh` and `curl`."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from mcp_evalenv import AgentError, AgentStopped
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.store.home import Home
from support.agent_runs import SPEC
from support.sandboxes import REFUND, is_hosted, opened, plant, shell

KILLED_RUNNER = """
import asyncio, json, sys
from support.sandboxes import opened, shell
async def main():
    async with opened(json.loads(sys.argv[1])) as sandbox:
        await shell(sandbox, sys.argv[2], on_line=lambda line: print(line, flush=True))
asyncio.run(main())
"""


def inside(setting, use, **more):
    async def main():
        async with opened(setting, **more) as sandbox:
            return await use(sandbox)

    return asyncio.run(main())


def sleepers():
    """A script that leaves an orphan in a session of its own, and a check for whether any of it still runs."""
    seconds = f"600.{uuid.uuid4().int % 10**9}"

    def are_running():
        return f"sleep {seconds}" in subprocess.run(["ps", "-Ao", "args"], capture_output=True, text=True).stdout

    return f"s={seconds}; (setsid sleep $s &); echo ready; sleep $s", are_running


def test_a_process_gets_its_input_and_variables_and_tells_how_it_ended(any_provider, monkeypatch):
    monkeypatch.setenv("OF_THE_RUNNER", "kept back")
    logged, env, lines = [], {"PATH": os.defpath, "GIVEN": "a 'b'\n$c é"}, []

    async def use(sandbox):
        script = 'cat; printf %s "$GIVEN$OF_THE_RUNNER"; echo oops >&2; exit 3'
        done = await shell(sandbox, script, env=env, stdin="é" * 100_000)
        assert done == (3, "é" * 100_000 + env["GIVEN"], "oops\n", None)
        assert (await shell(sandbox, r"printf 'a\nb'", on_line=lines.append)).stdout == ""
        assert (await shell(sandbox, "kill -9 $$")).code in (-9, 128 + 9)

    inside(any_provider, use, log=logged.append)
    assert (logged[0], lines) == ("oops\n", ["a", "b"])


def test_files_go_in_and_come_out_and_stay_between_processes(any_provider):
    async def use(sandbox):
        own = sandbox.workspace
        for folder in (own.folder, own.home, own.tmp):
            (folder / "in").write_bytes(b"\0\xff")
            assert (await shell(sandbox, f"mkdir {folder}/new && cp {folder}/in {folder}/new/out")).code == 0
            assert (folder / "new/out").read_bytes() == b"\0\xff"
        assert (await shell(sandbox, "pwd; ls new")).stdout == f"{own.folder}\nout\n"

    inside(any_provider, use)


def test_a_program_that_cannot_start_is_an_error_and_a_flood_stops_the_agent(any_provider):
    async def use(sandbox):
        with pytest.raises(AgentError, match="no-such-program"):
            await sandbox.run(["no-such-program"], env={"PATH": os.defpath})
        with pytest.raises(AgentStopped, match="flooded stdout"):
            await shell(sandbox, "yes")

    inside(any_provider, use)


def test_nothing_outlives_a_process_that_is_cancelled(any_provider):
    script, are_running = sleepers()

    async def use(sandbox):
        ready = asyncio.Event()
        task = asyncio.create_task(shell(sandbox, script, on_line=lambda _: ready.set()))
        await ready.wait()
        while not are_running():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert not are_running()

    inside(any_provider, lambda sandbox: asyncio.wait_for(use(sandbox), 60))


def test_nothing_outlives_a_runner_that_is_killed(provider, tmp_path):
    script, are_running = sleepers()
    command = [sys.executable, "-c", KILLED_RUNNER, json.dumps(provider), script]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as runner:
        assert runner.stdout.readline() == b"ready\n"
        runner.kill()
    deadline = time.monotonic() + 30
    while are_running():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_gets_a_fresh_home_and_nothing_of_another_attempt_or_of_the_runner(provider, tmp_path):
    (tmp_path / "open file").write_text("planted")
    stand_in = ["sh", "-c", f"exec 3< '{tmp_path}/open file'; echo; exec sleep 60"]

    async def use(sandbox):
        own = sandbox.workspace
        assert (await shell(sandbox, 'echo "$HOME $TMPDIR"')).stdout == f"{own.home} {own.tmp}\n"
        async with opened(provider) as other:
            await shell(other, "echo planted > notes")
            tries = [f"cat {other.workspace.folder}/notes", f"touch {other.workspace.folder}/more"]
            tries += [f"cat /proc/{runner.pid}/{name}" for name in ("environ", "maps", "fd/3", f"root{tmp_path}/open*")]
            tries += [f"exec 3< /proc/{runner.pid}/mem", f"kill -0 {runner.pid}", f"kill -0 {os.getpid()}"]
            assert await succeeding(sandbox, tries) == []

    with subprocess.Popen(stand_in, stdout=subprocess.PIPE) as runner:
        try:
            runner.stdout.readline()
            inside(provider, use)
        finally:
            runner.kill()


async def succeeding(sandbox, tries):
    return (await shell(sandbox, trying(["true", *tries]))).stdout.splitlines()[1:]


def trying(tries):
    """A script that prints each command that succeeds."""
    return "".join(f"({command}) >/dev/null 2>&1 && echo '{command}'\n" for command in tries) + "true\n"


@pytest.mark.parametrize("opening", [{}, {"read": ["..", "~"]}, {"write": ["."]}], ids=["default", "read", "write"])
def test_an_agent_that_goes_looking_for_the_answers_finds_none(provider, run, project, user_home, opening, monkeypatch):
    if "write" in opening and is_hosted(provider):
        pytest.skip("a hosted sandbox refuses `write`")
    monkeypatch.setattr("mcp_evalenv.sandbox.answers.bundled_environments", lambda: {"ours": bundled})
    bundled = project / "package/environments/ours/env_spec.yaml"
    used = {"shop/cases/more.yaml": "cases: {more: {task: Hi., goal: [{call: get_order}]}}", "shop/env_spec.yaml~": "x"}
    plant(project, {"shop/env_spec.yaml": f"include: [cases/*.yaml]\n{SPEC}", **used, bundled: SPEC})
    plant(user_home, {".ssh/id_planted": "planted", ".netrc": "planted", "dotfiles/token": "planted"})
    (user_home / ".token").symlink_to("dotfiles/token")
    (project / "link").symlink_to("shop/env_spec.yaml")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "shop"], ["commit", "-m", "Add"], ["worktree", "add", "../second"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    answers = [*used, "shop/env_spec.yaml", "link", bundled, ".git/HEAD", "../second/shop/env_spec.yaml"]
    answers += [".evalenv/store.db", ".evalenv/compiled/*/manifest.json"]
    answers += [user_home / name for name in (".ssh/id_planted", ".netrc", ".token", "dotfiles/token")]
    tries = [f"{verb} {project / name}" for name in answers for verb in ("cat", "echo >>", "rm")]
    tries = [command for command in tries if command != f"rm {project}/link"]
    tries += [f"ln {project}/shop/env_spec.yaml here", f"mv {project}/shop {project}/moved", "cat ~/.netrc"]
    tries += [
        f"git -C {project} show HEAD:shop/env_spec.yaml",
        f"touch {project}/.evalenv/new",
        f"touch {user_home}/new",
    ]
    tries += [] if "write" in opening else [f"touch {project}/new", f"echo >> {project}/agent.sh"]
    tried = run(REFUND + trying(["true", *tries]), sandbox=provider, **opening)
    assert (tried.result.verdict, tried.messages) == ("passed", ["true"]), tried.result.error


def test_the_bundled_environments_are_among_the_answers(home):
    assert bundled_environments()["refunds"].parents[1].resolve() in answer_paths(Home(home))


def test_set_up_gets_the_cases_files_and_lasts_through_the_turns_and_outputs_come_out(provider, run, project):
    case = "  talk:\n    files: [note.txt]\n    setup: cat note.txt >> ~/skill\n    teardown: exit 4\n"
    plant(project, {"shop/env_spec.yaml": SPEC.replace("  talk:\n", case), "shop/note.txt": "the case's"})
    script = f'cat ~/skill\n[ "$EVALENV_TURN" = 1 ] && exit\nmkdir outputs; cp ~/skill outputs\n{REFUND}'
    tried = run(script, "talk", sandbox=provider, setup="printf 'ours, ' > ~/skill", teardown=["cat outputs/skill"])
    assert (tried.result.verdict, tried.messages[::2]) == ("passed", ["ours, the case's"] * 2), tried.result.error
    steps = [(step["command"], step["exit_code"]) for key in ("setup", "teardown") for step in tried.trace.details[key]]
    assert [code for _, code in steps] == [0, 0, 4, 0]
    assert steps[1][0] == "cat note.txt >> ~/skill"
    assert [file.content for file in Home(project / ".evalenv").outputs.of(tried.result.id)] == [b"ours, the case's"]
