"""Rows from JSON, JSON Lines and YAML, where each row names its own fields."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from evalenv_common.fields import Entity, Row
from evalenv_common.model import Written, as_written
from evalenv_common.text import show
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import BAD_ROWS_SHOWN, MEGABYTE, ROW_CHARACTERS, SPEC_FILE_BYTES
from mcp_evalenv.spec.nodes import Place, Problems, SpecNode, error_at
from mcp_evalenv.spec.rows.notation import Notation, Unsettled
from mcp_evalenv.spec.rows.row_file import Headings, RowFile, TextFile, too_long
from mcp_evalenv.spec.rows.totals import SUMS_ROWS, TOTALS_MEND, TotalsFinder, totals_among
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue
from mcp_evalenv.spec.yaml_reader import read_yaml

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


def yaml_rows(file: TextFile, problems: Problems) -> KeyedRows:
    if file.path.stat().st_size > SPEC_FILE_BYTES:
        cause = f"larger than the limit of {SPEC_FILE_BYTES // MEGABYTE} MB for YAML"
        raise error_at(file.path, 1, cause, "Save the rows as JSON Lines or CSV.")
    with file.open() as stream:
        root = SpecNode.root(read_yaml(stream.read(), str(file.path)), file.path, problems)
    if isinstance(root.value, list):
        return ((None, row) for row in root.children())
    if isinstance(root.value, dict):
        return ((key, root / key) for key in root.value)
    raise error_at(file.path, 1, f"expected rows, found {describe(root.value)}", "Start each row with `- `.")


class _RenamedNode(SpecNode):
    """A row by field name, whose parts are found under the file's own keys."""

    original: SpecNode
    keys: dict[str, str]

    def __truediv__(self, part: str | int) -> SpecNode:
        return self.original / self.keys.get(str(part), part)


class Documents:
    """Reads rows from a JSON, JSON Lines or YAML file."""

    def __init__(self, read: Callable[[], KeyedRows], entity: Entity, options: RowFile, headings: Headings) -> None:
        self._read, self._entity, self._renames = read, entity, bool(options.columns)
        self._totals = options.totals
        self._field = lru_cache(maxsize=1024)(headings.field)
        self._readers = Notation(entity.fields, options, ",", self._texts).readers()

    def rows(self, problems: Problems) -> Iterator[SpecNode]:
        new_errors = problems.watch()
        finder = None if self._totals else self._finder()
        cells = enumerate(map(self._cells, self._texts()))
        skipped = totals_among(cells, self._finder()) if self._totals == "skip" else ()
        for index, (key, node) in enumerate(self._read()):
            if index in skipped:
                continue
            if key is not None and not isinstance(node.value, dict):
                raise SpecError([node.problem("expected a row under each key of the outermost object", SHAPE)])
            try:
                if isinstance(node.value, dict):
                    node = self._by_field(node)
                    self._take_key(node.value, key)
                    if finder:
                        finder.add(node, self._cells(node.value))
                    self._respell(node.value)
            except BadValue as error:
                (node / error.way[0]).error(error.cause, error.mend)
                if isinstance(error, Unsettled) or new_errors() >= BAD_ROWS_SHOWN:
                    return
            else:
                yield node
        for total in finder.found()[:1] if finder else ():
            total.error(SUMS_ROWS, TOTALS_MEND)

    def _finder(self) -> TotalsFinder:
        fields = dict(enumerate(self._entity.fields))
        return TotalsFinder(self._entity, fields, len(fields), finds_all=self._totals == "skip")

    def _cells(self, row: Row) -> list[Any]:
        return ["" if (value := row.get(name)) is None else value for name in self._entity.fields]

    def _texts(self) -> Iterator[Row]:
        for under, node in self._read():
            given = node.value if isinstance(node.value, dict) else {}
            row = {self._field(key) or "": value for key, value in given.items()}
            yield row if under is None else {self._entity.key[0]: under} | row

    def _by_field(self, node: SpecNode) -> SpecNode:
        """With a row of its own, since YAML's aliases share theirs."""
        if not self._renames and node.value.keys() <= self._entity.fields.keys() and type(node.value) is dict:
            return node
        keys: dict[str, str] = {}
        for key in node.value:
            if (name := self._field(key)) is not None and keys.setdefault(name, key) != key:
                cause = f"duplicate key {show(key)}: {show(keys[name])} also fills {name}"
                raise BadValue(cause, "Remove one, or skip it with `columns`.").within(key)
        renamed = _RenamedNode({name: node.value[key] for name, key in keys.items()}, *node[1:])
        renamed.original, renamed.keys = node, keys
        return renamed

    def _take_key(self, row: Row, key: str | None) -> None:
        name = self._entity.key[0]
        if key is not None and len(self._entity.key) == 1 and as_written(given := row.setdefault(name, key)) != key:
            cause = f"the row stands under the key {show(key)}, but its {name} is {show(given)}"
            raise BadValue(cause, "Make the two agree, or write the rows as a list.").within(name)

    def _respell(self, row: dict[str, Any]) -> None:
        for name, read in self._readers.items():
            if isinstance(text := row.get(name), str):
                try:
                    row[name] = read(name, text.strip())
                except BadValue as error:
                    raise error.within(name) from None
