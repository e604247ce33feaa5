"""A dump, loaded once in each process into a database that is then only copied."""

import hashlib
import os
import threading
from pathlib import Path

import apsw
import psycopg

from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.postgres.capture import install_capture
from mcp_evalenv.postgres.dump import is_from_pg_dump, load_dump, read_dump
from mcp_evalenv.postgres.server import URL_VARIABLE, Connection, PostgresServer, run
from mcp_evalenv.postgres.tables import SAME_SPELLING, read_tables
from mcp_evalenv.spec.nodes import error_at

_LOCK = threading.Lock()
_servers: dict[tuple[int, str], PostgresServer] = {}
_dumps: dict[tuple[PostgresServer, bytes], "LoadedDump"] = {}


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
