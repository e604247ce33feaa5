import os
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from mcp_evalenv.backends.mcp.postgres import PostgresSeed
from mcp_evalenv.errors import SpecError
from support.postgres import connect_as_server, dump_of_kinds

pytestmark = pytest.mark.xdist_group("postgres")

ODD = 'Odd; 100% "kinds" {0}'


def rows_of(compiled):
    with closing(apsw.Connection(str(compiled.template), flags=apsw.SQLITE_OPEN_READONLY)) as template:
        return {
            name: list(map(read, template.execute(compiled.catalog.row_select[name])))
            for name, read in compiled.catalog.row_readers.items()
        }


def test_a_real_dump_becomes_typed_entities_with_its_rows(compile_dump):
    _, compiled = compile_dump(dump_of_kinds())
    entities, rows = compiled.manifest.entities, rows_of(compiled)

    assert {name: entity.key for name, entity in entities.items()} == {
        ODD: ["id"],
        "customers": ["id"],
        "notes": ["rowid"],
        "readings": ["id", "day"],
        "billing.invoices": ["id"],
    }
    invoices = entities["billing.invoices"].fields
    assert [field.type for field in invoices.values()] == ["id", "text", "money", "number", "date", "integer"]
    assert invoices["customer_id"].references == "customers"
    assert rows["customers"][0] == {
        "id": "00000000-0000-4000-8000-000000000001",
        "email": "Ann@example.com",
        "mood": "calm",
        "tags": ["vip", "a,b"],
        "profile": {"tier": 2},
        "joined": "2025-03-01T10:00:00.500Z",
    }
    assert rows["readings"] == [
        {"id": 1, "day": "2025-06-01", "level": 0.1},
        {"id": 2, "day": "2026-06-01", "level": 7},
    ]
    assert rows["notes"][2] == {"rowid": 3, "body": "tab\there;\n\\.\n东京 'q'", "stars": None}
    assert [row["id"][-1] for row in rows[ODD]] == ["1", "2"]
    assert {"photo": "x'00ff'", "price": 1234.5, "at": {"x": 1, "y": 2}, "raw": 12}.items() <= rows[ODD][0].items()


@pytest.mark.parametrize(
    "make",
    [
        lambda: dump_of_kinds("--create", "--clean", "--inserts", "--use-set-session-authorization"),
        lambda: dump_of_kinds("--clean", "--encoding=EUC_JIS_2004", "--exclude-table-data=notes"),
        lambda: dump_of_kinds().decode().replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["create and inserts", "another encoding", "saved by PowerShell"],
)
def test_other_forms_of_the_dump_give_the_same_rows(compile_dump, make):
    plain, other = (rows_of(compile_dump(dump)[1]) for dump in (dump_of_kinds(), make()))

    assert other == plain | {"notes": other["notes"] and plain["notes"]}


def test_a_dump_of_one_schema_loads(compile_dump):
    _, compiled = compile_dump("CREATE SCHEMA public;\nCREATE TABLE public.a (n int);\nINSERT INTO a VALUES (1)")

    assert rows_of(compiled) == {"a": [{"rowid": 1, "n": 1}]}


def test_settings_of_the_dumped_database_hold_in_a_copy(compile_dump, tmp_path):
    dump, compiled = compile_dump(dump_of_kinds("--create"))

    with closing(PostgresSeed(dump, compiled.manifest.entities).copy(tmp_path)) as copy, connect_as_server(copy) as db:
        assert db.execute("show timezone").fetchone() == ("Asia/Tokyo",)


@pytest.mark.parametrize(
    ("dump", "line", "cause"),
    [
        ("create table a (n int);\n\ncreate table b (\n  n int,\n  m nonesuch\n);", 5, 'type "nonesuch" does not'),
        ("create table a (n int);\ncopy a (n) from stdin;\n1\n2\nthree\n\\.\n", 5, "invalid input syntax"),
        ("create table a (n int);\ncopy a (n) from stdin;\n1\n", 2, "have no end"),
        ("--\n-- PostgreSQL database dump\n--\ncreate table a (n int);\n", 5, "cut short"),
        ("create table a (n int);\n\\i more.sql\n", 2, "\\i is a command of psql"),
        ("\\connect one\ncreate table a (n int);\n\\connect two\n", 3, "a second database"),
        ("begin;\ncreate table a (n int);", 2, "never committed"),
        (b"PGDMP\x01\x10\x00\x04", 1, "not a dump in plain SQL"),
        ("create table a (n text);\ncopy a from program 'true';", 2, "permission denied"),
        ("create table a (id uuid default gen_random_uuid());\ninsert into a default values;", 1, "other rows"),
    ],
)
def test_a_dump_that_does_not_load_is_a_spec_error_with_its_line(compile_dump, dump, line, cause):
    with pytest.raises(SpecError) as raised:
        compile_dump(dump)

    (problem,) = raised.value.problems
    assert (problem.file.endswith("dump.sql"), problem.line) == (True, line)
    assert cause in problem.cause


@pytest.mark.parametrize(
    ("dump", "cause"),
    [("select 1;", "has no tables"), ('create table a (n int); create table "A" (n int);', "already exists")],
)
def test_tables_that_the_audit_cannot_hold_are_refused(compile_dump, dump, cause):
    with pytest.raises(SpecError, match=cause):
        compile_dump(dump)


def test_a_missing_initdb_is_named(write_env, tmp_path):
    folder = write_env("version: 1\nname: a\ndatabase: {postgres: dump.sql}\n", {"dump.sql": "create table a ();"})

    command = [sys.executable, "-m", "mcp_evalenv", "compile", folder]
    done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)

    assert done.returncode == 2
    assert "`initdb` is not on the PATH" in done.stderr
