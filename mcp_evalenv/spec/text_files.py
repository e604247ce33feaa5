"""Reads users' text files: by their byte order mark, or else as UTF-8."""

import codecs
from pathlib import Path

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE, SPEC_FILE_BYTES
from mcp_evalenv.spec.nodes import error_at

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark names."""
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)


def read_bytes(path: Path, most_bytes: int = SPEC_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise EvalEnvError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise error_at(path, 1, f"larger than the limit of {most_bytes // MEGABYTE} MB")
    return data


def read_text(path: Path, most_bytes: int = SPEC_FILE_BYTES) -> str:
    """The text with plain newlines. Without a mark it must be UTF-8: a guess could silently change a goal."""
    data = read_bytes(path, most_bytes)
    encoding = marked_encoding(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"not {encoding.removesuffix('-sig').upper()} text (byte 0x{error.object[error.start]:02X})"
        mend = "It may be Windows-1252, GBK or another older encoding. Save the file as UTF-8."
        raise error_at(path, line, cause, mend) from None
    if "\0" in text[:2]:
        raise error_at(path, 1, "not UTF-8 text (byte 0x00)", "Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
