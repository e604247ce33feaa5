"""Finds the rows that a recording's results show, and that the seed lacks or has otherwise."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import count
from typing import Any

from evalenv_common.fields import Field, Row
from evalenv_common.json import dump_json
from evalenv_common.text import listing, show
from evalenv_common.values import same_value, shown_moment
from mcp_evalenv.check.arguments import leaves_of
from mcp_evalenv.compiler.compiled import Compiled, select_rows
from mcp_evalenv.engine.database import InitialState
from mcp_evalenv.runtime.chats import RecordedCall
from mcp_evalenv.runtime.replaying import decoded, is_error
from mcp_evalenv.spec.values import BadValue, read_value

_STAND_INS: dict[str, Any] = {"integer": 0, "number": 0, "money": 0, "boolean": False, "list": [], "object": {}}


class ShownRows:
    """Gathers a case's `rows`. A value counts as it was first shown, as later ones may be the agent's own doing."""

    def __init__(self, compiled: Compiled, clock: datetime) -> None:
        self._manifest, self._seed = compiled.manifest, InitialState(compiled.catalog, clock)
        self._entities = self._manifest.entities
        self._rows: dict[tuple[str, str], Row] = {}
        self._made: set[str] = set()
        self._has_written = False
        self.warnings: list[str] = []

    def add(self, entity: str, row: Row) -> None:
        """As much of it as the entity can hold."""
        row = _typed(self._entities[entity].fields, row) if entity in self._entities else {}
        if row and row.keys() >= set(self._entities[entity].key):
            place = entity, dump_json(self._key(entity, row))
            self._rows[place] = row | self._rows.get(place, {})

    def read(self, calls: Sequence[RecordedCall]) -> None:
        for call in calls:
            tool, result = self._manifest.tools.get(call.call or ""), decoded(call.answer)
            args = call.args if isinstance(call.args, dict) else {}
            if tool is None or call.is_error or is_error(result):
                continue
            if tool.read_only:
                self._read(args | result if isinstance(result, dict) else result, call.call or "", args)
            else:
                self._has_written = True
                self._made |= _leaves(result) - _leaves(args)

    def rows(self) -> dict[str, list[Row]]:
        """Whole where they are new, with the rows that they refer to. Otherwise the key and what differs."""
        found: dict[str, list[Row]] = {}
        done: set[tuple[str, str]] = set()
        while place := next((place for place in self._rows if place not in done), None):
            done.add(place)
            entity, row = place[0], self._rows[place]
            key = self._key(entity, row)
            if seeded := select_rows(self._seed, entity, key):
                if differing := {name: v for name, v in row.items() if not same_value(v, seeded[0][name])}:
                    found.setdefault(entity, []).append(key | differing)
            else:
                found.setdefault(entity, []).append(row := self._completed(entity, row))
            for name, value in row.items():
                if (target := self._entities[entity].fields[name].references) and value is not None:
                    self.add(target, {self._entities[target].key[0]: value})
        return found

    def _key(self, entity: str, row: Row) -> Row:
        return {name: row[name] for name in self._entities[entity].key}

    def _read(self, value: Any, label: str, context: Row) -> None:
        """`label` is the tool or the key that holds the value, and `context` has the keys of what it is a part of."""
        if isinstance(value, list):
            for item in value:
                self._read(item, label, context)
        elif isinstance(value, dict):
            if found := self._best_row(value, label, context):
                entity, row = found
                key = self._key(entity, row)
                is_new = not select_rows(self._seed, entity, key)
                if not self._has_written or (is_new and self._made.isdisjoint(_leaves(key))):
                    self.add(entity, row)
                context = context | {f"{_singular(entity)}_{name}": part for name, part in key.items()}
            for name, part in value.items():
                self._read(part, name, context)

    def _best_row(self, shown: Row, label: str, context: Row) -> tuple[str, Row] | None:
        """Of the entities whose key it has, the one that it is named for and shares the most fields with."""
        ranked = []
        for name, entity in self._entities.items():
            prefix = f"{_singular(name)}_"
            given = {column.removeprefix(prefix): value for column, value in shown.items()} | shown
            if others := given.keys() & entity.fields.keys() - set(entity.key):
                links = {column: v for column, v in context.items() if entity.fields.get(column, Field()).references}
                row = _typed(entity.fields, self._looked_up(entity.fields, shown) | links | given)
                if all(row.get(part) is not None for part in entity.key):
                    is_named = _singular(name) in label.lower() or prefix + entity.key[0] in shown
                    if is_named or 2 * len(others) > len(shown) - len(entity.key):
                        ranked.append(((is_named, len(others)), name, row))
        best = [(name, row) for rank, name, row in ranked if rank == max(entry[0] for entry in ranked)]
        return best[0] if len(best) == 1 else None

    def _looked_up(self, fields: Mapping[str, Field], shown: Row) -> Row:
        """References that a result gives by another unique field, as an order gives its customer by an email."""
        found = {}
        for name, field in fields.items():
            target = self._entities.get(field.references or "")
            if target and field.references and name not in shown and field.required:
                unique = _typed({n: f for n, f in target.fields.items() if f.unique and n not in fields}, shown)
                if unique:
                    known = (row for (entity, _), row in self._rows.items() if entity == field.references)
                    rows = [row for row in known if unique.items() <= row.items()]
                    rows += select_rows(self._seed, field.references, unique)
                    if not rows:
                        rows = [unique | {target.key[0]: self._free_key(field.references)}]
                        self.add(field.references, rows[0])
                    found[name] = rows[0][target.key[0]]
        return found

    def _free_key(self, entity: str) -> Any:
        (name,) = self._entities[entity].key
        is_text = self._entities[entity].fields[name].type == "text"
        keys = ({name: f"unknown-{n}" if is_text else n} for n in count(1 if is_text else 1_000_000_000))
        free = (k for k in keys if (entity, dump_json(k)) not in self._rows and not select_rows(self._seed, entity, k))
        return next(free)[name]

    def _completed(self, entity: str, row: Row) -> Row:
        fields, label = self._entities[entity].fields, "/".join(map(show, self._key(entity, row).values()))
        missing = [name for name, field in fields.items() if field.required and row.get(name) is None]
        if missing:
            self.warnings.append(f"no result shows {listing(missing)} of {entity} {label}: correct the stand-ins")
        row = row | {name: self._stand_in(fields[name], label) for name in missing}
        return {name: row[name] for name in fields if name in row}

    def _stand_in(self, field: Field, label: str) -> Any:
        if field.references:
            known = [row for (entity, _), row in self._rows.items() if entity == field.references]
            key = self._entities[field.references].key[0]
            return known[0][key] if known else self._free_key(field.references)
        if field.enum or (field.min is not None and field.type not in ("text", "list")):
            return field.enum[0] if field.enum else field.min
        if field.type in ("date", "datetime"):
            return shown_moment(self._seed.clock)[: 10 if field.type == "date" else None]
        return _STAND_INS.get(field.type, f"unknown {label}".replace('"', "") if field.unique else "unknown")


def _typed(fields: Mapping[str, Field], given: Row) -> Row:
    """Without the values that do not fit their fields."""
    row = {}
    for name in fields.keys() & given.keys():
        with suppress(BadValue):
            is_null = given[name] is None and fields[name].optional
            row[name] = None if is_null else read_value(fields[name], given[name], lenient=True)
    return {name: row[name] for name in fields if name in row}


def _singular(entity: str) -> str:
    name = entity.lower()
    return name[:-3] + "y" if name.endswith("ies") else name[:-2] if name.endswith("sses") else name.removesuffix("s")


def _leaves(value: Any) -> set[str]:
    return {str(leaf.value) for leaf in leaves_of(value, {})}
