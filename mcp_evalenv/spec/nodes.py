"""Places in an author's files, and the problems found there."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from evalenv_common.text import printable, show, suggestion
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import PROBLEMS_SHOWN

T = TypeVar("T")


def error_at(file: str | Path, line: int, cause: str, mend: str = "", where: str = "") -> SpecError:
    """For a problem past which a file cannot be read."""
    return SpecError([Problem(str(file), line, printable(where), printable(cause), printable(mend))])


class Place(NamedTuple):
    """A line in one of an author's files."""

    file: str
    line: int
    block: bool = False
    """The value is a `|` block, so its lines follow this one exactly."""
    empty: bool = False
    """Nothing at all is written after the key, not even `null`."""
    find: "Callable[[str | int], Place | None] | None" = None
    """Looks a part up on demand, in files too large to keep a place for each value."""


class LocatedDict(dict[str, Any]):
    """A mapping that remembers where it and its entries were written."""

    def __init__(self, entries: Any = (), places: dict[str, Place] | None = None) -> None:
        super().__init__(entries)
        self.places = places or {}


class LocatedList(list[Any]):
    """A list that remembers where it and its items were written."""

    def __init__(self, items: Iterable[Any] = (), places: Iterable[Place] = ()) -> None:
        super().__init__(items)
        self.places = list(places)


class Problems:
    """Gathers what is wrong, so that an author sees several things at once."""

    def __init__(self) -> None:
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []
        self._misread: dict[tuple[str, int], Problem] = {}

    def add(self, problem: Problem, *, misread: bool = False) -> None:
        """`misread` says that the line does not hold what its author meant, so other problems on it only follow."""
        self.errors.append(problem)
        if misread:
            self._misread.setdefault((problem.file, problem.line), problem)
        if len(self.errors) >= PROBLEMS_SHOWN:
            self.raise_any()

    def watch(self) -> Callable[[], int]:
        """Give a function that counts the errors added from here on."""
        known = len(self.errors)
        return lambda: len(self.errors) - known

    def raise_any(self) -> None:
        if self.errors:
            raise self.as_error()

    def as_error(self) -> SpecError:
        files = list(dict.fromkeys(problem.file for problem in self.errors))
        causes = dict.fromkeys(self._misread.get((p.file, p.line), p) for p in self.errors)
        return SpecError(sorted(causes, key=lambda p: (files.index(p.file), p.line)))

    def absorb(self, error: SpecError) -> None:
        for problem in error.problems:
            self.add(problem)


class SpecNode(NamedTuple):
    """A value in a file. `node / "steps" / 1` goes down; a part that is not there keeps its parent's line."""

    value: Any
    place: Place
    path: str
    problems: Problems

    @classmethod
    def root(cls, value: Any, file: str | Path, problems: Problems) -> "SpecNode":
        return cls(value, Place(str(file), 1), "", problems)

    def __truediv__(self, part: str | int) -> "SpecNode":
        value, place = None, self.place
        if isinstance(self.value, dict) and part in self.value:
            value = self.value[part]
            place = self.value.places.get(str(part), place) if isinstance(self.value, LocatedDict) else place
        elif isinstance(self.value, list) and isinstance(part, int) and part < len(self.value):
            value = self.value[part]
            place = self.value.places[part] if isinstance(self.value, LocatedList) else place
        if self.place.find:
            place = self.place.find(part) or Place(place.file, place.line)
        path = f"{self.path}[{part}]" if isinstance(part, int) else f"{self.path}.{printable(part[:80])}".lstrip(".")
        return SpecNode(value, place, path, self.problems)

    def children(self) -> Iterator["SpecNode"]:
        """The items of a list, or the values of a mapping."""
        return (self / part for part in (self.value if isinstance(self.value, dict) else range(len(self.value or ()))))

    def along(self, items: Iterable[T] | None) -> Iterator[tuple[T, "SpecNode"]]:
        """Each item of a list that was read from here, with its node."""
        return ((item, self / index) for index, item in enumerate(items or ()))

    def without(self, *keys: str) -> "SpecNode":
        """The same mapping, less these keys."""
        rest = {key: value for key, value in self.value.items() if key not in keys}
        return self._replace(value=LocatedDict(rest, self.value.places))

    def at_offset(self, offset: int) -> "SpecNode":
        """The line of this node's text that has a given character."""
        if not (self.place.block and isinstance(self.value, str)) or offset < 0:
            return self
        line = self.place.line + 1 + self.value.count("\n", 0, offset)
        return self._replace(place=Place(self.place.file, line))

    def problem(self, cause: str, mend: str = "") -> Problem:
        return Problem(self.place.file, self.place.line, self.path, printable(cause), printable(mend))

    def error(self, cause: str, mend: str = "") -> None:
        self.problems.add(self.problem(cause, mend))

    def fail(self, cause: str, mend: str = "") -> NoReturn:
        """Add an error past which nothing can be checked, and raise all that were found."""
        self.error(cause, mend)
        raise self.problems.as_error()

    def unknown(self, noun: str, name: str, known: Iterable[str], label: str = "Known") -> None:
        self.error(f"unknown {noun} {show(name)}", suggestion(name, known, label))

    def warn(self, cause: str, mend: str = "") -> None:
        self.problems.warnings.append(self.problem(cause, mend))
