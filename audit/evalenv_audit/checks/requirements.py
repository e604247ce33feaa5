"""One pattern of a goal: what it demands of the changes, and whether it holds once they are assigned."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from evalenv_audit.checks.assignment import Assignment, Candidate, Demand
from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import Undecidable
from evalenv_audit.history import RowHistory, Unit
from evalenv_audit.patterns.matchers import matches, mismatches
from evalenv_audit.report import Explanation, Finding, Status
from evalenv_audit.rules import Pattern
from evalenv_audit.wording import field_differences, paths_of, show_matcher, show_shortfall
from evalenv_common.fields import Row
from evalenv_common.text import listing, show


class Requirement(Protocol):
    """One condition of a goal, and the changes that it needs."""

    demands: Sequence[Demand]
    entities: Collection[str]
    """Those whose changes it may claim."""
    doubt: str | None
    """Why it cannot be decided. It then counts as holding, so that the doubt never turns into blame."""

    def holds(self, assignment: Assignment) -> bool: ...

    def explain(self, assignment: Assignment) -> Explanation: ...


def candidate_of(takes: Sequence[Unit], also: Iterable[Unit] = ()) -> Candidate:
    covers = [*takes, *also]
    for unit in tuple(covers):
        covers += unit.way
    return Candidate(takes, covers)


def taken_by(assignment: Assignment) -> set[Unit]:
    return {unit for candidates in assignment.values() for candidate in candidates for unit in candidate.takes}


def units_finding(context: AuditContext, units: Sequence[Unit], status: Status, note: str = "") -> Finding:
    """For changes of one kind to one row."""
    first = units[0]
    before = first.before | {unit.name: unit.before[unit.name] for unit in units if unit.name}
    changed = [unit.name for unit in units if unit.name]
    call = max(unit.call for unit in units)
    return context.change_finding(
        call, status, first.history.entity, first.history.key, (before, first.after), changed, note
    )


def explained(headline: str | None, findings: list[Finding]) -> Explanation:
    lines = listing([finding.detail for finding in findings], "\n")
    return Explanation("\n".join(filter(None, [headline, lines])), findings)


class ChangeRequirement:
    """An `insert`, `update` or `delete` goal."""

    def __init__(self, context: AuditContext, pattern: Pattern, goal: Pattern, gate: bool) -> None:
        self._context, self._pattern = context, pattern
        self.entities: Collection[str] = [pattern.entity]
        self.doubt: str | None = None
        self._misses: list[tuple[RowHistory, list[Unit], list[str]]] = []
        """The rows that `where` selects, and their fields that fall short."""
        try:
            candidates = self._candidates()
        except Undecidable as error:
            candidates, self.doubt = [], str(error)
        counts = [count for count in range(len(candidates) + 1) if matches(pattern.count, count)]
        self._demand = Demand(candidates, counts, gate, goal.weight)
        self.demands: Sequence[Demand] = [self._demand]

    def holds(self, assignment: Assignment) -> bool:
        if self.doubt:
            return True
        return len(assignment[self._demand]) in self._demand.counts and not self._unwanted(assignment)

    def explain(self, assignment: Assignment) -> Explanation:
        if self.doubt:
            return Explanation(self.doubt, [])
        context, pattern, accounted_for = self._context, self._pattern, assignment[self._demand]
        wanted = context.describe(pattern)
        found = [units_finding(context, candidate.takes, "met") for candidate in accounted_for]
        if self.holds(assignment):
            return explained(None if found else f"no {wanted}", found)
        if unwanted := self._unwanted(assignment):
            return explained(f"expected no {wanted}", [units_finding(context, c.takes, "differs") for c in unwanted])
        if pattern.count != {"is": 1}:
            headline = f"found {len(accounted_for)}, expected {show_matcher(pattern.count)}: {wanted}"
        else:
            headline = f"no {wanted}"
        if len(self._demand.candidates) > len(accounted_for):
            headline += " (other goals claim the changes that match)"
        if near := self._nearest_miss(assignment):
            return explained(headline, [*found, near])
        missing = Finding(
            call=None, status="missing", entity=pattern.entity, fields=pattern.named_fields, detail=headline
        )
        return Explanation(explained(headline, found).detail, [*found, missing])

    def _unwanted(self, assignment: Assignment) -> list[Candidate]:
        """With `count: 0` the goal is that there be none, or it could never fail."""
        if self._demand.counts != [0]:
            return []
        taken = taken_by(assignment)
        return [candidate for candidate in self._demand.candidates if not taken.issuperset(candidate.takes)]

    def _candidates(self) -> list[Candidate]:
        context, pattern, candidates = self._context, self._pattern, []
        fields, lookup = context.fields_of(pattern), context.lookup(context.end)
        for history in context.histories_of[pattern.entity]:
            if not (units := self._selected_units(history)):
                continue
            if wrong := mismatches(pattern.values, history.after or {}, fields, lookup):
                self._misses.append((history, units, wrong))
            elif pattern.insert:
                candidates.append(candidate_of(units, [unit for unit in history.units if unit.name in pattern.values]))
            elif pattern.delete and not self._selects(units[0].before, units[0]):
                # The agent made the row fit `where`. That write is not free, or any row would do.
                free = (unit for unit in units[0].way if unit.name not in pattern.where)
                candidates.append(Candidate(units, [*units, *free]))
            else:
                candidates.append(candidate_of(units))
        return candidates

    def _selected_units(self, history: RowHistory) -> list[Unit]:
        """The row's lasting changes of the pattern's kind, if `where` selects the row."""
        pattern = self._pattern
        if pattern.update:
            units = [
                history.updates[name] for name in pattern.named_fields or history.updates if name in history.updates
            ]
        else:
            units = [history.whole] if history.whole and history.whole.op == pattern.kind else []
        if not units or not pattern.where:
            return units
        first = min(units, key=lambda unit: unit.edits[0].call) if units[1:] else units[0]
        if self._selects(first.before, first) or (pattern.delete and self._selects(first.edits[0].before, first)):
            return units
        return []

    def _selects(self, row: Row, unit: Unit) -> bool:
        return self._context.fits(self._pattern, self._pattern.where, row, self._context.lookup(unit.edits[0].call - 1))

    def _nearest_miss(self, assignment: Assignment) -> Finding | None:
        context, pattern, taken = self._context, self._pattern, taken_by(assignment)
        if not (misses := [(wrong, history) for history, units, wrong in self._misses if taken.isdisjoint(units)]):
            return None
        wrong, history = min(misses, key=lambda miss: len(miss[0]))
        fields, row = context.fields_of(pattern), history.after or {}
        parts, paths = [], []
        for name in wrong:
            matcher = pattern.values[name]
            if list(matcher) == ["is"]:
                found = field_differences({name: matcher["is"]}, row, [name])
                parts.append(show_shortfall(found, fields))
                paths += paths_of(found)
            else:
                parts.append(
                    f"{name} is {show(row.get(name), fields[name])}, expected {show_matcher(matcher, fields[name])}"
                )
                paths.append(name)
        return context.shortfall_finding(history, wrong, paths, listing(parts, "; "))
