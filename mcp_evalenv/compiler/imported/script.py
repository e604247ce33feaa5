"""Runs a .sql script, a statement at a time so that an error has its line."""

import re
from collections.abc import Iterator
from pathlib import Path

import apsw

from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.text import printable
from mcp_evalenv.compiler.imported.ddl import without_host_zone
from mcp_evalenv.engine.call_scope import Guard
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import tokens
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import MEGABYTE, SCRIPT_BYTES, SCRIPT_SECONDS
from mcp_evalenv.spec.text_files import marked_encoding, read_text

"""A script has a second more for each MB of its length."""

_SETTINGS = """
    pragma journal_mode = memory; pragma locking_mode = exclusive; pragma synchronous = off;
    pragma recursive_triggers = off; pragma page_size = 4096; pragma max_page_count = 1048576
"""
_SEMICOLON_OR_QUOTED = re.compile(r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""", re.DOTALL)
# These change what a script does, or only read. The others tune a file that is thrown away, or the whole process.
_HEEDED_PRAGMAS = re.compile(
    r"(defer_)?foreign_keys|writable_schema|recursive_triggers|ignore_check_constraints|legacy_alter_table"
    r"|case_sensitive_like|data_version|(table|index|foreign_key)_\w+"
)
_OTHER_FILES = "A script builds one database, and reaches no other file."


def run_script(connection: apsw.Connection, path: Path) -> None:
    """Raises `SpecError`."""
    text, start = _read(path), 0

    def failure(offset: int, cause: str, mend: str) -> SpecError:
        return SpecError([Problem(str(path), text.count("\n", 0, offset) + 1, "", printable(cause[:300]), mend)])

    def run() -> None:
        nonlocal start
        begun = 0
        for start, sql in _statements(text):
            begun = begun if connection.in_transaction else start
            try:
                _execute(connection, sql)
            except (apsw.Error, Fault, ValueError) as error:
                within = sql.encode()[: max(getattr(error, "error_offset", 0), 0)].decode(errors="ignore")
                raise failure(start + len(within), *_explained(error, sql)) from None
        if connection.in_transaction:
            raise failure(begun, "this transaction is never committed", "Add COMMIT; or see if the file was cut short.")

    connection.execute(_SETTINGS).fetchall()
    connection.authorizer = _authorize
    seconds = SCRIPT_SECONDS + len(text) // MEGABYTE
    try:
        Guard(seconds, lambda: "database").run_python(run)
    except DeadlineExceeded:
        mend = "Look for a recursion with no end, or run the script yourself and give the SQLite file."
        raise failure(start, f"the script ran past its deadline of {seconds:g} s", mend) from None


def _read(path: Path) -> str:
    text, data = read_text(path, SCRIPT_BYTES), path.read_bytes()
    # Where lines end in a plain LF, a CR belongs to a value.
    if b"\r" in data and re.search(r";\n", exact := data.decode(marked_encoding(data) or "utf-8", "replace")):
        return exact
    return text


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each from its first word, with that word's offset."""
    start = 0
    for end in (*(found.end() for found in _SEMICOLON_OR_QUOTED.finditer(text) if found[0] == ";"), len(text)):
        sql = text[start:end]
        if end == len(text) or "\0" in sql or apsw.complete(sql):
            if first := next(tokens(sql), None):
                yield start + first.start(), sql[first.start() :]
            start = end


def _execute(connection: apsw.Connection, sql: str) -> None:
    if sql[:6].lower() == "vacuum" and "into" not in (word[0].lower() for word in tokens(sql)):
        return
    for _ in connection.execute(without_host_zone(sql), can_cache=False):
        pass


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == apsw.SQLITE_PRAGMA and second is not None and not _HEEDED_PRAGMAS.fullmatch(str(first).lower()):
        return apsw.SQLITE_IGNORE
    loads_code = action == apsw.SQLITE_FUNCTION and second in ("load_extension", "fts3_tokenizer")
    return apsw.SQLITE_DENY if loads_code or action == apsw.SQLITE_ATTACH else apsw.SQLITE_OK


def _explained(error: Exception, sql: str) -> tuple[str, str]:
    if sql.startswith("."):
        return f"{sql.split()[0]} is a command of the sqlite3 shell, and no SQL", "Remove it, or give the SQLite file."
    if sql[:6].lower() in ("attach", "vacuum"):
        return f"{'ATTACH' if sql[0] in 'aA' else 'VACUUM INTO'} is not allowed", _OTHER_FILES
    if "not authorized" in str(error):
        return "extensions are not allowed", _OTHER_FILES
    if isinstance(error, apsw.FullError):
        return "the database outgrew the disk, or the limit of 4 GB for a script", "Give a SQLite file instead."
    if isinstance(error, apsw.BindingsError):
        return "a script cannot have parameters", "Write the value in its place."
    if "incomplete input" in str(error) or "unrecognized token" in str(error):
        return str(error).splitlines()[0], "Close each quote and parenthesis, and see if the file was cut short."
    dialect = "The dialect is SQLite's: convert a dump of MySQL or PostgreSQL first. End each statement with `;`."
    return str(error), dialect if "syntax error" in str(error) else ""
