"""Maximum bipartite matching, grown one pair at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Place = TypeVar("Place", bound=Hashable)


class Matching(Generic[Item, Place]):
    """Matches items to places. A matched item stays matched, though perhaps elsewhere, so earlier items win.

    An item may be matched several times only if every place holds one.
    """

    def __init__(self, options: Mapping[Item, Sequence[Place]], capacity: Callable[[Place], int] = lambda _: 1) -> None:
        self.matched: dict[Place, dict[Item, None]] = defaultdict(dict)
        self._options = options
        self._capacity = capacity
        # A full place stays full, and one that led nowhere never will: remembering both keeps large cases linear.
        self._first_untried: dict[Item, int] = defaultdict(int)
        self._dead_ends: set[Place] = set()

    def add(self, new_item: Item) -> bool:
        """Match the item, moving earlier ones if needed. Return whether it fits."""
        displaced_by: dict[Item, tuple[Item, Place] | None] = {new_item: None}
        visited: set[Place] = set()
        queue = [new_item]
        for item in queue:
            if (place := self._free_place(item)) is not None:
                self.matched[place][item] = None
                while step := displaced_by[item]:
                    successor, place = step
                    del self.matched[place][item]
                    self.matched[place][successor] = None
                    item = successor
                return True
            for place in self._options[item]:
                if place not in visited and place not in self._dead_ends:
                    visited.add(place)
                    for holder in self.matched[place]:
                        if holder not in displaced_by:
                            displaced_by[holder] = (item, place)
                            queue.append(holder)
        self._dead_ends |= visited
        return False

    def _free_place(self, item: Item) -> Place | None:
        options = self._options[item]
        for index in range(self._first_untried[item], len(options)):
            if len(self.matched[options[index]]) < self._capacity(options[index]):
                self._first_untried[item] = index
                return options[index]
        self._first_untried[item] = len(options)
        return None


class Groups:
    """Things that are linked, directly or through others (union-find)."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def group_of(self, item: Hashable) -> Hashable:
        root = item
        while root in self._parent:
            root = self._parent[root]
        while item != root:
            self._parent[item], item = root, self._parent[item]
        return root

    def link(self, one: Hashable, other: Hashable) -> None:
        one, other = self.group_of(one), self.group_of(other)
        if one != other:
            self._parent[other] = one
