import json
import shlex
from contextlib import closing

import apsw
import pytest

import mcp_evalenv
from mcp_evalenv.authoring.draft import write_draft
from mcp_evalenv.authoring.json_schema import spec_schema
from mcp_evalenv.check.command import check
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager

SHOP = """
create table customers (id integer primary key, name text not null unique, joined date);
create table orders (code text primary key, customer int references customers, rate decimal(9, 4), status text);
insert into customers values (1, 'Ann', 'long ago'), (2, 'Bo', null);
insert into orders values ('A', 1, 1.5, 'open'), ('B', 2, 2, 'paid'), ('C', 2, 2, 'open');
"""


def test_the_starter_passes_the_printed_commands_and_is_never_overwritten(cli, tmp_path):
    printed = cli("init", "my 店").stdout
    spec = tmp_path / "my 店" / "env_spec.yaml"
    lines = spec.read_text("utf-8").splitlines()
    assert lines[0] == "# yaml-language-server: $schema=env_spec.schema.json"
    assert 35 <= len(lines) <= 50
    assert json.loads(spec.with_name("env_spec.schema.json").read_text("utf-8")) == spec_schema()
    commands = [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  mcp-evalenv")]
    assert commands[0] == ["check", "my 店", "--strict"]
    assert [cli(*command).stderr for command in commands] == [""] * len(commands)
    spec.write_text("mine")
    assert "exists already" in cli("init", "my 店", code=2).stderr
    assert spec.read_text() == "mine"


def test_a_draft_has_the_data_of_a_database_in_use_and_spells_out_its_types(cli, tmp_path):
    with closing(apsw.Connection(str(tmp_path / "shop.db"))) as live:
        live.execute(f"pragma journal_mode = wal; {SHOP}").fetchall()
        made = cli("init", "shop", "--from", "shop.db", "--json").json
    assert made["files"] == [f"shop/{name}" for name in ("env_spec.yaml", "env_spec.schema.json", "shop.db")]
    assert [warning.partition(":")[0] for warning in made["warnings"]] == ["customers.joined is read as text, not date"]
    spec = (tmp_path / made["spec"]).read_text("utf-8")
    for line in (
        "database: shop.db",
        "joined: text?",
        "rate: {type: money, scale: 4, optional: true}",
        "customer: {type: integer, references: customers, optional: true}",
        "- {update: orders, where: {code: A}, values: {status: paid}}",
    ):
        assert line in spec
    assert cli("check", "shop", "--strict").stderr == ""


@pytest.mark.parametrize(
    ("script", "goal"),
    [
        (
            """create table "订单 #1" ("null" text, "金额: 元" money, "order" int, primary key ("null", "order"));
            insert into "订单 #1" values ('007', 1, 1), ('a: b', 2.5, 2);""",
            "update",
        ),
        ("create table t (a, b text); insert into t values (x'00', 'one');", "update"),
        (
            SHOP
            + "create table log (v); create trigger g after update on orders begin insert into log values (1); end;",
            "like_reference",
        ),
        ("create table t (id integer primary key, v text);", "call"),
        (
            """create table t (v int); insert into t values (1);
            create trigger g before update on t begin select raise(abort, 'No.'); end;""",
            "call",
        ),
    ],
)
def test_a_draft_passes_check_on_awkward_data(tmp_path, script, goal):
    (tmp_path / "db.sql").write_text(script, "utf-8")
    write_draft(tmp_path, tmp_path / "db.sql")
    loaded_env = AttemptManager(None).load(tmp_path)
    assert check(loaded_env, strict=True).ok
    (case,) = mcp_evalenv.load(tmp_path).cases
    assert getattr(loaded_env.compiled.case(case).goal[0], goal)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.sql", "create table t (v);\noops;", "a.sql:2: "),
        ("a.sql", "-- nothing", "a.sql has no tables"),
        ("a.db", "text", "a.db is not a SQLite database"),
        ("a.db", None, "a.db cannot be read"),
    ],
)
def test_a_bad_database_is_named_and_leaves_nothing_behind(tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(EvalEnvError) as raised:
        write_draft(tmp_path / "new", tmp_path / name)
    assert str(raised.value).startswith(f"{tmp_path}/{words}")
    assert not (tmp_path / "new").exists()
