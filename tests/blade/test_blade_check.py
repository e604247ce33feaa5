"""What is refused before a session is made."""

import asyncio
import socket
import sys

import pytest

from mcp_evalenv.agents.base import AgentError, Briefing, Trace
from mcp_evalenv.agents.blade import agent as adapter
from mcp_evalenv.agents.blade import link as blade_link
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from support.blade import TOKEN


@pytest.fixture
def agent(monkeypatch):
    """An adapter that can open no connection."""
    monkeypatch.setattr(adapter, "require_sdk", lambda: None)
    for name in ("BladeClient", "BladeSession"):
        monkeypatch.setattr(adapter, name, lambda *_: pytest.fail("it went on to connect"))
    monkeypatch.setenv("BLADE_API_URL", "http://127.0.0.1:8020")
    monkeypatch.setenv("BLADE_AGENT_TOKEN", TOKEN)
    return lambda **settings: adapter.Blade(AgentSettings(use="blade", **settings))


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="this is the Python that Blade needs")
def test_another_python_is_told_which_it_takes(cli):
    done = cli("run", "refunds", "--agent", "blade", code=2)
    assert "blade needs Python 3.12" in done.stderr
    assert "pip install 'mcp-evalenv[blade]'" in done.stderr


def test_a_python_without_the_sdk_is_told_of_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "blade_agent_kit", None)
    monkeypatch.setattr(blade_link, "sys", type("Python", (), {"version_info": (3, 12, 1)}))
    with pytest.raises(EvalEnvError, match=r"blade-agent-kit\n.*Python 3.12.*mcp-evalenv\[blade\]"):
        blade_link.require_sdk()


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ({"BLADE_API_URL": ""}, {}, "Set BLADE_API_URL, or the option `url`"),
        ({"BLADE_API_URL": "localhost:8020"}, {}, "BLADE_API_URL is not the address"),
        ({"BLADE_API_URL": "http://localhost:port"}, {}, "BLADE_API_URL is not the address"),
        ({}, {"options": {"url": "http://me:hunter2@localhost"}}, "the option `url` is not the address"),
        ({"BLADE_AGENT_TOKEN": " "}, {}, "needs BLADE_AGENT_TOKEN"),
        ({"BLADE_AGENT_TOKEN": "sk-\nhunter2"}, {}, "characters that no key has"),
        ({}, {"options": {"token_env": "SECOND_USERS_KEY"}}, "needs SECOND_USERS_KEY"),
        ({}, {"options": {"token_env": "PLAIN"}}, "token_env of the agent blade cannot be PLAIN"),
        ({}, {"options": {"thinkng": True}}, "Did you mean thinking"),
        ({}, {"reasoning_effort": "high"}, "set the option `thinking`"),
    ],
)
def test_bad_settings_are_refused_with_their_mend(agent, monkeypatch, env, settings, words):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(EvalEnvError) as refusal:
        asyncio.run(agent(**settings).check())
    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_only_agents_of_one_user_that_run_singly_share_a_lane(agent, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-blade-v3-another")
    assert agent().lane == agent(options={"url": "http://127.0.0.1:8020/"}).lane
    assert agent().lane != agent(options={"token_env": "OTHER_KEY"}).lane
    assert agent(concurrency=2).lane is None


def test_a_second_run_of_one_user_is_refused(agent, monkeypatch):
    monkeypatch.setenv("BLADE_AGENT_TOKEN", "sk-blade-v3-in-use")
    held_elsewhere = adapter._Reservation(agent().lane)
    with pytest.raises(EvalEnvError, match="another run is using this user"):
        asyncio.run(agent().check())
    del held_elsewhere
    with pytest.raises(pytest.fail.Exception, match="went on to connect"):
        asyncio.run(agent().check())


@pytest.mark.parametrize("tools", ["http://127.0.0.1:9", "http://localhost:9", "http://[::1]:9", "http://0.0.0.0:9"])
def test_a_blade_elsewhere_is_not_sent_to_tools_on_loopback(agent, tmp_path, tools):
    elsewhere = agent(options={"url": "https://blade.invalid"})
    with pytest.raises(AgentError, match=r"cannot reach the tools.*--listen and --public-url.*--server") as refusal:
        asyncio.run(elsewhere.session(Briefing("a", tools, "t", "", [], tmp_path, Trace())).__aenter__())
    assert not refusal.value.retry


def test_a_wrong_key_is_refused_before_any_session(blade):
    done = blade.play().cli("run", "refunds", "--agent", "blade", env={"BLADE_AGENT_TOKEN": "sk-blade-v3-wrong"})
    assert (done.returncode, blade.sessions) == (2, [])
    assert "refused the key in BLADE_AGENT_TOKEN (HTTP 401)" in done.stderr


def test_a_server_that_is_down_is_named(blade):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        done = blade.cli("run", "refunds", "--agent", "blade", env={"BLADE_API_URL": url})
    assert done.returncode == 2
    assert f"Blade at {url} did not pass the check" in done.stderr
