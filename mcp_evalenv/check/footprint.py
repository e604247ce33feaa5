"""What an attempt left changed beyond what its case allows anyway, and how two such footprints differ."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.context import Scene
from evalenv_audit.history import RowStory
from evalenv_common.values import freeze
from mcp_evalenv.runtime.evidence import LogEvidence


class Mark(NamedTuple):
    """An inserted row, a deleted row or an updated field. A new row has no key: its number is chance."""

    entity: str
    op: str
    key: frozenset[tuple[str, Hashable]]
    values: frozenset[tuple[str, Hashable]]


Footprint = Counter[Mark]


def footprint(evidence: LogEvidence, *, with_allowed: bool = False) -> Footprint:
    scene = Scene(evidence.rules, evidence)
    allowances = Allowances(scene)
    entities = scene.rules.entities
    ignored = {name for goal in scene.rules.goal for part in goal.walk() for name in part.ignore}
    new_rows = {
        (s.entity, *s.key.values()) for s in scene.stories if s.op == "insert" and entities[s.entity].generated_key
    }

    def values(story: RowStory, names: list[str]) -> frozenset[tuple[str, Hashable]]:
        entity, row = entities[story.entity], story.after or story.key
        counted = (name for name in names if name not in entity.ignore and f"{story.entity}.{name}" not in ignored)
        return frozenset(
            (name, "new" if (entity.fields[name].references, freeze(row[name])) in new_rows else freeze(row[name]))
            for name in counted
            if name != entity.generated_key or story.op != "insert"
        )

    marks: Footprint = Counter()
    for story in scene.stories:
        for unit in [story.whole] if story.whole else story.updates.values():
            if not with_allowed and (unit in allowances.free or unit in allowances.quotas):
                continue
            if unit.op == "insert":
                marks[Mark(story.entity, "insert", frozenset(), values(story, list(story.after or ())))] += 1
            elif (changed := values(story, [unit.name] if unit.name else [])) or unit.op == "delete":
                marks[Mark(story.entity, unit.op, values(story, list(story.key)), changed)] += 1
    return marks


@dataclass(frozen=True)
class Contrast:
    fields: set[tuple[str, str]]
    """Entity and field, where both changed the same row and gave it different values."""
    missing: list[Mark]
    extra: list[Mark]


def contrast(expected: Footprint, actual: Footprint) -> Contrast:
    fields: set[tuple[str, str]] = set()
    missing, extra = [], list((actual - expected).elements())
    for mark in (expected - actual).elements():
        alike = [
            other for other in extra if other[:3] == mark[:3] and dict(other.values).keys() == dict(mark.values).keys()
        ]
        if not alike:
            missing.append(mark)
            continue
        closest = max(alike, key=lambda other: len(other.values & mark.values))
        extra.remove(closest)
        fields |= {(mark.entity, name) for name, _ in mark.values - closest.values}
    return Contrast(fields, missing, extra)
