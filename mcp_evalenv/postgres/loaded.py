"""A dump, loaded once in each process into a database that is then only copied.

Triggers log each changed row and each change to the schema, where a server's role cannot reach them. The log lies in
`information_schema` and the triggers are marked internal, so that listings leave both out.
"""

import hashlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import apsw
import psycopg
from psycopg import sql

from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.postgres.dump import is_from_pg_dump, load_dump, read_dump
from mcp_evalenv.postgres.server import URL_VARIABLE, Connection, PostgresServer, Role, run
from mcp_evalenv.postgres.tables import SAME_SPELLING, PostgresTable, read_tables
from mcp_evalenv.spec.nodes import error_at

# A later number can commit first, so entries are taken out, and never read from a position on.
TAKE_ROW_CHANGES = """
    with taken as (delete from information_schema.sql_row_log where entity is not null returning *)
    select entity, old, new from taken order by number
"""
SCHEMA_CHANGES = "select new from information_schema.sql_row_log where entity is null order by number"

_INSTALL = f"""
    create unlogged table information_schema.sql_row_log (number bigserial, entity text, old text, new text);

    create function information_schema._pg_log_row() returns trigger
    language plpgsql security definer {" ".join(SAME_SPELLING)} as $$ begin
        if tg_op = 'TRUNCATE' then
            execute format(
                'insert into information_schema.sql_row_log (entity, old) select $1, to_json(t.*) from only %s t',
                tg_relid::regclass
            ) using tg_argv[0];
        else
            insert into information_schema.sql_row_log (entity, old, new)
            values (tg_argv[0], to_json(old), to_json(new));
        end if;
        return null;
    end $$;

    create function information_schema._pg_log_schema() returns event_trigger
    language plpgsql security definer set search_path = pg_catalog, pg_temp as $$ begin
        if tg_event = 'sql_drop' then
            insert into information_schema.sql_row_log (new)
            select tg_tag || ' ' || object_identity from pg_event_trigger_dropped_objects()
            where original and not is_temporary and object_identity !~ '\\mpg_temp';
        elsif tg_tag <> 'REFRESH MATERIALIZED VIEW' then
            insert into information_schema.sql_row_log (new)
            select concat_ws(' ', command_tag, object_identity) from pg_event_trigger_ddl_commands()
            where schema_name is distinct from 'pg_temp';
        end if;
    end $$;

    revoke all on function information_schema._pg_log_row, information_schema._pg_log_schema from public;
    alter table information_schema.sql_row_log owner to {{0}};
    alter function information_schema._pg_log_row owner to {{0}};
    alter function information_schema._pg_log_schema owner to {{0}}
"""
_WATCH_TABLE = """
    create trigger "PG row log" after insert or update or delete on {0}
    for each row execute function information_schema._pg_log_row({1});
    create trigger "PG truncate log" before truncate on {0} execute function information_schema._pg_log_row({1});
    alter table {0} enable always trigger "PG row log", enable always trigger "PG truncate log"
"""
_FINISH = """
    update pg_trigger set tgisinternal = true where tgfoid = 'information_schema._pg_log_row'::regproc;
    create event trigger "PG schema log" on ddl_command_end execute function information_schema._pg_log_schema();
    create event trigger "PG drop log" on sql_drop execute function information_schema._pg_log_schema()
"""

_LOCK = threading.Lock()
_servers: dict[tuple[int, str], PostgresServer] = {}
_dumps: dict[tuple[PostgresServer, bytes], "LoadedDump"] = {}


def install_capture(admin: Connection, tables: Iterable[PostgresTable], reader: Role) -> None:
    """The triggers run as `reader` and not as the superuser, since `to_json` calls casts that a server can define."""
    run(admin, _INSTALL, reader.name)
    for table in tables:
        for holder in table.holders:
            admin.execute(sql.SQL(_WATCH_TABLE).format(holder, table.entity))
    admin.execute(_FINISH)


class LoadedDump:
    """A loaded dump with the capture in place, and its tables and rows."""

    def __init__(self, server: PostgresServer, path: Path, dump: bytes) -> None:
        self.server = server
        self.owner = server.create_role()
        """Owns all that the dump makes. Each attempt's role is a member."""
        self.reader = server.create_role(member_of=self.owner, sees_all_rows=True)
        self.database = server.create_database(self.owner, self.reader)
        try:
            with server.connect(self.database) as admin:
                run(admin, "alter schema public owner to {}", self.owner.name)
                with server.connect(self.database, self.owner) as owner:
                    self.settings = load_dump(path, dump, owner, admin)
                with self.read(self.database) as reader:
                    self.tables = read_tables(reader)
                    # Rows without a key are numbered in this order, so it must not depend on the server.
                    self.rows = {t.entity: (list if t.key else sorted)(t.rows(reader)) for t in self.tables.values()}
                    self.large_objects = large_objects(reader)
                install_capture(admin, self.tables.values(), self.reader)
            server.seal(self.database)
        except BaseException:
            self.drop()
            raise

    def read(self, database: str) -> Connection:
        connection = self.server.connect(database, self.reader)
        connection.execute("; ".join([*SAME_SPELLING, "set lock_timeout = '10s'"]))
        return connection

    def as_sqlite(self) -> apsw.Connection:
        """A temporary database with the same tables and rows."""
        with apsw.Connection("") as connection:
            for table in self.tables.values():
                connection.execute(table.create_sql(self.tables))
                insert = f"insert into {quote(table.entity)} values ({', '.join('?' * len(table.columns))})"
                connection.executemany(insert, map(table.values, self.rows[table.entity]))
        return connection

    def drop(self) -> None:
        self.server.drop(self.database, self.reader, self.owner)


def large_objects(connection: Connection) -> object:
    """A digest of them all. No trigger can watch them."""
    return connection.execute(
        "select count(*), sum(hashtextextended(oid::text || md5(lo_get(oid)), 0)) from pg_largeobject_metadata"
    ).fetchone()


def loaded_dump(path: Path) -> LoadedDump:
    """Raises `SpecError` for a dump that does not load, and `EvalEnvError` if there is no server."""
    dump = read_dump(path)
    with _LOCK:
        try:
            if (place := (os.getpid(), os.environ.get(URL_VARIABLE, ""))) not in _servers:
                _servers[place] = PostgresServer()
            if (key := (_servers[place], hashlib.sha256(dump).digest())) not in _dumps:
                loaded = LoadedDump(_servers[place], path, dump)
                if not is_from_pg_dump(dump):
                    _check_repeatable(loaded, path, dump)
                _dumps[key] = loaded
        except psycopg.Error as error:
            raise EvalEnvError(f"PostgreSQL failed while {path.name} was loaded: {error}") from None
        return _dumps[key]


def _check_repeatable(loaded: LoadedDump, path: Path, dump: bytes) -> None:
    """Another process loads it anew, and must get the rows that the audit starts from."""
    again = LoadedDump(loaded.server, path, dump)
    again.drop()
    for entity, rows in loaded.rows.items():
        if sorted(rows) != sorted(again.rows.get(entity, [])):
            loaded.drop()
            mend = "A default such as now() or gen_random_uuid() does that. "
            mend += "Load it once, and give that database's dump."
            raise error_at(path, 1, f"gives {entity} other rows each time that it is loaded", mend)
