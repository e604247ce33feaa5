"""The rows that a transaction changed, whole, before and after."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Row
from evalenv_common.values import freeze, is_number, same_value
from mcp_evalenv.engine.database import Database
from mcp_evalenv.engine.failures import TooLarge
from mcp_evalenv.engine.sql_text import quote

Values = Sequence[Any]


class RowRecorder(ABC):
    """Notes the rows that a transaction writes, from before its first statement."""

    def __init__(self, database: Database) -> None:
        self.inserted: list[tuple[str, int]] = []
        """The table and rowid of each row that was inserted into a table without a key."""
        self._database = database
        self._catalog = database.initial_state.catalog

    @abstractmethod
    def _written(self) -> Iterator[tuple[str, Values | None, Values | None]]:
        """Each row's entity, and the values of its fields before and after. It ends the recording."""

    def changes(self) -> list[RowChange]:
        """In the order of the entities, and then of the keys."""
        catalog = self._catalog
        sides: dict[Hashable, tuple[str, Row, list[Row | None]]] = {}
        for name, *both in self._written():
            # Paired by the entity's key, which need not be the table's: a changed key is a delete and an insert.
            for side, values in enumerate(both):
                if values is not None:
                    if math.inf in values or -math.inf in values:
                        raise TooLarge(f"an infinite number was written to {name}")
                    row = catalog.row_readers[name](values)
                    key = {field: row[field] for field in catalog.entities[name].key}
                    sides.setdefault((name, freeze(key)), (name, key, [None, None]))[2][side] = row
        changes = [RowChange(name, key, *rows) for name, key, rows in sides.values() if not same_value(*rows)]
        if self.inserted:
            changes = list(_with_replacements(self._database, changes, self.inserted))
        if len(changes) > 1:
            changes.sort(key=lambda change: (catalog.rank[change.entity], *map(_sortable, change.key.values())))
        return changes


class SessionRecorder(RowRecorder):
    """Records any table, through SQLite's session extension. An entity's fields are in its changeset's order."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._session = apsw.Session(database.connection, "main")
        self._session.config(apsw.SQLITE_SESSION_OBJCONFIG_ROWID, 1)
        self._session.attach()
        if keyless := {name for name, entity in self._catalog.entities.items() if entity.keyless}:
            database.connection.set_update_hook(partial(_note_insert, keyless, self.inserted))

    def _written(self) -> Iterator[tuple[str, Values | None, Values | None]]:
        changeset = self._session.changeset()
        self._session.close()
        for change in apsw.Changeset.iter(changeset):
            if entity := self._catalog.entities.get(change.name):
                # A table without a primary key is followed by its rowid, which leads the changeset.
                hidden = change.column_count - len(entity.fields)
                old: Values | None = change.old
                new: Values | None = change.new
                if change.op == "UPDATE":
                    old, new = _whole_update(self._database, change, hidden)
                yield change.name, old and old[hidden:], new and new[hidden:]


class HookRecorder(RowRecorder):
    """Records plain tables as a session does, without the statements that one prepares for each table and call.

    It keeps each row as it first was, and reads it again at the end, so what SQLite took back does not count.
    """

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._before: dict[tuple[str, int], Values | None] = {}
        database.connection.preupdate_hook(partial(_note_row, self._catalog.entities, self._before))

    def _written(self) -> Iterator[tuple[str, Values | None, Values | None]]:
        for (name, rowid), old in self._before.items():
            found = self._database.fetch(f"{self._catalog.row_select[name]} where _rowid_ = ?", (rowid,))
            if (new := found[0] if found else None) != old:
                yield name, old, new
        self._before.clear()


def _note_row(entities: Container[str], before: dict[tuple[str, int], Values | None], update: apsw.PreUpdate) -> None:
    if (name := update.table_name) in entities:
        if update.opcode != apsw.SQLITE_INSERT:
            before.setdefault((name, update.rowid), update.old)
        if update.opcode != apsw.SQLITE_DELETE:
            before.setdefault((name, update.rowid_new), None)


def _note_insert(
    keyless: Container[str], inserted: list[tuple[str, int]], op: int, _: str, table: str, rowid: int
) -> None:
    if op == apsw.SQLITE_INSERT and table in keyless:
        inserted.append((table, rowid))


def _with_replacements(
    database: Database, changes: Iterable[RowChange], inserted: Iterable[tuple[str, int]]
) -> Iterator[RowChange]:
    """A new row that took a deleted row's rowid is an update in the changeset, or nothing if the two are alike."""
    catalog, unseen = database.initial_state.catalog, set(inserted)
    for change in changes:
        row = (change.entity, *change.key.values()) if catalog.entities[change.entity].keyless else ()
        if row in unseen and change.op == "update":
            yield from (replace(change, after=None), replace(change, before=None))
        else:
            yield change
        unseen.discard(row)
    for name, rowid in unseen:
        for values in database.fetch(f"{catalog.row_select[name]} where _rowid_ = ?", [rowid]):
            key, same = {catalog.entities[name].key[0]: rowid}, catalog.row_readers[name](values)
            yield from (RowChange(name, key, same, None), RowChange(name, key, None, same))


def _whole_update(database: Database, change: apsw.TableChange, hidden: int) -> tuple[Values, Values]:
    """A changeset has only the key and the changed columns, so the rest is read from the state."""
    catalog = database.initial_state.catalog
    names, old = ["_rowid_"] * hidden + list(catalog.entities[change.name].fields), change.old or ()
    positions = sorted(change.pk_columns)
    where = " and ".join(f"{quote(names[position])} = ?" for position in positions)
    (new,) = database.fetch(
        f"{catalog.row_select[change.name]} where {where}", [old[position] for position in positions]
    )
    new = (*old[:hidden], *new)
    return [now if was is apsw.no_change else was for was, now in zip(old, new, strict=True)], new


def _sortable(value: Any) -> tuple[bool, Any]:
    return (False, value) if is_number(value) else (True, str(value))
