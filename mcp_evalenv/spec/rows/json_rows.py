"""Rows from a JSON file: a list of objects, or an object of them by key."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evalenv_audit.model import Written, as_written
from evalenv_audit.schema import Entity
from evalenv_audit.wording import show
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.spec.sites import Place, Site
from mcp_evalenv.spec.text_files import read_text

_SPACE = re.compile(r"[ \t\n]*")
_LARGEST_FILE = 1024 * MEGABYTE
_SHAPE = 'Write a list of rows, [{"id": …}, …], or an object of rows by key, {"A-1": {…}, …}.'


class _Ambiguous(Exception):
    """Python's reader would take it, and silently give something else than was meant."""

    def __init__(self, cause: str, mend: str, spelled: str) -> None:
        self.cause, self.mend, self.spelled = cause, mend, spelled


class _Member(NamedTuple):
    name: str | int
    value: Any
    line: int
    start: int


def json_rows(path: Path, site: Site, entity: Entity) -> Iterator[Site]:
    text, file = read_text(path, _LARGEST_FILE), str(path)
    start = _skip(text, 0)
    line = text.count("\n", 0, start) + 1
    if not text.startswith(("[", "{"), start):
        cause = "the file is empty" if start == len(text) else "not valid JSON: expected [ or {"
        raise SpecError([Problem(file, line, "", cause, _SHAPE)])
    for member in _members(text, file, start, line, whole=True):
        name, value = member.name, member.value
        place = Place(file, member.line, find=partial(_find, text, file, member.start, member.line))
        row = Site(value, place, f"[{name}]" if isinstance(name, int) else show(name), site.problems)
        if isinstance(name, str):
            if not isinstance(value, dict):
                raise SpecError([row.problem("expected a row under each key of the outermost object", _SHAPE)])
            if len(entity.key) == 1 and as_written(given := value.setdefault(entity.key[0], name)) != name:
                cause = f"the row stands under the key {show(name)}, but its {entity.key[0]} is {show(given)}"
                (row / entity.key[0]).error(cause, "Make the two agree, or write the rows as a list.")
        yield row


def _find(text: str, file: str, start: int, line: int, part: str | int) -> Place | None:
    members = _members(text, file, start, line) if text.startswith(("[", "{"), start) else ()
    found = next((member for member in members if member.name == part), None)
    return found and Place(file, found.line, find=partial(_find, text, file, found.start, found.line))


def _members(text: str, file: str, start: int, line: int, *, whole: bool = False) -> Iterator[_Member]:
    """The parts of the list or object that opens at `start`, on `line`. Decodes one at a time."""
    closer = "]" if text[start] == "[" else "}"
    position, counted, index = _skip(text, start + 1), start, 0
    try:
        while not text.startswith(closer, position):
            name: str | int = index
            if closer == "}":
                name, position = _name(text, position)
            line, counted = line + text.count("\n", counted, position), position
            value, position = _DECODER.raw_decode(text, position)
            yield _Member(name, value, line, counted)
            index, position = index + 1, _skip(text, position)
            if text.startswith(",", position):
                position = _skip(text, position + 1)
            elif not text.startswith(closer, position):
                raise json.JSONDecodeError(f"expected , or {closer}", text, position)
        if whole and (end := _skip(text, position + 1)) < len(text):
            raise json.JSONDecodeError("text after the end of the rows", text, end)
    except json.JSONDecodeError as error:
        mend = "JSON has double quotes, no comments, and commas only between items."
        raise SpecError([Problem(file, error.lineno, "", f"not valid JSON: {error.msg}", mend)]) from None
    except _Ambiguous as error:
        line += text.count("\n", counted, max(text.find(error.spelled, counted), counted))
        raise SpecError([Problem(file, line, "", error.cause, error.mend)]) from None
    except (RecursionError, ValueError):
        raise SpecError([Problem(file, line, "", "a value is too large or too deeply nested")]) from None


def _name(text: str, position: int) -> tuple[str, int]:
    """A member's name, and where its value starts."""
    if not text.startswith('"', position):
        raise json.JSONDecodeError("expected a key in double quotes", text, position)
    name, position = _DECODER.raw_decode(text, position)
    if not text.startswith(":", position := _skip(text, position)):
        raise json.JSONDecodeError("expected :", text, position)
    return name, _skip(text, position + 1)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise _Ambiguous(f"duplicate key {show(name)}", "Keep one of them.", f'"{name}"')
            seen.add(name)
    return made


def _constant(word: str) -> None:
    raise _Ambiguous(f"not valid JSON: {word} is no number", "For a missing value, write null.", word)


_DECODER = json.JSONDecoder(parse_float=Written, parse_constant=_constant, object_pairs_hook=_object)
