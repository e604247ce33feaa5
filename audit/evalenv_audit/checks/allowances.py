"""What the `allow` patterns tolerate."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import Undecidable
from evalenv_audit.history import Edit, Unit
from evalenv_audit.patterns.bipartite import Matching
from evalenv_audit.patterns.matchers import matches
from evalenv_audit.patterns.occurrences import matching_calls
from evalenv_audit.rules import Pattern


@dataclass(eq=False)
class Quota:
    """An `allow` with a `count`: it tolerates changes to at most this many rows."""

    most: int


@dataclass(eq=False)
class CallQuota:
    """An `allow` of calls with a `count`: it tolerates the changes of at most this many."""

    most: int
    units: set[Unit]

    def left_over(self, units: list[Unit]) -> list[Unit]:
        used: set[int] = set()
        left = []
        for unit in sorted(units, key=lambda unit: unit.call):
            calls = {edit.call for edit in unit.edits} - used
            if unit in self.units and len(used) + len(calls) <= self.most:
                used |= calls
            else:
                left.append(unit)
        return left


class Allowances:
    """Decides which changes a case's `allow` patterns tolerate."""

    def __init__(self, context: AuditContext) -> None:
        self.free: set[Unit] = set()
        self.quotas: dict[Unit, list[Quota]] = defaultdict(list)
        self.call_quotas: list[CallQuota] = []
        self.doubt: str | None = None
        self.in_doubt: set[Unit] = set()
        """Changes that a pattern which could not be decided might have tolerated."""
        self._context = context
        self._allowed_calls: set[int] = set()
        if not (allow := context.rules.allow):
            return
        # Calls go first, as they may excuse a value that a field had on its way.
        for pattern in [p for p in allow if p.call] + [p for p in allow if context.histories_of.get(p.entity)]:
            try:
                (self._allow_calls if pattern.call else self._allow_changes)(pattern)
            except Undecidable as error:
                self.doubt = f"{pattern.id}: {error}"
                if pattern.call:
                    self.in_doubt.update(self._made_by({call.n for call in context.calls_of[pattern.call]}, pattern))
                else:
                    self.in_doubt.update(
                        unit for history in context.histories_of[pattern.entity] for unit in history.units
                    )

    def may_tolerate(self, unit: Unit) -> bool:
        """Whether a count decides it."""
        return unit in self.quotas or any(unit in quota.units for quota in self.call_quotas)

    def left_over(self, units: Iterable[Unit]) -> list[Unit]:
        """Those of the units that nothing tolerates, once the quotas are used as well as they can be."""
        needy = [unit for unit in units if unit not in self.free]
        if self.quotas:
            needy = self._past_quotas(needy)
        for quota in self.call_quotas:
            needy = quota.left_over(needy)
        return needy

    def _past_quotas(self, needy: list[Unit]) -> list[Unit]:
        by_change: dict[Hashable, list[Unit]] = defaultdict(list)
        for unit in needy:
            if unit in self.quotas:
                by_change[unit.history, unit.op, unit.undone_by].append(unit)
        options = dict(option for change in by_change.values() for option in self._matches_needed(change))
        matching = Matching(options, lambda quota: quota.most)
        tolerated = {unit for group in options if matching.add(group) for unit in group}
        return [unit for unit in needy if unit not in tolerated]

    def _matches_needed(self, change: list[Unit]) -> Iterator[tuple[tuple[Unit, ...], list[Quota]]]:
        """A row's updated fields count once against a quota that covers them all."""
        if common := [quota for quota in self.quotas[change[0]] if all(quota in self.quotas[u] for u in change)]:
            yield tuple(change), common
            return
        by_quotas = defaultdict(list)
        for unit in change:
            by_quotas[tuple(self.quotas[unit])].append(unit)
        for quotas, units in by_quotas.items():
            yield tuple(units), list(quotas)

    def _allow_calls(self, pattern: Pattern) -> None:
        calls = {call.n for call in matching_calls(self._context, pattern)}
        units = self._made_by(calls, pattern)
        if (most := _most(pattern, len(calls))) < len(calls):
            self.call_quotas.append(CallQuota(most, set(units)))
        else:
            self.free.update(units)
            self._allowed_calls |= calls

    def _made_by(self, calls: set[int], pattern: Pattern) -> list[Unit]:
        return [
            unit
            for history in self._context.histories
            for unit in history.units
            if all(edit.call in calls for edit in unit.edits) and (unit.undone_by or not pattern.undone)
        ]

    def _allow_changes(self, pattern: Pattern) -> None:
        covered = [
            unit
            for history in self._context.histories_of[pattern.entity]
            for unit in history.units
            if (unit.undone_by or not pattern.undone)
            and unit.op == pattern.kind
            and _tolerates(self._context, pattern, unit)
            and all(self._may_pass_through(pattern, unit, edit) for edit in unit.detours)
        ]
        if pattern.insert:
            self._allow_corrections(pattern, covered)
        if pattern.count is None:
            self.free.update(covered)
        else:
            quota = Quota(_most(pattern, len(covered)))
            for unit in covered:
                self.quotas[unit].append(quota)

    def _allow_corrections(self, pattern: Pattern, inserts: list[Unit]) -> None:
        """A new row's named field may be written again, as long as every value that it has is tolerated."""
        for insert in inserts:
            for name, update in insert.history.updates.items():
                edits = (*insert.edits, *update.edits)
                if name in pattern.values and all(_value_fits(self._context, pattern, name, edit) for edit in edits):
                    self.free.add(update)

    def _may_pass_through(self, pattern: Pattern, unit: Unit, edit: Edit) -> bool:
        """The way to an end value is free only if a goal claims it. Otherwise some `allow` must take each value."""
        context, name = self._context, unit.name or ""
        if edit.call in self._allowed_calls or _value_fits(context, pattern, name, edit):
            return True
        return any(
            other.update == pattern.entity
            and (name in other.named_fields or not other.named_fields)
            and _value_fits(context, other, name, edit)
            and context.fits(other, other.where, edit.before, context.lookup(edit.call - 1))
            for other in context.rules.allow
        )


def _value_fits(context: AuditContext, pattern: Pattern, name: str, edit: Edit) -> bool:
    tests = {name: pattern.values[name]} if name in pattern.values else {}
    return context.fits(pattern, tests, edit.after, context.lookup(edit.call, before_events=True))


def _most(pattern: Pattern, found: int) -> int:
    if pattern.count is None:
        return found
    return next((count for count in range(found, 0, -1) if matches(pattern.count, count)), 0)


def _tolerates(context: AuditContext, pattern: Pattern, unit: Unit) -> bool:
    if unit.name and pattern.named_fields and unit.name not in pattern.named_fields:
        return False
    first, *later = unit.edits
    as_made = (first.after, context.lookup(first.call, before_events=True))
    at_end = (unit.after, context.lookup(context.end))
    # Later writes to a new row are judged by themselves, so the insert needs to fit only at one end.
    views = [as_made] if unit.undone_by else [as_made, at_end] if pattern.insert else [at_end]
    if not any(context.fits(pattern, pattern.values, *view) for view in views):
        return False
    # "Edit drafts" must not cover a second edit made after the draft was sent.
    steady = {name: test for name, test in pattern.where.items() if name != unit.name and name not in pattern.values}
    return context.fits(pattern, pattern.where, first.before, context.lookup(first.call - 1)) and all(
        context.fits(pattern, steady, edit.before, context.lookup(edit.call - 1)) for edit in later
    )
