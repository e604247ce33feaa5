"""What commands read and print, whatever the terminal's encoding and wherever the output goes."""

import codecs
import io
import json
import os
import re
import shlex
import sys
from contextlib import AbstractContextManager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE

_MOST_STDIN_BYTES = 16 * MEGABYTE
_PLAIN_SIGNS = {"✓": "+", "✗": "x", "→": "->", "…": "...", "≤": "<=", "≥": ">="}
_FALLBACK = "mcp-evalenv"
_PAST_ASCII = re.compile(r"[^\x00-\x7e]+")


def tolerate_any_encoding() -> None:
    """A character that the terminal lacks is then spelled out, and ends nothing."""
    codecs.register_error(_FALLBACK, _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_FALLBACK)


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN_SIGNS.get(char) or ascii(char)[1:-1] for char in lacking), error.end


def emit(text: str | bytes) -> None:
    """Print to stdout. A reader that has left, as `head` does, changes neither the work nor the exit code."""
    try:
        if isinstance(text, str):
            print(text, flush=True)
        elif sys.stdout is not None:
            sys.stdout.buffer.write(text)
            sys.stdout.buffer.flush()
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise


def emit_json(document: Any) -> None:
    emit_json_text(json.dumps(document, ensure_ascii=False, indent=2))


def emit_result(as_json: bool, document: Any, text: str) -> None:
    """Print the document under --json, and otherwise the text."""
    if as_json:
        emit_json(document)
    else:
        emit(harmless(text))


def emit_json_text(text: str) -> None:
    """Escapes what could act on a terminal, and all but ASCII unless the output is UTF-8. The value stays the same."""
    utf8 = codecs.lookup(getattr(sys.stdout, "encoding", None) or "utf-8").name == "utf-8"
    emit(_PAST_ASCII.sub(lambda run: run[0] if utf8 and run[0].isprintable() else json.dumps(run[0])[1:-1], text))


def note(text: object) -> None:
    """Print a warning or an error to stderr."""
    # Without a stderr, `print` would fall back on stdout.
    if sys.stderr is not None:
        try:
            print(harmless(str(text)), file=sys.stderr, flush=True)
        except OSError:
            discard(sys.stderr)


def warn(*warnings: object) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def discard(stream: TextIO) -> None:
    """Or Python would try to flush it again on the way out, and change the exit code."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def harmless(text: str) -> str:
    """Keeps the lines, and spells out every other control character."""
    from evalenv_common.text import printable

    return "\n".join(map(printable, text.split("\n")))


def table(rows: list[list[str]]) -> str:
    """Each cell on one line. The last column is not padded."""
    from rich.cells import cell_len

    cells = [[harmless(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def wants_colour() -> bool:
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    return on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def prints_to_stderr() -> AbstractContextManager[object]:
    """For while an author's handlers may run: a `print` of theirs must not land in our JSON."""
    return redirect_stdout(sys.stderr)


def command_line(home: Path, *words: str) -> str:
    """A command that can be pasted, and finds the same home."""
    elsewhere = [] if home == Path(".evalenv").absolute() else ["--home", str(home)]
    return shlex.join(["mcp-evalenv", *words, *elsewhere])


def typed_text(argument: str, name: str) -> str:
    """Text from the command line. In an ASCII locale Python hands over UTF-8 undecoded."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        return _decoded(os.fsencode(argument), "utf-8", name)
    return argument


def text_or_stdin(argument: str, name: str) -> str:
    """`-` stands for standard input."""
    if argument != "-":
        return typed_text(argument, name)
    from mcp_evalenv.spec.text_files import marked_encoding

    data = sys.stdin.buffer.read(_MOST_STDIN_BYTES + 1) if sys.stdin else b""
    if len(data) > _MOST_STDIN_BYTES:
        raise EvalEnvError(f"standard input is larger than the limit of {_MOST_STDIN_BYTES // MEGABYTE} MB")
    return _decoded(data, marked_encoding(data) or "utf-8", "standard input").replace("\r\n", "\n").removesuffix("\n")


def _decoded(data: bytes, encoding: str, name: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        cause = f"{name} is not {encoding.removesuffix('-sig').upper()} text (byte 0x{error.object[error.start]:02X})"
        raise EvalEnvError(f"{cause}\n  Convert it to UTF-8.") from None
