import gc
import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import mcp_evalenv
from mcp_evalenv.cli.app import app
from support.archives import HANDLERS, SPEC


@pytest.fixture(autouse=True)
def mark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    return tmp_path / "mark"


@pytest.fixture
def env(write_env):
    return write_env(SPEC, {"tools.py": HANDLERS})


@pytest.fixture
def do():
    """The command, in this process. Its errors are raised."""

    def invoke(*args):
        # An earlier command's locks end with its objects, as they would with its process.
        if args[0] == "prune":
            gc.collect()
        result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
        document = json.loads(result.stdout) if "--json" in args else None
        return SimpleNamespace(out=result.stdout, err=result.stderr, json=document, code=result.exit_code)

    return invoke


@pytest.fixture
def make_run(env):
    def make(*agents, of=env, resume=False, **spec):
        chosen = {agent: {"use": agent} for agent in agents or ["reference"]}
        return mcp_evalenv.run({"environments": [str(of)], "agents": chosen, **spec}, resume=resume)

    return make


@pytest.fixture
def exported(make_run, do, tmp_path, mark):
    run = make_run("reference", "null")
    do("export", run.id, "--out", tmp_path / "run.zip")
    mark.unlink()
    return SimpleNamespace(run=run, file=tmp_path / "run.zip", passed=run.results[0].id)
