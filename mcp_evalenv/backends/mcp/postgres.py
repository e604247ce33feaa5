"""A PostgreSQL database for each attempt, and the rows that its server changes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlencode

import psycopg

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Entity, Row
from evalenv_common.text import plural
from evalenv_common.values import freeze, same_value, to_shown
from mcp_evalenv.compiler.imported.inference import stored
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.postgres.loaded import SCHEMA_CHANGES, TAKE_ROW_CHANGES, large_objects, loaded_dump
from mcp_evalenv.postgres.tables import PostgresTable, exact_row
from mcp_evalenv.spec.values import BadValue

_Write = tuple[str | None, str | None]
"""A row as JSON, before and after."""
_KeyedWrite = tuple[Row, str | None, str | None]


class PostgresSeed:
    """The `Seed` of a `pg_dump`."""

    def __init__(self, dump: Path, entities: Mapping[str, Entity]) -> None:
        self.loaded, self.entities = loaded_dump(dump), entities
        self.numbered_rows = cache(self._numbered_rows)

    def copy(self, folder: Path) -> "PostgresCopy":
        try:
            return PostgresCopy(self)
        except psycopg.Error as error:
            raise Fault(f"PostgreSQL could not copy the database: {error}") from None

    def close(self) -> None:
        """The loaded dump serves the whole process, and goes with it."""

    def _numbered_rows(self, table: str) -> dict[Hashable, list[int]]:
        """The rowids that the template gave to the rows of a table without a key, by their values."""
        (source,) = (found for found in self.loaded.tables.values() if found.entity == table)
        numbers = defaultdict(list)
        for number, row in enumerate(self.loaded.rows[table], 1):
            numbers[source.values(row)].append(number)
        return dict(numbers)


class PostgresCopy:
    """A `DatabaseCopy` with a role of its own, which can reach neither another attempt nor the log."""

    def __init__(self, seed: PostgresSeed) -> None:
        self._loaded, server = seed.loaded, seed.loaded.server
        self._tables = {table.entity: _FollowedTable(table, seed) for table in seed.loaded.tables.values()}
        self._role = role = server.create_role(member_of=seed.loaded.owner)
        self._database = name = server.create_database(role, seed.loaded.reader, template=seed.loaded.database)
        try:
            self._reader = seed.loaded.read(name)
            server.configure(role, seed.loaded.settings)
        except BaseException:
            server.drop(name, role)
            raise
        # The password is not in the URL, which may stand in a command line.
        self.placeholders = {
            "database_url": f"postgresql://{role.name}@/{name}?{urlencode(server.address, safe='/', quote_via=quote)}"
        }
        self.variables = {f"PG{key.upper()}": value for key, value in server.address.items()}
        self.variables |= {"PGDATABASE": name, "PGUSER": role.name, "PGPASSWORD": role.password}

    def changes(self) -> list[RowChange]:
        writes: dict[str, list[_Write]] = defaultdict(list)
        for entity, old, new in self._reader.execute(TAKE_ROW_CHANGES):
            writes[entity].append((old, new))
        return [
            change for name, table in self._tables.items() if name in writes for change in table.apply(writes[name])
        ]

    def untracked(self) -> list[str]:
        found = [f"the schema was changed: {new}" for (new,) in self._reader.execute(SCHEMA_CHANGES)]
        for name, table in self._tables.items():
            try:
                differing = table.count_differing(list(table.source.rows(self._reader)))
            except psycopg.ProgrammingError:
                found.append(f"the table {name} was dropped, or cannot be read")
            else:
                found += [f"{name} has {plural(differing, 'row')} that no captured change explains"] * bool(differing)
            found += table.untracked
        if large_objects(self._reader) != self._loaded.large_objects:
            found.append("a large object was changed")
        return list(dict.fromkeys(found))

    def close(self) -> None:
        self._reader.close()
        self._loaded.server.drop(self._database, self._role)


class _FollowedTable:
    """One table of a copy, as the captured writes leave it."""

    def __init__(self, source: PostgresTable, seed: PostgresSeed) -> None:
        self.source, self._seed, self._entity = source, seed, seed.entities[source.entity]
        self.untracked: list[str] = []
        self._net: Counter[str] = Counter()
        self._numbers: dict[Hashable, list[int]] = {}
        self._last_number = len(seed.loaded.rows[source.entity])

    def apply(self, writes: Sequence[_Write]) -> list[RowChange]:
        """By counting each row in and out, as the log's order is not that of the writes where triggers nest."""
        net = Counter(new for _, new in writes if new)
        net.subtract(old for old, _ in writes if old)
        self._net.update(net)
        gone, come = list((-net).elements()), list((+net).elements())
        shown = {row: self._shown(row) for row in (*gone, *come)}
        pairs = self._by_rowid(gone, come, writes) if self._entity.keyless else self._by_key(gone, come, shown)
        changes = []
        for key, old, new in pairs:
            before, after = (None if row is None else key | shown[row] for row in (old, new))
            if not same_value(before, after):
                changes.append(RowChange(self.source.entity, key, before, after))
            elif old and new and exact_row(old) != exact_row(new):
                self.untracked.append(f"a value of {self.source.entity} changed by less than its field can show")
        return changes

    def count_differing(self, rows: Sequence[str]) -> int:
        surplus = Counter(rows)
        surplus.subtract(self._seed.loaded.rows[self.source.entity])
        surplus.subtract(self._net)
        # A trigger does not see virtual columns, so what differs as text may be the same row.
        by_values: Counter[Hashable] = Counter()
        for row, count in surplus.items():
            if count:
                by_values[self.source.values(row)] += count
        return max((+by_values).total(), (-by_values).total())

    def _by_key(self, gone: list[str], come: list[str], shown: Mapping[str, Row]) -> Iterator[_KeyedWrite]:
        sides: dict[Hashable, tuple[Row, list[str | None]]] = {}
        for side, rows in enumerate((gone, come)):
            for row in rows:
                key = {name: shown[row][name] for name in self._entity.key}
                _, pair = sides.setdefault(freeze(key), (key, [None, None]))
                if pair[side] is not None:
                    self.untracked.append(f"two rows of {self.source.entity} have the same key")
                pair[side] = row
        return ((key, old, new) for key, (old, new) in sides.values())

    def _by_rowid(self, gone: list[str], come: list[str], writes: Sequence[_Write]) -> Iterator[_KeyedWrite]:
        """An updated row keeps its number. Equal rows cannot be told apart, so the last of them is taken."""
        (rowid,), unclaimed = self._entity.key, Counter(come)
        successors = defaultdict(list)
        for old, new in writes:
            successors[old].append(new)
        for old in gone:
            new = successors[old].pop()
            while new and not unclaimed[new]:
                new = successors[new].pop() if successors[new] else None
            if not (numbers := self._numbers_of(old)):
                continue  # It came in uncaptured, after a change to the schema.
            number = numbers.pop()
            if new:
                unclaimed[new] -= 1
                self._numbers_of(new).append(number)
            yield {rowid: number}, old, new
        for new in unclaimed.elements():
            self._last_number += 1
            self._numbers_of(new).append(self._last_number)
            yield {rowid: self._last_number}, None, new

    def _numbers_of(self, row: str) -> list[int]:
        if (values := self.source.values(row)) not in self._numbers:
            self._numbers[values] = list(self._seed.numbered_rows(self.source.entity).get(values, ()))
        return self._numbers[values]

    def _shown(self, row: str) -> Row:
        shown = {}
        for column, value in zip(self.source.columns, self.source.values(row), strict=True):
            field = self._entity.fields[column.name]
            with suppress(BadValue):
                value = stored(field, value, lenient=True)
            shown[column.name] = to_shown(field, value)
        return shown
