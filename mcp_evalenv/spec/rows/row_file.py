"""What every format of rows needs: the author's options, the file as text, and the field that each heading names."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.text import show
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import MEGABYTE, ROW_CHARACTERS
from mcp_evalenv.spec.nodes import error_at
from mcp_evalenv.spec.text_files import marked_encoding

OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
SAVE_AGAIN = "Save it as .xlsx without a password, or as CSV."

_BINARY = {
    OLD_WORKBOOK: ("an old .xls workbook, or one with a password", SAVE_AGAIN),
    b"PK\x03\x04": ("a workbook or a zip archive", "If it is a workbook, end its name in .xlsx."),
    b"\x1f\x8b": ("a gzip archive", "Unpack it."),
    b"SQLite format 3\0": ("a SQLite database", "Name it under `database`."),
    b"%PDF-": ("a PDF", "Export the rows as CSV."),
}
_AS_NUL = "mcp-evalenv-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", getattr(error, "end", 0)))


_JOINERS = re.compile(r"[\s_.\-–\ufeff\u200b]+")

_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}


def too_long(path: Path, line: int) -> SpecError:
    return error_at(path, line, f"a row is longer than the limit of {ROW_CHARACTERS:,} characters")


@dataclass
class TextFile:
    """A data file and its encoding."""

    path: Path
    encoding: str

    def open(self, errors: str = "strict") -> TextIO:
        """With plain newlines."""
        return self.path.open(encoding=self.encoding, errors=errors)

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
                if len(line) > ROW_CHARACTERS:
                    raise too_long(self.path, number)
                yield line


def text_file(path: Path, stated: str | None) -> TextFile:
    """The file, once all of it is known to be text in its encoding."""
    with path.open("rb") as file:
        start = file.read(max(map(len, _BINARY)))
    for magic, (kind, mend) in _BINARY.items():
        if start.startswith(magic):
            raise error_at(path, 1, f"this is {kind}, not text", mend)
    # A byte order mark outlives an option that was written for the file as it used to be saved.
    text = TextFile(path, marked_encoding(start) or stated or "utf-8")
    if line := _first_bad_line(text):
        cause = f"this line is not {text.encoding.removesuffix('-sig').upper()} text"
        mend = "Save the file as UTF-8, or name its encoding beside `file`, as in `encoding: windows-1252`, `gbk` or "
        raise error_at(path, line, cause, f"{mend}`utf-16-le`. A binary file cannot be read.")
    return text


def _first_bad_line(text: TextFile) -> int:
    """0 if there is none. U+0000 counts, as it is what UTF-16 without a mark gives in UTF-8."""
    line = 1
    try:
        with text.open(_AS_NUL) as file:
            while chunk := file.read(MEGABYTE):
                good, bad, _ = chunk.partition("\0")
                line += good.count("\n")
                if bad:
                    return line
    except UnicodeError:
        return line
    return 0


class Headings:
    """Finds the field that a heading or a key names."""

    def __init__(self, fields: Collection[str], columns: Mapping[str, str | None]) -> None:
        self._exact = {name: name for name in fields} | dict(columns)
        self._loose = _by_loose_name({name: name for name in fields}) | _by_loose_name(columns)

    def knows(self, heading: str) -> bool:
        return heading in self._exact or _loose(heading) in self._loose

    def field(self, heading: str) -> str | None:
        """None for a column that is skipped. An unknown heading stays as it is."""
        return self._exact[heading] if heading in self._exact else self._loose.get(_loose(heading), heading)


def _loose(name: str) -> str:
    return _JOINERS.sub("", unicodedata.normalize("NFKC", name).casefold())


def _by_loose_name(targets: Mapping[str, str | None]) -> dict[str, str | None]:
    """Without the names that only their exact spelling tells apart."""
    names = [_loose(name) for name in targets]
    return {name: target for name, target in zip(names, targets.values(), strict=True) if names.count(name) == 1}


class RowFile(Model):
    """A data file of rows, with its options. An option is needed only where the file itself leaves a doubt."""

    file: Text = pydantic.Field(
        description="A CSV, TSV, JSON, JSON Lines, YAML or xlsx file inside the environment's folder."
    )
    encoding: Text | None = pydantic.Field(
        default=None, description="The text encoding, such as windows-1252, gbk or shift_jis. Default: UTF-8."
    )
    delimiter: Text | None = pydantic.Field(
        default=None, description="The character between the cells of a CSV or TSV file, or `tab`."
    )
    sheet: Text | None = pydantic.Field(default=None, description="The name of the xlsx sheet to read.")
    columns: dict[str, Text | None] = pydantic.Field(
        default_factory=dict, description="Maps a column's heading to its field, or to null to skip the column."
    )
    decimal: Literal[".", ","] | None = pydantic.Field(
        default=None, description="The decimal mark. It settles whether 1,234 is above a thousand or below two."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = pydantic.Field(
        default=None, description="The order of day, month and year in 03/04/2026 and 03/04/26."
    )
    totals: Literal["skip", "keep"] | None = pydantic.Field(
        default=None, description="Whether a row that looks like a total is left out, or read as data."
    )
    mixed_currencies: bool = pydantic.Field(
        default=False, description="Lets one column hold several currencies. Their signs are dropped."
    )

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            if name is None or ("a".encode(name) and codecs.lookup(name).name not in ("idna", "punycode")):
                return name
        except (LookupError, ValueError):
            pass
        raise ValueError(f"unknown encoding {show(name)}\nFor example: utf-8, utf-16, windows-1252, gbk")

    @pydantic.field_validator("delimiter")
    @classmethod
    def _one_character(cls, written: str | None) -> str | None:
        mark = written and _DELIMITERS.get(written, written)
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError(f'{show(written)} cannot be a delimiter\nGive one character, such as ";", or tab.')
        return mark

    @pydantic.field_validator("decimal", mode="before")
    @classmethod
    def _decimal_mark(cls, written: object) -> object:
        mark = {"point": ".", "comma": ","}.get(written, written) if isinstance(written, str) else written
        if mark not in (".", ",", None):
            raise ValueError(f'{show(written)} is no decimal mark\nWrite "." or ",", in quotes.')
        return mark
