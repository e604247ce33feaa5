"""All that one call reads and writes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_audit.schema import Entity
from mcp_evalenv.engine.changes import row_changes
from mcp_evalenv.engine.database import Database, Parameters
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import PAGE_SIZE, Pages
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.limits import CHANGED_BYTES_PER_ATTEMPT, MEGABYTE


class Transaction:
    """Begins with the first write, so a call that only reads costs no more than its selects.

    A deadline may strike between any two lines here. `abandon` must put things right from each of them.
    """

    def __init__(self, history: History, *, read_only: bool = False) -> None:
        self.catalog = history.world.catalog
        self.clock = history.world.clock
        self.touched_rows = False
        """Whether the latest write changed any row."""
        self._history = history
        self._read_only = read_only
        self._database: Database | None = None
        self._session: apsw.Session | None = None
        self._over = False
        self._writer_in_doubt = False
        self._inserted: list[tuple[str, int]] = []

    def run(self, statement: Statement, parameters: Parameters) -> list[Any]:
        if statement.read_only:
            return self._reader().run(statement, parameters)
        if self._read_only:
            raise Fault("a tool marked read_only tried to write")
        database = self.writer()
        before, inserted = database.connection.total_changes(), len(self._inserted)
        try:
            rows = database.run(statement, parameters)
        except Exception:
            # SQLite took the statement back, and a handler may go on.
            del self._inserted[inserted:]
            raise
        database.changed_rows[0] = database.connection.changes()
        self.touched_rows = database.connection.total_changes() > before
        return rows

    def writer(self) -> Database:
        if self._session is None and not self._over:
            self._writer_in_doubt = True
            self._use(self._history.writer())
            connection = self._reader().connection
            connection.execute("begin")
            self._session = apsw.Session(connection, "main")
            self._session.config(apsw.SQLITE_SESSION_OBJCONFIG_ROWID, 1)
            self._session.attach()
            if any(entity.keyless for entity in self.catalog.entities.values()):
                connection.set_update_hook(partial(_note_insert, self.catalog.entities, self._inserted))
        return self._reader()

    def commit(self) -> tuple[list[RowChange], Pages]:
        """Add a version to the history, if anything was written."""
        if self._session is None:
            self._over = True
            return [], {}
        database = self._reader()
        changes = row_changes(database, self._session.changeset(), self._inserted)
        self._session.close()
        database.fetch("commit")
        if (self._history.page_count + len(database.overlay.dirty)) * PAGE_SIZE > CHANGED_BYTES_PER_ATTEMPT:
            raise Fault(f"the attempt changed more than the limit of {CHANGED_BYTES_PER_ATTEMPT // MEGABYTE} MB")
        self._session, self._over = None, True
        pages = self._history.keep_written()
        self._writer_in_doubt = False
        return changes, pages

    def abandon(self) -> None:
        self._over = True
        if self._writer_in_doubt:
            self._session, self._writer_in_doubt = None, False
            self._history.drop_writer()

    def _reader(self) -> Database:
        if self._over:
            raise Fault("the call that this database was given to has ended")
        database = self._database or self._use(self._history.reader(self._history.version))
        if self._session is not None and (database.overlay.discarded or not database.connection.in_transaction):
            raise Fault("a statement rolled the call's transaction back, and the call went on")
        return database

    def _use(self, database: Database) -> Database:
        # Otherwise their values would depend on whether the connection was still cached.
        database.changed_rows[0] = 0
        database.connection.set_last_insert_rowid(0)
        self._database = database
        return database


def _note_insert(
    entities: Mapping[str, Entity], inserted: list[tuple[str, int]], op: int, _: str, table: str, rowid: int
) -> None:
    if op == apsw.SQLITE_INSERT and table in entities and entities[table].keyless:
        inserted.append((table, rowid))
