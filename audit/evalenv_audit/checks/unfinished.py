"""Finds the rows that an agent left as the reference itself leaves them between two calls."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from evalenv_audit.context import Scene
from evalenv_audit.evidence import Undecidable
from evalenv_audit.history import RowStory, Unit, fold
from evalenv_common.fields import Row
from evalenv_common.values import same_value


def unfinished_changes(scene: Scene, unclaimed: Sequence[Unit]) -> set[Unit]:
    """Those of the changes that are on the way to the goal. They still fail the attempt, but are no harm."""
    lasting: dict[RowStory, list[Unit]] = defaultdict(list)
    for unit in unclaimed:
        if unit.undone_by is None:
            lasting[unit.story].append(unit)
    if not lasting:
        return set()
    try:
        reference = fold(scene.evidence.reference(), scene.rules.entities)
    except Undecidable:
        return set()
    # A draft beside the finished row is one row too many.
    surplus = Counter(story.entity for story in scene.stories if story.op == "insert")
    surplus.subtract(story.entity for story in reference if story.before is None)
    unused = [story for story in reference if len(story.calls) > 1]
    found: set[Unit] = set()
    for story, units in lasting.items():
        if story.op == "insert" and surplus[story.entity] > 0:
            continue
        if way := next((way for way in unused if _passes_through(scene, way, story, units)), None):
            unused.remove(way)
            found.update(units, *(unit.way for unit in units))
    return found


def _passes_through(scene: Scene, way: RowStory, story: RowStory, units: list[Unit]) -> bool:
    entity = scene.rules.entities[story.entity]
    numbered = entity.generated_key if story.op == "insert" else None
    if way.entity != story.entity or (way.before is None) != (story.before is None):
        return False
    if not numbered and way.key != story.key:
        return False
    states: list[Row] = [edit.after for _, edit in way.steps if edit.call < way.calls[-1]]
    if story.after is None:
        return {} in states
    ignored = {name for goal in scene.rules.goal for pattern in goal.walk() for name in pattern.ignore}
    names = [
        name
        for name in (story.after if story.op == "insert" else [unit.name or "" for unit in units])
        if name != numbered and name not in entity.ignore and f"{story.entity}.{name}" not in ignored
    ]
    return any(state and all(same_value(state[name], story.after[name]) for name in names) for state in states)
