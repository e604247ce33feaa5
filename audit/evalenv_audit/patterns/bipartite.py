"""Maximum bipartite matching, grown one pair at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Seeker = TypeVar("Seeker", bound=Hashable)
Place = TypeVar("Place", bound=Hashable)


class Matching(Generic[Seeker, Place]):
    """Seats seekers in places. Whoever is seated stays seated, though perhaps elsewhere, so earlier seekers win.

    A seeker may be seated several times only if every place holds one.
    """

    def __init__(
        self, options: Mapping[Seeker, Sequence[Place]], capacity: Callable[[Place], int] = lambda _: 1
    ) -> None:
        self.matched: dict[Place, dict[Seeker, None]] = defaultdict(dict)
        self._options = options
        self._capacity = capacity
        # A full place stays full, and one that led nowhere never will: remembering both keeps large cases linear.
        self._first_untried: dict[Seeker, int] = defaultdict(int)
        self._dead_ends: set[Place] = set()

    def add(self, newcomer: Seeker) -> bool:
        displaced_by: dict[Seeker, tuple[Seeker, Place] | None] = {newcomer: None}
        visited: set[Place] = set()
        queue = [newcomer]
        for seeker in queue:
            if (place := self._free_place(seeker)) is not None:
                self.matched[place][seeker] = None
                while step := displaced_by[seeker]:
                    successor, place = step
                    del self.matched[place][seeker]
                    self.matched[place][successor] = None
                    seeker = successor
                return True
            for place in self._options[seeker]:
                if place not in visited and place not in self._dead_ends:
                    visited.add(place)
                    for holder in self.matched[place]:
                        if holder not in displaced_by:
                            displaced_by[holder] = (seeker, place)
                            queue.append(holder)
        self._dead_ends |= visited
        return False

    def _free_place(self, seeker: Seeker) -> Place | None:
        options = self._options[seeker]
        for index in range(self._first_untried[seeker], len(options)):
            if len(self.matched[options[index]]) < self._capacity(options[index]):
                self._first_untried[seeker] = index
                return options[index]
        self._first_untried[seeker] = len(options)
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
