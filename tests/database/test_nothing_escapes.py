"""The audit's changes on an awkward schema, against a brute-force diff and against plain SQLite."""

from random import Random

import apsw
import pytest

SCHEMA = """
create table loose (a text, twice as (b * 2), b int);
create table nullable (k text primary key, v int);
create table fillable (k text, j int, v int, primary key (k, j) on conflict replace);
create table pairs (v int, b text, half real as (v / 2.0) stored, a int, primary key (a, b)) without rowid;
create table folded (k text collate nocase primary key desc, v int) without rowid;
create table exact (k text collate nocase, v int, primary key (k collate binary));
create table untyped (k primary key, v);
create table reals (k real primary key, v int);
create table parents (id integer primary key autoincrement, name text unique on conflict replace, v int);
create table "订单 ""明细"".x" (
  "编号" integer primary key autoincrement, parent int references parents on delete cascade on update cascade, v int
);
create table kin (k text references folded on delete set null on update cascade, rowid int);
create table log (what text);
create virtual table search using fts5(name, content = parents, content_rowid = id);
create view named as select id, name, v from parents;
create trigger named_up instead of update on named begin
  update parents set v = new.v where id = old.id; insert into log values ("view");
end;
create trigger added after insert on parents begin insert into search (rowid, name) values (new.id, new.name); end;
create trigger gone after delete on "订单 ""明细"".x" begin insert into log values ('gone ' || old."编号"); end;
insert into loose values ('a', 1), ('a', 1), ('b', 2);
delete from loose where rowid = 1;
insert into nullable values (null, 1), (null, 1), ('a', 2);
insert into fillable values ('a', 1, 1);
insert into pairs values (1, 'a', 1), (2, 'b', 1);
insert into folded values ('a', 1), ('B', 2);
insert into exact values ('a', 1), ('A', 2);
insert into untyped values (1, 1), ('a', x'00'), (x'61', 2);
insert into reals values (1, 1), (2.5, 2);
insert into parents (name, v) values ('a', 1), ('b', 2), ('c', 3), ('d', 4);
delete from parents where id = 4;
insert into "订单 ""明细"".x" (parent, v) values (1, 1), (1, 2), (2, 3);
insert into kin values ('a', 1), ('b', 1);
"""
LINES = '订单 "明细".x'
# Each table's key, and its other columns. A capital stands for a column of text.
TABLES = {
    "loose": (["rowid"], ["A", "b"]),
    "nullable": (["rowid"], ["K", "v"]),
    "fillable": (["K", "j"], ["v"]),
    "pairs": (["a", "B"], ["v"]),
    "folded": (["K"], ["v"]),
    "exact": (["K"], ["v"]),
    "untyped": (["K"], ["V"]),
    "reals": (["k"], ["v"]),
    "parents": (["id"], ["NAME", "v"]),
    LINES: (["编号"], ["parent", "v"]),
    "kin": (["oid"], ["K", "rowid"]),
    "log": (["rowid"], ["WHAT"]),
}
GENERATED = ("loose", "nullable", "parents", LINES, "kin", "log")


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def random_statement(random, table):
    key, others = TABLES[table]

    def value(column):
        if table == "untyped":
            return random.choice(["1", "2", "1.5", "'a'", "'1'", "x'61'"])
        texts = ["'a'", "'A'", "'b'", "'B'"] if column.isupper() else ["1", "2", "3"]
        return random.choice(texts + ["null"] * (column in others))

    column, tested = random.choice(others if table in GENERATED else key + others), random.choice(key + others)
    given = others if table in GENERATED else key + others
    verb, where = random.choice(["", "or replace", "or ignore"]), f"where {tested} is {value(tested)}"
    insert = f"insert {verb} into {quoted(table)} ({', '.join(given)}) values ({', '.join(map(value, given))})"
    update = f"update {verb} {quoted(table)} set {column} = {value(column)} {where}"
    through_view = f"update named set v = {random.randint(1, 3)} where id = {random.randint(1, 3)}"
    other = [f"delete from {quoted(table)} {where}", through_view]
    return random.choice(
        [insert, insert, update, update, *other, *[f"delete from {quoted(table)}"] * (random.random() < 0.2)]
    )


def state(select):
    found = {}
    for table, (key, others) in TABLES.items():
        names = [name.lower() for name in key + others]
        for values in select(
            f"select {', '.join(f'{name} as c{n}' for n, name in enumerate(names))} from {quoted(table)}"
        ):
            values = [f"x'{value.hex()}'" if isinstance(value, bytes) else value for value in values]
            found[table, *values[: len(key)]] = dict(zip(names, values, strict=True))
    return found


def brute_force_diff(old, new):
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def reported(changes):
    """A generated number that comes round again is a delete and an insert, which a diff cannot tell from an update."""
    found = {}
    for change in changes:
        before, after = found.get(key := (change.entity, *change.key.values()), (None, None))
        found[key] = before or change.before, change.after or after
    return {key: sides for key, sides in found.items() if sides[0] != sides[1]}


@pytest.mark.parametrize("seed", range(6))
def test_the_audit_has_every_change_and_no_other(session, seed):
    random, ours, plain = Random(seed), session(SCHEMA), apsw.Connection("")
    plain.config(apsw.SQLITE_DBCONFIG_DQS_DML, 1)
    plain.execute(f"pragma recursive_triggers = off; {SCHEMA} pragma foreign_keys = on")
    states = [state(ours.rows)]
    writes = []
    for _ in range(120):
        table = random.choice(list(TABLES))
        statements = [random_statement(random, table) for _ in range(random.randint(1, 5))]
        try:
            with plain:
                plain.execute(";".join(statements))
            expected = "ok"
        except apsw.ConstraintError:
            expected = "refused"
        call = ours.call(*statements)
        assert call.outcome == expected, statements
        writes.append(call.n)
        states.append(state(plain.execute))
    assert states[0] != states[-1] == state(ours.rows)
    report = ours.attempt.audit()
    for n, before, after in zip(writes, states[:-1], states[1:], strict=True):
        assert reported(report.calls[n - 1].changes) == brute_force_diff(before, after), report.calls[n - 1].args
    assert reported(report.changes) == brute_force_diff(states[0], states[-1])


def test_a_collated_key_that_is_changed_and_changed_back_in_one_call_is_no_change(session):
    ours = session(SCHEMA)
    ours.rows("update folded set k = 'A' where k = 'a'", "update folded set k = 'a' where k = 'a'")
    assert ours.changes() == []


def test_a_null_cannot_be_written_to_a_primary_key(session):
    assert session(SCHEMA).call("insert into fillable values (null, 1, 1)").outcome == "fault"


def test_text_that_spells_a_blob_cannot_replace_it_unseen(session):
    ours = session(SCHEMA)
    assert ours.rows(
        "update untyped set v = 'x''00''' where k = 'a'", "select typeof(v) from untyped where k = 'a'"
    ) == [("blob",)]


def test_an_integer_primary_key_is_never_reused(session):
    ours = session("create table t (id integer primary key, v); insert into t values (1, 'a');")
    ours.rows("delete from t", "insert into t (v) values ('a')")
    assert ours.changes() == [("t", "delete", 1), ("t", "insert", 2)]


@pytest.mark.parametrize(
    "sql", ["insert into notes values ('x')", "delete from notes_data", "insert into jot values (1)"]
)
def test_a_write_that_only_a_virtual_table_would_hold_is_not_run(session, sql):
    ours = session("""
        create table t (a); create virtual table notes using fts5(body); insert into notes values ('kept');
        create view jot as select body from notes;
        create trigger j instead of insert on jot begin insert into notes values (new.body); end;
    """)
    assert ours.call(sql).outcome == "fault"
    assert ours.rows("select body from notes('kept')") == [("kept",)]


def test_a_table_that_is_only_named_like_a_shadow_is_audited(session):
    ours = session("""
        create table docs_content (body text); insert into docs_content values ('a');
        create virtual table docs using fts5(body, content = 'docs_content');
    """)
    ours.rows("delete from docs_content")
    assert ours.changes() == [("docs_content", "delete", 1)]
