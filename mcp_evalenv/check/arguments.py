"""The values inside a call's arguments or result: the nearest wrong ones, and the rows that they name."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from evalenv_audit.evidence import CallRecord
from evalenv_common.fields import UNTYPED, Entity, Field, Row
from evalenv_common.values import JSON_TYPES, is_number, parse_moment, same_value, shown_moment, to_decimal, to_stored
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.spec.values import show_way

IDENTIFIER = re.compile(r"\S*[\d@_]\S*")
TIME_OF_DAY = re.compile(r"([01]\d|2[0-3]):([0-5]\d)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_CHOICES = 8

Way = tuple[str | int, ...]

_ROWS_COMPARED = 60
_MOST_SIBLINGS = 3


def neighbours(field: Field, value: Any) -> Iterator[Any]:
    """Other choices of an enum, or one unit up and down. Free text has none."""
    if field.enum:
        yield from [choice for choice in field.enum if not same_value(choice, value)][:_MOST_CHOICES]
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, list) and value:
        yield from (value[:-1], [*value, value[-1]])
    else:
        yield from (found for direction in (-1, 1) if (found := stepped(field, value, direction)) is not None)


def mistyped(text: str) -> str | None:
    """An account number or an address with one character wrong. None for words, which are free text."""
    if not IDENTIFIER.fullmatch(text) or not (places := [found.start() for found in re.finditer("[0-9a-zA-Z]", text)]):
        return None
    at = next((place for place in reversed(places) if text[place].isdigit()), places[0])
    other = chr(ord(text[at]) + (-1 if text[at] in "9zZ" else 1))
    return f"{text[:at]}{other}{text[at + 1 :]}"


def stepped(field: Field, value: Any, direction: int) -> Any:
    """The next value in a direction, or None if its type has no order."""
    if is_number(value):
        if field.type in ("integer", "id") or (field.type not in ("money", "number") and isinstance(value, int)):
            return int(value) + direction
        exponent = -field.scale if field.type == "money" else min(-2, int(to_decimal(value).as_tuple().exponent))
        return float(to_decimal(value) + direction * Decimal(1).scaleb(exponent))
    if isinstance(value, str) and (time := TIME_OF_DAY.fullmatch(value)):
        hour, minute = divmod(int(time[1]) * 60 + int(time[2]) + direction, 60)
        return f"{hour % 24:02}:{minute:02}"
    try:
        if field.type == "datetime":
            return shown_moment(parse_moment(value) + timedelta(seconds=direction))
        if isinstance(value, str) and (field.type == "date" or _DATE.fullmatch(value)):
            return (parse_moment(value) + timedelta(days=direction)).date().isoformat()
    except (ValueError, OverflowError):
        pass
    return None


class Leaf(NamedTuple):
    """A part of a JSON value, with the path to it."""

    way: Way
    field: Field
    value: Any

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.way) if isinstance(part, str)), "")

    @property
    def path(self) -> str:
        return show_way(self.way)


def parts_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    """Every value, lists and objects too, the shallower ones first."""
    level = [Leaf((), Field.model_construct(type="object", fields=fields), args)]
    while level := [part for leaf in level for part in _inside(leaf)]:
        yield from level


def leaves_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    if not isinstance(args, dict | list):
        return iter([] if args is None else [Leaf((), UNTYPED, args)])
    return (leaf for leaf in parts_of(args, fields) if not isinstance(leaf.value, dict | list | None))


def _inside(leaf: Leaf) -> list[Leaf]:
    way, field, value = leaf
    if isinstance(value, dict):
        return [Leaf((*way, name), (field.fields or {}).get(name, UNTYPED), part) for name, part in value.items()]
    if isinstance(value, list):
        return [Leaf((*way, index), field.items or UNTYPED, item) for index, item in enumerate(value)]
    return []


def with_value(data: Any, way: Way, value: Any) -> Any:
    """A copy that has another value at the end of the way."""
    if not way:
        return value
    copy = data.copy()
    copy[way[0]] = with_value(data[way[0]], way[1:], value)
    return copy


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
