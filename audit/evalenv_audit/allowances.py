"""What the `allow` patterns tolerate."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from evalenv_audit.bipartite import Matching
from evalenv_audit.evidence import Undecidable
from evalenv_audit.history import Unit
from evalenv_audit.matchers import matches
from evalenv_audit.occurrences import matching_calls
from evalenv_audit.rules import Pattern
from evalenv_audit.scene import Scene


@dataclass(eq=False)
class Quota:
    """An `allow` with a `count`: it tolerates changes to at most this many rows."""

    most: int


class Allowances:
    def __init__(self, scene: Scene) -> None:
        self.free: set[Unit] = set()
        self.quotas: dict[Unit, list[Quota]] = defaultdict(list)
        self.doubt: str | None = None
        self.in_doubt: set[Unit] = set()
        """Changes that a pattern which could not be decided might have tolerated."""
        for pattern in scene.rules.allow:
            if pattern.kind == "call":
                self._allow_calls(scene, pattern)
            else:
                self._allow_changes(scene, pattern)

    def left_over(self, units: Iterable[Unit]) -> list[Unit]:
        """Those of the units that nothing tolerates, once the quotas are used as well as they can be."""
        needy = [unit for unit in units if unit not in self.free]
        if not self.quotas:
            return needy
        by_change: dict[Hashable, list[Unit]] = defaultdict(list)
        for unit in needy:
            if unit in self.quotas:
                by_change[unit.story, unit.op, unit.undone_by].append(unit)
        options = dict(option for change in by_change.values() for option in self._seats_needed(change))
        matching = Matching(options, lambda quota: quota.most)
        tolerated = {unit for group in options if matching.seat(group) for unit in group}
        return [unit for unit in needy if unit not in tolerated]

    def _seats_needed(self, change: list[Unit]) -> Iterator[tuple[tuple[Unit, ...], list[Quota]]]:
        """A row's updated fields count once against a quota that covers them all."""
        if common := [quota for quota in self.quotas[change[0]] if all(quota in self.quotas[u] for u in change)]:
            yield tuple(change), common
            return
        by_quotas = defaultdict(list)
        for unit in change:
            by_quotas[tuple(self.quotas[unit])].append(unit)
        for quotas, units in by_quotas.items():
            yield tuple(units), list(quotas)

    def _allow_calls(self, scene: Scene, pattern: Pattern) -> None:
        try:
            calls = [call.n for call in matching_calls(scene, pattern)]
            into, allowed = self.free, set(calls[: _most(pattern, len(calls))])
        except Undecidable as error:
            self.doubt = f"{pattern.id}: {error}"
            into, allowed = self.in_doubt, {call.n for call in scene.calls_of[pattern.call or ""]}
        for story in scene.stories:
            for unit in story.units:
                if all(edit.call in allowed for edit in unit.edits) and (unit.undone_by or not pattern.undone):
                    into.add(unit)

    def _allow_changes(self, scene: Scene, pattern: Pattern) -> None:
        covered = [
            unit
            for story in scene.stories_of[pattern.entity]
            for unit in story.units
            if unit.op == pattern.kind and _tolerates(scene, pattern, unit)
        ]
        for unit in covered:
            # An insert is judged by where its named fields end, so later writes to those are part of it.
            if unit is unit.story.whole:
                self.free.update(later for name in pattern.values if (later := unit.story.updates.get(name)))
        if pattern.count is None:
            self.free.update(covered)
        else:
            quota = Quota(_most(pattern, len(covered)))
            for unit in covered:
                self.quotas[unit].append(quota)


def _most(pattern: Pattern, found: int) -> int:
    if pattern.count is None:
        return found
    return next((count for count in range(found, 0, -1) if matches(pattern.count, count)), 0)


def _tolerates(scene: Scene, pattern: Pattern, unit: Unit) -> bool:
    if pattern.undone and unit.undone_by is None:
        return False
    if unit.name and pattern.named_fields and unit.name not in pattern.named_fields:
        return False
    first, *later = unit.edits
    after = scene.lookup(first.call, before_events=True) if unit.undone_by else scene.lookup(scene.end)
    if not scene.fits(pattern, pattern.values, unit.after, after):
        return False
    # "Edit drafts" must not cover a second edit made after the draft was sent.
    steady = {name: test for name, test in pattern.where.items() if name != unit.name and name not in pattern.values}
    return scene.fits(pattern, pattern.where, unit.before, scene.lookup(first.call - 1)) and all(
        scene.fits(pattern, steady, edit.before, scene.lookup(edit.call - 1)) for edit in later
    )
