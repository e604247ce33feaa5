"""The skill with which OpenClaw starts a run and fetches its report."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_evalenv.authoring.skills import client_folder, find_skill
from mcp_evalenv.sandbox.processes import allowed_environment
from support.agent_runs import SPEC
from support.openclaw import use_real_openclaw
from support.scripted_model import KEY, ScriptedModel, call

SKILL = find_skill("evalenv-runs")


def blocks_in(text, language):
    return re.findall(rf"```{language}\n(.*)\n```", text)


def filled(command, **words):
    return re.sub(r"\b[A-Z]{3,}\b", lambda word: words[word[0]], command)


LIST, START, RUNS, RESUME, REPORT, SUMMARY, AUDIT = blocks_in(SKILL.text, "sh")


def test_the_commands_lead_from_a_start_to_an_audit(cli, write_env):
    known = {"ENV": f"{shlex.quote(str(write_env(SPEC)))} --case refund", "AGENT": "null"}

    def do(command, code=0, **words):
        program, *args = shlex.split(filled(command, **known, **words))
        assert program == "mcp-evalenv"
        return cli(*args, code=code)

    assert "refunds" in do(LIST).stdout
    run = re.match(r"Run (\w+): ", do(START, code=1).stderr)[1]
    assert run in do(RUNS).stdout
    report = do(REPORT, RUN=run).json
    assert (report["id"], report["failed"], report["errored"]) == (run, 1, 0)
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", SKILL.text.partition("| Field |")[2])
    assert set(re.findall(r"\w+", " ".join(first_cells))) < report.keys()
    assert "NOT READY TO RELEASE" in do(SUMMARY, RUN=run).stdout
    attempt = report["attempts"][0]["id"]
    assert "refunds" in do(AUDIT, code=1, ATTEMPT=attempt).stdout
    assert attempt in do(RESUME, code=1).stdout


def test_it_is_installed_only_by_name_and_where_openclaw_looks(cli, tmp_path, monkeypatch):
    assert cli("skill", "install", "--json").json["name"] == "evalenv-authoring"
    assert [path.name for path in (tmp_path / ".claude/skills").iterdir()] == ["evalenv-authoring"]
    assert client_folder("openclaw", for_user=False) == Path("skills")
    monkeypatch.setenv("OPENCLAW_STATE_DIR", str(tmp_path))
    assert client_folder("openclaw", for_user=True) == tmp_path / "skills"
    monkeypatch.delenv("OPENCLAW_STATE_DIR")
    assert client_folder("openclaw", for_user=True) == Path.home() / ".openclaw/skills"


def follow_the_skill(request):
    """Knows only what OpenClaw tells it: where the skill is, what it says, and what each command printed."""
    place = re.search(r"<location>(.*evalenv-runs)/SKILL.md</location>", request.system)[1]
    if not request.results:
        return call("read", path=f"{place}/SKILL.md")
    skill, *said = [result.text for result in request.results]
    _, start, _, _, report, *_ = blocks_in(skill, "sh")
    in_the_background, poll = map(json.loads, blocks_in(skill, "json"))
    if not said:
        # An agent that outlasts the limit that OpenClaw has for commands here, and then breaks.
        slow = "\"command:sh -c 'sleep 12; exit 75'\" --agent reference --retries 0"
        command = filled(start, ENV="refunds --case cancel-in-time", AGENT=slow)
        return call("exec", command=command, **in_the_background)
    if "Process exited" in said[-1]:
        command = filled(report, RUN=re.search(r"Run (\w+): ", "".join(said))[1])
        return call("exec", command=command, yieldMs=60_000, timeoutSeconds=60)
    if "still running" in said[-1]:
        return call("process", sessionId=re.search(r"session ([\w-]+)", said[0])[1], **poll)
    return "That is the report."


@pytest.mark.openclaw
def test_the_real_openclaw_follows_it_to_a_report(cli, tmp_path, home, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    state, workspace = tmp_path / "state", tmp_path / "workspace"
    cli("skill", "install", SKILL.name, "--client", "openclaw", "--user", env={"OPENCLAW_STATE_DIR": str(state)})
    cli("skill", "install", "--client", "openclaw")
    workspace.mkdir()
    (tmp_path / "skills").rename(workspace / "skills")
    with ScriptedModel(follow_the_skill) as model:
        use_real_openclaw(model, monkeypatch)
        config = {
            "update": {"checkOnStart": False},
            "telemetry": {"enabled": False},
            "logging": {"file": str(tmp_path / "log")},
            "models": {"catalogRefresh": {"enabled": False}, "providers": {"openai": {"baseUrl": f"{model.url}/v1"}}},
            "agents": {"defaults": {"workspace": str(workspace), "model": {"primary": "openai/a-local-model"}}},
            "tools": {"exec": {"timeoutSeconds": 10}},
            "plugins": {"allow": ["openai"], "slots": {"memory": "none"}},
        }
        (state / "openclaw.json").write_text(json.dumps(config))
        env = allowed_environment() | {"OPENAI_API_KEY": KEY, "MCP_EVALENV_HOME": str(home)}
        env |= {"HOME": str(workspace.parent / "user"), "TMPDIR": str(tmp_path), "OPENCLAW_STATE_DIR": str(state)}
        env |= dict.fromkeys(["CI", "DO_NOT_TRACK", "OPENCLAW_NO_AUTO_UPDATE", "OPENCLAW_DISABLE_BONJOUR"], "1")
        Path(env["HOME"]).mkdir()

        def openclaw(*args):
            command = ["openclaw", *args, "--json"]
            done = subprocess.run(command, env=env, cwd=workspace, capture_output=True, text=True, timeout=400)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        eligible = {skill["name"] for skill in openclaw("skills", "list")["skills"] if skill["eligible"]}
        assert {SKILL.name, "evalenv-authoring"} <= eligible
        openclaw("agent", "--local", "--session-id", "s1", "--message", "Evaluate our agent on refunds.")
    *earlier, fetched = [result.text for result in model.requests[-1].results]
    assert "Process exited with code 3" in earlier[-1], earlier[1:]
    report = json.loads(fetched)
    assert report == cli("report", "latest", "--json").json
    assert (report["passed"], report["failed"], report["errored"]) == (1, 0, 1)
