"""All that one call reads and writes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.values import to_stored
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.changes import HookRecorder, RowRecorder, SessionRecorder
from mcp_evalenv.engine.database import Database, Parameters
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import PAGE_SIZE
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import CHANGED_BYTES_PER_ATTEMPT, MEGABYTE


class Transaction:
    """One call's statements, as a context. It begins with the first write, so reads cost no more than their selects.

    A deadline may strike between any two lines here. Leaving the context must put things right from each of them.
    """

    def __init__(self, history: History, *, read_only: bool = False) -> None:
        self.catalog = history.initial_state.catalog
        self.touched_rows = False
        """Whether the latest write changed any row."""
        self._history = history
        self._read_only = read_only
        self._database: Database | None = None
        self._recorder: RowRecorder | None = None
        self._over = False
        self._writer_in_doubt = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._over = True
        database, self._database, self._recorder = self._database, None, None
        if database and self._writer_in_doubt and kind is Refusal and self.catalog.has_plain_tables:
            self._writer_in_doubt = not database.roll_back()
        if database and self._writer_in_doubt:
            database.close()
        elif database:
            self._history.give_back(database)

    def run(self, statement: Statement, parameters: Parameters) -> list[Any]:
        if statement.read_only:
            return self._reader().run(statement, parameters)
        if self._read_only:
            raise Fault("a tool marked read_only tried to write")
        recorder = self._recorder or self._begin()
        database = self._reader()
        before, inserted = database.connection.total_changes(), len(recorder.inserted)
        try:
            rows = database.run(statement, parameters)
        except BaseException as error:
            # SQLite took the statement back, and a handler may go on.
            del recorder.inserted[inserted:]
            # But an error in the recorder does not stop a statement, whose rows may then have changed unnoted.
            if not isinstance(error, Refusal | Fault) and database.connection.total_changes() > before:
                database.overlay.discarded = True
            raise
        database.changed_rows[0] = database.connection.changes()
        self.touched_rows = database.connection.total_changes() > before
        return rows

    def _begin(self) -> RowRecorder:
        self._require_running()
        reader, self._database = self._database, None
        if reader:
            self._history.give_back(reader)
        self._writer_in_doubt = True
        database = self._use(self._history.take_writer())
        database.connection.execute("begin")
        self._recorder = (HookRecorder if self.catalog.has_plain_tables else SessionRecorder)(database)
        return self._recorder

    def commit(self, scope: CallScope) -> list[RowChange]:
        """Add a version to the history, if anything was written."""
        return scope.run(partial(self._commit, self._recorder)) if self._recorder else []

    def _commit(self, recorder: RowRecorder) -> list[RowChange]:
        database = self._reader()
        changes = recorder.changes()
        database.fetch("commit")
        if (self._history.page_count + len(database.overlay.dirty)) * PAGE_SIZE > CHANGED_BYTES_PER_ATTEMPT:
            raise Fault(f"the attempt changed more than the limit of {CHANGED_BYTES_PER_ATTEMPT // MEGABYTE} MB")
        self._recorder, self._over = None, True
        self._history.keep_written(database)
        self._writer_in_doubt = False
        return changes

    def _reader(self) -> Database:
        self._require_running()
        database = self._database or self._use(self._history.take_reader(self._history.version))
        if self._recorder is not None and (database.overlay.discarded or not database.connection.in_transaction):
            raise Fault("a statement rolled the call's transaction back, and the call went on")
        return database

    def _require_running(self) -> None:
        if self._over:
            raise Fault("the call that this database was given to has ended")

    def _use(self, database: Database) -> Database:
        # Otherwise their values would depend on whether the connection was still cached.
        database.changed_rows[0] = 0
        database.connection.set_last_insert_rowid(0)
        self._database = database
        return database


def copy_changes(history: History, changes: Sequence[RowChange]) -> None:
    """Add a version with changes that were made elsewhere, where triggers and constraints have had their say."""
    if not changes:
        return
    database = history.take_writer()
    with ExitStack() as on_failure:
        on_failure.callback(database.close)
        database.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        database.fetch("pragma foreign_keys = off; pragma ignore_check_constraints = on; begin")
        for change in changes:
            fields, table = history.initial_state.catalog.entities[change.entity].fields, quote(change.entity)
            row = change.after or change.key
            names, values = map(quote, row), [to_stored(fields[name], value) for name, value in row.items()]
            if change.after is None:
                database.fetch(f"delete from {table} where {' and '.join(f'{name} = ?' for name in names)}", values)
            else:
                database.fetch(
                    f"replace into {table} ({', '.join(names)}) values ({', '.join('?' * len(row))})", values
                )
        database.fetch("commit; pragma foreign_keys = on; pragma ignore_check_constraints = off")
        database.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 1)
        history.keep_written(database)
        on_failure.pop_all()
    history.give_back(database)
