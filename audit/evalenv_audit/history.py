"""Folds an agent's calls into net changes, and keeps what it took back on the way."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, Operation, RowChange
from evalenv_common.fields import Entity, Row
from evalenv_common.values import same_value


class Edit(NamedTuple):
    """One call's effect on one row. The side of an insert or a delete that has no row is empty."""

    call: int
    before: Row
    after: Row


@dataclass(eq=False, slots=True)
class Unit:
    """The smallest change that needs accounting for: an inserted row, a deleted row, or one updated field."""

    history: "RowHistory"
    op: Operation
    name: str | None
    before: Row
    after: Row
    edits: list[Edit]
    undone_by: int | None = None
    way: list["Unit"] = field(default_factory=list)
    """Undone changes on the way here, which are free once a goal claims this one."""

    @property
    def call(self) -> int:
        """The call to name: the one that left a lasting value, or first made an undone one."""
        return self.edits[-1 if self.undone_by is None else 0].call

    @property
    def detours(self) -> list[Edit]:
        """An updated field's writes other than the one that `after` shows."""
        return self.edits[:-1] if self.undone_by is None else self.edits[1:]


class RowHistory:
    """All that the agent did to one row."""

    def __init__(self, entity: str, key: Row) -> None:
        self.entity = entity
        self.key = key
        self.calls: list[int] = []
        self.before: Row | None = None
        self.after: Row | None = None
        self.units: list[Unit] = []
        self.whole: Unit | None = None
        """The lasting insert or delete."""
        self.updates: dict[str, Unit] = {}
        """The lasting updates by field, also those to a row that the agent inserted."""
        self.steps: list[tuple[Operation, Edit]] = []
        """Every write. A deleted row that comes back is an insert, and also an update of what it was."""
        self.last_write: dict[str, int] = {}
        """The last call that updated each field."""
        self._insert: Edit | None = None
        self._delete: Edit | None = None
        self._restored: list[tuple[Edit, int]] = []
        self._trails: dict[str, list[Edit]] = {}
        self._latest: Row = {}

    @property
    def op(self) -> Operation | None:
        """The net change, if one is left."""
        return self.whole.op if self.whole else "update" if self.updates else None

    def _continues_with(self, change: RowChange, entity: Entity) -> bool:
        if change.before is not None:
            return self._delete is None
        # A generated number that comes round again belongs to another row, unless it brings the old one back.
        if self._delete is None or self._insert is not None or entity.keyless:
            return False
        return entity.generated_key is None or same_value(self._delete.before, change.after)

    def _add(self, call: int, change: RowChange, entity: Entity) -> None:
        edit = Edit(call, change.before or {}, change.after or {})
        self.calls.append(call)
        self.steps.append((change.op, edit))
        self._latest = edit.after or edit.before
        if change.after is None:
            self._delete = edit
        elif change.before is None and self._delete is None:
            self._insert = edit
        else:
            if self._delete is not None:
                self._restored.append((self._delete, call))
                edit, self._delete = Edit(call, self._delete.before, edit.after), None
                self.steps.append(("update", edit))
            for name in changed_fields(edit.before, edit.after, entity):
                self._trails.setdefault(name, []).append(edit)
                self.last_write[name] = call

    def _close(self, entity: Entity) -> None:
        # Built from the agent's own writes, so that what others did meanwhile is neither blamed nor credited.
        end = dict(self._latest)
        if self._insert and len(self.calls) > 1:
            end |= {name: value for name, value in self._insert.after.items() if name not in entity.ignore}
        ways, origins = {}, {}
        for name, trail in self._trails.items():
            origin, lasting, _ = ways[name] = _follow(name, trail)
            if lasting:
                origins[name], end[name] = origin[name], lasting[-1].after[name]
        start = end | origins
        self.before = None if self._insert else start
        self.after = None if self._delete else end

        restored = {}
        for edit, n in self._restored:
            restored[n] = Unit(self, "delete", None, edit.before, {}, [edit], n)
        self.units += restored.values()
        for name, way in ways.items():
            self._close_field(name, way, end, restored)

        if self._insert and self._delete:
            self.units.append(Unit(self, "insert", None, {}, self._insert.after, [self._insert], self._delete.call))
        elif self._insert:
            self.whole = Unit(self, "insert", None, {}, end, [self._insert])
        elif self._delete:
            self.whole = Unit(self, "delete", None, start, {}, [self._delete], way=list(self.units))
        if self.whole:
            self.units.insert(0, self.whole)

    def _close_field(self, name: str, way: "_Way", end: Row, restored: Mapping[int, Unit]) -> None:
        origin, lasting, trips = way
        if lasting and self._delete:
            trips = [*trips, (lasting, self._delete.call)]
        undone = []
        for edits, by in trips:
            undone.append(Unit(self, "update", name, edits[0].before, edits[0].after, edits, by))
        if lasting and not self._delete:
            passed = [restored[edit.call] for edit in self._trails[name] if edit.call in restored] if restored else []
            self.updates[name] = Unit(self, "update", name, origin, end, lasting, None, undone + passed)
            self.units.append(self.updates[name])
        self.units += undone


_Way = tuple[Row, list[Edit], list[tuple[list[Edit], int]]]
"""Of the agent's writes to one field: the row before, those that last, and each run that a call took back."""


def _follow(name: str, trail: list[Edit]) -> _Way:
    if len(trail) == 1:
        return trail[0].before, trail, []
    runs: list[list[Edit]] = [[]]
    round_trips = []
    for edit in trail:
        # Where someone else wrote in between, the agent starts from their value, and can only go back to that.
        if runs[-1] and not same_value(edit.before[name], runs[-1][-1].after[name]):
            runs.append([])
        if runs[-1] and same_value(edit.after[name], runs[-1][0].before[name]):
            round_trips.append((runs[-1], edit.call))
            runs[-1] = []
        else:
            runs[-1].append(edit)
    lasting = [edit for run in runs for edit in run]
    starts = (run[0].before for run in runs if run and not same_value(run[0].before[name], lasting[-1].after[name]))
    return next(starts, {}), lasting, round_trips


def changed_fields(before: Row, after: Row, entity: Entity) -> list[str]:
    changed = []
    for name, value in after.items():
        old = before.get(name)
        if (old != value if type(old) is str else not same_value(old, value)) and name not in entity.ignore:
            changed.append(name)
    return changed


def fold(calls: Iterable[CallRecord], entities: Mapping[str, Entity]) -> list[RowHistory]:
    """A history for each row that the calls touched, in the order of first touch."""
    histories: list[RowHistory] = []
    current: dict[Hashable, RowHistory] = {}
    for call in calls:
        for change in call.changes:
            entity = entities[change.entity]
            history = current.get(identity := row_identity(change.entity, change.key))
            if history is None or not history._continues_with(change, entity):
                history = current[identity] = RowHistory(change.entity, change.key)
                histories.append(history)
            history._add(call.n, change, entity)
    for history in histories:
        history._close(entities[history.entity])
    return histories


def row_identity(entity: str, key: Row) -> Hashable:
    return (entity, *key.values())
