"""Opens a file of rows as text, without holding it in memory."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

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
