"""The `like_reference` goal: each net change of the reference has its equal."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import islice

from evalenv_audit.checks.assignment import Assignment, Candidate, Demand
from evalenv_audit.checks.requirements import candidate_of, explained, taken_by
from evalenv_audit.context import AuditContext, FoldedReference
from evalenv_audit.evidence import Undecidable
from evalenv_audit.generated import GeneratedValues
from evalenv_audit.history import RowHistory, Unit, row_identity
from evalenv_audit.report import Explanation, Finding
from evalenv_audit.rules import Pattern
from evalenv_audit.wording import field_differences, paths_of, show_change, show_shortfall
from evalenv_common.fields import Entity
from evalenv_common.text import plural
from evalenv_common.values import freeze

_DEEPEST_CHAIN = 100
_FURTHEST_KIN = 8

_MOST_COMPARED = 50


# Net changes by their content, so that the number that a new row got plays no part.


class Labels(dict[Hashable, int]):
    """A number for each description. Both sides of a comparison share one, which keeps descriptions flat."""

    def __missing__(self, description: Hashable) -> int:
        return self.setdefault(description, len(self))


class Contents:
    """Reads rows in the form in which they are compared with the reference's."""

    def __init__(
        self,
        histories: Sequence[RowHistory],
        entities: Mapping[str, Entity],
        pattern: Pattern,
        generated: GeneratedValues,
        labels: Labels,
    ) -> None:
        self._labels = labels
        self._cycles_met = 0
        self._entities = entities
        self._ignored, self._ignore_case = set(pattern.ignore), pattern.ignore_case
        self._generated = generated
        self._is_exact = not (generated or pattern.ignore_case)
        self._new_rows = {
            row_identity(history.entity, history.key): history
            for history in histories
            if history.whole and history.op == "insert" and entities[history.entity].generated_key
        }
        self._known: dict[RowHistory, Hashable] = {}
        self.of: dict[Unit, Hashable] = {}
        for history in histories:
            row = (history.entity, freeze(history.key))
            if history.whole:
                self.of[history.whole] = self._new_row(history, ()) if history.op == "insert" else ("delete", row)
                continue
            for name, unit in history.updates.items():
                if not self.ignores(history.entity, name):
                    self.of[unit] = (row, name, self.value(history, name))

    def beside(self, other: "Contents") -> "Contents":
        """A copy that shares the other's labels, which began as a copy of its own."""
        contents = copy(self)
        contents._labels, contents._known = other._labels, dict(self._known)
        return contents

    def ignores(self, entity: str, name: str) -> bool:
        return name in self._entities[entity].ignore or (bool(self._ignored) and f"{entity}.{name}" in self._ignored)

    def compared_fields(self, history: RowHistory) -> list[str]:
        generated = self._entities[history.entity].generated_key
        return [name for name in history.after or () if name != generated and not self.ignores(history.entity, name)]

    def value(self, history: RowHistory, name: str, chain: tuple[RowHistory, ...] = ()) -> Hashable:
        if self._new_rows and (target := self._target(history, name)):
            return self._new_row(target, chain)
        return self._comparable(history.entity, name, (history.after or history.key).get(name))

    def _comparable(self, entity: str, name: str, value: object) -> Hashable:
        if self._is_exact:
            return value if type(value) is str else freeze(value)
        fields = self._ignore_case
        caseless = fields if isinstance(fields, bool) else f"{entity}.{name}" in fields
        return self._generated.comparable(entity, name, value, ignore_case=caseless)

    def undone(self, unit: Unit) -> Hashable:
        """The content of a change that was taken back."""
        history, key = unit.history, None if unit.op == "insert" else freeze(unit.history.key)
        generated = self._entities[history.entity].generated_key
        names = [unit.name] if unit.name else [name for name in unit.after if name != generated]
        values = tuple(
            self._comparable(history.entity, name, edit.after.get(name))
            for edit in unit.edits
            for name in names
            if not self.ignores(history.entity, name)
        )
        return history.entity, key, unit.op, unit.name, values

    def kinship(self, units: Iterable[Unit]) -> dict[Unit | str, int]:
        """A label for each change that is linked to a new row, which says how it is linked, also through others.

        This tells twins apart: two equal orders with a line each, or both lines on one. A generated id gets a
        label too, and links the changes that hold it.
        """
        if not (self._new_rows or self._generated):
            return {}
        links: dict[Unit | str, list[tuple[Hashable, Unit | str]]] = defaultdict(list)
        for unit in units:
            for name in [unit.name] if unit.name else self.compared_fields(unit.history):
                if (parent := self._target(unit.history, name)) and parent.whole:
                    links[unit].append((("to", name), parent.whole))
                    links[parent.whole].append((("from", name), unit))
                for place, token in self._generated.ids_in(
                    unit.history.entity, name, (unit.history.after or {}).get(name)
                ):
                    links[unit].append(((name, place), token))
                    links[token].append(((name, place), unit))
        labels = {unit: self._labels["id" if isinstance(unit, str) else self.of[unit]] for unit in links}
        for _ in range(_FURTHEST_KIN if links else 0):
            labels = {
                unit: self._labels[labels[unit], frozenset(Counter((how, labels[to]) for how, to in kin).items())]
                for unit, kin in links.items()
            }
        return labels

    def _target(self, history: RowHistory, name: str) -> RowHistory | None:
        field = self._entities[history.entity].fields.get(name)
        if field is None or field.references is None or history.after is None:
            return None
        return self._new_rows.get((field.references, history.after.get(name)))

    def _new_row(self, history: RowHistory, chain: tuple[RowHistory, ...]) -> Hashable:
        if history in chain or len(chain) > _DEEPEST_CHAIN:
            self._cycles_met += 1
            return ("cycle", len(chain) - chain.index(history) if history in chain else 0)
        if history in self._known:
            return self._known[history]
        cycles_before = self._cycles_met
        longer = (*chain, history)
        values = frozenset([(name, self.value(history, name, longer)) for name in self.compared_fields(history)])
        content = ("insert", self._labels[history.entity, values])
        # Within a cycle, the description depends on where the walk began.
        if self._cycles_met == cycles_before:
            self._known[history] = content
        return content


class _Expected:
    """What a `like_reference` pattern asks of every attempt."""

    def __init__(self, reference: FoldedReference, entities: Mapping[str, Entity], pattern: Pattern) -> None:
        histories, self.labels = reference.histories, Labels()
        self.contents = contents = Contents(histories, entities, pattern, reference.generated, self.labels)
        self.kinship = Counter(contents.kinship(contents.of).values())
        self.wanted: dict[Hashable, list[Unit]] = {}
        for unit, content in contents.of.items():
            self.wanted.setdefault(content, []).append(unit)
        self.updated = {row_identity(history.entity, history.key) for history in histories if history.op == "update"}
        self.undone = Counter(contents.undone(unit) for row in histories for unit in row.units if unit.undone_by)


class ReferenceRequirement:
    """Requires that an attempt made the same net changes as the reference."""

    def __init__(self, context: AuditContext, pattern: Pattern, goal: Pattern, gate: bool) -> None:
        self._context = context
        self.doubt: str | None = None
        entities = context.rules.entities
        self.entities: Collection[str] = entities
        try:
            reference = context.reference()
        except Undecidable as error:
            reference, self.doubt = FoldedReference((), entities), str(error)
        if id(pattern) not in reference.expected:
            reference.expected[id(pattern)] = _Expected(reference, entities, pattern)
        self._calls, expected = reference.calls, reference.expected[id(pattern)]
        self._expected: _Expected = expected
        generated = GeneratedValues(self._calls, context.record) if reference.generated else reference.generated
        self._actual = actual = Contents(context.histories, entities, pattern, generated, Labels(expected.labels))

        changes = list(actual.of.items())
        if expected.kinship:
            # Of more twins than are wanted, those that are linked as the reference's come first.
            kinship = actual.kinship(actual.of)
            changes.sort(key=lambda change: kinship.get(change[0]) not in expected.kinship)
        offered: dict[Hashable, list[Candidate]] = defaultdict(list)
        for unit, content in changes:
            offered[content].append(candidate_of([unit], unit.history.units if unit.op == "insert" else ()))
        self._wanted: dict[Demand, list[Unit]] = {}
        for content, units in expected.wanted.items():
            candidates = offered[content]
            counts = [len(units)] if len(candidates) >= len(units) else []
            self._wanted[Demand(candidates, counts, gate, goal.weight / len(expected.wanted))] = units
        free = [
            Demand(c, range(len(c) + 1), gate=False, weight=0) for c in (self._ignored_updates(), self._undone()) if c
        ]
        self.demands: Sequence[Demand] = [*self._wanted, *free]

    def holds(self, assignment: Assignment) -> bool:
        if self.doubt:
            return True
        accounted_for = []
        for demand in self._wanted:
            if len(assignment[demand]) not in demand.counts:
                return False
            accounted_for += [candidate.takes[0] for candidate in assignment[demand]]
        kinship = self._actual.kinship(accounted_for)
        return Counter(kinship.values()) == self._expected.kinship if kinship else not self._expected.kinship

    def explain(self, assignment: Assignment) -> Explanation:
        if self.doubt:
            return Explanation(self.doubt, [])
        rows = {unit.history for unit in self._expected.contents.of}
        if self.holds(assignment):
            return Explanation(f"as the reference, which changes {plural(len(rows), 'row')}", [])
        lacking: dict[RowHistory, list[Unit]] = defaultdict(list)
        for demand, units in self._wanted.items():
            for unit in units[len(assignment[demand]) :]:
                lacking[unit.history].append(unit)
        if not lacking:
            return Explanation("the new rows are as the reference's, but are linked to each other differently", [])
        taken = taken_by(assignment)
        spare = {
            row_identity(history.entity, history.key): history
            for history in self._context.histories
            if history.op and history.whole not in taken
        }
        parts = [(history, part) for history, units in lacking.items() for part in _by_call(history, units, spare)]
        return explained(None, [self._shortfall(history, part, spare) for history, part in parts])

    @cached_property
    def _reference(self) -> Contents:
        """Reading may add labels, and other audits share the reference's."""
        return self._expected.contents.beside(self._actual)

    def _ignored_updates(self) -> list[Candidate]:
        """Ignored fields may change freely, but only in rows that the reference updates."""
        return [
            candidate_of([unit])
            for history in self._context.histories
            if not history.whole
            for unit in history.updates.values()
            if unit not in self._actual.of and row_identity(history.entity, history.key) in self._expected.updated
        ]

    def _undone(self) -> list[Candidate]:
        """What the reference itself does and takes back, the agent may too."""
        left, candidates = dict(self._expected.undone), []
        for history in self._context.histories if left else ():
            for unit in history.units:
                if unit.undone_by and left.get(content := self._actual.undone(unit)):
                    left[content] -= 1
                    candidates.append(candidate_of([unit]))
        return candidates

    def _shortfall(self, expected: RowHistory, units: list[Unit], spare: dict[Hashable, RowHistory]) -> Finding:
        entity = self._context.rules.entities[expected.entity]
        names = [unit.name for unit in units if unit.name] or self._reference.compared_fields(expected)
        actual = self._counterpart(expected, names, spare)
        if actual and (wrong := self._differing(expected, actual, names)):
            found = field_differences(expected.after or {}, actual.after or {}, wrong)
            shortfall = show_shortfall(found, entity.fields) or f"{', '.join(wrong)} refers to a row that differs"
            return self._context.shortfall_finding(actual, wrong, paths_of(found), shortfall)
        change = show_change(expected.entity, entity, expected.key, expected.before or {}, expected.after or {}, names)
        n = max(unit.call for unit in units)
        maker = "user's" if self._calls[n - 1].by_user else f"call {sum(not c.by_user for c in self._calls[:n])}"
        detail = f"never made: {change} (the reference's {maker} {self._calls[n - 1].tool})"
        key = None if expected.op == "insert" and entity.generated_key else expected.key
        return Finding(call=None, status="missing", entity=expected.entity, key=key, fields=names, detail=detail)

    def _differing(self, expected: RowHistory, actual: RowHistory, names: list[str]) -> list[str]:
        return [name for name in names if self._reference.value(expected, name) != self._actual.value(actual, name)]

    def _counterpart(
        self, expected: RowHistory, names: list[str], spare: dict[Hashable, RowHistory]
    ) -> RowHistory | None:
        """The agent's change that comes closest to one of the reference's. Each is used once."""
        if expected.op != "insert":
            actual = spare.get(row_identity(expected.entity, expected.key))
            touched = actual and actual.op == "update" and any(name in actual.updates for name in names)
            return actual if touched else None
        inserts = (
            row for row, history in spare.items() if history.entity == expected.entity and history.op == "insert"
        )
        candidates = list(islice(inserts, _MOST_COMPARED))
        if not candidates:
            return None
        return spare.pop(min(candidates, key=lambda row: len(self._differing(expected, spare[row], names))))


def _by_call(expected: RowHistory, units: list[Unit], spare: Mapping[Hashable, RowHistory]) -> list[list[Unit]]:
    """Updated fields by the agent's call that got them wrong, or else by the reference's call that it left out."""
    actual = spare.get(row_identity(expected.entity, expected.key))
    made = actual.updates if actual else {}
    groups: dict[tuple[bool, int], list[Unit]] = defaultdict(list)
    for unit in units:
        groups[unit.name not in made, made.get(unit.name or "", unit).call].append(unit)
    return [groups[key] for key in sorted(groups)]
