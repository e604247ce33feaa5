"""The changes that are read off a SQLite file's pages, held against its rows."""

import random
import sqlite3

import pytest

from evalenv_common.fields import Entity
from mcp_evalenv.backends.mcp.sqlite import SqliteSeed

SCHEMA = """
    create table plain (id integer primary key, body); create index by_body on plain (body);
    create table named (id integer primary key, body collate nocase) without rowid;
    create table loose (id, body);
    create virtual table words using fts5 (body); create virtual table search using fts5 (body);
    create trigger keep_up after update on loose begin insert into search values (new.body); end;
"""
FIELDS = {"id": "integer", "body": "any"}
ENTITIES = {
    "plain": Entity(fields=FIELDS),
    "named": Entity(fields=FIELDS),
    "loose": Entity(fields={"rowid": "id"} | FIELDS, key="rowid"),
}


def copy_of(folder, mode, settings=""):
    with sqlite3.connect(folder / "seed.db") as seed:
        seed.executescript(settings + SCHEMA)
        for table in ENTITIES:
            seed.executemany(f"insert into {table} values (?, ?)", [(n, f"row {n}") for n in range(400)])
    copy = SqliteSeed((folder / "seed.db").read_bytes(), ENTITIES).copy(folder)
    server = sqlite3.connect(copy.placeholders["database_path"], isolation_level=None)
    server.executescript(f"pragma journal_mode = {mode}; pragma synchronous = off")
    return copy, server


def rows(database):
    return {
        (name, row[0]): row
        for name, entity in ENTITIES.items()
        for row in database.execute(f"select {', '.join(entity.fields)} from {name}")
    }


@pytest.mark.parametrize(
    ("mode", "settings"),
    [("delete", ""), ("wal", "pragma page_size = 65536;"), ("off", "pragma page_size = 512; pragma auto_vacuum = 1;")],
)
def test_every_write_is_found_as_it_is_made(tmp_path, mode, settings):
    (copy, server), rng = copy_of(tmp_path, mode, settings), random.Random(mode)
    known = rows(server)
    for _ in range(120):
        table, key = rng.choice(list(ENTITIES)), rng.choice([rng.randrange(400), 7, -5, 2**62, -(2**63), 300_000])
        body = rng.choice(["a", "A", None, 1.5, "x" * 9000 + rng.choice("yz"), f"ROW {key}"])
        statements = [
            f"replace into {table} values (:key, :body)",
            f"update {table} set body = :body where id = :key",
            f"delete from {table} where id = :key",
            f"delete from {table} where id between :key and :key + 20",
            f"replace into {table} select id % 400 + {rng.randrange(9000)}, body from {table} limit 30",
        ]
        server.execute(rng.choices([*statements, "vacuum"], [10, 10, 5, 1, 4, 1])[0], {"key": key, "body": body})
        for change in copy.changes():
            identity = change.entity, *change.key.values()
            assert known.pop(identity, None) == (change.before and tuple(change.before.values()))
            if change.after:
                known[identity] = tuple(change.after.values())
        assert known == rows(server)
    assert copy.untracked() == []


def test_a_write_to_a_virtual_table_alone_is_untracked(tmp_path):
    copy, server = copy_of(tmp_path, "delete")
    server.execute("update loose set body = body where id = 1")
    assert (copy.changes(), copy.untracked()) == ([], [])
    server.execute("insert into words values ('hidden')")
    assert (copy.changes(), copy.untracked()) == ([], ["the virtual table words was written to"])


def test_a_change_that_is_shown_as_before_is_untracked(tmp_path):
    copy, server = copy_of(tmp_path, "delete")
    server.execute("update plain set body = x'01' where id = 3")
    assert (len(copy.changes()), copy.untracked()) == (1, [])
    server.execute("update plain set body = ? where id = 3", ["x'01'"])
    assert copy.changes() == []
    assert copy.untracked() == ['plain {"id":3} has a change in body that its type cannot show']


def test_the_final_diff_finds_what_was_not_reported(tmp_path, monkeypatch):
    copy, server = copy_of(tmp_path, "delete")
    monkeypatch.setattr("mcp_evalenv.backends.mcp.sqlite._changed_rowids", lambda *_: set())
    server.execute("update plain set body = 'new' where id = 3")
    assert (copy.changes(), copy.untracked()) == ([], ['plain {"id":3} changed unseen'])
