import json
from typing import NamedTuple

import pytest

import mcp_evalenv
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stored_runs import read_run, read_trace
from mcp_evalenv.store.home import Home
from support.agent_runs import SPEC
from support.blade import StandInBlade


class Tried(NamedTuple):
    result: Result
    audit: object
    trace: object
    session: dict | None
    home: object
    stderr: str

    def events(self, kind):
        return [event["text"] for event in self.trace.events if event["kind"] == kind]


@pytest.fixture(scope="module")
def blade():
    with StandInBlade() as server:
        yield server


@pytest.fixture(scope="module")
def try_all(blade, tmp_path_factory):
    """One real run with an agent for each `name: {turns, faults, settings}`, as starting a process is slow."""

    def run(scripts, case, spec=SPEC, files=None):
        folder = tmp_path_factory.mktemp("run")
        for name, content in {"env_spec.yaml": spec.encode(), **(files or {})}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        agents = {
            name: {"use": f"blade:{name}", "concurrency": 2, **script.get("settings", {})}
            for name, script in scripts.items()
        }
        plan = {"version": 1, "environments": ["."], "agents": agents, "cases": [case], "retries": 0, "concurrency": 8}
        (folder / "run.yaml").write_text(json.dumps(plan))
        home = folder / "home"
        done = blade.play(by_model=scripts).cli("run", folder / "run.yaml", "--home", home)
        assert done.returncode != 2, done.stderr
        sessions = {session["fields"]["model"]: session for session in blade.sessions}
        tried = {}
        store = Home(home)
        for result in read_run(store, store.runs.newest()[0]).results:
            name = result.experiment.partition("/")[2]
            with mcp_evalenv.open_attempt(result.id, home=home) as attempt:
                trace = read_trace(store, result.id)
                tried[name] = Tried(result, attempt.audit(), trace, sessions.get(name), home, done.stderr)
        return tried

    return run
