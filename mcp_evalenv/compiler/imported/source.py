"""Opens a private copy of an author's database."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import apsw

from evalenv_common.deadlines import DeadlineExceeded, check_deadline
from mcp_evalenv.compiler.imported.ddl import without_host_zone
from mcp_evalenv.engine import functions
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.overlay import file_vfs_at
from mcp_evalenv.engine.sql_text import tokens
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.limits import MEGABYTE, SCRIPT_BYTES, SCRIPT_SECONDS
from mcp_evalenv.spec.nodes import error_at
from mcp_evalenv.spec.text_files import marked_encoding, read_text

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

_HEADER = b"SQLite format 3\0"
_STEPS_BETWEEN_DEADLINE_CHECKS = 10_000


def run_script(connection: apsw.Connection, path: Path) -> None:
    """It has a second more for each MB of its length. Raises `SpecError`."""
    text, start = _read(path), 0

    def failure(offset: int, cause: str, mend: str) -> SpecError:
        return error_at(path, text.count("\n", 0, offset) + 1, cause[:300], mend)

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
        CallScope(seconds, lambda: "database").run_python(run)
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
    dialect = "The dialect is SQLite's; a pg_dump goes under `database: {postgres: FILE}`. End each statement with `;`."
    return str(error), dialect if "syntax error" in str(error) else ""


class BadDatabase(EvalEnvError):
    """The database as a whole cannot be used. The cause reads on from the file's name."""

    def __init__(self, cause: str, mend: str) -> None:
        super().__init__(f"{cause}\n  {mend}")
        self.cause, self.mend = cause, mend


def connect(path: Path, clock: datetime) -> apsw.Connection:
    """For SQL that came with the database: it repeats exactly, and reaches no other file."""
    connection = apsw.Connection(str(path), vfs=file_vfs_at(clock).name)
    connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
    for option in (apsw.SQLITE_DBCONFIG_DQS_DDL, apsw.SQLITE_DBCONFIG_DQS_DML):
        connection.config(option, 1)
    for name, function, arity in functions.SEEDED:
        connection.create_scalar_function(name, function, arity)
    return connection


def is_script(path: Path) -> bool:
    """Raises `BadDatabase` unless it is that or a SQLite file."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_HEADER))
    except OSError as error:
        raise BadDatabase(f"cannot be read: {error.strerror}", "Check its path and its permissions.") from None
    if not start:
        raise BadDatabase("is empty", "Give a SQLite file or a .sql script that has tables.")
    if start != _HEADER and path.suffix.lower() != ".sql":
        mend = "If it is encrypted, export a plain copy. A script's name ends in .sql, and data files go under `rows`."
        raise BadDatabase("is not a SQLite database", mend)
    return start != _HEADER


@contextmanager
def open_copy(files: Sequence[Path], clock: datetime) -> Iterator[apsw.Connection]:
    """`files` are the database and its journals. SQLite never opens those, as even a reader writes beside them."""
    path, *journals = files
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-") as folder:
        copy = Path(folder, "copy.db")
        if is_script(path):
            with closing(connect(copy, clock)) as connection:
                connection.set_progress_handler(check_deadline, _STEPS_BETWEEN_DEADLINE_CHECKS)
                run_script(connection, path)
        else:
            shutil.copyfile(path, copy)
            for journal in journals:
                shutil.copyfile(journal, f"{copy}-{journal.name.rpartition('-')[2]}")
        with closing(connect(copy, clock)) as connection:
            _check_intact(connection)
            yield connection


def _check_intact(connection: apsw.Connection) -> None:
    try:
        connection.execute("pragma synchronous = off; pragma ignore_check_constraints = on").fetchall()
        finding = connection.execute("pragma quick_check(1)").get
    except (apsw.CorruptError, apsw.NotADBError, UnicodeDecodeError) as error:
        finding = str(error)
    except apsw.SQLError as error:
        raise unusable(error) from None
    if finding != "ok":
        mend = "Copy it again while nothing writes to it, or try the .recover command of sqlite3."
        raise BadDatabase(f"is damaged: {finding.splitlines()[-1]}", mend)


def unusable(error: Exception, part: str = "") -> BadDatabase:
    mend = "Only SQLite's own functions, collations and modules are there. Drop what needs others from a copy."
    return BadDatabase(f"cannot be loaded: {part}{': ' if part else ''}{error}", mend)
