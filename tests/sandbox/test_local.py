"""Ordinary agents in the local sandbox, and what a user is told when it is in the way."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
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
    plant(tmp_path / "cases", {**{f"{n}.yaml": "planted" for n in range(3500)}, "notes.txt": "open"})
    (tmp_path / "cases/link").symlink_to("notes.txt")

    async def main():
        async with opened(local, read=(tmp_path,), hidden=tuple(tmp_path.glob("cases/*.yaml"))) as sandbox:
            return await shell(sandbox, f"cd {tmp_path}/cases; cat 1.yaml link")

    assert asyncio.run(main()).stdout == "open"


def test_read_and_write_open_more_also_through_the_fresh_home(local, run, project, user_home):
    plant(user_home, {".cloud/config": "region"})
    script = f"cat ~/.cloud/config; echo a >> {project}/agent.log; echo b > {project}/shop/logs/b"
    tried = run(script, sandbox=local, read="~/.cloud", write=["agent.log", "shop/logs/"])
    assert (tried.messages, tried.trace.details["sandbox"]) == (["region"], local)
    assert Path("agent.log").read_text() + Path("shop/logs/b").read_text() == "a\nb\n"


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("cat {user}/.cloud/config", "hides {user}/.cloud/config. List it under the agent's `read`"),
        ("cat ~/.cloud/config", "fresh HOME, without {user}/.cloud/config. List it under the agent's `read`"),
        ("echo > {project}/agent.log", "write {project}/agent.log. List it under the agent's `write`"),
        ("cat {project}/shop/env_spec.yaml", "hides {project}/shop/env_spec.yaml, as it may hold the answers"),
    ],
)
def test_a_failure_on_a_hidden_path_names_it_and_the_key(local, run, project, user_home, script, told):
    plant(user_home, {".cloud/config": "planted"})
    result = run(script.format(user=user_home, project=project), sandbox=local).result
    assert result.verdict == "errored"
    assert told.format(user=user_home, project=project) in result.error


def test_a_failure_on_a_path_that_is_not_there_is_the_agents_own(run, project):
    result = run(f"cat {project}/absent ~/.absent", sandbox="local").result
    assert (result.verdict, result.crashed) == ("failed", True)


def test_a_link_left_for_the_runner_is_not_followed(run, project):
    script = f'ln -sf {project}/shop/env_spec.yaml "$EVALENV_CONVERSATION_FILE" && echo linked'
    assert run(script, "talk", sandbox="local").messages[::2] == ["linked"] * 2
    assert Path("shop/env_spec.yaml").read_text() == SPEC


def test_a_fork_hides_the_spec_of_an_attempt_that_no_run_made(project, cli):
    home = project / ".evalenv"
    attempt = mcp_evalenv.load("shop", home).start("refund", home)
    attempt.finish()
    plant(project, {"agent.sh": f"cat {project}/shop/env_spec.yaml"})
    words = ["--from", attempt.id, "--at", 0, "--agent", f"command:sh {project}/agent.sh", "--sandbox", "local"]
    assert "may hold the answers" in cli("run", *words, "--home", home, code=3).stdout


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


def test_the_flag_wins_over_the_agents_own_setting_and_the_report_says_so(project, cli):
    agents = {"ours": {"use": "command:true", "sandbox": LOCAL[-1]}, "null": "null"}
    plant(project, {"run.yaml": json.dumps({"environments": ["shop"], "agents": agents, "cases": ["refund"]})})
    assert "sandbox    none, so" in cli("run", project / "run.yaml", "--sandbox", "none", code=1).stdout
    assert [e["sandbox"] for e in cli("report", "latest", "--json", code=None).json["experiments"]] == ["none", None]


def test_a_provider_plugs_in_by_its_entry_point(run, tmp_path, monkeypatch):
    source = """
from mcp_evalenv.sandbox.unconfined import UnconfinedProvider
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
