"""Rows from JSON (a list of objects, or an object of them by key) and from JSON Lines, one at a time."""

import json
import re
from collections.abc import Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from evalenv_common.model import Written
from evalenv_common.text import show
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import MEGABYTE, ROW_CHARACTERS
from mcp_evalenv.spec.nodes import Place, Problems, SpecNode, error_at
from mcp_evalenv.spec.rows.decoding import TextFile, too_long
from mcp_evalenv.spec.values import BadValue

SHAPE = 'Write a list of rows, [{"id": …}, …], or an object of rows by key, {"A-1": {…}, …}.'

_SPACE = re.compile(r"[ \t\n]*")
_SYNTAX = "JSON has double quotes, no comments, and commas only between items."
_TOO_LARGE = "a value is too large or too deeply nested"

KeyedRows = Iterator[tuple[str | None, SpecNode]]
"""Each row with the key that it stands under, if any."""


class _Ambiguous(Exception):
    """Python's reader would take it, and silently give something else than was meant."""

    def __init__(self, cause: str, mend: str, spelled: str) -> None:
        self.cause, self.mend, self.spelled = cause, mend, spelled


class _Member(NamedTuple):
    name: str | int
    value: Any
    line: int
    text: str


def json_rows(file: TextFile, problems: Problems) -> KeyedRows:
    with file.open() as stream:
        window = _Window(stream, file.path, 1)
        if (first := window.peek()) not in ("[", "{"):
            cause = "not valid JSON: expected [ or {" if first else "the file is empty"
            raise error_at(file.path, window.line, cause, SHAPE)
        for member in window.members():
            name = member.name
            node = SpecNode(member.value, _place(file.path, member), f"[{name}]", problems)
            yield (name, node._replace(path=show(name))) if isinstance(name, str) else (None, node)
        if window.peek():
            raise window.invalid("text after the end of the rows", "For one row on each line, end the name in .jsonl.")


def json_lines_rows(file: TextFile, problems: Problems) -> KeyedRows:
    if not any(map(str.strip, file.lines())):
        raise error_at(file.path, 1, "the file is empty", "Write one row on each line. For no rows, remove `rows`.")
    for line, text in enumerate(file.lines(), 1):
        if text := text.strip():
            try:
                value = _DECODER.decode(text)
            except (_Ambiguous, RecursionError, ValueError) as error:
                cause, mend = _explained(error, f"Write one whole row on each line. {_SYNTAX}")
                raise error_at(file.path, line, cause, mend) from None
            yield None, SpecNode(value, Place(str(file.path), line), "", problems)


def json_cell(text: str) -> Any:
    """A cell's JSON value. Text that does not set out to be one is a string."""
    try:
        return _DECODER.decode(text)
    except (_Ambiguous, RecursionError, ValueError) as error:
        if text.startswith(("[", "{", '"')):
            raise BadValue(*_explained(error, _SYNTAX)) from None
        return text


def _explained(error: Exception, syntax: str) -> tuple[str, str]:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg}", syntax
    return (error.cause, error.mend) if isinstance(error, _Ambiguous) else (_TOO_LARGE, "")


def _place(path: Path, member: _Member) -> Place:
    return Place(str(path), member.line, find=partial(_find, path, member))


def _find(path: Path, holder: _Member, part: str | int) -> Place | None:
    members = _Window(StringIO(holder.text), path, holder.line).members() if holder.text[0] in "[{" else ()
    return next((_place(path, member) for member in members if member.name == part), None)


class _Window:
    """Moves over a stream, holding little more than the value that it is at."""

    def __init__(self, stream: TextIO, path: Path, line: int) -> None:
        self._stream, self._path, self.line = stream, path, line
        self._text, self._at = "", 0

    def members(self) -> Iterator[_Member]:
        """The parts of the list or object that opens here."""
        closer, index = "]" if self.peek() == "[" else "}", 0
        self._at += 1
        while self.peek() != closer:
            name = self._name() if closer == "}" else index
            line = self.line
            value, text = self._value()
            yield _Member(name, value, line, text)
            index += 1
            if (following := self.peek()) == ",":
                self._at += 1
            elif following != closer:
                raise self.invalid(f"expected , or {closer}")
        self._at += 1

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self.line += space[0].count("\n")
            self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def invalid(self, cause: str, mend: str = _SYNTAX) -> SpecError:
        return error_at(self._path, self.line, f"not valid JSON: {cause}", mend)

    def _name(self) -> str:
        if self.peek() != '"':
            raise self.invalid("expected a key in double quotes")
        name: str = self._value()[0]
        if self.peek() != ":":
            raise self.invalid("expected :")
        self._at += 1
        self.peek()
        return name

    def _value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (_Ambiguous, RecursionError, ValueError) as error:
                if _may_be_cut_off(error, self._text) and self._read_more():
                    continue
                at = self._text.find(error.spelled, self._at) if isinstance(error, _Ambiguous) else self._at
                line = self.line + self._text.count("\n", self._at, max(getattr(error, "pos", at), self._at))
                raise error_at(self._path, line, *_explained(error, _SYNTAX)) from None
            # The window may end inside a number, as after `1.` or `1e-`.
            if end + len("e-") < len(self._text) or not self._read_more():
                text, self._at = self._text[self._at : end], end
                self.line += text.count("\n")
                return value, text

    def _read_more(self) -> bool:
        if len(self._text) - self._at > ROW_CHARACTERS:
            raise too_long(self._path, self.line)
        if more := self._stream.read(MEGABYTE):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _may_be_cut_off(error: Exception, text: str) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos + len(r"\ud83d\ude00") >= len(text)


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
