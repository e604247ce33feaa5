"""Ordinary agents in the local sandbox, and what a user is told when it is in the way."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.cli.app import app
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.sandbox.processes import Confinement
from mcp_evalenv.store.home import Home
from support.agent_runs import SPEC, try_agent
from support.paths import outside_program
from support.sandboxes import LOCAL, opened, plant, shell, use_provider

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="these mechanisms are Linux's")


def reply_of(project, line, **settings):
    tried = try_agent(project / "shop", project / ".evalenv", {"use": f"command:{line}", **settings})
    assert tried.messages, (tried.result.error, tried.events("log"))
    return tried.messages[0]


def shells(setting, scripts, **paths):
    async def main():
        async with opened(setting, **paths) as sandbox:
            return [await shell(sandbox, script) for script in scripts]

    return asyncio.run(main())


def cli(*words):
    """In this process, as a new one takes a second to start."""
    return CliRunner().invoke(app, [*map(str, words), "--home", ".evalenv"])


def test_a_script_inside_the_environment_has_its_imports_its_data_and_its_packages(local, project, user_home, tmp_path):
    venv, packages = user_home / ".virtualenvs/ours", "lib/python{}.{}/site-packages".format(*sys.version_info)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", venv], check=True)
    plant(venv / packages, {"installed.py": "", "editable.pth": str(tmp_path / "elsewhere")})
    plant(user_home / ".local" / packages, {"of_the_user.py": ""})
    script = "import beside, editable, installed, of_the_user\nprint(open(beside.__file__[:-2] + 'txt').read())"
    plant(project, {"shop/agent.py": script, "shop/beside.py": "", "shop/beside.txt": "data"})
    plant(tmp_path, {"elsewhere/editable.py": ""})
    assert reply_of(project, f"{venv}/bin/python shop/agent.py", sandbox=local) == "data"


def test_node_finds_modules_above_the_script(local, project, tmp_path):
    plant(tmp_path, {"node_modules/ours/index.js": "exports.word = 'found'"})
    plant(project, {"agent.js": "console.log(require('ours').word)"})
    assert reply_of(project, f"{outside_program('node')} agent.js", sandbox=local) == "found"


def test_programs_under_the_users_home_run(local, project, user_home, monkeypatch):
    files = {
        ".pyenv/shims/tool": '#!/bin/sh\nexec "$HOME/.pyenv/versions/$(cat ~/.pyenv/version)/tool"',
        ".pyenv/version": "3",
        ".pyenv/versions/3/tool": "#!/bin/sh\necho managed; cat ~/.cargo/credentials.toml; exit 0",
        ".cargo/bin/other": "#!/bin/sh\ntool",
        ".cargo/credentials.toml": "planted",
        ".local/share/cli/versions/1": "#!/bin/sh\nother",
    }
    plant(user_home, files)
    (user_home / ".local/bin").mkdir()
    (user_home / ".local/bin/cli").symlink_to("../share/cli/versions/1")
    folders = [str(user_home / name) for name in (".pyenv/shims", ".cargo/bin", ".local/bin")]
    monkeypatch.setenv("PATH", os.pathsep.join([*folders, os.environ["PATH"]]))
    assert reply_of(project, "cli", sandbox=local) == "managed"


def test_a_script_in_the_temporary_folder_itself_sees_no_other_attempt(local, project, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(project))
    script = f"cat {project}/mcp-evalenv-other/notes {project}/data; true"
    plant(project, {"mcp-evalenv-other/notes": "planted", "data": "data", "agent.sh": script})
    assert reply_of(project, "sh agent.sh", sandbox=local) == "data"


def test_to_name_a_path_or_to_link_to_it_does_not_open_it(local, project, user_home, monkeypatch):
    plant(user_home, {".netrc": "planted", "agent.sh": 'cat "$@" "$KEYS" ${0%/*}/linked/shop/*.yaml; echo nothing'})
    (user_home / "linked").symlink_to(project)
    monkeypatch.setenv("KEYS", str(user_home / ".netrc"))
    assert reply_of(project, "sh ~/agent.sh ~/.netrc shop/env_spec.yaml", sandbox=local, env="KEYS") == "nothing"


def test_a_home_that_is_also_the_projects_folder_hides_only_what_is_stored(local, project):
    plant(project, {"agent.sh": f"cd {project}; cat store.db compiled/*/manifest.json; echo nothing"})
    assert try_agent(project / "shop", project, {"use": "command:sh agent.sh", "sandbox": local}).messages == [
        "nothing"
    ]


def test_thousands_of_hidden_files_leave_their_neighbours_open(local, tmp_path):
    # Only bubblewrap has a limit, of 9,000 arguments.
    count = 3100 if local == "bubblewrap" else 20
    plant(tmp_path / "cases", {**{f"{n}.yaml": "planted" for n in range(count)}, "notes.txt": "open"})
    (tmp_path / "cases/link").symlink_to("notes.txt")
    paths = {"read": (tmp_path,), "hidden": tuple(tmp_path.glob("cases/*.yaml"))}
    assert shells(local, [f"cd {tmp_path}/cases; cat 1.yaml link"], **paths)[0].stdout == "open"


def test_read_and_write_open_more_also_through_the_fresh_home(local, run, project, user_home):
    plant(user_home, {".cloud/config": "region"})
    script = f"cat ~/.cloud/config; echo a >> {project}/agent.log; echo b > {project}/shop/logs/b"
    tried = run(script, sandbox=local, read="~/.cloud", write=["agent.log", "shop/logs/"])
    assert (tried.messages, tried.trace.details["sandbox"]) == (["region"], local)
    assert Path("agent.log").read_text() + Path("shop/logs/b").read_text() == "a\nb\n"


def test_a_failure_on_a_hidden_path_names_it_and_the_key(local, project, user_home):
    plant(user_home, {".cloud/config": "planted"})
    config, spec = user_home / ".cloud/config", project / "shop/env_spec.yaml"
    told = {
        f"cat {config}": f"hides {config}. List it under the agent's `read`",
        "cat ~/.cloud/config": f"fresh HOME, without {config}. List it under the agent's `read`",
        f"echo > {project}/agent.log": f"write {project}/agent.log. List it under the agent's `write`",
        f"echo > {user_home}/agent.log": f"write {user_home}/agent.log. List it under the agent's `write`",
        f"cat {spec}": f"hides {spec}, as it may hold the answers",
        f"cat {project}/absent ~/.absent": None,
    }
    for done, words in zip(shells(local, told, read=(project,), hidden=(spec,)), told.values(), strict=True):
        assert done.code
        assert words in done.blocked if words else done.blocked is None


def test_to_blame_the_sandbox_keeps_no_failure_out_of_the_pass_rate(run, project):
    result = run(f"echo '{project}/agent.log: Permission denied' >&2; exit 1", sandbox="local").result
    assert (result.verdict, result.crashed) == ("failed", True)
    assert f"write {project}/agent.log. List it under the agent's `write`" in result.model_dump_json()


def test_python_has_pools_subprocesses_and_temporary_files(local):
    script = """
import asyncio, multiprocessing, tempfile
async def main():
    return await (await asyncio.create_subprocess_exec("true")).wait()
with multiprocessing.get_context("fork").Pool(1) as pool, tempfile.NamedTemporaryFile():
    print(pool.map(abs, [-1]), asyncio.run(main()))
"""
    [done] = shells(local, [shlex.join([sys.executable, "-c", script])])
    assert done.stdout == "[1] 0\n", done.stderr


@only_linux
def test_a_container_engines_socket_is_out_of_reach_until_write_opens_it(local, project, monkeypatch):
    engine = project / "engine"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{engine}")
    connect = "import socket as s; s.socketpair(); s.socket(); print('open'); s.socket(s.AF_UNIX).connect('engine')"
    script = f"cd {project}; {shlex.join([sys.executable, '-c', connect])}"
    with socket.socket(socket.AF_UNIX) as stand_in:
        stand_in.bind("engine")
        stand_in.listen()
        [closed], [listed] = shells(local, [script], read=(project,)), shells(local, [script], write=(engine,))
    assert (closed.stdout, closed.code, listed.code) == ("open\n", 1, 0)
    assert "not supported" not in closed.stderr or "Use bubblewrap" in closed.blocked


def test_a_login_can_be_replaced_while_the_rest_of_its_folder_is_closed(local, user_home):
    login = user_home / ".cli"
    plant(login, {"token": "old", "sessions/1": "planted", "history": "planted", "local/bin/cli": "program"})
    refresh = f"cd {login}; cat token; mkdir lock && echo new > fresh && mv fresh token && rmdir lock"
    paths = {"write": (login,), "read": (login / "local/bin",)}
    closed = tuple(login / name for name in ("sessions", "history", "local"))
    done = shells(local, [refresh, f"cd {login}; cat token sessions/1 history local/bin/cli"], closed=closed, **paths)
    assert [done[0].code, *(each.stdout for each in done)] == [0, "old", "new\nprogram"], done


def test_reports_exports_and_other_homes_are_hidden(run, project):
    run("true", sandbox="none")
    plant(project, {"older/store.db": "", "older/compiled/a": "", "sent.evalenv.zip": "", "shared/ours": ""})
    commands = ["report --out r.html", "export latest --out n.zip", "compile shop --out build"]
    for words in [*commands, "export latest --format atif --out atif", "export latest --format atif --out shared"]:
        assert cli(*words.split()).exit_code == 0
    hidden = set(answer_paths(Home(project / ".evalenv")))
    expected = "r.html n.zip atif build/judge build/env_runtime older/store.db older/compiled sent.evalenv.zip"
    assert {project / name for name in expected.split()} <= hidden
    assert hidden.isdisjoint(project / name for name in ("shared", "build/work", "older"))


def test_a_link_left_for_the_runner_is_not_followed(run, project):
    script = f'ln -sf {project}/shop/env_spec.yaml "$EVALENV_CONVERSATION_FILE" && echo linked'
    assert run(script, "talk", sandbox="local").messages[::2] == ["linked"] * 2
    assert Path("shop/env_spec.yaml").read_text() == SPEC


def test_a_fork_hides_the_spec_of_an_attempt_that_no_run_made(project):
    home = project / ".evalenv"
    attempt = mcp_evalenv.load("shop", home).start("refund", home)
    attempt.finish()
    plant(project, {"agent.sh": f"cat {project}/shop/env_spec.yaml"})
    words = ["--from", attempt.id, "--at", 0, "--agent", f"command:sh {project}/agent.sh", "--sandbox", "local"]
    assert "may hold the answers" in cli("run", *words).output


def test_a_failed_set_up_is_errored_and_takes_none_of_the_agents_time(run):
    tried = run("echo started", sandbox="local", setup=["sleep 0.3", "echo no index >&2; exit 1"], timeout=0.2)
    assert (tried.result.verdict, tried.messages) == ("errored", [])
    assert tried.result.error.endswith("exited with code 1: no index")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sandbox": "landlok"}, "no sandbox landlok\n  Did you mean landlock"),
        ({"sandbox": {"use": "local", "image": "a"}}, "the sandbox local has no option image"),
        ({"read": "absent"}, "`read` cannot open absent: No such file"),
        ({"write": "absent/log"}, "`write` cannot open .*absent/log.*: No such file"),
        ({"read": "shop/env_spec.yaml"}, "may hold the answers"),
        ({"write": ".evalenv/new"}, "may hold the answers"),
        ({"write": "~"}, "cannot open the whole of"),
        ({"use": "null", "setup": "true"}, "`setup` has nowhere to run"),
    ],
)
def test_bad_settings_are_refused_before_any_attempt(run, project, settings, message):
    with pytest.raises(EvalEnvError, match=message):
        run("true", **{"sandbox": "local", **settings})
    assert not list(Home(project / ".evalenv").runs.newest())


@only_linux
class TestTheChoice:
    def test_bubblewrap_comes_first(self, run, monkeypatch):
        use_provider("bubblewrap", monkeypatch)
        assert run("true", sandbox="local").trace.details["sandbox"] == "bubblewrap"

    def test_landlock_stands_in_for_a_bubblewrap_that_cannot_start(self, run, tmp_path, monkeypatch):
        plant(tmp_path, {"bin/bwrap": "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"})
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
        assert run("true", sandbox="local").trace.details["sandbox"] == "landlock"
        with pytest.raises(EvalEnvError, match=r"(?s)uid map.*Install bubblewrap.*--sandbox none"):
            run("true", sandbox="bubblewrap")

    def test_one_that_hides_nothing_is_refused(self, run, monkeypatch):
        monkeypatch.setattr("mcp_evalenv.sandbox.landlock.confine", contextmanager(lambda *_: iter([Confinement()])))
        with pytest.raises(EvalEnvError, match="landlock: it let a process read a hidden file"):
            run("true", sandbox="landlock")

    def test_one_that_breaks_after_its_probe_is_errored(self, run, tmp_path, monkeypatch):
        use_provider("bubblewrap", monkeypatch)
        script = (
            f'#!/bin/sh\nmkdir {tmp_path}/once 2>&- && PATH={os.environ["PATH"]} exec bwrap "$@"\necho full >&2; exit 1'
        )
        plant(tmp_path, {"bin/bwrap": script})
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
        result = run("true", sandbox="bubblewrap").result
        assert (result.verdict, result.error.partition(": ")[2]) == ("errored", "its sandbox broke: full")


def test_an_agent_cannot_turn_its_failure_into_an_error_by_ending_its_supervisor(local, run):
    assert run("kill $PPID; kill -9 $PPID; exit 1", sandbox=local).result.verdict == "failed"


def test_the_flag_wins_over_the_agents_own_setting_and_the_report_says_so(project):
    agents = {"ours": {"use": "command:true", "sandbox": LOCAL[-1]}, "null": "null"}
    plant(project, {"run.yaml": json.dumps({"environments": ["shop"], "agents": agents, "cases": ["refund"]})})
    assert "sandbox    none, so" in cli("run", project / "run.yaml", "--sandbox", "none").stdout
    assert [e["sandbox"] for e in json.loads(cli("report", "--json").stdout)["experiments"]] == ["none", None]


def test_a_provider_plugs_in_by_its_entry_point(run, tmp_path, monkeypatch):
    source = """
from mcp_evalenv.sandbox.local import UnconfinedProvider
class Ours(UnconfinedProvider):
    def __init__(self, settings): self.region = settings.region
    async def check(self, access): return f"ours in {self.region}"
"""
    point = "[mcp_evalenv.sandboxes]\nours = our_sandbox:Ours"
    plant(tmp_path / "site", {"our_sandbox.py": source, "ours-1.dist-info/entry_points.txt": point})
    plant(tmp_path / "site", {"ours-1.dist-info/METADATA": "Name: ours\nVersion: 1"})
    monkeypatch.syspath_prepend(tmp_path / "site")
    tried = run("true", more={"sandbox": {"use": "ours", "region": "north"}})
    assert tried.trace.details["sandbox"] == "ours in north"
