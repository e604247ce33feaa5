"""The store's one SQLite file, shared by every process that uses the home."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from mcp_evalenv.compiler.folder_locks import HOME_LOCK, lock_folder
from mcp_evalenv.errors import StoreError
from mcp_evalenv.store.migrations import APPLICATION_ID, MIGRATIONS

DURABLE_VARIABLE = "MCP_EVALENV_DURABLE"
_BUSY_SECONDS = 30
# Even the shortest sleep takes about as long.
_SECONDS_OF_A_WRITE = 0.00015
# Each checkpoint waits for the disk twice, and copies the same few index pages again.
_PAGES_BETWEEN_CHECKPOINTS = 4000
_CANNOT_WRITE = (apsw.ReadOnlyError, apsw.CantOpenError, apsw.FullError, apsw.IOError)

_opened: "weakref.WeakSet[Store]" = weakref.WeakSet()


# Keeps a process that closes the store from deleting its WAL while another still writes to it.
#
# SQLite's own locks are meant to, but a process loses them all when it reads or copies the store as a plain file. A
# lock on the folder survives that.


class Presence:
    """One open connection's mark on its home."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, os.getpid()
        self._lock = lock_folder(folder, shared=True)

    def leave(self, connection: apsw.Connection | None) -> None:
        """Call it just before the connection closes."""
        if self._process != os.getpid():
            return
        if self._lock is not None:
            os.close(self._lock)
        if connection is None:
            return
        with suppress(apsw.Error):
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(self._others_are_here()))

    def _others_are_here(self) -> bool:
        try:
            if (alone := lock_folder(self._folder, wait=False)) is not None:
                os.close(alone)
        except BlockingIOError:
            return True
        return False


class _BusyHandler:
    """Waits for another process's write. SQLite's own handler first sleeps a millisecond, which is many writes long."""

    def __init__(self) -> None:
        self._since = 0.0

    def __call__(self, earlier_tries: int) -> bool:
        if earlier_tries == 0:
            self._since = time.monotonic()
        waited = time.monotonic() - self._since
        if waited > _SECONDS_OF_A_WRITE:
            time.sleep(min(waited / 4, 0.02))
        return waited < _BUSY_SECONDS


class Store:
    """The home's SQLite database.

    Never open, hash or copy this file by other means while it is open: closing it there would drop our locks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = str(path)
        self.read_only = False
        """Set before the first use, it makes every write fail, and leaves an older store as it is."""
        self._connection: apsw.Connection | None = None
        self._leave: Callable[[], None] = lambda: None
        self._opener = 0
        self._inode: int | None = None
        self._inherited: list[apsw.Connection] = []
        self._snapshot_of: list[tuple[int, int] | None] | None = None
        """Set while the connection reads without locks: how the files stood when it was opened."""

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with HOME_LOCK:
            try:
                connection = self._connected()
                if self._snapshot_of is not None:
                    return self._snapshot_rows(sql, parameters)
                return connection.execute(sql, parameters).fetchall()
            except apsw.ConstraintError:
                raise
            except (apsw.Error, UnicodeDecodeError) as error:
                raise self._explained(error) from None

    def open_to_write(self) -> None:
        """Makes the store if there is none. Raises `StoreError` if it could be opened only as a snapshot."""
        self.rows("select 1")
        if self._snapshot_of is not None:
            with self.transaction():
                pass

    def existing_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """No rows if there is no store, as looking must not make one."""
        return self.rows(sql, parameters) if self.exists() else []

    def exists(self) -> bool:
        """Also lets go of a file that has been deleted or replaced, as whatever was written to it would be lost."""
        with HOME_LOCK:
            inode = self._inode_on_disk()
            if inode != self._inode:
                self.close()
            return inode is not None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside another, it is part of that one."""
        with HOME_LOCK:
            if self._in_transaction():
                yield
                return
            try:
                self.rows("begin immediate")
                yield
                self.rows("commit")
            finally:
                if self._in_transaction():
                    self.rows("rollback")

    @contextmanager
    def synced(self) -> Iterator[None]:
        """What the block commits survives a power cut, unless the variable says no."""
        with HOME_LOCK:
            if _durable() is not None or self._in_transaction():
                yield
                return
            self.rows("pragma synchronous = full")
            try:
                yield
            finally:
                self.rows("pragma synchronous = normal")

    @property
    def can_sync_later(self) -> bool:
        """Whether `sync` can stand in for `synced`. Python has no plain call for the full sync that macOS needs."""
        return sys.platform == "linux" and _durable() is None

    def sync(self) -> None:
        """Make all that has been committed survive a power cut. It keeps no writer waiting."""
        with HOME_LOCK:
            name = self._connected().filename_wal
        try:
            # SQLite keeps no lock on the WAL itself, so closing it drops none.
            with Path(name).open("r+b", buffering=0) as wal:
                os.fsync(wal)
        except OSError as error:
            raise StoreError(f"cannot sync {name}: {error.strerror}") from None

    def close(self) -> None:
        with HOME_LOCK:
            if self._connection and self._opener == os.getpid():
                self._leave()
                self._connection.close()
                self._connection = None

    def _in_transaction(self) -> bool:
        return self._connection is not None and self._opener == os.getpid() and self._connection.in_transaction

    def _snapshot_rows(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """No lock holds writers off, so an answer counts only if the files are still as they were."""
        while True:
            try:
                rows = self._connected().execute(sql, parameters).fetchall()
            except apsw.ReadOnlyError:
                if self.read_only:
                    raise
                # There may be room by now. If not, this fails with the real cause.
                self.close()
                return self._connected(or_snapshot=False).execute(sql, parameters).fetchall()
            except (apsw.Error, UnicodeDecodeError):
                if self._snapshot_of in (None, self._stamps()):
                    raise
            else:
                if self._snapshot_of in (None, self._stamps()):
                    return rows
            self.close()

    def _stamps(self) -> list[tuple[int, int] | None]:
        return [_stamp(f"{self.path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")]

    def _connected(self, *, or_snapshot: bool = True) -> apsw.Connection:
        if self._connection is None or self._opener != os.getpid():
            if self._connection is not None:
                # A forked child must neither use nor close its parent's connection.
                self._inherited.append(self._connection)
            # First, as `prune` may be about to replace the file.
            presence = Presence(self.path.parent)
            try:
                self._connection, self._opener = self._open(or_snapshot=or_snapshot), os.getpid()
            except BaseException:
                presence.leave(None)
                raise
            writer = self._connection if self._snapshot_of is None else None
            self._leave = leave = weakref.finalize(self, presence.leave, writer)
            leave.atexit = False
            if writer is None:
                # A reader of a full home must not keep `prune` from freeing it.
                leave()
            _opened.add(self)
            self._inode = self._inode_on_disk()
        return self._connection

    def _inode_on_disk(self) -> int | None:
        try:
            return os.stat(self._name).st_ino  # noqa: PTH116 - every call asks, and a Path takes longer
        except PermissionError as error:
            raise StoreError(f"cannot read {self.path}: {error.strerror}\n  Check its permissions.") from None
        except OSError:
            return None

    def _open(self, *, or_snapshot: bool) -> apsw.Connection:
        self._snapshot_of = None
        try:
            return self._open_to_read() if self.read_only else self._open_to_write()
        except _CANNOT_WRITE:
            if not (or_snapshot and self._inode_on_disk() and self.path.stat().st_size):
                raise
        return self._open_snapshot()

    def _open_to_write(self) -> apsw.Connection:
        with _closed_on_error(apsw.Connection(self._name)) as connection:
            self._set_up(connection)
            return connection

    def _open_to_read(self) -> apsw.Connection:
        # A writer that closes last would fold a killed process's WAL in. A reader would leave an empty one behind.
        flags = apsw.SQLITE_OPEN_READONLY if Path(f"{self.path}-wal").exists() else apsw.SQLITE_OPEN_READWRITE
        with _closed_on_error(apsw.Connection(self._name, flags)) as connection:
            return self._for_reading(connection)

    def _open_snapshot(self) -> apsw.Connection:
        """Even to read, SQLite makes the WAL's index beside the store. A full or read-only home forbids that."""
        stamps = self._stamps()
        has_wal = stamps[1] is not None and stamps[1][0] > 0
        options = f"vfs={'win32' if os.name == 'nt' else 'unix'}-none" if has_wal else "immutable=1"
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with _closed_on_error(apsw.Connection(f"{self.path.absolute().as_uri()}?{options}", flags)) as connection:
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
            # This keeps the index in memory.
            connection.pragma("locking_mode", "exclusive")
            reader = self._for_reading(connection)
        self._snapshot_of = stamps
        return reader

    def _for_reading(self, connection: apsw.Connection) -> apsw.Connection:
        """An older store is migrated in a temporary copy."""
        connection.set_busy_handler(_BusyHandler())
        if (version := self._version(connection)) == 0:
            raise StoreError(f"{self.path} is empty\n  Restore it from a backup, or choose another home.")
        if version < len(MIGRATIONS):
            with closing(connection) as older:
                connection = apsw.Connection("")
                with connection.backup("main", older, "main") as backup:
                    backup.step()
            self._set_up(connection)
        connection.pragma("query_only", True)
        return connection

    def _set_up(self, connection: apsw.Connection) -> None:
        connection.set_busy_handler(_BusyHandler())
        durable = _durable()
        connection.pragma("synchronous", "full" if durable else "normal")
        # On macOS a plain sync stops at the drive's cache.
        connection.pragma("fullfsync", durable is not False)
        connection.pragma("foreign_keys", True)
        connection.pragma("wal_autocheckpoint", _PAGES_BETWEEN_CHECKPOINTS)
        if self._version(connection) < len(MIGRATIONS):
            _switch_to_wal(connection)
            connection.execute("begin immediate")
            for step in MIGRATIONS[self._version(connection) :]:
                connection.execute(step).fetchall()
            connection.pragma("application_id", APPLICATION_ID)
            connection.pragma("user_version", len(MIGRATIONS))
            connection.execute("commit")
        if durable:
            # A process killed between its write and its sync left a call that a retry is about to acknowledge.
            connection.pragma("wal_checkpoint", "passive")

    def _version(self, connection: apsw.Connection) -> int:
        ((owner, version, tables),) = connection.execute(
            "select application_id, user_version, (select count(*) from sqlite_schema) "
            "from pragma_application_id, pragma_user_version"
        ).fetchall()
        assert isinstance(version, int)
        if (tables or version) and owner != APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database\n  Choose another home with --home.")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.path} was written by a newer mcp-evalenv: its format is {version}, "
                f"and this version reads up to {len(MIGRATIONS)}\n"
                "  Upgrade mcp-evalenv, or choose another home with --home."
            )
        return version

    def _explained(self, error: Exception) -> StoreError:
        if isinstance(error, apsw.CorruptError | apsw.NotADBError | apsw.SQLError | UnicodeDecodeError):
            return StoreError(f"{self.path} is damaged: {error}\n  Restore it from a backup, or choose another home.")
        if isinstance(error, apsw.BusyError):
            return StoreError(f"{self.path} stayed locked by another process for {_BUSY_SECONDS} s")
        if self.path.exists() and not os.access(self.path, os.R_OK):
            return StoreError(f"cannot read {self.path}: Permission denied\n  Check its permissions.")
        mend = (
            "Free some space, or" if isinstance(error, apsw.FullError | apsw.IOError) else "Check its permissions, or"
        )
        return StoreError(f"cannot write to {self.path}: {error}\n  {mend} choose another home with --home.")


@contextmanager
def _closed_on_error(connection: apsw.Connection) -> Iterator[apsw.Connection]:
    """Left to the collector, a half-made migration would keep every other process locked out."""
    try:
        yield connection
    except BaseException:
        connection.close(True)
        raise


def _durable() -> bool | None:
    """None if the variable is not set."""
    value = os.environ.get(DURABLE_VARIABLE, "").lower()
    return value not in ("0", "false", "no", "off") if value else None


def _stamp(file: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(file).stat()
        return status.st_size, status.st_mtime_ns
    return None


@atexit.register
def _close_all() -> None:
    """So that the last process leaves one whole file. A thread that is still at work must not hold the exit up."""
    if HOME_LOCK.acquire(blocking=False):
        try:
            for store in list(_opened):
                with suppress(apsw.Error):
                    store.close()
        finally:
            HOME_LOCK.release()


def _switch_to_wal(connection: apsw.Connection) -> None:
    """SQLite does not wait for a rival here by itself."""
    give_up = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.pragma("journal_mode", "wal")
            return
        except apsw.BusyError:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.01)
