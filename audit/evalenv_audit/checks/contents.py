"""Net changes by their content, so that the number that a new row got plays no part."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from evalenv_audit.history import RowStory, Unit, row_identity
from evalenv_common.fields import Entity
from evalenv_common.values import freeze

_DEEPEST_CHAIN = 100
_FURTHEST_KIN = 8


class Labels(dict[Hashable, int]):
    """A number for each description. Both sides of a comparison share one, which keeps descriptions flat."""

    def __missing__(self, description: Hashable) -> int:
        return self.setdefault(description, len(self))


class Contents:
    def __init__(
        self, stories: Sequence[RowStory], entities: Mapping[str, Entity], ignored: Iterable[str], labels: Labels
    ) -> None:
        self._labels = labels
        self._cycles_met = 0
        self._entities = entities
        self._ignored = set(ignored)
        self._new_rows = {
            row_identity(story.entity, story.key): story
            for story in stories
            if story.op == "insert" and entities[story.entity].generated_key
        }
        self._known: dict[RowStory, Hashable] = {}
        self.of: dict[Unit, Hashable] = {}
        for story in stories:
            row = (story.entity, *(self.value(story, name) for name in story.key))
            if story.whole:
                self.of[story.whole] = self._new_row(story, ()) if story.op == "insert" else ("delete", row)
                continue
            for name, unit in story.updates.items():
                if not self.ignores(story.entity, name):
                    self.of[unit] = (row, name, self.value(story, name))

    def ignores(self, entity: str, name: str) -> bool:
        return f"{entity}.{name}" in self._ignored or name in self._entities[entity].ignore

    def compared_fields(self, story: RowStory) -> list[str]:
        generated = self._entities[story.entity].generated_key
        return [name for name in story.after or () if name != generated and not self.ignores(story.entity, name)]

    def value(self, story: RowStory, name: str, chain: tuple[RowStory, ...] = ()) -> Hashable:
        if target := self._target(story, name):
            return self._new_row(target, chain)
        return freeze((story.after or story.key).get(name))

    def kinship(self, units: Iterable[Unit]) -> dict[Unit, int]:
        """A label for each change that is linked to a new row, which says how it is linked, also through others.

        This tells twins apart: two equal orders with a line each, or both lines on one.
        """
        links: dict[Unit, list[tuple[Hashable, Unit]]] = defaultdict(list)
        for unit in units:
            for name in [unit.name] if unit.name else self.compared_fields(unit.story):
                if (parent := self._target(unit.story, name)) and parent.whole:
                    links[unit].append((("to", name), parent.whole))
                    links[parent.whole].append((("from", name), unit))
        labels = {unit: self._labels[self.of[unit]] for unit in links}
        for _ in range(_FURTHEST_KIN if links else 0):
            labels = {
                unit: self._labels[labels[unit], frozenset(Counter((how, labels[to]) for how, to in kin).items())]
                for unit, kin in links.items()
            }
        return labels

    def _target(self, story: RowStory, name: str) -> RowStory | None:
        field = self._entities[story.entity].fields.get(name)
        if field is None or field.references is None or story.after is None:
            return None
        return self._new_rows.get((field.references, story.after.get(name)))

    def _new_row(self, story: RowStory, chain: tuple[RowStory, ...]) -> Hashable:
        if story in chain or len(chain) > _DEEPEST_CHAIN:
            self._cycles_met += 1
            return ("cycle", len(chain) - chain.index(story) if story in chain else 0)
        if story in self._known:
            return self._known[story]
        cycles_before = self._cycles_met
        values = frozenset((name, self.value(story, name, (*chain, story))) for name in self.compared_fields(story))
        content = ("insert", self._labels[story.entity, values])
        # Within a cycle, the description depends on where the walk began.
        if self._cycles_met == cycles_before:
            self._known[story] = content
        return content
