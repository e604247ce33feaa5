"""Places in an author's files, and the problems found there."""

from pathlib import Path
from typing import Any, NamedTuple

from evalenv_audit.wording import printable
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import PROBLEMS_SHOWN


class Place(NamedTuple):
    file: str
    line: int
    block: bool = False
    """The value is a `|` block, so its lines follow this one exactly."""


class LocatedDict(dict[str, Any]):
    def __init__(self) -> None:
        self.places: dict[str, Place] = {}


class LocatedList(list[Any]):
    def __init__(self) -> None:
        self.places: list[Place] = []


class Problems:
    """Gathers what is wrong, so that an author sees several things at once."""

    def __init__(self) -> None:
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []

    def add(self, problem: Problem) -> None:
        self.errors.append(problem)
        if len(self.errors) >= PROBLEMS_SHOWN:
            self.raise_any()

    def raise_any(self) -> None:
        if self.errors:
            files = list(dict.fromkeys(problem.file for problem in self.errors))
            raise SpecError(sorted(dict.fromkeys(self.errors), key=lambda p: (files.index(p.file), p.line)))


class Site(NamedTuple):
    """A value in a file. `site / "steps" / 1` goes down; a part that is not there keeps its parent's line."""

    value: Any
    place: Place
    path: str
    problems: Problems

    @classmethod
    def root(cls, value: Any, file: str | Path, problems: Problems) -> "Site":
        return cls(value, Place(str(file), 1), "", problems)

    def __truediv__(self, part: str | int) -> "Site":
        value, place = None, self.place
        if isinstance(self.value, dict) and part in self.value:
            value = self.value[part]
            place = self.value.places.get(str(part), place) if isinstance(self.value, LocatedDict) else place
        elif isinstance(self.value, list) and isinstance(part, int) and part < len(self.value):
            value = self.value[part]
            place = self.value.places[part] if isinstance(self.value, LocatedList) else place
        path = f"{self.path}[{part}]" if isinstance(part, int) else f"{self.path}.{printable(part[:80])}".lstrip(".")
        return Site(value, place, path, self.problems)

    def at_offset(self, offset: int) -> "Site":
        """The line of this site's text on which a character stands."""
        if not (self.place.block and isinstance(self.value, str)) or offset < 0:
            return self
        line = self.place.line + 1 + self.value.count("\n", 0, offset)
        return self._replace(place=Place(self.place.file, line))

    def problem(self, cause: str, mend: str = "") -> Problem:
        return Problem(self.place.file, self.place.line, self.path, printable(cause), printable(mend))

    def error(self, cause: str, mend: str = "") -> None:
        self.problems.add(self.problem(cause, mend))

    def warn(self, cause: str, mend: str = "") -> None:
        self.problems.warnings.append(self.problem(cause, mend))
