"""Opens a file of rows as text, without holding it in memory."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from evalenv_audit.wording import printable
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import MEGABYTE, ROW_CHARACTERS
from mcp_evalenv.spec.rows.guess_encoding import legacy_encoding, valid_utf8_encoding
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
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")
_WORD_BYTES = bytes(range(0x40, 0x100))
_WORD = re.compile(rb"[\x40-\xff]+")
_SAMPLE_WORDS, _SAMPLE_CHUNKS = 2000, 4


def refusal(path: Path, line: int, cause: str, mend: str = "", where: str = "") -> SpecError:
    return SpecError([Problem(str(path), line, printable(where), printable(cause), printable(mend))])


def too_long(path: Path, line: int) -> SpecError:
    return refusal(path, line, f"a row is longer than the limit of {ROW_CHARACTERS:,} characters")


@dataclass
class TextFile:
    path: Path
    encoding: str

    def open(self) -> TextIO:
        """With plain newlines, and past any byte order mark."""
        file = self.path.open(encoding=self.encoding)
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
                if len(line) > ROW_CHARACTERS:
                    raise too_long(self.path, number)
                yield line


def text_file(path: Path, stated: str | None) -> TextFile:
    """The file with an encoding in which all of it can be read."""
    with path.open("rb") as file:
        start = file.read(4096)
    for magic, (kind, mend) in _BINARY.items():
        if start.startswith(magic):
            raise refusal(path, 1, f"this is {kind}, not text", mend)
    marked = marked_encoding(start) or _unmarked_utf16(start)
    # A byte order mark outlives an option that was written for the file as it used to be saved.
    known = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else stated or marked
    if len(_CONTROL.findall(text := start.decode(_codec(known or "latin-1"), "replace"))) > 1 + len(text) // 50:
        raise refusal(path, 1, "this is a binary file, not text", "Export the rows as CSV, JSON or xlsx.")
    line = _first_bad_line(path, _codec(known or "utf-8"))
    if not known:
        words = _sample(path)
        if not (known := legacy_encoding(words) if line else valid_utf8_encoding(words)):
            raise _doubt(path, words, line)
        line = 0 if known == "utf-8" else _first_bad_line(path, _codec(known))
    if line:
        mend = "Save the file as UTF-8, or give its real `encoding`."
        raise refusal(path, line, f"this line is not {known.removesuffix('-sig').upper()} text", mend)
    return TextFile(path, _codec(known))


def _codec(name: str) -> str:
    """What programs save as GBK or GB 2312 may use any character of their successor."""
    return "gb18030" if codecs.lookup(name).name in ("gbk", "gb2312") else name


def _unmarked_utf16(start: bytes) -> str | None:
    """Where the first character is not Latin, the zero bytes come later."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > 1 + 3 * min(even, odd) and b"\n\0" in start + b"\0":
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(MEGABYTE):
            yield chunk


def _first_bad_line(path: Path, encoding: str) -> int:
    """0 if there is none."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:
        return line
    return 0


def _sample(path: Path) -> dict[bytes, int]:
    """The first words that are not ASCII, each with a line near or on which it stands."""
    words: dict[bytes, int] = {}
    line, rest, searched = 1, b"", 0
    for chunk in _chunks(path):
        data = rest + chunk
        whole = data.rstrip(_WORD_BYTES) if len(chunk) == MEGABYTE else data
        rest = data[len(whole) :] if whole else b""
        if not whole.isascii():
            for offset, text in enumerate(whole.split(b"\n")):
                for word in () if text.isascii() else _WORD.findall(text):
                    if not word.isascii() and words.setdefault(word, line + offset) and len(words) >= _SAMPLE_WORDS:
                        return words
            if (searched := searched + 1) == _SAMPLE_CHUNKS:
                break
        line += whole.count(b"\n")
    return words


def _doubt(path: Path, words: dict[bytes, int], bad_line: int) -> SpecError:
    word = next((word for word, line in words.items() if line >= bad_line), b"")
    names = ("windows-1252" if bad_line else "utf-8", "gbk")
    readings = " and ".join(f"{word[:40].decode(name, 'replace')} in {name}" for name in names)
    cause = "the file's encoding is not clear" + (f": this line has {readings}" if word else "")
    mend = f"Save it as UTF-8, or add `encoding: {names[0]}`, `encoding: gbk` or whichever it is."
    return refusal(path, bad_line or words.get(word, 1), cause, mend)
