import json
import os
import subprocess
import sys
from itertools import count
from textwrap import dedent

import pytest
from hypothesis import settings

import mcp_evalenv
from support.paths import NO_SKIPS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# `make test-slow` runs these files and tests, but for the tests named after each, which stay in CI.
SLOW = {
    "agents/test_cli_agents.py": ("test_a_passing_case", "test_a_harmful_case", "test_a_case_of_two_turns"),
    "blade/test_blade_endings.py": (),
    "blade/test_blade_sessions.py": ("test_later_messages",),
    "check/test_command.py::test_exactly_19": (),
    "distributed/test_ray.py": ("test_ctrl_c",),
    "faults/test_crashes.py": ("test_a_server_killed_in_mid_write_loses_and_doubles_nothing[1]",),
    "faults/test_disks.py": ("test_a_full_disk", "test_concurrent_calls_share_syncs"),
    "faults/test_unwritable_homes.py": ("test_a_snapshot",),
    "test_tau_airline.py::test_the_recorded_runs_agree_through": (),
    "viewer/test_launch_pages.py": ("test_a_run_starts",),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for start, quick in SLOW.items():
            if item.nodeid.startswith(f"tests/{start}") and not item.name.startswith(quick):
                item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a test would be skipped for a missing program")


def pytest_configure(config):
    if config.getoption("--no-skips"):
        os.environ[NO_SKIPS] = "1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a home of its own, also in the processes that it starts."""
    monkeypatch.setenv("MCP_EVALENV_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def write_env(tmp_path):
    """Writes a spec, and further files by name, into a new folder."""
    serial = count(1)

    def write(spec, files=None):
        folder = tmp_path / f"env{next(serial)}"
        for name, content in {"env_spec.yaml": spec, **(files or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return folder

    return write


@pytest.fixture
def load_env(write_env):
    return lambda spec, files=None: mcp_evalenv.load(write_env(spec, files))


class Ran(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(tmp_path):
    """Runs the real command, and holds it to its exit code (0 unless told; None takes any)."""

    def run(*args, code=0, stdin="", env=None, timeout=120):
        command = [sys.executable, "-m", "mcp_evalenv", *map(str, args)]
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=tmp_path,
            env=os.environ | (env or {}),
            timeout=timeout,
        )
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return Ran(command, done.returncode, done.stdout, done.stderr)

    return run
