"""What a database declares."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import apsw

from mcp_evalenv.compiler.imported.ddl import folded, without_host_zone
from mcp_evalenv.compiler.imported.source import BadDatabase, unusable
from mcp_evalenv.engine.sql_text import quote, tokens

_CONTENT_ELSEWHERE = re.compile(r"\bcontent\s*=", re.IGNORECASE)
_COLUMNS = 'select cid, name, type, "notnull", dflt_value, pk, hidden from pragma_table_xinfo(?)'
_KEY_COLLATIONS = "select coll from pragma_index_list(?) i, pragma_index_xinfo(i.name) where origin = 'pk' and key"
# Renaming a column makes SQLite turn every "string" in the schema into a 'string', which is all that tools' SQL takes.
_MEND_QUOTES = """
    create table "evalenv quotes" (a); alter table "evalenv quotes" rename a to b; drop table "evalenv quotes"
"""


class Part(NamedTuple):
    """One entry of a database's schema: a table, view, index or trigger."""

    kind: str
    """table, virtual, shadow, index, view or trigger."""
    name: str
    table: str
    sql: str


@dataclass
class Column:
    """A column of an imported table."""

    name: str
    position: int
    declared: str
    not_null: bool
    default: Any
    """What its default gives."""
    default_is_constant: bool
    refers_to: tuple[str, str | None] | None
    """The folded names of a table and a column, where None stands for the primary key."""


@dataclass
class Table:
    """A table of an imported database, with its columns and its key."""

    name: str
    sql: str
    columns: dict[str, Column]
    """Without the generated ones, which changesets leave out."""
    generated: list[str]
    primary_key: list[str]
    has_rowid: bool
    key_is_rowid: bool
    key_is_collated: bool
    key_has_nulls: bool

    @property
    def rowid_name(self) -> str:
        taken = set(map(folded, [*self.columns, *self.generated]))
        return next(name for name in ("rowid", "oid", "_rowid_") if name not in taken)

    @property
    def identity(self) -> list[str]:
        """What tells its rows apart."""
        return self.primary_key if self.primary_key and not self.key_has_nulls else [self.rowid_name]


class Schema:
    """The tables and other definitions of an imported database."""

    def __init__(self, connection: apsw.Connection) -> None:
        self.connection = connection
        if self._rows("select 1 from sqlite_schema where type in ('trigger', 'view') and instr(sql, '\"')"):
            with suppress(apsw.SQLError), connection:
                connection.execute(_MEND_QUOTES)
        listed = self._rows("select name, type, wr from pragma_table_list where schema = 'main'")
        kinds, without_rowid = {name: kind for name, kind, _ in listed}, {name for name, _, wr in listed if wr}
        written = self._rows(
            "select type, name, tbl_name, sql from sqlite_schema where sql is not null "
            "and name not like 'sqlite\\_%' escape '\\' order by rowid"
        )
        for kind, name, _, sql in written:
            # SQLite goes by the name alone, but an index whose content is elsewhere has no such table of its own.
            if kinds.get(name) == "virtual" and _CONTENT_ELSEWHERE.search(sql) and kind == "table":
                kinds |= {other: "table" for other in kinds if other == f"{name}_content" and kinds[other] == "shadow"}
        self.parts = [
            Part(kinds[name] if kind == "table" else kind, name, table, without_host_zone(sql))
            for kind, name, table, sql in written
        ]
        self.tables: dict[str, Table] = {}
        for part in self.of_kind("table"):
            try:
                self.tables[part.name] = self._table(part, part.name not in without_rowid)
            except apsw.SQLError as error:
                raise unusable(error, part.name) from None
        if not self.tables and not self.of_kind("virtual"):
            raise BadDatabase("has no tables", "Give a database that has some, or declare them under `entities`.")
        self.by_folded_name = {folded(name): table for name, table in self.tables.items()}

    def of_kind(self, *kinds: str) -> list[Part]:
        return [part for part in self.parts if part.kind in kinds]

    def _rows(self, sql: str, *parameters: str) -> list[Any]:
        return self.connection.execute(sql, parameters).fetchall()

    def _table(self, part: Part, has_rowid: bool) -> Table:
        name = part.name
        listed = self._rows(_COLUMNS, name)
        if any(folded(column[1]) == "_rowid_" for column in listed):
            raise BadDatabase(f"has a column {name}._rowid_, which hides changes from the audit", "Rename it.")
        targets = self._foreign_keys(name)
        columns = {
            column: Column(column, at, kind, bool(not_null), *self._default(kind, default), targets.get(column))
            for at, column, kind, not_null, default, _, hidden in listed
            if not hidden
        }
        key = [column[1] for column in sorted(listed, key=lambda column: column[5]) if column[5]]
        indexed = self._rows(_KEY_COLLATIONS, name)
        collations = [found for (found,) in indexed] + [self.connection.column_metadata(None, name, c)[1] for c in key]
        nulls = " or ".join(f"{quote(column)} is null" for column in key)
        return Table(
            name=name,
            sql=part.sql,
            columns=columns,
            generated=[column[1] for column in listed if column[6]],
            primary_key=key,
            has_rowid=has_rowid,
            key_is_rowid=bool(key) and not indexed,
            key_is_collated=any(folded(collation) != "binary" for collation in collations),
            key_has_nulls=bool(indexed and self._rows(f"select 1 from {quote(name)} where {nulls} limit 1")),
        )

    def _foreign_keys(self, table: str) -> dict[str, tuple[str, str | None]]:
        """Those of one column."""
        listed = self._rows('select id, "from", "table", "to" from pragma_foreign_key_list(?)', table)
        keys = [list(parts) for _, parts in groupby(listed, lambda part: part[0])]
        return {own: (folded(target), to and folded(to)) for (_, own, target, to), *more in keys if not more}

    def _default(self, declared: str, default: str | None) -> tuple[Any, bool]:
        """Found by trying it, as the column's affinity has a say."""
        if default is None:
            return None, True
        words = [folded(word[0]) for word in tokens(default)]
        is_constant = "(" not in words and not any(word.startswith("current_") for word in words)
        kind = quote(declared) if declared and folded(declared) != "any" else ""
        for written in (f"({without_host_zone(default)}\n)", default):
            with suppress(apsw.SQLError):
                self._rows(f"drop table if exists temp.evalenv; create temp table evalenv (v {kind} default {written})")
                ((value,),) = self._rows("insert into temp.evalenv default values; select v from temp.evalenv")
                return value, is_constant
        return None, False
