"""Shrinks a store whose own disk has no room for the WAL and the vacuum that this takes."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mcp_evalenv.compiler.folder_locks import lock_folder
from mcp_evalenv.errors import StoreError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.store.home import Home

_SPARE_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")
_PREFIX = "mcp-evalenv-store-"
_SET_ASIDE = ".store.db.old"


def finish_relocation(home: Home) -> None:
    """Brings the store back if a process was killed while `store.db` was a link to the copy."""
    if _is_relocated(home) and home.store.exists():
        with store_with_room(home) as roomy:
            roomy.store.rows("pragma wal_checkpoint(truncate)")


@contextmanager
def store_with_room(home: Home) -> Iterator[Home]:
    """A home with a copy of the store, on another disk, which replaces the store once the block succeeds.

    It is the home itself if that has room, if another process uses it, or if no other disk has room.
    """
    source, relocated = home.store.path.resolve(), _is_relocated(home)
    files = {"store.db": source, "store.db-wal": Path(f"{source}-wal")}
    size = sum(file.stat().st_size for file in files.values() if file.exists())
    cramped = _free(home.path) < 2 * size + MEGABYTE and os.access(source, os.W_OK) and not home.store.path.is_symlink()
    spare = _spare_folder(3 * size + MEGABYTE) if cramped or relocated else None
    with ExitStack() as stack:
        if spare is None or not _lock_out_others(home, stack):
            yield home
            return
        copy = Home(tempfile.mkdtemp(prefix=_PREFIX, dir=spare))
        try:
            for name, file in files.items():
                if file.exists():
                    shutil.copyfile(file, copy.path / name)
            yield copy
            copy.store.close()
            _write_back(copy.store.path, home)
        except OSError as error:
            raise StoreError(
                f"cannot rewrite {home.store.path}: {error}\n  Free some space, and prune again."
            ) from None
        finally:
            copy.store.close()
            for folder in (copy.path, source.parent) if relocated else (copy.path,):
                if folder.name.startswith(_PREFIX) and home.store.path.resolve().parent != folder.resolve():
                    shutil.rmtree(folder, ignore_errors=True)


def _is_relocated(home: Home) -> bool:
    return home.store.path.is_symlink() and (home.path / _SET_ASIDE).exists()


def _lock_out_others(home: Home, locks: ExitStack) -> bool:
    home.store.close()
    with suppress(BlockingIOError):
        if (lock := lock_folder(home.path, wait=False)) is not None:
            locks.callback(os.close, lock)
            return True
    return False


def _write_back(copy: Path, home: Home) -> None:
    """Over the old file's blocks, as the disk may give no others. Meanwhile a link keeps the home whole."""
    store, old, link = home.store.path, home.path / _SET_ASIDE, home.path / ".store.db.link"
    _sync(copy, copy.parent, copy.parent.parent)
    if not _is_relocated(home):
        old.unlink(missing_ok=True)
        old.hardlink_to(store)
    link.unlink(missing_ok=True)
    link.symlink_to(copy)
    link.replace(store)
    _sync(home.path)
    for suffix in ("-wal", "-shm"):
        Path(f"{store}{suffix}").unlink(missing_ok=True)
    with copy.open("rb") as new, old.open("r+b") as file:
        shutil.copyfileobj(new, file)
        file.truncate()
    _sync(old, home.path)
    old.replace(store)
    _sync(home.path)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _spare_folder(room: int) -> str | None:
    folders = filter(None, (os.environ.get("TMPDIR"), *_SPARE_FOLDERS))
    return next((folder for folder in folders if os.access(folder, os.W_OK) and _free(folder) > room), None)


def _free(folder: Path | str) -> int:
    return shutil.disk_usage(folder).free
