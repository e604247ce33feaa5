import os
from pathlib import Path
from textwrap import dedent

import pytest

from support.agent_runs import SPEC, try_agent
from support.sandboxes import CONFINING, LOCAL, is_hosted, use_provider
from support.servers import free_port


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch):
    """Every file that a test looks for is one that it planted, so HOME is planted too."""
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PATH", os.defpath)
    return tmp_path / "user"


@pytest.fixture(params=[*CONFINING, "none"])
def any_provider(request, monkeypatch):
    return use_provider(request.param, monkeypatch, request)


@pytest.fixture(params=CONFINING)
def provider(request, monkeypatch):
    return use_provider(request.param, monkeypatch, request)


@pytest.fixture(params=LOCAL)
def local(request, monkeypatch):
    return use_provider(request.param, monkeypatch, request)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with the environment in `shop`."""
    (tmp_path / "project/shop").mkdir(parents=True)
    (tmp_path / "project/shop/env_spec.yaml").write_text(SPEC)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def run(project):
    """A whole run of a shell script, with the home in the project."""

    def run(script, case="refund", more=None, **settings):
        Path("agent.sh").write_text(dedent(script))
        agent = {"use": "command:sh agent.sh", **settings}
        if is_hosted(settings.get("sandbox")):
            address = f"127.0.0.1:{free_port()}"
            more = {"server": {"listen": address, "public_url": f"http://{address}"}, **(more or {})}
        return try_agent(project / "shop", project / ".evalenv", agent, case, **(more or {}))

    return run
