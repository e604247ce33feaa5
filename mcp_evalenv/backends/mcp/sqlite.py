"""An attempt's copy of a SQLite database, whose changes are found by comparing snapshots.

Nothing is added to the file, so there is no trigger or log for an agent to see, or for a statement to get around.
"""

import math
import struct
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Entity, Row
from evalenv_common.json import dump_json
from evalenv_common.values import JSON_TYPES, freeze, is_number, row_reader, same_value
from mcp_evalenv.engine.overlay import Overlay, vfs_at
from mcp_evalenv.engine.sql_text import quote

_BUSY_MILLISECONDS = 5000
# From https://sqlite.org/fileformat.html
_FILE_HEADER_BYTES, _FREELIST_AND_SCHEMA_COUNT = 100, slice(32, 44)
_TABLE_LEAF, _TREE_PAGES = 13, (2, 5, 10, 13)
_RESPELLED = ("date", "datetime", *JSON_TYPES)
_UNUSED_CLOCK = datetime(2000, 1, 1, tzinfo=UTC)


class SqliteSeed:
    """A SQLite file, of which each attempt gets a copy."""

    def __init__(self, content: bytes, entities: Mapping[str, Entity]) -> None:
        self._content, self._entities = content, entities

    def copy(self, folder: Path) -> "SqliteCopy":
        return SqliteCopy(folder / "database.db", self._content, self._entities)

    def close(self) -> None:
        pass


class _Snapshot(Overlay):
    """A database's content, of which it keeps only the pages that are not the seed's."""

    def __init__(self, seed: bytes, content: bytes) -> None:
        self.size = size = 65536 if content[16:18] == b"\0\1" else int.from_bytes(content[16:18])
        self.count, view = len(content) // size, memoryview(content)
        pages = ((n, view[n * size : (n + 1) * size]) for n in range(0 if content is seed else self.count))
        self.own = {n: bytes(page) for n, page in pages if not seed.startswith(page, n * size)}
        # These two bytes of the header may ask for WAL mode, which needs real files.
        self.own[0] = content[:18] + b"\1\1" + content[20:size]
        super().__init__(seed, self.own, writable=False)

    def page(self, number: int) -> bytes:
        return self.own.get(number) or self._template[number * self.size : (number + 1) * self.size]

    def xRead(self, amount: int, offset: int) -> bytes:
        number, within = divmod(offset, self.size)
        return self.page(number)[within : within + amount]

    def xFileSize(self) -> int:
        return self.count * self.size


class SqliteCopy:
    """The file that one server works on, and a snapshot of it as it was when last asked."""

    def __init__(self, path: Path, seed: bytes, entities: Mapping[str, Entity]) -> None:
        path.write_bytes(seed)
        self.placeholders = {"database_path": str(path), "database_url": f"sqlite:///{path}"}
        self.variables: dict[str, str] = {}
        self._path, self._inode, self._entities, self._seed = path, path.stat().st_ino, entities, seed
        self._live = apsw.Connection(str(path))
        self._live.set_busy_timeout(_BUSY_MILLISECONDS)
        self._version = self._live.execute("pragma data_version").get
        self._first = self._last = self._compared = _Snapshot(seed, seed)
        self._schema = _schema_of(self._live, "main")
        tables = self._live.execute("select name, type, wr from pragma_table_list where schema = 'main'").fetchall()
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
            old, self._last = self._last, _Snapshot(self._seed, self._live.serialize("main") or b"")
        self._version, rowids = version, _changed_rowids(old, self._last)
        with self._comparing(old):
            if rowids is None:
                self._compare_schemas()
            changes = self._row_changes(rowids)
            # Beside a changed row, such a write is only an index being kept up.
            for name in () if changes else self._shadows:
                with suppress(apsw.SQLError):
                    if any(self._differing(name, "*", "")):
                        self._untracked[f"the virtual table {name.rpartition('_')[0]} was written to"] = None
        self._reported |= {_identity(change): change.after for change in changes}
        return changes

    def untracked(self) -> list[str]:
        if not self._path.exists() or self._path.stat().st_ino != self._inode:
            self._untracked["the database file was removed or replaced"] = None
        if self._last is not self._compared:
            self._compared = self._last
            with self._comparing(self._first):
                for change in self._row_changes(None):
                    if not same_value(self._reported.get(_identity(change), change.before), change.after):
                        self._untracked[f"{change.entity} {dump_json(change.key)} changed unseen"] = None
        return list(self._untracked)

    def close(self) -> None:
        self._live.close()

    @contextmanager
    def _comparing(self, old: _Snapshot) -> Iterator[None]:
        """Opens it as `old`, and the last snapshot as `main`."""
        vfs = vfs_at(_UNUSED_CLOCK)
        with closing(apsw.Connection(vfs.offer(self._last), apsw.SQLITE_OPEN_READONLY, vfs.name)) as self._snapshots:
            self._snapshots.execute("attach ? as old", [vfs.offer(old)])
            yield

    def _compare_schemas(self) -> None:
        old, self._schema = self._schema, _schema_of(self._snapshots, "main")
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
            sides: dict[Hashable, tuple[Row, list[Row | None], list[tuple[Any, ...]]]] = {}
            try:
                found = list(self._differing(name, columns, "" if name in self._without_rowid else among))
            except apsw.SQLError:
                self._untracked[f"the rows of {name} cannot be read any more"] = None
                continue
            read = row_reader([*entity.fields], [*entity.fields.values()])
            for side, values in found:
                row = read(values)
                key = {column: row[column] for column in entity.key}
                _, rows, stored = sides.setdefault(freeze(key), (key, [None, None], []))
                if rows[side] is not None:
                    self._untracked[f"two rows of {name} have the key {dump_json(key)}"] = None
                elif (earlier := rows[0]) and (column := _hidden_change(entity, (earlier, row), (stored[0], values))):
                    self._untracked[f"{name} {dump_json(key)} has a change in {column} that its type cannot show"] = (
                        None
                    )
                rows[side] = row
                stored.append(values)
            changes += [RowChange(name, key, *rows) for key, rows, _ in sides.values() if not same_value(*rows)]
        return changes

    def _differing(self, table: str, columns: str, where: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """The rows that only the old snapshot has, as side 0, and then those that only the new one has."""
        old, new = (f"select {columns} from {name}.{quote(table)} {where}" for name in ("old", "main"))
        for side, sql in enumerate([f"{old} except {new}", f"{new} except {old}"]):
            for values in self._snapshots.execute(sql).fetchall():
                yield side, values


def _identity(change: RowChange) -> Hashable:
    return change.entity, freeze(change.key)


def _schema_of(connection: apsw.Connection, name: str) -> dict[str, str]:
    sql = f"select type || ' ' || name, sql from {name}.sqlite_schema where name not like 'sqlite\\_%' escape '\\'"
    return {str(part): str(text) for part, text in connection.execute(sql)}


def _hidden_change(entity: Entity, shown: tuple[Row, Row], stored: tuple[tuple[Any, ...], ...]) -> str | None:
    """A column that changed and is shown as before, as money does that is rounded. A float's noise is no change."""
    for (column, field), old, new in zip(entity.fields.items(), *stored, strict=True):
        is_same = math.isclose(old, new, rel_tol=1e-12) if is_number(old) and is_number(new) else old == new
        is_compared = field.type not in _RESPELLED and column not in entity.ignore
        if is_compared and not is_same and same_value(shown[0][column], shown[1][column]):
            return str(column)
    return None


def _changed_rowids(old: _Snapshot, new: _Snapshot) -> set[int] | None:
    """Every rowid that may have changed, in whichever table. None if the pages do not tell.

    A page that is freed may keep its rows, and one that holds the rest of a long row does not name it.
    """
    first_pages = [(s.page(0)[_FREELIST_AND_SCHEMA_COUNT], s.page(0)[_FILE_HEADER_BYTES:]) for s in (old, new)]
    if new.count < old.count or first_pages[0] != first_pages[1]:
        return None
    rowids = set()
    for number in (old.own.keys() | new.own.keys() | set(range(old.count, new.count))) - {0}:
        before, after = old.page(number) if number < old.count else b"", new.page(number)
        if before != after:
            if before and not (before[0] in _TREE_PAGES and after[0] in _TREE_PAGES):
                return None
            rowids |= {_rowid(cell) for cell in _cells(before) ^ _cells(after)}
    return rowids


def _cells(page: bytes) -> set[bytes]:
    """A leaf page's rows as bytes, each with any free space behind it. Other pages have none."""
    if not page or page[0] != _TABLE_LEAF:
        return set()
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
