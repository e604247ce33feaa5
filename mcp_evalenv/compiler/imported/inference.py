"""Makes an entity of each table: from what it declares, what it holds, and what the spec says of it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import time
from typing import Any

from evalenv_common.fields import UNTYPED, Entity, Field, TypeName
from evalenv_common.json import load_json
from evalenv_common.text import show, suggestion
from evalenv_common.values import JSON_TYPES, is_number, parse_moment, to_shown, to_stored
from mcp_evalenv.compiler.entities import compile_entities, key_of
from mcp_evalenv.compiler.imported.ddl import folded
from mcp_evalenv.compiler.imported.schema import Column, Schema, Table
from mcp_evalenv.compiler.imported.source import BadDatabase
from mcp_evalenv.compiler.template import column_list
from mcp_evalenv.engine.conformance import as_blob
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.spec.models import MALFORMED_FIELD
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import BadValue, check_constraints, read_typed

_MOST_DECIMALS = 12
_DECIMAL = re.compile(r"(?:dec|decimal|numeric|number)\s*\(\s*\d+\s*(?:,\s*(\d+)\s*)?\).*")
_NEAREST: list[tuple[str, TypeName]] = [
    (r"^bool|^bit$|^(bit|tinyint)\s*\(\s*1\s*\)", "boolean"),
    (r"money|currency", "money"),
    (r"datetime|timestamp", "datetime"),
    (r"^date", "date"),
    (r"^json", "json"),
    (r"char|clob|text|string|uuid|guid|enum|^time|^interval|^point", "text"),
    (r"int|serial|^year", "integer"),
    (r"real|floa|doub|^dec|^num", "number"),
    (r"^$|^any$|blob|binary|bytea", "any"),
]
_AFFINITIES = [("int", "int"), ("char|clob|text", "text"), ("blob|^$", "any"), ("real|floa|doub", "real")]
_LOOSER: dict[str, Sequence[TypeName]] = {
    "money": ("number", "integer", "text"),
    "number": ("integer", "text"),
    "date": ("datetime", "text", "integer", "number"),
    "datetime": ("text", "integer", "number"),
    "json": ("text",),
    "text": (),
    "any": (),
}
STORAGE_CLASSES = {"text": "text", "integer": "integer", "id": "integer"}
"""Every value of the class fits the type, so only the others need a look."""

RuledOut = dict[tuple[str, str, str], str]
"""Why a table's column cannot have a type, where only copying the rows showed it."""


def affinity(declared: str) -> str:
    return next((name for pattern, name in _AFFINITIES if re.search(pattern, declared.lower())), "numeric")


def nearest(declared: str) -> Field | None:
    """None for a type's name that says nothing."""
    name = declared.lower().strip()
    if decimal := _DECIMAL.fullmatch(name):
        scale = int(decimal[1] or 0)
        if 0 < scale <= _MOST_DECIMALS:
            return Field(type="money", scale=scale)
        return Field(type="number" if scale else "integer")
    return next((Field(type=kind) for pattern, kind in _NEAREST if re.search(pattern, name)), None)


def candidates(first: Field | None) -> list[Field]:
    """From the strictest to `any`, which takes all."""
    looser = _LOOSER.get(first.type, ("integer", "number", "text")) if first else ("text", "integer", "number")
    kinds: list[TypeName] = [*looser, "any"]
    return [*([first] if first else []), *(Field(type=kind) for kind in kinds if not first or kind != first.type)]


def stored(field: Field, value: Any, *, lenient: bool) -> Any:
    """Raises `BadValue` unless the value fits with nothing lost. With `lenient`, "7" is a number and 7 is text."""
    if value is None:
        if field.optional or field.type == "id":
            return None
        raise BadValue("must not be null")
    shown = _shown(field, value, lenient)
    if field.constrained and shown is not None:
        check_constraints(field, shown)
    if field.type == "any":
        return as_blob(value)
    return value if field.type == "json" and isinstance(value, str) else to_stored(field, shown)


def _shown(field: Field, value: Any, lenient: bool) -> Any:
    if field.type == "any" or (field.type == "text" and isinstance(value, str)):
        return to_shown(field, value)
    if isinstance(value, bytes) or value in (math.inf, -math.inf):
        raise BadValue(f"expected {field.type}, found {'a blob' if isinstance(value, bytes) else 'infinity'}")
    if field.type in JSON_TYPES:
        try:
            return read_typed(field, load_json(value) if isinstance(value, str) else value, lenient=lenient)
        except BadValue:
            raise
        except (ValueError, RecursionError):
            raise BadValue(f"expected JSON, found {show(value)}") from None
    if field.type == "boolean" and value in (0, 1):
        return bool(value)
    # Lenient reading also takes a double's noise for what it is.
    shown = read_typed(field, value, lenient=lenient or (field.type == "money" and is_number(value)))
    if field.type == "date" and parse_moment(str(value)).time() != time():
        raise BadValue(f"expected a date, and {show(value)} has a time of day")
    if field.type == "number" and is_number(value) and shown != value:
        raise BadValue(f"{value} has more digits than a number holds")
    return shown


def row_name(table: Table, identity: Sequence[Any]) -> str:
    parts = (f"{name} {show(to_shown(UNTYPED, value))}" for name, value in zip(table.identity, identity, strict=True))
    return f"the row with {' and '.join(parts)}"


def scan(schema: Schema, table: Table, columns: Sequence[str], rest: str = "") -> Iterator[tuple[Any, Any]]:
    """Each row's identity, and its values."""
    width = len(table.identity)
    sql = f"select {column_list([*table.identity, *columns])} from {quote(table.name)} not indexed {rest}"
    try:
        for row in schema.connection.execute(sql):
            yield row[:width], row[width:]
    except UnicodeDecodeError as error:
        cause = f"has text in {table.name} that is not UTF-8: {show(error.object.decode(errors='replace'))}"
        raise BadDatabase(cause, "Convert it to UTF-8, or store it as a blob.") from None


class Inference:
    """Infers entities from the tables of an imported database. `node` is the spec's."""

    def __init__(self, schema: Schema, specs: Mapping[str, Entity], node: SpecNode, ruled_out: RuledOut) -> None:
        self._schema, self._specs, self._node, self._ruled_out = schema, specs, node, ruled_out
        self._types: dict[tuple[str, str], Field | None] = {}

    def entities(self) -> dict[str, Entity]:
        """The database's, and then the spec's own. Raises `SpecError` if the two do not fit together."""
        tables, node = self._schema.tables, self._node / "entities"
        new_errors = node.problems.watch()
        self._check_names(node)
        if new_errors():
            node.problems.raise_any()
        new = {name: spec for name, spec in self._specs.items() if name not in tables}
        entities = compile_entities({name: self._entity(table) for name, table in tables.items()} | new, node, tables)
        for name, entity in entities.items():
            for own, field in entity.fields.items():
                if (target := tables.get(field.references or "")) and self.key(target) == [target.rowid_name]:
                    cause = f"{target.name} has no primary key to refer to"
                    (node / name / "fields" / own).error(cause, "Give it a `key` in an entity of its name.")
        fields = (field for entity in entities.values() for field in entity.fields.values())
        if new_errors() or any(field is MALFORMED_FIELD for field in fields):
            node.problems.raise_any()
        for table in tables.values():
            for column in table.columns.values():
                self._inherit(table, column, entities)
        return entities

    def said(self, table: Table, column: str) -> dict[str, Any]:
        """The keys that the spec gives for a column."""
        field = self._specs[table.name].fields.get(column) if table.name in self._specs else None
        return {key: getattr(field, key) for key in field.model_fields_set} if field else {}

    def is_inferred(self, table: Table, column: str) -> bool:
        return not self.said(table, column).keys() & {"type", "references"}

    def key(self, table: Table) -> list[str]:
        spec = self._specs.get(table.name)
        if spec and "key" in spec.model_fields_set:
            return spec.key
        ids = [name for name in table.columns if self.said(table, name).get("type") == "id"]
        return ids[:1] if ids and not table.primary_key else table.identity

    def target(self, column: Column) -> Table | None:
        """The table whose key the column's foreign key points at."""
        if column.refers_to is None or (table := self._schema.by_folded_name.get(column.refers_to[0])) is None:
            return None
        named = [column.refers_to[1]] if column.refers_to[1] else list(map(folded, table.primary_key))
        key = self.key(table)
        return table if len(key) == 1 and key[0] in table.columns and named == [folded(key[0])] else None

    def _check_names(self, node: SpecNode) -> None:
        taken = {folded(part.name): part for part in self._schema.parts if part.kind != "trigger"}
        for name, spec in self._specs.items():
            if table := self._schema.tables.get(name):
                self._check_columns(table, spec, node / name)
            elif (part := taken.get(folded(name))) and part.kind == "table":
                (node / name).error(f"the database spells this table {part.name}", "Write it the same way.")
            elif part:
                kind = f"{part.kind} table" if part.kind in ("virtual", "shadow") else part.kind
                mend = "Only an ordinary table can be refined, and a new entity needs another name."
                (node / name).error(f"{part.name} is the database's {kind}", mend)
            elif not spec.fields:
                mend = suggestion(name, self._schema.tables, "Tables")
                (node / name).error(f"the database has no table {show(name)}, and this gives no fields", mend)

    def _check_columns(self, table: Table, spec: Entity, node: SpecNode) -> None:
        key = self.key(table)
        known = [*table.columns, *([table.rowid_name] if key == [table.rowid_name] and table.has_rowid else [])]
        places = dict.fromkeys(key, node / "key") | {name: node / "fields" / name for name in spec.fields}
        for name, at in places.items():
            if name in table.generated:
                at.error(f"{name} is a generated column, so it is no field", "Name the columns that it is made from.")
            elif name not in known:
                at.error(f"the table {table.name} has no column {show(name)}", suggestion(name, known, "Columns"))
            elif self.said(table, name).get("optional") and name in table.columns and table.columns[name].not_null:
                at.error(f"{name} is NOT NULL in the database, so it cannot be optional", "Make it required.")

    def _entity(self, table: Table) -> Entity:
        key, spec = self.key(table), self._specs.get(table.name, Entity())
        fields = {table.rowid_name: Field(type="id")} if key == [table.rowid_name] else {}
        if fields and table.key_has_nulls:
            cause = f"{table.name} has a null in its primary key, so its rows go by {table.rowid_name}"
            (self._node / "database").warn(cause, "Fill those keys in, or choose another `key`.")
        for name, column in table.columns.items():
            said = self.said(table, name)
            kind = self._type(table, column) or Field(type="any")
            settled: dict[str, Any] = {"type": kind.type, "optional": not (column.not_null or name in key)}
            if kind.type == "money":
                settled["scale"] = kind.scale
            fields[name] = Field(**settled | said)
            if name in spec.fields and spec.fields[name] is MALFORMED_FIELD:
                fields[name] = MALFORMED_FIELD
        return Entity(description=spec.description, fields=fields, key=key, ignore=spec.ignore)

    def _inherit(self, table: Table, column: Column, entities: Mapping[str, Entity]) -> None:
        """The default and the reference that the spec leaves to the database."""
        field, said = entities[table.name].fields[column.name], self.said(table, column.name)
        if "default" not in said and column.default is not None and column.default_is_constant and field.type != "id":
            try:
                field.default = to_shown(field, stored(field, column.default, lenient=True))
            except BadValue as error:
                at = self._node / "entities" / table.name / "fields" / column.name
                at.error(f"the default of {table.name}.{column.name} does not fit: {error.cause}", "Give a `default`.")
        # The audit could not look a row up by a blob, and a `row` matcher would then miss it in silence.
        if field.references is None and (target := self.target(column)):
            (key,) = entities[target.name].key
            if _referring(entities[target.name].fields[key]).type == field.type:
                field.references = target.name

    def _type(self, table: Table, column: Column) -> Field | None:
        """None within a circle of keys that refer to each other."""
        if (place := (table.name, column.name)) not in self._types:
            self._types[place] = None
            self._types[place] = self._settle_type(table, column)
        return self._types[place]

    def _settle_type(self, table: Table, column: Column) -> Field:
        said, first = self.said(table, column.name), nearest(column.declared)
        if "type" in said:
            return Field(type=said["type"], scale=said.get("scale", first.scale if first else 2))
        target = self.target(column)
        referred = self._key_type(said.get("references") or (target.name if target else ""))
        if referred and "references" in said:
            return referred
        if table.key_is_rowid and table.primary_key == [column.name]:
            return Field(type="id" if self.key(table) == table.primary_key and not column.refers_to else "integer")
        if first and first.type == "money" and "scale" in said:
            first = Field(type="money", scale=said["scale"])
        options = [*filter(None, [referred]), *candidates(first)]
        if column.name in self.key(table):
            options = [option for option in options if option.type not in JSON_TYPES]
        causes = []
        for option in options:
            ruled_out = self._ruled_out.get((table.name, column.name, option.type))
            if (cause := ruled_out or self._misfit(table, column, option, option is first)) is None:
                break
            causes.append(cause)
        if causes and (first or referred):
            cause = f"{table.name}.{column.name} is read as {option.type}, not {options[0].type}: {causes[0]}"
            (self._node / "database").warn(cause, "Correct the data, or state the field's type under `entities`.")
        return option

    def _key_type(self, name: str) -> Field | None:
        if table := self._schema.tables.get(name):
            column = table.columns.get(self.key(table)[0])
            key = column and self._type(table, column)
        else:
            key = self._specs[name].fields.get(key_of(self._specs[name])[0]) if name in self._specs else None
        return _referring(key) if key else None

    def _misfit(self, table: Table, column: Column, field: Field, is_nearest: bool) -> str | None:
        """The first value that does not fit."""
        if field.type == "any":
            return None
        # SQLite turns digits into a number in a column such as STRING or UUID, and they were meant as text.
        lenient = is_nearest and field.type == "text" and affinity(column.declared) != "text"
        fitting = f"where typeof({quote(column.name)}) not in ('null', '{STORAGE_CLASSES.get(field.type, 'null')}')"
        identity = None
        try:
            if column.default is not None and "default" not in self.said(table, column.name):
                stored(field, column.default, lenient=lenient)
            for identity, (value,) in scan(self._schema, table, [column.name], fitting):  # noqa: B007
                stored(field, value, lenient=lenient)
        except BadValue as error:
            return f"in {row_name(table, identity) if identity else 'its default'}, {error.cause}"
        return None


def _referring(key: Field) -> Field:
    return Field(type="integer" if key.type == "id" else key.type, scale=key.scale)
