"""A Python backend's entities: inferred from its rows, refined by the spec, and kept in tables for the audit."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import apsw

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Entity, Field, Row, TypeName
from evalenv_common.text import show
from evalenv_common.values import freeze, same_value, to_shown, to_stored
from mcp_evalenv.backends.python.state import MAPPING_KEY, NumberedChange
from mcp_evalenv.compiler.template import begin_template, column_list
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import quote

OTHER_FIELDS = "other_fields"
"""Holds the fields that no row had when the spec was compiled, so that a change to one is seen all the same."""
KEY_FIELD = "_key"
"""Holds a mapping's key, if no field of its rows repeats it."""

_TYPE_OF: dict[frozenset[type], TypeName] = {
    frozenset([str]): "text",
    frozenset([bool]): "boolean",
    frozenset([int]): "integer",
    frozenset([float]): "number",
    frozenset([int, float]): "number",
}


@dataclass
class EntitySample:
    """What has been seen of an entity."""

    starts: list[list[Row]] = field(default_factory=list)
    """Its rows at each start."""
    types: dict[str, set[type]] = field(default_factory=dict)
    has_fixed_fields: bool = True
    """Dataclasses and models cannot gain a field, as dicts can."""
    mirrors: list[str] | None = None
    """The fields that repeat a mapping's key in every row."""

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            for name, value in row.items():
                self.types.setdefault(name, set()).add(type(value))
            if MAPPING_KEY in row:
                names = [name for name in row if name != MAPPING_KEY] if self.mirrors is None else self.mirrors
                self.mirrors = [name for name in names if same_value(row.get(name), row[MAPPING_KEY])]

    def inferred(self, name: str, written: Entity | None) -> Entity:
        """`written` is what the spec says of it."""
        fields = {column: _field(kinds) for column, kinds in self.types.items()}
        fields |= written.fields if written else {}
        key = written.key if written and "key" in written.model_fields_set else self._key(name, fields)
        if (mapping_key := fields.pop(MAPPING_KEY, None)) and KEY_FIELD in key:
            fields = {KEY_FIELD: mapping_key} | fields
        if key == ["rowid"]:
            fields = {"rowid": Field(type="id")} | fields
        if not (self.has_fixed_fields and self.types):
            fields[OTHER_FIELDS] = Field(type="json", optional=True)
        for part in set(key) & fields.keys():
            kind = "any" if fields[part].type == "json" else fields[part].type
            fields[part] = fields[part].model_copy(update={"optional": False, "type": kind})
        return (written or Entity()).model_copy(update={"fields": fields, "key": key})

    def _key(self, entity: str, fields: Mapping[str, Field]) -> list[str]:
        """A field such as `order_id` in `refunds` may be unique so far, and is no key for that."""
        stem = entity.lower().replace("_", "").removesuffix("ies")
        own = [name for name in fields if name.lower().endswith("id") and _names(name[:-2].lower().rstrip("_"), stem)]
        if self.mirrors is not None:
            return ([name for name in own if name in self.mirrors] or self.mirrors or [KEY_FIELD])[:1]
        for name in sorted(own, key=len):
            columns = [[freeze(row.get(name)) for row in rows] for rows in self.starts]
            if all(None not in values and len(set(values)) == len(values) for values in columns):
                return [name]
        return ["rowid"]


def _names(prefix: str, stem: str) -> bool:
    word = prefix.replace("_", "")
    return stem.endswith((word, f"{word}s", f"{word}es", word.removesuffix("y")))


def _field(kinds: set[type]) -> Field:
    kinds = kinds - {type(None)}
    return Field(type=_TYPE_OF.get(frozenset(kinds), "json" if kinds & {list, dict, bool} else "any"), optional=True)


def fitted_row(name: str, entity: Entity, number: int, data: Row) -> Row:
    """A row as the audit has it, and as it reads back from its table."""
    data, fields = dict(data), entity.fields
    if MAPPING_KEY in data and KEY_FIELD in fields:
        data[KEY_FIELD] = data[MAPPING_KEY]
    data.pop(MAPPING_KEY, None)
    if entity.keyless:
        data[entity.key[0]] = number
    if others := {column: value for column, value in data.items() if column not in fields and value is not None}:
        if OTHER_FIELDS not in fields:
            raise Fault(f"a row of {name} has the new field {show(min(others))}; declare it under `entities`")
        data[OTHER_FIELDS] = others
    if missing := [part for part in entity.key if data.get(part) is None]:
        raise Fault(f"a row of {name} has no {missing[0]}, which is its key")
    return {column: _fitted(kind, data.get(column)) for column, kind in fields.items()}


def _fitted(kind: Field, value: Any) -> Any:
    return to_shown(kind, value) if kind.type in ("money", "date", "datetime") else value


def row_changes(entities: Mapping[str, Entity], found: Mapping[str, Sequence[NumberedChange]]) -> list[RowChange]:
    """Paired by each entity's key, so that a changed key is a delete and an insert."""
    sides: dict[Hashable, tuple[str, Row, list[Row | None]]] = {}
    for name, changes in found.items():
        if (entity := entities.get(name)) is None:
            raise Fault(f"state() has the new entity {show(name)}; give it from the start, even if it is empty")
        for number, *rows in changes:
            for side, data in enumerate(rows):
                if data is not None:
                    row = fitted_row(name, entity, number, data)
                    key = {part: row[part] for part in entity.key}
                    pair = sides.setdefault((name, freeze(key)), (name, key, [None, None]))[2]
                    if pair[side] is not None:
                        raise shared_key(name, key)
                    pair[side] = row
    return [RowChange(name, key, *rows) for name, key, rows in sides.values() if not same_value(*rows)]


def shared_key(name: str, key: Row) -> Fault:
    return Fault(f"two rows of {name} have the key {show(key)}; give the entity another `key`, or `key: rowid`")


def write_template(path: Path, entities: Mapping[str, Entity], rows: Iterable[RowChange]) -> None:
    """Its columns take any value, as the backend's own do."""
    with closing(apsw.Connection(str(path))) as connection:
        begin_template(connection)
        for name, entity in entities.items():
            columns = [f"{quote(c)} {'integer' if f.type == 'id' else 'any'}" for c, f in entity.fields.items()]
            key = f"primary key ({column_list(entity.key)})"
            connection.execute(f"create table {quote(name)} ({', '.join(columns)}, {key}) strict")
        for change in rows:
            fields = entities[change.entity].fields
            values = [to_stored(fields[column], value) for column, value in (change.after or {}).items()]
            connection.execute(f"insert into {quote(change.entity)} values ({', '.join('?' * len(values))})", values)
        connection.execute("commit")
