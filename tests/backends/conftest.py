"""Every backend, each with the same small desk. A new backend adds itself to `BACKENDS`."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from evalenv_audit.evidence import RowChange
from evalenv_common.deadlines import check_deadline
from mcp_evalenv import Refusal
from mcp_evalenv.backends.base import ToolResult
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.runtime.loaded import LoadedEnvironment

ADD = "insert into notes (body) values (:body) returning id"
FOR_EVER = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
STEPS = {
    "add": [{"do": ADD}],
    "edit": [{"do": "update notes set body = :body where id = 1"}],
    "clear": [{"do": "delete from notes"}],
    "read": [{"rows": "select body from notes order by id"}],
    "refuse": [{"do": ADD}, {"require": "0", "else": {"code": "no", "message": "Not today."}}],
    "crash": [{"do": ADD}, {"let": "select money('the secret cause') as amount"}],
    "hang": [{"let": FOR_EVER}],
}
HANDLERS = f"""
import time
from mcp_evalenv import Refusal
def add(ctx, body): return ctx.db.execute({ADD!r}, [body])[0]
def edit(ctx, body): ctx.db.execute("update notes set body = ? where id = 1", [body])
def clear(ctx, body): ctx.db.execute("delete from notes")
def read(ctx, body): return ctx.db.execute("select body from notes order by id")
def refuse(ctx, body): add(ctx, body); raise Refusal("no", "Not today.")
def crash(ctx, body): add(ctx, body); raise ValueError("the secret cause")
def hang(ctx, body): time.sleep(3600)
"""
PYTHON = """
import time
from dataclasses import dataclass
from mcp_evalenv import Refusal
@dataclass
class Note:
    id: int
    body: str
NOTES = [Note(1, "first")]
def add(body: str = "x"): NOTES.append(Note(len(NOTES) + 1, body)); return {"id": len(NOTES)}
def edit(body: str = "x"): NOTES[0].body = body
def clear(body: str = "x"): NOTES.clear()
async def read(body: str = "x"): return [{"body": note.body} for note in NOTES]
def refuse(body: str = "x"): add(body); raise Refusal("no", "Not today.")
def crash(body: str = "x"): add(body); raise ValueError("the secret cause")
def hang(body: str = "x"): time.sleep(3600)
class Desk:
    def __init__(self, case): pass
    def tools(self): return [add, edit, clear, read, refuse, crash, hang]
    def state(self): return {"notes": NOTES}
"""
SEED = "create table notes (id integer primary key, body text unique); insert into notes values (1, 'first');"
GOAL = {"task": "Go.", "goal": [{"insert": "notes", "values": {"body": "wanted"}}]}
OUTAGES = [{"call": "add", "nth": 1}, {"call": "add", "nth": 2, "effect": "lost_response"}]


class ObjectBackend:
    """Keeps its rows in a Python object, as an outside backend would: nothing can be taken back."""

    rewindable = False

    def __init__(self):
        self.received, self.open_sessions = [], 0
        self.meanwhile = lambda: None

    def start(self, case):
        self.open_sessions += 1
        return ObjectSession(self)


class ObjectSession:
    def __init__(self, backend):
        self.backend, self.notes = backend, {1: "first"}

    def call(self, request):
        self.backend.received.append(request.tool)
        self.backend.meanwhile()
        before, result, failure = dict(self.notes), None, None
        try:
            result = request.scope.run(partial(self._run, request.tool, request.args["body"]), time.monotonic)
        except Exception as error:
            failure = error
        changes = [
            RowChange(
                "notes", {"id": n}, *(side.get(n) and {"id": n, "body": side[n]} for side in (before, self.notes))
            )
            for n in sorted(before | self.notes)
            if before.get(n) != self.notes.get(n)
        ]
        return ToolResult(json.dumps(result), changes, failure)

    def _run(self, tool, body):
        while tool == "hang" and not check_deadline():
            time.sleep(0.01)
        if tool == "read":
            return [{"body": body} for body in self.notes.values()]
        if tool in ("edit", "clear"):
            self.notes = self.notes | {1: body} if tool == "edit" else {}
            return None
        self.notes[number := len(self.notes) + 1] = body
        if tool != "add":
            raise Refusal("no", "Not today.") if tool == "refuse" else ValueError("the secret cause")
        return {"id": number}

    def has_own_state(self):
        return True

    def close(self):
        self.backend.open_sessions -= 1


def desk(folder, *, handlers=False, backend=None):
    def tool(name):
        how = {"handler": f"tools.py:{name}"} if handlers else {"steps": STEPS[name]}
        return {"description": name, "args": {"body": {"default": "x"}}, "timeout": 0.1 if name == "hang" else 30} | how

    spec = {
        "version": 1,
        "name": "desk",
        "entities": {"notes": {"fields": {"id": "id", "body": "text"}, "rows": [{"body": "first"}]}},
        "tools": {name: tool(name) for name in STEPS},
        "cases": {"plain": GOAL, "outages": GOAL | {"outages": OUTAGES}},
    }
    (folder / "env_spec.yaml").write_text(json.dumps(spec))
    (folder / "tools.py").write_text(HANDLERS)
    return LoadedEnvironment(CompileCache.temporary().compile(folder / "env_spec.yaml"), backend)


def server_desk(folder, backend=None, **more):
    """Writes the spec, and gives its path."""
    spec = {
        "version": 1,
        "name": "desk",
        "database": "seed.sql",
        "backend": {"command": [sys.executable, "-S", "server.py", "{database_path}"]} | (backend or {}),
        "tools": {"hang": {"timeout": 0.1}},
        "cases": {"plain": GOAL, "outages": GOAL | {"outages": OUTAGES}},
    }
    (folder / "env_spec.yaml").write_text(json.dumps(spec | more, indent=1))
    (folder / "seed.sql").write_text(SEED)
    shutil.copyfile(Path(__file__).with_name("desk_server.py"), folder / "server.py")
    return folder / "env_spec.yaml"


@pytest.fixture(scope="session")
def write_server_desk():
    return server_desk


def python_desk(folder):
    spec = {
        "version": 1,
        "name": "desk",
        "backend": {"python": "desk.py:Desk"},
        "tools": {"hang": {"timeout": 0.1}},
        "cases": {"plain": GOAL, "outages": GOAL | {"outages": OUTAGES}},
    }
    (folder / "env_spec.yaml").write_text(json.dumps(spec))
    (folder / "desk.py").write_text(PYTHON)
    return LoadedEnvironment(CompileCache.temporary().compile(folder / "env_spec.yaml"))


BACKENDS = {
    "mcp": lambda folder: LoadedEnvironment(CompileCache.temporary().compile(server_desk(folder))),
    "python": python_desk,
    "steps": desk,
    "handlers": partial(desk, handlers=True),
    "object": lambda folder: desk(folder, backend=ObjectBackend()),
}


@pytest.fixture(scope="module", params=BACKENDS)
def loaded_env(request, tmp_path_factory):
    return BACKENDS[request.param](tmp_path_factory.mktemp("desk"))


@pytest.fixture
def outside(tmp_path):
    return BACKENDS["object"](tmp_path)


@pytest.fixture(params=["main thread", "other threads"])
def call(request):
    """Calls a tool. Off the main thread, each call has a new thread, as in a server."""

    def call(attempt, tool, body=None):
        work = partial(attempt.call, tool, body and {"body": body})
        if request.param == "main thread":
            return work()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    return call
