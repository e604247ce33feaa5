"""An attempt's copy of a SQLite database, whose changes are found by comparing snapshots.

Nothing is added to the file, so there is no trigger or log for an agent to see, or for a statement to get around.
"""

import struct
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Entity, Row
from evalenv_common.json import dump_json
from evalenv_common.values import freeze, same_value
from mcp_evalenv.engine.changes import shown_row
from mcp_evalenv.engine.sql_text import quote

_BUSY_MILLISECONDS = 5000
# From https://sqlite.org/fileformat.html
_FILE_HEADER_BYTES, _FREELIST = 100, slice(32, 40)
_INDEX_LEAF, _TABLE_LEAF = 10, 13


class SqliteSeed:
    """A SQLite file, of which each attempt gets a copy."""

    def __init__(self, content: bytes, entities: Mapping[str, Entity]) -> None:
        self._content, self._entities = content, entities

    def copy(self, folder: Path) -> "SqliteCopy":
        return SqliteCopy(folder / "database.db", self._content, self._entities)

    def close(self) -> None:
        pass


class SqliteCopy:
    """The file that one server works on, and a snapshot of it as it was when last asked."""

    def __init__(self, path: Path, seed: bytes, entities: Mapping[str, Entity]) -> None:
        path.write_bytes(seed)
        self.placeholders = {"database_path": str(path), "database_url": f"sqlite:///{path}"}
        self.variables: dict[str, str] = {}
        self._path, self._inode, self._entities = path, path.stat().st_ino, entities
        self._live = apsw.Connection(str(path))
        self._live.set_busy_timeout(_BUSY_MILLISECONDS)
        self._version = self._live.execute("pragma data_version").get
        self._seed = self._content = self._compared = seed
        self._snapshots = apsw.Connection("")
        self._snapshots.execute("attach ':memory:' as a; attach ':memory:' as b")
        self._old, self._new = "a", "b"
        self._load(self._new, seed)
        self._schema = self._schema_of(self._new)
        tables = self._snapshots.execute("select name, type, wr from pragma_table_list where schema = 'b'").fetchall()
        self._without_rowid = {name for name, _, without_rowid in tables if without_rowid}
        # A trigger rewrites its index even for an update that changes no row.
        triggers = " ".join(sql for part, sql in self._schema.items() if part.startswith("trigger "))
        shadows = [str(name) for name, kind, _ in tables if kind == "shadow"]
        self._shadows = [name for name in shadows if name.rpartition("_")[0].lower() not in triggers.lower()]
        self._reported: dict[Hashable, Row | None] = {}
        self._untracked: dict[str, None] = {}

    def changes(self) -> list[RowChange]:
        if (version := self._live.execute("pragma data_version").get) == self._version:
            return []
        with self._live:
            self._live.execute("select 1 from sqlite_schema limit 1").fetchall()
            content = self._live.serialize("main") or b""
        rowids = _changed_rowids(self._content, content)
        self._old, self._new = self._new, self._old
        self._load(self._new, content)
        self._version, self._content = version, content
        if rowids is None:
            self._compare_schemas()
        changes = self._row_changes(rowids)
        self._reported |= {_identity(change): change.after for change in changes}
        if not changes:
            # Beside a changed row, such a write is only an index being kept up.
            for name in self._shadows:
                with suppress(apsw.SQLError):
                    if any(self._differing(name, "*", "")):
                        self._untracked[f"the virtual table {name.rpartition('_')[0]} was written to"] = None
        return changes

    def untracked(self) -> list[str]:
        if not self._path.exists() or self._path.stat().st_ino != self._inode:
            self._untracked["the database file was removed or replaced"] = None
        if self._content is not self._compared:
            self._compared = self._content
            self._load(self._old, self._seed)
            for change in self._row_changes(None):
                if not same_value(self._reported.get(_identity(change), change.before), change.after):
                    self._untracked[f"{change.entity} {dump_json(change.key)} changed unseen"] = None
        return list(self._untracked)

    def close(self) -> None:
        self._live.close()
        self._snapshots.close()

    def _load(self, name: str, content: bytes) -> None:
        # A database in memory cannot be in WAL mode, which these two bytes of the header would ask for.
        self._snapshots.deserialize(name, content if content[18] == 1 else content[:18] + b"\1\1" + content[20:])

    def _schema_of(self, name: str) -> dict[str, str]:
        sql = f"select type || ' ' || name, sql from {name}.sqlite_schema where name not like 'sqlite\\_%' escape '\\'"
        return {str(part): str(text) for part, text in self._snapshots.execute(sql)}

    def _compare_schemas(self) -> None:
        old, self._schema = self._schema, self._schema_of(self._new)
        for part in old | self._schema:
            if old.get(part) != self._schema.get(part):
                verb = "created" if part not in old else "altered" if part in self._schema else "dropped"
                self._untracked[f"the {part} was {verb}"] = None

    def _row_changes(self, rowids: set[int] | None) -> list[RowChange]:
        changes = []
        among = "" if rowids is None else f"where _rowid_ in ({', '.join(map(str, rowids))})"
        for name, entity in self._entities.items():
            # The name of the table keeps a column that is gone from being read as a string.
            columns = ", ".join(f"{quote(name)}.{quote(column)} collate binary" for column in entity.fields)
            sides: dict[Hashable, tuple[Row, list[Row | None]]] = {}
            try:
                found = list(self._differing(name, columns, "" if name in self._without_rowid else among))
            except apsw.SQLError:
                self._untracked[f"the rows of {name} cannot be read any more"] = None
                continue
            for side, values in found:
                row = shown_row(entity, values)
                key = {column: row[column] for column in entity.key}
                rows = sides.setdefault(freeze(key), (key, [None, None]))[1]
                if rows[side] is not None:
                    self._untracked[f"two rows of {name} have the key {dump_json(key)}"] = None
                rows[side] = row
            changes += [RowChange(name, key, *rows) for key, rows in sides.values() if not same_value(*rows)]
        return changes

    def _differing(self, table: str, columns: str, where: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """The rows that only the old snapshot has, as side 0, and then those that only the new one has."""
        old, new = (f"select {columns} from {name}.{quote(table)} {where}" for name in (self._old, self._new))
        for side, sql in enumerate([f"{old} except {new}", f"{new} except {old}"]):
            for values in self._snapshots.execute(sql).fetchall():
                yield side, values


def _identity(change: RowChange) -> Hashable:
    return change.entity, freeze(change.key)


def _changed_rowids(old: bytes, new: bytes) -> set[int] | None:
    """Every rowid that may have changed, in whichever table. None if more than the contents of leaf pages did."""
    size = 65536 if old[16:18] == b"\0\1" else int.from_bytes(old[16:18])
    if len(old) != len(new) or any(old[part] != new[part] for part in (_FREELIST, slice(_FILE_HEADER_BYTES, size))):
        return None
    # The header counts changes of the schema, which may lie on leaf pages too.
    if old[40:44] != new[40:44]:
        return None
    rowids = set()
    for start in range(size, len(old), size):
        if not new.startswith(before := old[start : start + size], start):
            after = new[start : start + size]
            if before[0] != after[0] or before[0] not in (_INDEX_LEAF, _TABLE_LEAF):
                return None
            if before[0] == _TABLE_LEAF:
                rowids |= {_rowid(cell) for cell in _cells(before) ^ _cells(after)}
    return rowids


def _cells(page: bytes) -> set[bytes]:
    """A leaf page's rows as bytes, each with any free space behind it."""
    offsets = sorted(struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, 8))
    return {page[start:end] for start, end in pairwise([*offsets, len(page)])}


def _rowid(cell: bytes) -> int:
    """A cell begins with two varints: the length of its row, and its rowid."""
    start = next(at for at, byte in enumerate(cell) if byte < 0x80) + 1
    value = 0
    for byte in cell[start : start + 8]:
        value = value << 7 | byte & 0x7F
        if byte < 0x80:
            return value
    return int.from_bytes((value << 8 | cell[start + 8]).to_bytes(8), signed=True)
