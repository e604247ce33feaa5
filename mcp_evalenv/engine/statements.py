"""Vets an author's SQL, once for each text, before any attempt runs it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import apsw

from evalenv_common.fields import UNTYPED, Entity, Field, Row
from evalenv_common.values import row_reader, same_value, to_shown
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import quote, tokens

ROW_PARAMETER = "evalenv_row"

_WRITES = (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE)
_READS = (apsw.SQLITE_SELECT, apsw.SQLITE_READ, apsw.SQLITE_RECURSIVE, apsw.SQLITE_FUNCTION)
_FIRST_WORDS = ("select", "with", "values", "insert", "replace", "update", "delete")
# Each of these would give different answers for the same state.
_UNREPEATABLE = ("total_changes", "load_extension", "fts3_tokenizer")
# These tell of the connection and its other users, or change it. The pragmas that only describe the schema may be read.
_INNER_TABLE = re.compile(r"sqlite_(stmt|dbpage)|bytecode|tables_used|pragma_(?!table_|index_|foreign_key_list)\w+")
_TIME_FUNCTIONS = {"date", "time", "datetime", "julianday", "unixepoch", "strftime"}
_HOST_ZONE = re.compile(r",\s*'(localtime|utc)'\s*[,)]", re.IGNORECASE)


class BadStatement(Fault):
    """SQL that does not compile, or does what an author's SQL may not do."""

    def __init__(self, cause: str, offset: int = -1) -> None:
        super().__init__(cause)
        self.offset = offset


@dataclass(frozen=True)
class Statement:
    """An SQL statement that has been vetted, with what it reads, writes and returns."""

    sql: str
    parameters: tuple[str, ...]
    columns: tuple[str, ...]
    fields: tuple[Field, ...]
    """For each column, the field that it comes straight from, or `UNTYPED`."""
    read_only: bool
    reads: frozenset[str]
    writes: frozenset[str]
    uses_seed: bool = False
    reselect: tuple[str, str] | None = None
    """The write and a select of its `returning` list, if that must wait until the values are rounded."""

    def with_types(self, types: Mapping[str, Field]) -> "Statement":
        return replace(self, fields=tuple(map(types.get, self.columns, self.fields)))

    def decode(self, values: Sequence[Any]) -> Row:
        row = self._read(values)
        if self._has_twins:
            for name, field, value in zip(self.columns, self.fields, values, strict=True):
                if not same_value(row[name], to_shown(field, value)):
                    raise Fault(f"two columns are named {name}, and their values differ; give one an alias")
        return row

    @cached_property
    def exact_columns(self) -> list[tuple[str, Field]]:
        """Those that may hold money or a time, for which handlers have types of their own."""
        columns = zip(self.columns, self.fields, strict=True)
        return [(name, f) for name, f in columns if f.type in ("money", "datetime") or f.items or f.fields]

    @cached_property
    def _read(self) -> Callable[[Sequence[Any]], Row]:
        return row_reader(self.columns, self.fields)

    @cached_property
    def _has_twins(self) -> bool:
        return len(set(self.columns)) < len(self.columns)


def by_name(parameters: Mapping[str, Any] | Sequence[Any]) -> Mapping[str, Any]:
    """Positional parameters under the names that `_with_names` gives them."""
    if isinstance(parameters, Mapping):
        return parameters
    return {f"evalenv_{number}": value for number, value in enumerate(parameters, 1)}


def _with_names(sql: str) -> str:
    """Each parameter named after the number that SQLite gives it, so that the statement can be cut in two."""
    parts, end, highest = [], 0, 0
    numbers: dict[str, int] = {}
    for word in tokens(sql):
        if (text := word[0])[0] in "?:@$":
            number = int(text[1:] or highest + 1) if text[0] == "?" else numbers.setdefault(text, highest + 1)
            parts.append(f"{sql[end : word.start()]}:evalenv_{number} ")
            end, highest = word.end(), max(highest, number)
    return "".join([*parts, sql[end:]])


class _AnyName(dict[str, None]):
    def __missing__(self, name: str) -> None:
        return None


class Inspector:
    """Prepares statements on a connection of its own, under an authorizer, and never runs them.

    The schema never changes, so what passes here needs no authorizer where it runs.
    """

    def __init__(self, connection: apsw.Connection, entities: Mapping[str, Entity]) -> None:
        self._connection = connection
        self._entities = entities
        listed = connection.execute("select name, type from pragma_table_list where schema = 'main'").fetchall()
        self.virtual_tables = {name for name, kind in listed if kind == "virtual"}
        self._shadow = {name for name, kind in listed if kind == "shadow" and name not in entities}
        for name in self.virtual_tables:
            # Its module prepares statements of its own on first use, which must not count as the author's.
            connection.execute(f"select 1 from {quote(str(name))} limit 0").fetchall()

    def inspect(self, sql: str, positional: Sequence[Any] | None = None) -> Statement:
        words = list(tokens(sql))
        while words and words[-1][0] == ";":
            words.pop()
        if not words or words[0][0].lower() not in _FIRST_WORDS:
            raise BadStatement("only select, insert, update and delete are allowed", words[0].start() if words else 0)
        if semicolon := next((word for word in words if word[0] == ";"), None):
            raise BadStatement("only one statement is allowed here", semicolon.start())
        sql = sql[: words[-1].end()]
        statement, target = self._prepare(sql, positional)
        computed = any(field is UNTYPED for field in statement.fields)
        if target and computed:
            return replace(statement, reselect=self._reselect(sql if positional is None else _with_names(sql), target))
        return statement

    def _prepare(self, sql: str, positional: Sequence[Any] | None) -> tuple[Statement, str | None]:
        """The statement, and the table that it inserts into or updates."""
        actions: list[tuple[int, str, str, str | None]] = []
        found: list[Any] = []

        def record(action: int, first: str | None, second: str | None, _: str | None, trigger: str | None) -> int:
            actions.append((action, first or "", second or "", trigger))
            return apsw.SQLITE_OK if action in _READS or action in _WRITES else apsw.SQLITE_DENY

        def capture(cursor: apsw.Cursor, *_: Any) -> bool:
            found.extend([cursor.bindings_names, cursor.description_full, cursor.is_readonly])
            return False

        cursor = self._connection.cursor()
        cursor.exec_trace = capture
        self._connection.authorizer = record
        try:
            cursor.execute(sql, _AnyName() if positional is None else positional, can_cache=False)
        except apsw.ExecTraceAbort:
            pass
        except apsw.BindingsError as error:
            raise BadStatement("parameters need names, as in :order_id" if positional is None else str(error)) from None
        except (apsw.Error, ValueError) as error:
            offset = getattr(error, "error_offset", -1)
            raise BadStatement(str(error), len(sql.encode()[:offset].decode()) if offset > 0 else offset) from None
        finally:
            self._connection.authorizer = None
        names, description, read_only = found
        self._check_actions(sql, actions)
        statement = Statement(
            sql=sql,
            parameters=tuple(name for name in names if name),
            columns=tuple(column[0] for column in description),
            fields=tuple(self._field(*column[3:]) for column in description),
            read_only=read_only,
            reads=frozenset(table for action, table, _, _ in actions if action == apsw.SQLITE_READ),
            writes=frozenset(table for action, table, _, _ in actions if action in _WRITES and table in self._entities),
        )
        direct = (table for action, table, _, trigger in actions if action in _WRITES[:2] and not trigger)
        deletes = next((action for action, *_ in actions if action in _WRITES), None) == apsw.SQLITE_DELETE
        return statement, None if deletes or read_only else next(direct, None)

    def _check_actions(self, sql: str, actions: list[tuple[int, str, str, str | None]]) -> None:
        for action, table, name, trigger in actions:
            if action == apsw.SQLITE_FUNCTION and name in _UNREPEATABLE:
                raise BadStatement(f"{name}() is not allowed", sql.lower().find(name))
            if action == apsw.SQLITE_FUNCTION and name in _TIME_FUNCTIONS and (zone := _HOST_ZONE.search(sql)):
                cause = f"'{zone[1]}' would follow the host's time zone; times are UTC, so add an offset: '+8 hours'"
                raise BadStatement(cause, zone.start())
            if action == apsw.SQLITE_READ and table not in self._entities and _INNER_TABLE.fullmatch(table.lower()):
                raise BadStatement(f"{table} is not allowed", sql.lower().find(table.lower()))
            unaudited = table in self.virtual_tables or table in self._shadow or table.startswith("sqlite_")
            if action in _WRITES and unaudited and not trigger and table != "sqlite_master":
                raise BadStatement(f"{table} is no entity, so the audit would not see a write to it")
        written = {table for action, table, _, _ in actions if action in _WRITES}
        if (virtual := written & self.virtual_tables) and written.isdisjoint(self._entities):
            raise BadStatement(f"this writes to {min(virtual)} and to no entity, so the audit would not see it")

    def _field(self, table: str | None, column: str | None) -> Field:
        entity = self._entities.get(table or "")
        return entity.fields.get(column or "", UNTYPED) if entity else UNTYPED

    def _reselect(self, sql: str, table: str) -> tuple[str, str] | None:
        keyword = next((word for word in tokens(sql) if word[0].lower() == "returning"), None)
        if keyword is None:
            return None
        write = f"{sql[: keyword.end()]} _rowid_"
        select = f"select {sql[keyword.end() :]} from {quote(table)} where _rowid_ = :{ROW_PARAMETER}"
        try:
            for part in (write, select):
                self._prepare(part, None)
        except BadStatement:
            return None
        return write, select
