"""Opens a private copy of an author's database."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import apsw

from evalenv_common.deadlines import check_deadline
from mcp_evalenv.compiler.imported.script import run_script
from mcp_evalenv.engine import functions
from mcp_evalenv.engine.overlay import file_vfs_at
from mcp_evalenv.errors import EvalEnvError

_HEADER = b"SQLite format 3\0"
_STEPS_BETWEEN_DEADLINE_CHECKS = 10_000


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
