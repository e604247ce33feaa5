import asyncio
import shutil
import sys
from types import SimpleNamespace

import pytest

import mcp_evalenv
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import ready_sandbox
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.runner.fingerprints import variables_of
from mcp_evalenv.runner.plan import ReadyAgent
from mcp_evalenv.runner.ray.agents import PackedAgent
from mcp_evalenv.store.home import Home

SPEC = {"environments": ["refunds"], "agents": ["null"], "engine": "ray"}


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, r"pip install 'mcp-evalenv\[ray\]'"),
        ({"server": {"listen": "127.0.0.1:0"}}, "each worker serves its own attempts"),
        ({"engine": "spark"}, "engine"),
    ],
)
def test_what_cannot_run_is_refused(changes, message):
    with pytest.raises(mcp_evalenv.EvalEnvError, match=message):
        mcp_evalenv.run(SPEC | changes)


def test_a_sigterm_while_ray_starts_is_an_interruption(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=bool, init=lambda *_, **__: sys.exit(15)))
    with pytest.raises(KeyboardInterrupt):
        mcp_evalenv.run(SPEC)


def test_only_the_variables_that_agents_need_are_sent(monkeypatch):
    for name in ("OURS", "GATEWAY_KEY", "OPENAI_API_KEY", "UNRELATED_KEY"):
        monkeypatch.setenv(name, name.lower())
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert variables_of([AgentSettings(use="command:true", env=["OURS"])], None) == {"OURS": "ours"}
    sent = variables_of([AgentSettings(use="model:openai:m", options={"api_key_env": "GATEWAY_KEY"})], None)
    assert (sent["GATEWAY_KEY"], sent["OPENAI_BASE_URL"]) == ("gateway_key", None)
    assert "UNRELATED_KEY" not in sent
    assert variables_of([], "openai:m")["OPENAI_API_KEY"] == "openai_api_key"


@pytest.mark.parametrize("line", ["./a.sh", "sh ../ours/a.sh --with=notes.txt", "sh {folder}/a.sh"])
def test_a_command_is_the_same_agent_where_its_files_are_absent(tmp_path, line):
    (folder := tmp_path / "ours").mkdir()
    for name in ("a.sh", "beside.sh", "notes.txt", ".env"):
        (folder / name).write_text(f"#!/bin/sh\necho {name}")
        (folder / name).chmod(0o755)
    settings = AgentSettings(use=f"command:{line.format(folder=folder)}").within(folder)
    packed = PackedAgent.of(ReadyAgent("ours", settings, *asyncio.run(load_agent(settings)), 10))
    shutil.rmtree(folder)
    ready_agent = asyncio.run(packed.unpacked(tmp_path / "worker", Home()))
    assert ready_agent.version == packed.version != "command"
    assert {path.name for path in ready_agent.settings.folder.iterdir()} - {"notes.txt"} == {"a.sh", "beside.sh"}


def test_a_file_of_the_spec_beside_an_agents_script_is_not_sent_with_it(tmp_path):
    for name in ("agent.sh", "handler.sh"):
        (tmp_path / name).touch()
    settings = AgentSettings(use="command:sh agent.sh").within(tmp_path)
    agent, version = asyncio.run(load_agent(settings))
    sandbox = asyncio.run(ready_sandbox(agent, settings, lambda: [tmp_path / "handler.sh"]))
    assert list(PackedAgent.of(ReadyAgent("ours", settings, agent, version, 10, sandbox)).files) == [
        tmp_path / "agent.sh"
    ]


@pytest.mark.parametrize("target", ["bot/agent.py", "{folder}/bot/agent.py", "bot.agent"])
def test_a_python_agent_is_sent_with_what_it_imports(target, tmp_path):
    (folder := tmp_path / "driver" / "bot").mkdir(parents=True)
    (folder / "agent.py").write_text(f"{'import' if '/' in target else 'from . import'} words\ndef main(turn): pass")
    (folder / "words.py").touch()
    settings = AgentSettings(use=f"python:{target.format(folder=folder.parent)}:main").within(folder.parent)
    packed = PackedAgent.of(ReadyAgent("ours", settings, *asyncio.run(load_agent(settings)), 10))
    shutil.rmtree(folder.parent)

    async def imported_there():
        ready_agent = await packed.unpacked(tmp_path / "worker", Home())
        async with ready_agent.sandbox.preloaded("ours", {}):
            return ready_agent.version

    assert asyncio.run(imported_there()) == packed.version != "python"
