"""Turns a backend's live objects into rows of JSON data, and finds the rows that changed since the last look."""

import dataclasses
import hashlib
import json
import math
from collections import deque
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from itertools import compress, count
from operator import is_not, ne
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

NumberedChange = tuple[int, dict[str, Any] | None, dict[str, Any] | None]
"""A row's number, which it keeps for life, and its data before and after."""

MAPPING_KEY = "\0"
"""Holds the key under which a mapping has the row. The compiler gives it a name, or finds it among the fields."""

_AS_THEY_ARE = frozenset((str, bool, type(None)))
_MAX_EXACT_INTEGER = 2**53


class BadState(Exception):
    """What `state()` gave is not rows."""


class Snapshot:
    """A value as JSON data, with a shallow copy of each container in it.

    To compare those with the live ones runs in C, mostly on pointers, so it is several times quicker than serialising.
    """

    __slots__ = ("containers", "copies", "data", "number", "objects", "source", "variables")

    def __init__(self, source: Any) -> None:
        self.source, self.number = source, 0
        self.containers: list[Any] = []
        self.copies: list[Any] = []
        self.objects: list[Any] = []
        self.variables: list[dict[str, Any]] = []
        self.data = self._plain(source)

    def _plain(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is int:
            return value if abs(value) <= _MAX_EXACT_INTEGER else str(value)
        if kind is float:
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        if isinstance(value, Mapping):
            self._watch(value, dict(value) if isinstance(value, dict) else None)
            return {_as_name(name): self._plain(part) for name, part in value.items()}
        if isinstance(value, list | deque):
            self._watch(value, value.copy())
            return [self._plain(part) for part in value]
        if isinstance(value, tuple):
            parts = [self._plain(part) for part in value]
            return dict(zip(kind._fields, parts, strict=True)) if hasattr(kind, "_fields") else parts
        if isinstance(value, set | frozenset):
            self._watch(value, set(value))
            return sorted(map(self._plain, value), key=json.dumps)
        if _is_record(value):
            return self._record(value)
        return self._other(value)

    def _record(self, value: Any) -> Any:
        if hasattr(value, "__dict__") and _compares_all_fields(value.__class__):
            self.objects.append(value)
            self.variables.append(dict(vars(value)))
        else:
            self._watch(value, None)
        if getattr(value, "__pydantic_root_model__", False):
            return self._plain(value.root)
        row = {name: self._plain(getattr(value, name, None)) for name in _field_names(value.__class__) or vars(value)}
        return row if (extra := getattr(value, "__pydantic_extra__", None)) is None else row | self._plain(extra)

    def _other(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._plain(value.value)
        if type(value).__name__ in ("NAType", "NaTType"):
            return None
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, str | UUID | PurePath | timedelta) or type(value).__name__.endswith("Url"):
            return str(value)
        if isinstance(value, int):
            return self._plain(int(value))
        if isinstance(value, float | Decimal | Fraction):
            return self._plain(float(value))
        if isinstance(value, bytes):
            return f"x'{value.hex()}'"
        self._watch(value, None)
        if _is_frame(value):
            return self._plain(value.to_dict("records"))
        if hasattr(value, "tolist"):
            return self._plain(value.tolist())
        raise TypeError(f"a {type(value).__name__} is not JSON data")

    def _watch(self, container: Any, copy: Any) -> None:
        """Without a copy, the value always counts as changed, and is read anew."""
        self.containers.append(True if copy is None else container)
        self.copies.append(copy)


def _is_record(value: Any) -> bool:
    """Whether it is an object with named fields."""
    return bool(_field_names(value.__class__)) or isinstance(value, SimpleNamespace)


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(getattr(kind, "model_fields", None) or getattr(kind, "__fields__", ()))


@cache
def _compares_all_fields(kind: Any) -> bool:
    """An `__eq__` of the author's may call an object equal to the different one that replaced it."""
    if dataclasses.is_dataclass(kind) and not all(field.compare for field in dataclasses.fields(kind)):
        return False
    code = getattr(kind.__eq__, "__code__", None)
    return code is None or code.co_filename == "<string>" or kind.__eq__.__module__.startswith("pydantic")


def _as_name(name: Any) -> str:
    plain = name if type(name) is str else Snapshot(name).data
    return plain if isinstance(plain, str) else json.dumps(plain)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


class _FrameRows:
    """A DataFrame's rows as dicts, which stay the same objects for as long as their cells do."""

    def __init__(self) -> None:
        self._frame: Any = None
        self._rows: list[Any] = []

    def read(self, frame: Any) -> list[dict[str, Any]]:
        if any(frame.index.names):
            frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
        if not frame.columns.is_unique:
            raise TypeError("two columns of its DataFrame have the same name")
        rows: list[Any] = [None] * len(frame)
        old, stale = self._frame, set(range(len(frame)))
        if old is not None and len(old) and frame.dtypes.equals(old.dtypes):
            rows, stale = list(self._rows), set()
            if not frame.index.equals(old.index):
                places = old.index.get_indexer(frame.index).tolist() if old.index.is_unique else [-1] * len(frame)
                old, rows = old.iloc[places], [rows[place] for place in places]
                stale = {i for i, place in enumerate(places) if place < 0}
            for column in frame.columns:
                stale.update(_differing_cells(frame[column].array, old[column].array))
        places = sorted(stale)
        cells = frame.iloc[places].astype(object).to_numpy(na_value=None).tolist() if places else []
        for place, values in zip(places, cells, strict=True):
            rows[place] = dict(zip(frame.columns.tolist(), values, strict=True))
        self._frame, self._rows = frame.copy(), rows
        return rows


def _differing_cells(new: Any, old: Any) -> Any:
    """Their positions. Objects go by identity, as a list that replaced an equal one must be watched in its place."""
    if "Arrow" not in type(new).__name__:
        # Of objects these are the pointers, so both arrays must be alive at once.
        cells, old_cells = new.__array__(), old.__array__()
        if cells.dtype == old_cells.dtype and cells.tobytes() == old_cells.tobytes():
            return ()
    if new.dtype.name == "object":
        return compress(count(), map(is_not, new.to_numpy(), old.to_numpy()))
    if hasattr(unequal := new != old, "to_numpy"):
        unequal = unequal.to_numpy(bool, na_value=True)
    places = unequal.nonzero()[0]
    return places[~(new[places].isna() & old[places].isna())].tolist()


class EntityWatcher:
    """Follows one entity's rows from look to look."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self._sources: list[Any] = []
        self._keys: list[Any] | None = None
        self._numbers = count(1)
        self._frame_rows = _FrameRows()

    @property
    def has_fixed_fields(self) -> bool:
        """Whether its rows are objects of a class that lists their fields."""
        return bool(self._sources) and all(
            _field_names(row.__class__) and getattr(row, "__pydantic_extra__", None) is None for row in self._sources
        )

    def changes(self, rows: Any) -> list[NumberedChange]:
        keys, sources = self._listed(rows)
        old, dirty = self.snapshots, self._dirty()
        suspects = dirty.union(compress(count(), map(is_not, sources, self._sources)))
        suspects.update(range(min(len(old), len(sources)), max(len(old), len(sources))))
        if keys != self._keys:
            suspects.update(compress(count(), map(ne, keys, self._keys)) if keys and self._keys else range(len(old)))
        if not suspects:
            self._keys = keys
            return []
        # A row is known by its key in a mapping, and by its identity in a list.
        old_marks, marks = self._keys or [*map(id, self._sources)], keys or [*map(id, sources)]
        gone = {i: old[i] for i in sorted(suspects) if i < len(old)}
        place_of = {old_marks[i]: i for i in gone}
        places = {i: place_of.pop(marks[i], None) for i in sorted(suspects) if i < len(sources)}
        earlier = {i: gone.pop(was) for i, was in places.items() if was is not None}
        new: list[Any] = old[: len(sources)] + [None] * (len(sources) - len(old))
        for i, was in places.items():
            if was is not None and was not in dirty and old[was].source is sources[i]:
                new[i] = earlier.pop(i)
            elif keys is None and was is None and i in gone and _is_copy(sources[i], gone[i]):
                new[i] = gone.pop(i)
                sources[i] = new[i].source
            else:
                new[i] = _row_snapshot(sources[i], None if keys is None else [keys[i]])
        unplaced = [i for i in places if i not in earlier and not new[i].number]
        if keys is None and gone:
            earlier |= _paired(unplaced, new, gone, by_position=len(new) == len(old))
        changes: list[NumberedChange] = [(row.number, row.data, None) for row in gone.values()]
        for i in sorted({*earlier, *unplaced}):
            new[i].number = earlier[i].number if i in earlier else next(self._numbers)
            if (before := earlier[i].data if i in earlier else None) != new[i].data:
                changes.append((new[i].number, before, new[i].data))
        self.snapshots, self._sources, self._keys = new, sources, keys
        return changes

    def _listed(self, rows: Any) -> tuple[list[Any] | None, list[Any]]:
        if isinstance(rows, Mapping):
            return list(rows), list(rows.values())
        if _is_frame(rows):
            return None, list(self._frame_rows.read(rows))
        if _is_record(rows):
            return None, [rows]
        if isinstance(rows, set | frozenset):
            return None, sorted(rows, key=repr)
        if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
            raise TypeError(f"expected a list, a mapping or a DataFrame of rows, found a {type(rows).__name__}")
        return None, list(rows)

    def _dirty(self) -> set[int]:
        """The positions of the rows that may have been changed in place."""
        try:
            return {
                i
                for i, row in enumerate(self.snapshots)
                if row.containers != row.copies or (row.objects and [*map(vars, row.objects)] != row.variables)
            }
        except (ValueError, TypeError):
            # An array, or pandas's NA, took a value's place, and has no plain answer to `==`.
            return set(range(len(self.snapshots)))


def _is_copy(source: Any, row: Snapshot) -> bool:
    """Spares reading the rows of a `state()` that builds new dicts each time."""
    try:
        return type(source) is dict and source == row.data
    except (ValueError, TypeError):
        return False


def _row_snapshot(source: Any, key: list[Any] | None) -> Snapshot:
    row = Snapshot(source)
    if not isinstance(row.data, dict):
        row.data = {"value": row.data}
    if key:
        row.data[MAPPING_KEY] = Snapshot(key[0]).data
    return row


def _paired(places: list[int], new: list[Snapshot], gone: dict[int, Snapshot], by_position: bool) -> dict[int, Any]:
    """For new objects in a list, the rows that they replace: equal ones, and then those in the same place."""
    alike: dict[str, list[int]] = {}
    for i in reversed(gone):
        alike.setdefault(json.dumps(gone[i].data), []).append(i)
    pairs = {i: gone.pop(same.pop()) for i in places if (same := alike.get(json.dumps(new[i].data)))}
    return pairs | {i: gone.pop(i) for i in places if by_position and i not in pairs and i in gone}


class StateWatcher:
    """Follows all that a backend's `state()` gives."""

    def __init__(self) -> None:
        self.entities: dict[str, EntityWatcher] = {}

    def rows(self) -> dict[str, list[dict[str, Any]]]:
        """As they were at the last look."""
        return {name: [row.data for row in entity.snapshots] for name, entity in self.entities.items()}

    def changes(self, state: Any) -> dict[str, list[NumberedChange]]:
        """By entity, since the last look. At the first, every row is new."""
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise BadState(f"state() must give a mapping of entity names to rows, and gave a {type(state).__name__}")
        found = {}
        for name in [*state, *(name for name in self.entities if name not in state)]:
            try:
                found[name] = self.entities.setdefault(name, EntityWatcher()).changes(state.get(name, ()))
            except (TypeError, RecursionError) as error:
                cause = "a row holds itself" if isinstance(error, RecursionError) else error
                raise BadState(f"state()[{name!r}]: {cause}") from None
        return {name: changes for name, changes in found.items() if changes}


def rows_hash(entities: Mapping[str, list[dict[str, Any]]], ignored: Mapping[str, list[str]]) -> str:
    whole = hashlib.sha256()
    for name, rows in entities.items():
        blanks = dict.fromkeys(ignored.get(name, ()))
        whole.update(json.dumps([name, [row | blanks for row in rows] if blanks else rows]).encode())
    return whole.hexdigest()[:32]
