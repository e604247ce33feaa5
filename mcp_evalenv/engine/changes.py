"""Turns a session's changeset into whole rows, before and after."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Entity, Row
from evalenv_common.values import freeze, is_number, same_value, to_shown
from mcp_evalenv.engine.database import Database
from mcp_evalenv.engine.failures import TooLarge
from mcp_evalenv.engine.sql_text import quote


def shown_row(entity: Entity, values: Sequence[Any]) -> Row:
    return dict(zip(entity.fields, map(to_shown, entity.fields.values(), values), strict=True))


def row_changes(database: Database, changeset: bytes, inserted: Iterable[tuple[str, int]] = ()) -> list[RowChange]:
    """In the order of the entities, and then of the keys. An entity's fields are in its changeset's order.

    `inserted` has the table and rowid of each row that was inserted into a table without a key.
    """
    entities = database.initial_state.catalog.entities
    sides: dict[Hashable, tuple[str, Row, list[Row | None]]] = {}
    for change in apsw.Changeset.iter(changeset):
        if (entity := entities.get(change.name)) is None:
            continue
        # A table without a primary key is followed by its rowid, which leads the changeset but need not be a field.
        hidden = change.column_count - len(entity.fields)
        old, new = _whole_update(database, change, hidden) if change.op == "UPDATE" else (change.old, change.new)
        # Paired by the entity's key, which need not be the table's: a changed key is a delete and an insert.
        for side, values in enumerate((old, new)):
            if values is not None:
                if math.inf in values or -math.inf in values:
                    raise TooLarge(f"an infinite number was written to {change.name}")
                row = shown_row(entity, values[hidden:])
                key = {name: row[name] for name in entity.key}
                sides.setdefault((change.name, freeze(key)), (change.name, key, [None, None]))[2][side] = row
    changes = [RowChange(name, key, *rows) for name, key, rows in sides.values() if not same_value(*rows)]
    if inserted:
        changes = list(_with_replacements(database, changes, inserted))
    if len(changes) > 1:
        rank = {name: position for position, name in enumerate(entities)}
        changes.sort(key=lambda change: (rank[change.entity], *map(_sortable, change.key.values())))
    return changes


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
        entity = catalog.entities[name]
        for values in database.fetch(f"{catalog.row_select[name]} where _rowid_ = ?", [rowid]):
            key, same = {entity.key[0]: rowid}, shown_row(entity, values)
            yield from (RowChange(name, key, same, None), RowChange(name, key, None, same))


def _whole_update(database: Database, change: apsw.TableChange, hidden: int) -> tuple[Sequence[Any], Sequence[Any]]:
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
