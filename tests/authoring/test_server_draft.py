"""`init --from DB -- COMMAND`, on SQLite. tests/postgres has it on PostgreSQL."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import mcp_evalenv
from mcp_evalenv.authoring.server_draft import write_server_draft
from mcp_evalenv.check.command import check
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.environment import loaded_env_of

# By hand, as the SDK takes a second to start.
SERVER = """
import json, sqlite3, sys
path, names = sys.argv[1].removeprefix("--db="), sys.argv[2].split(",")
schema = {"type": "object", "properties": {"order_id": {"type": "integer"}}, "required": ["order_id"]}
for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    if request["method"] == "initialize":
        about = {"name": "shop", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": name, "description": "On an order.", "inputSchema": schema} for name in names]}
    elif request["method"] == "tools/call":
        print(params["name"], file=open(__file__ + ".calls", "a"))
        verb = "select *" if params["name"] == "getOrder" else "delete"
        with sqlite3.connect(path) as database:
            rows = database.execute(f"{verb} from orders where id = :order_id", params["arguments"]).fetchall()
        result = {"content": [{"type": "text", "text": json.dumps(rows)}]}
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.py").write_text(SERVER)
    with closing(sqlite3.connect("shop.db")) as database:
        database.executescript("create table orders (id integer primary key); insert into orders values (7), (8)")


def draft(tools, *more, source="shop.db"):
    command = [sys.executable, "server.py", "--db=shop.db", tools, *more]
    files, warnings = write_server_draft(Path("evals/shop"), Path(source), command)
    return yaml.safe_load(files[0].read_text()), warnings


def is_proven():
    return check(loaded_env_of(mcp_evalenv.load("evals/shop")), strict=True).ok


def test_the_server_works_on_a_copy_and_only_its_reading_tools_are_called():
    before = Path("shop.db").read_bytes()

    spec, warnings = draft("deleteOrder,get_and_delete,getOrder")

    assert spec["backend"]["command"][1:3] == ["../../server.py", "--db={database_path}"]
    assert spec["cases"]["first-look"]["goal"] == [{"call": "getOrder", "args": {"order_id": 7}}]
    assert (Path("server.py.calls").read_text(), warnings) == ("getOrder\n", [])
    assert is_proven()
    assert Path("shop.db").read_bytes() == before


def test_without_a_reading_tool_the_case_calls_none():
    spec, warnings = draft("deleteOrder")

    assert spec["cases"]["first-look"]["reference"] == [{"say": "ready"}]
    assert "calls none" in warnings[0]
    assert is_proven()


def test_no_database_of_the_users_stays_in_the_command():
    Path("seed.sql").write_text("create table orders (id integer primary key);")
    urls = ["postgres://ann:hunter2@db.invalid/shop", "--url=postgresql+asyncpg://db.invalid/shop", "sqlite:///shop.db"]

    spec, _ = draft("getOrder", *urls, source="seed.sql")

    assert spec["backend"]["command"][2] == "--db={database_path}"
    assert spec["backend"]["command"][4:] == [
        "{database_url}",
        "--url=postgresql+asyncpg://",
        "sqlite:///{database_path}",
    ]


def test_a_server_that_does_not_start_leaves_nothing_and_its_stderr_is_shown():
    Path("server.py").write_text("import no_such_package")

    with pytest.raises(EvalEnvError, match="no_such_package"):
        draft("getOrder")

    assert not Path("evals").exists()


def test_the_command_follows_two_dashes_and_needs_a_database(cli):
    cli("init", "shop", "--from", "shop.db", "--", sys.executable, "server.py", "--db=shop.db", "getOrder")

    assert "call: getOrder" in Path("shop/env_spec.yaml").read_text()
    assert "needs its database" in cli("init", "other", "--", "server", code=2).stderr
