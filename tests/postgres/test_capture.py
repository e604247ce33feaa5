import re
from contextlib import closing

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.postgres import connect_as_server

pytestmark = pytest.mark.xdist_group("postgres")

ANN = "00000000-0000-4000-8000-000000000001"


def brief(changes):
    return [(change.op, change.entity, *change.key.values()) for change in changes]


def test_committed_rows_come_whole_and_in_one_spelling(copy, server):
    server.execute("set timezone = 'America/Lima'; set datestyle = 'German'; set bytea_output = 'escape'")
    with server.transaction(force_rollback=True):
        server.execute("delete from customers")
    with server.transaction():
        server.execute("update customers set tags = tags || '{new}', mood = 'cross' where id = %s", [ANN])
        assert copy.changes() == []

    (change,) = copy.changes()
    assert change.before["joined"] == "2025-03-01T10:00:00.500Z"
    assert change.after == change.before | {"tags": ["vip", "a,b", "new"], "mood": "cross"}
    assert (copy.changes(), copy.untracked()) == ([], [])


def test_a_trigger_that_updates_its_own_row_gives_one_change(copy, server):
    server.execute("update billing.invoices set total = 99.99 where id = 1")

    (change,) = copy.changes()
    assert (change.before["total"], change.before["revision"]) == (120.5, 0)
    assert (change.after["total"], change.after["doubled"], change.after["revision"]) == (99.99, 199.98, 1)


def test_cascades_partitions_and_truncation_are_captured(copy, server):
    server.execute("delete from customers where id = %s", [ANN])
    assert brief(copy.changes()) == [("delete", "customers", ANN), ("delete", "billing.invoices", 1)]

    server.execute("update readings set day = '2026-01-02' where id = 1")
    assert brief(copy.changes()) == [("delete", "readings", 1, "2025-06-01"), ("insert", "readings", 1, "2026-01-02")]

    server.execute("truncate readings; truncate customers cascade")
    assert [change.op for change in copy.changes()] == ["delete"] * 4
    assert copy.untracked() == []


NOTE_WRITES = st.one_of(
    st.builds("insert into notes values ('same', {})".format, st.integers(1, 3)),
    st.builds("update notes set stars = {} where stars = {}".format, st.integers(1, 3), st.integers(1, 3)),
    st.builds(
        "delete from notes where ctid = (select min(ctid) from notes where stars = {})".format, st.integers(1, 3)
    ),
    st.just("update notes set stars = 4 - stars"),
)


def test_the_changes_of_a_table_without_a_key_add_up_to_its_rows(copy, server):
    server.execute("delete from notes where stars is null")
    assert brief(copy.changes()) == [("delete", "notes", 3)]
    server.execute("update notes set stars = 2")
    assert brief(copy.changes()) == [("update", "notes", 2), ("update", "notes", 1)]
    mirror = {number: {"rowid": number, "body": "same", "stars": 2} for number in (1, 2)}

    @given(st.lists(NOTE_WRITES, max_size=5))
    @settings(suppress_health_check=list(HealthCheck))
    def call(writes):
        for write in writes:
            server.execute(write)
        for change in copy.changes():
            assert mirror.pop(change.key["rowid"], None) == change.before
            mirror.update({change.key["rowid"]: change.after} if change.after else {})
        real = server.execute("select stars from notes order by 1").fetchall()
        assert sorted((row["stars"],) for row in mirror.values()) == real

    call()
    assert copy.untracked() == []


@pytest.mark.parametrize(
    ("write", "said"),
    [
        ("create table copied as select * from customers", "CREATE TABLE AS public.copied"),
        ("create table brief (n int); drop table brief", "DROP TABLE public.brief"),
        ("drop table notes cascade", "the table notes was dropped"),
        ("alter table readings alter level type numeric using level * 100", "readings has 2 rows that no captured"),
        ("alter table notes drop body; update notes set stars = 5", "ALTER TABLE"),
        ("alter table readings detach partition readings_2025", "ALTER TABLE"),
        ("alter type mood add value 'glad'", "ALTER TYPE"),
        ('alter table billing.invoices disable trigger "A bump"', "ALTER TABLE billing.invoices"),
        ("select lo_put(7001, 0, 'x')", "a large object"),
        ("update readings set level = level + 1e-30 where id = 2", "less than its field can show"),
    ],
)
def test_what_rows_cannot_show_is_untracked(copy, server, write, said):
    server.execute(write)
    copy.changes()

    assert said in "\n".join(copy.untracked())


def test_the_final_diff_finds_a_write_that_no_trigger_saw(seed, copy):
    with seed.loaded.server.connect(copy.variables["PGDATABASE"]) as admin:
        admin.execute("update pg_trigger set tgenabled = 'D' where tgrelid = 'notes'::regclass")
        admin.execute("delete from notes where stars is null")

    assert (copy.changes(), copy.untracked()) == ([], ["notes has 1 row that no captured change explains"])


def test_what_changes_no_data_is_no_change(copy, server):
    server.execute("""
        create table if not exists notes (n int); create index if not exists customers_pkey on customers (id);
        create temp table scratch (id serial primary key, n int default 1); create index on scratch (n);
        create temp view seen as select 1; insert into scratch default values; drop table scratch;
        refresh materialized view moods; update readings set level = level * 1.0; analyze notes
    """)
    server.execute("vacuum full notes")

    assert (copy.changes(), copy.untracked()) == ([], [])


def test_listings_do_not_show_the_capture_and_the_log_is_closed(server):
    own = "not in ('pg_catalog', 'information_schema')"
    listed = server.execute(f"""
        select tablename::text from pg_tables where schemaname {own}
        union select table_name from information_schema.tables
        union select trigger_name from information_schema.triggers
        union select routine_name from information_schema.routines where routine_schema <> 'pg_catalog'
    """)

    assert [name for (name,) in listed if re.search("row.log|_pg_log", name)] == []
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        server.execute("select from information_schema.sql_row_log")


def test_copies_are_apart_and_each_is_dropped_with_its_role(seed, copy, server, tmp_path):
    with closing(seed.copy(tmp_path)) as other, connect_as_server(other) as connection:
        connection.execute("delete from notes")

        assert server.execute("select count(*) from notes").fetchone() == (3,)
        user, database = other.variables["PGUSER"], other.variables["PGDATABASE"]
        queries = server.execute("select query from pg_stat_activity where usename = %s", [user]).fetchall()
        assert queries == [("<insufficient privilege>",)]
        for name in (database, seed.loaded.database):
            with pytest.raises(psycopg.OperationalError, match=r"permission denied|not currently accepting"):
                connect_as_server(copy, dbname=name)

    left = "select from pg_database where datname = %s union all select from pg_roles where rolname = %s"
    assert server.execute(left, [database, user]).rowcount == 0
