"""A connection to one state of a database, and the SQL functions that it has."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import apsw

from evalenv_common.deadlines import check_deadline
from evalenv_common.fields import Entity
from evalenv_common.values import parse_moment, row_reader
from mcp_evalenv.engine import functions
from mcp_evalenv.engine.conformance import Conformer
from mcp_evalenv.engine.failures import Fault, failure_of
from mcp_evalenv.engine.overlay import ENGINE_LOCK, Overlay, PageLookup, Pages, map_template, page_count, vfs_at
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.engine.statements import ROW_PARAMETER, Inspector, Statement, by_name
from mcp_evalenv.limits import SQL_RESULT_ROWS, SQL_VALUE_BYTES
from mcp_evalenv.spec.models import DEFAULT_CLOCK

Parameters = Mapping[str, Any] | Sequence[Any]

_STEPS_BETWEEN_DEADLINE_CHECKS = 10_000
_MOST_STATEMENTS_KEPT = 4096
_MOST_SPARE_WRITERS = 16
# SQLite gives its lock up at the end of a read, and asks for the file's size again when it takes the next one.
_UNLOCK = "pragma locking_mode = normal; pragma schema_version; pragma locking_mode = exclusive"
_WRITER_SETTINGS = (
    "pragma locking_mode = exclusive; pragma journal_mode = memory; pragma synchronous = off;"
    "pragma foreign_keys = on; pragma recursive_triggers = off"
)


class Catalog:
    """A template with its entities, and the statements known to be fit for it."""

    def __init__(self, template: Path, entities: Mapping[str, Entity]) -> None:
        self.template = map_template(template)
        self.entities = entities
        scales = {f.scale for entity in entities.values() for f in entity.fields.values() if f.type == "money"}
        self.money = partial(functions.money, scales.pop() if len(scales) == 1 else 2)
        self.row_select = {
            name: f"select {', '.join(map(quote, entity.fields))} from {quote(name)}"
            for name, entity in entities.items()
        }
        self.row_readers = {name: row_reader([*e.fields], [*e.fields.values()]) for name, e in entities.items()}
        """For each entity, what turns the values that `row_select` gives into a row."""
        self.rank = {name: position for position, name in enumerate(entities)}
        self._statements: dict[tuple[str, bool, bool], Statement] = {}
        self._inspectors: dict[bool, Inspector] = {}
        self.spare_writers: deque[Database] = deque(maxlen=_MOST_SPARE_WRITERS)
        """Connections that have no state, but have parsed the schema and prepared their statements."""

    @cached_property
    def has_virtual_tables(self) -> bool:
        with ENGINE_LOCK:
            return bool(self._inspector(seed=False).virtual_tables)

    @cached_property
    def has_plain_tables(self) -> bool:
        """Whether each entity's table has a rowid, and just its fields as columns. A generated column is no field."""
        sql = "select c.name from pragma_table_list(?1) t, pragma_table_xinfo(?1) c where not t.wr order by c.cid"
        with closing(Database(InitialState(self, parse_moment(DEFAULT_CLOCK)), {}, writable=False)) as database:
            return all(
                not entity.keyless and [column for (column,) in database.fetch(sql, [name])] == list(entity.fields)
                for name, entity in self.entities.items()
            )

    def statement(self, sql: str, *, seed: bool = False, positional: Sequence[Any] | None = None) -> Statement:
        """Raises `BadStatement` unless the SQL is fit to run. With `seed`, it may read `seed.E`."""
        seed = seed and "seed" in sql.lower()
        key = sql, seed, positional is None
        if (known := self._statements.get(key)) is None:
            if len(self._statements) >= _MOST_STATEMENTS_KEPT:
                self._statements.clear()
            with ENGINE_LOCK:
                known = self._inspector(seed).inspect(sql, positional)
            known = self._statements[key] = replace(known, uses_seed=True) if seed else known
        return known

    def _inspector(self, seed: bool) -> Inspector:
        if seed not in self._inspectors:
            database = Database(InitialState(self, parse_moment(DEFAULT_CLOCK)), {}, writable=True)
            if seed:
                database.attach_seed()
            # A caller's deadline must not make a sound statement look broken.
            database.connection.set_progress_handler(None)
            self._inspectors[seed] = Inspector(database.connection, self.entities)
        return self._inspectors[seed]


@dataclass(frozen=True, eq=False)
class InitialState:
    """The state of the database at which a case starts."""

    catalog: Catalog
    clock: datetime
    start: Pages = field(default_factory=dict)


class Database:
    """A connection to one state. SQLite caches pages, so it gets another only through `retire` and `writer`."""

    def __init__(self, initial_state: InitialState, pages: PageLookup, *, writable: bool, key: Hashable = None) -> None:
        self.initial_state = initial_state
        self.key = key
        """Names its state among the idle connections."""
        self.overlay = Overlay(initial_state.catalog.template, pages, writable=writable)
        self.page_count = page_count(initial_state.catalog.template, pages) if writable else 0
        """The size that a writer's SQLite takes the file to have."""
        self.changed_rows = changed_rows = [0]
        """What SQL's changes() gives. SQLite's own would tell of an earlier call, if the connection was cached."""
        vfs = vfs_at(initial_state.clock)
        flags = apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY
        self.connection = connection = apsw.Connection(vfs.offer(self.overlay), flags, vfs.name)
        connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, 0)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, SQL_VALUE_BYTES)
        connection.set_progress_handler(check_deadline, _STEPS_BETWEEN_DEADLINE_CHECKS)
        self._conformer = Conformer(connection, initial_state.catalog.entities)
        for arity in (1, 2):
            connection.create_scalar_function("money", initial_state.catalog.money, arity, deterministic=True)
        for name, function, arity in functions.SEEDED:
            connection.create_scalar_function(name, function, arity)
        connection.create_scalar_function("changes", lambda *_: changed_rows[0], 0)
        if writable:
            connection.execute(_WRITER_SETTINGS, can_cache=False).fetchall()

    @classmethod
    def writer(cls, initial_state: InitialState, pages: PageLookup, key: Hashable) -> "Database":
        """A spare one if there is one, as opening costs more than a small attempt's SQL."""
        try:
            spare = initial_state.catalog.spare_writers.pop()
        except IndexError:
            return cls(initial_state, pages, writable=True, key=key)
        if spare.initial_state.clock != initial_state.clock:
            spare.close()
            return cls(initial_state, pages, writable=True, key=key)
        if (size := page_count(initial_state.catalog.template, pages)) != spare.page_count:
            spare.connection.execute(_UNLOCK, can_cache=False).fetchall()
        spare.connection.file_control("main", apsw.SQLITE_FCNTL_RESET_CACHE, 0)
        spare.initial_state, spare.overlay.pages, spare.key, spare.page_count = initial_state, pages, key, size
        return spare

    def retire(self) -> None:
        """Close it, or keep a writer as a spare. It must be outside a transaction."""
        catalog = self.initial_state.catalog
        # A virtual table, such as a full-text index, has caches of its own, which nothing resets.
        if self.connection.readonly("main") or "seed" in self.connection.db_names() or catalog.has_virtual_tables:
            self.close()
            return
        self.overlay.pages = {}
        catalog.spare_writers.append(self)

    def roll_back(self) -> bool:
        """Whether it is back at its last commit. One that has spilled pages or broken cannot be trusted to be."""
        if self.overlay.dirty or self.overlay.discarded or not self.connection.in_transaction:
            return False
        # The hook holds every row that the transaction touched.
        self.connection.preupdate_hook(None)
        self.connection.execute("rollback")
        return not self.overlay.dirty

    def attach_seed(self) -> None:
        if "seed" not in self.connection.db_names():
            seed = Overlay(self.initial_state.catalog.template, self.initial_state.start, writable=False)
            self.connection.execute("attach ? as seed", [vfs_at(self.initial_state.clock).offer(seed)])

    def run(self, statement: Statement, parameters: Parameters) -> list[Any]:
        """The rows in stored form. Raises `Refusal` for a constraint, and `Fault` for anything else."""
        if statement.uses_seed:
            self.attach_seed()
        if statement.reselect:
            (write, select), named = statement.reselect, by_name(parameters)
            rowids = self.fetch(write, named)
            return [row for (rowid,) in rowids for row in self.fetch(select, {**named, ROW_PARAMETER: rowid})]
        return self.fetch(statement.sql, parameters)

    def fetch(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """For SQL that is the engine's own, or has been vetted."""
        cursor = self.connection.cursor()
        try:
            rows = list(islice(cursor.execute(sql, parameters), SQL_RESULT_ROWS + 1))
        except apsw.Error as error:
            raise failure_of(error) from None
        finally:
            self._conformer.mending = False
            cursor.close(True)
        if len(rows) > SQL_RESULT_ROWS:
            raise Fault(f"a statement gave more than the limit of {SQL_RESULT_ROWS:,} rows")
        return rows

    def close(self) -> None:
        self.overlay.discarded = True
        self.connection.close(True)
