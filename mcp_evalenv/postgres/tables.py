"""PostgreSQL's tables and rows, as SQLite holds them for the audit."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from psycopg import sql

from evalenv_common.json import dump_json
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.postgres.server import Connection

SAME_SPELLING = (
    "set timezone = 'UTC'",
    "set datestyle = 'ISO'",
    "set intervalstyle = 'iso_8601'",
    "set bytea_output = 'hex'",
    "set extra_float_digits = 1",
    "set lc_monetary = 'C'",
    "set search_path = pg_catalog, pg_temp",
)
"""With these, `to_json` spells a row one way, whatever a server has set for its own connections."""

_COLUMNS = """
    with recursive base (oid, type, modifier) as (
        select oid, oid, -1 from pg_type where typtype <> 'd'
        union all
        select t.oid, b.type, greatest(t.typtypmod, b.modifier) from pg_type t join base b on b.oid = t.typbasetype
    )
    select c.oid, nspname, relname, attname, attnotnull,
        case when t.typcategory in ('A', 'C') then 'json' when t.typtype = 'e' then 'text'
            else format_type(t.oid, greatest(atttypmod, b.modifier)) end,
        attidentity <> '' or coalesce(pg_get_expr(adbin, adrelid) like 'nextval(%', false),
        (select array_position(conkey, attnum) from pg_constraint where conrelid = c.oid and contype = 'p'),
        (select min(confrelid) from pg_constraint f where conrelid = c.oid and contype = 'f' and conparentid = 0
            and conkey = array[attnum]
            and confkey = (select conkey from pg_constraint where conrelid = f.confrelid and contype = 'p'))
    from pg_class c join pg_namespace n on n.oid = relnamespace
    join pg_attribute on attrelid = c.oid and attnum > 0 and not attisdropped and attgenerated <> 'v'
    join base b on b.oid = atttypid join pg_type t on t.oid = b.type
    left join pg_attrdef on adrelid = c.oid and adnum = attnum
    where relkind in ('r', 'p') and not relispartition and nspname !~ '^(pg_|information_schema$)'
    order by nspname <> 'public', nspname, relname, attnum
"""
_HOLDERS = """
    select coalesce(pg_partition_root(c.oid)::oid, c.oid), nspname, relname
    from pg_class c join pg_namespace n on n.oid = relnamespace where relkind = 'r' order by 2, 3
"""
_JSON = "json text"  # The second word keeps SQLite from reading a bare number as one.
_SQLITE_TYPES = [
    (r"boolean", "boolean"),
    (r"smallint|integer|bigint", "bigint"),
    (r"numeric(\(\d+,\d+\))?", r"\g<0>"),
    (r"numeric.*|real|double precision", "real"),
    (r"money", "money"),
    (r"date", "date"),
    (r"timestamp.*", "timestamp"),
    (r"jsonb?|.*\bhstore", _JSON),
    (r"bytea", "blob"),
    (r".*", "text"),
]
_WHOLE_IN_64_BITS = re.compile(r"numeric\((\d|1[0-8]),0\)")


class PostgresColumn(NamedTuple):
    """A column of a PostgreSQL table."""

    name: str
    type: str
    """As declared to SQLite."""
    not_null: bool
    refers_to: int | None
    """The oid of the table whose primary key it refers to."""


@dataclass
class PostgresTable:
    """A PostgreSQL table, with its partitions, as one entity."""

    entity: str
    columns: list[PostgresColumn] = field(default_factory=list)
    key: dict[int, str] = field(default_factory=dict)
    """The primary key's columns, by their place in it."""
    holders: list[sql.Identifier] = field(default_factory=list)
    """The tables that hold its rows: itself, or its partitions."""

    def rows(self, connection: Connection) -> Iterator[str]:
        """Each as JSON."""
        for holder in self.holders:
            query = sql.SQL("select to_json(t.*)::text from only {} t").format(holder)
            yield from (row for (row,) in connection.execute(query))

    def values(self, row: str) -> tuple[Any, ...]:
        """For SQLite, in the order of the columns."""
        exact = exact_row(row)
        return tuple(_for_sqlite(column.type, exact.get(column.name)) for column in self.columns)

    def create_sql(self, tables: "dict[int, PostgresTable]") -> str:
        parts = [
            f"{quote(column.name)} {column.type}"
            # JSON's null is SQL's here.
            + (" not null" if column.not_null and column.type != _JSON else "")
            + (f" references {quote(tables[column.refers_to].entity)}" if column.refers_to in tables else "")
            for column in self.columns
        ]
        key = ", ".join(quote(name) for _, name in sorted(self.key.items()))
        return f"create table {quote(self.entity)} ({', '.join(parts + [f'primary key ({key})'] * bool(key))})"


def read_tables(connection: Connection) -> dict[int, PostgresTable]:
    """By oid. Outside the schema `public`, an entity is named `schema.table`."""
    tables: dict[int, PostgresTable] = {}
    for oid, schema, name, column, not_null, declared, is_serial, place, refers_to in connection.execute(_COLUMNS):
        table = tables.setdefault(oid, PostgresTable(name if schema == "public" else f"{schema}.{name}"))
        kind = next(found.expand(kind) for text, kind in _SQLITE_TYPES if (found := re.fullmatch(text, declared)))
        if place:
            table.key[place] = column
            if kind == "bigint" and is_serial:
                kind = "integer"  # Which makes it an `id`.
            elif kind == _JSON or (kind.startswith("numeric") and not _WHOLE_IN_64_BITS.fullmatch(kind)):
                kind = "text"  # Two keys must never round to one.
        table.columns.append(PostgresColumn(column, kind, not_null, refers_to))
    for oid, schema, name in connection.execute(_HOLDERS):
        if oid in tables:
            tables[oid].holders.append(sql.Identifier(schema, name))
    return tables


def exact_row(row: str) -> dict[str, Any]:
    exact: dict[str, Any] = json.loads(row, parse_float=Decimal)
    return exact


def _for_sqlite(kind: str, value: Any) -> Any:
    if value is None:
        return None
    if kind == _JSON:
        return dump_json(_rounded(value))
    # After a change to the schema, a value need not be of its column's type.
    if kind == "blob" and isinstance(value, str) and re.fullmatch(r"\\x([0-9a-f]{2})*+", value):
        return bytes.fromhex(value[2:])
    if kind == "money" and isinstance(value, str) and re.fullmatch(r"-?\$[\d,]+\.\d+", value):
        return float(re.sub("[$,]", "", value))
    if kind == "text" or isinstance(value, dict | list):
        return dump_json(_rounded(value)) if isinstance(value, dict | list) else str(value)
    return _rounded(Decimal(value) if isinstance(value, int) and abs(value) >= 2**63 else value)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    if isinstance(value, Decimal):
        return float(value) if math.isfinite(float(value)) else str(value)
    return value
