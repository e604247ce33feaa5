"""Tells which arguments name a row, and finds other rows that they could have named."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalenv_audit.evidence import CallRecord
from evalenv_common.fields import Entity, Row
from evalenv_common.values import JSON_TYPES, same_value, to_stored
from mcp_evalenv.check.leaves import Leaf, neighbours
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.runtime.evidence import LogEvidence

_ROWS_COMPARED = 60
_MOST_SIBLINGS = 3


class KeyColumn(NamedTuple):
    """A key field of an entity."""

    entity: str
    name: str


class RowFinder:
    """Finds rows in the reference's states that an argument names, or could have named."""

    def __init__(self, entities: Mapping[str, Entity], evidence: LogEvidence) -> None:
        self._entities, self._evidence = entities, evidence
        self._samples: dict[tuple[str, int], list[Row]] = {}
        self._found: dict[tuple[KeyColumn, Any, int], Row | None] = {}

    def named_by(self, leaf: Leaf, call: CallRecord) -> KeyColumn | None:
        """The column in which the value picked a row, when the call was made."""
        if isinstance(leaf.value, bool | float) or leaf.field.enum or leaf.field.type in ("money", "date", "datetime"):
            return None
        written = {
            KeyColumn(change.entity, name)
            for change in call.changes
            for name, value in (change.after or {}).items()
            if same_value(value, leaf.value) and not same_value(value, (change.before or {}).get(name))
        }
        referred = [self._key_of(self._entities[column.entity].fields[column.name].references) for column in written]
        likely = [*self.suggested_by(leaf.name, leaf.field.references), *filter(None, referred)]
        # A number is some row's id by mere chance, and so is a text that the call only stores.
        if isinstance(leaf.value, str):
            likely += filter(None, map(self._key_of, self._entities))
            likely += [KeyColumn(name, leaf.name) for name, e in self._entities.items() if leaf.name in e.fields]
            if not any(neighbours(leaf.field, leaf.value)):
                likely += [KeyColumn(name, part) for name, e in self._entities.items() for part in e.key if e.key[1:]]
        return next((c for c in likely if c not in written and self.row(c, leaf.value, call.n - 1) is not None), None)

    def suggested_by(self, name: str, references: str | None = None) -> Iterator[KeyColumn]:
        """The keys that an argument of this name probably means, the likeliest first."""
        fields = [entity.fields[name] for entity in self._entities.values() if name in entity.fields]
        stem = name.lower().removesuffix("s").removesuffix("id").removesuffix("number").strip("_").rpartition("_")[2]
        alike = [entity for entity in self._entities if stem and entity.lower().startswith(stem.removesuffix("y"))]
        own = [entity for entity, spec in self._entities.items() if spec.key == [name]]
        for entity in dict.fromkeys([references, *(field.references for field in fields), *own, *alike]):
            if column := self._key_of(entity):
                yield column

    def row(self, column: KeyColumn, value: Any, at: int) -> Row | None:
        field = self._entities[column.entity].fields[column.name]
        if field.type in JSON_TYPES or isinstance(value, str) != (field.type in ("text", "any")):
            return None
        if (key := (column, value, self._evidence.log.version_at(at))) not in self._found:
            sql = f"select * from {quote(column.entity)} where {quote(column.name)} = :value limit 1"
            self._found[key] = next(iter(self._evidence.query(sql, {"value": to_stored(field, value)}, at)), None)
        return self._found[key]

    def values(self, column: KeyColumn, at: int = 0) -> list[Any]:
        values = (row.get(column.name) for row in self.sample(column.entity, at))
        return list(dict.fromkeys(value for value in values if isinstance(value, str | int | float)))

    def others(self, column: KeyColumn, value: Any, call: CallRecord) -> list[Any]:
        """Other rows' values, the most alike first: tools accept those most readily, and loose goals too."""
        at = call.n - 1
        changed = (change.before for change in call.changes if change.entity == column.entity and change.before)
        own = next((row for row in changed if row.get(column.name) == value), None) or self.row(column, value, at) or {}
        if siblings := self._siblings(column, own, at):
            return siblings
        rows = sorted(self.sample(column.entity, at), key=lambda row: -sum(row.get(k) == v for k, v in own.items()))
        return list(dict.fromkeys(found for row in rows if (found := row.get(column.name)) not in (None, value)))

    def _siblings(self, column: KeyColumn, row: Row, at: int) -> list[Any]:
        """For one part of a key, its values in the rows that share the other parts: the same user's other cards."""
        entity = self._entities[column.entity]
        if not row or column.name not in entity.key or len(entity.key) == 1:
            return []
        tests = (f"{quote(part)} {'<>' if part == column.name else '='} :p{n}" for n, part in enumerate(entity.key))
        sql = f"select * from {quote(column.entity)} where {' and '.join(tests)} limit {_MOST_SIBLINGS}"
        values = {f"p{n}": to_stored(entity.fields[part], row[part]) for n, part in enumerate(entity.key)}
        return [found[column.name] for found in self._evidence.query(sql, values, at)]

    def sample(self, entity: str, at: int) -> list[Row]:
        """The table's first rows and its last, where a case's own and the agent's are."""
        if (key := (entity, self._evidence.log.version_at(at))) not in self._samples:
            select, half = f"select * from {quote(entity)}", _ROWS_COMPARED // 2
            rows = self._evidence.query(f"{select} limit {half}", {}, at)
            if len(rows) == half:
                rest = f"{select} limit {half} offset max({half}, (select count(*) from {quote(entity)}) - {half})"
                rows += self._evidence.query(rest, {}, at)
            self._samples[key] = rows
        return self._samples[key]

    def _key_of(self, entity: str | None) -> KeyColumn | None:
        key = self._entities[entity].key if entity else []
        return KeyColumn(entity, key[0]) if entity and len(key) == 1 and key != ["rowid"] else None
