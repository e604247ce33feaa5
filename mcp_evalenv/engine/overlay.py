"""A database file that exists only as changed pages over a read-only template."""

import mmap
import os
import threading
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import apsw

from mcp_evalenv.engine.call_scope import current_wait
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.limits import CHANGED_BYTES_PER_CALL, MEGABYTE

PAGE_SIZE = 4096
Pages = dict[int, bytes]
"""Pages by their position in the file, from 0."""
Template = bytes | mmap.mmap

ENGINE_LOCK = threading.RLock()
"""Guards what attempts share: inspectors and VFSes. No statement runs under it."""
if hasattr(os, "register_at_fork"):
    # A child would otherwise inherit a lock that a thread which it does not have will never release.
    os.register_at_fork(
        before=ENGINE_LOCK.acquire, after_in_parent=ENGINE_LOCK.release, after_in_child=ENGINE_LOCK.release
    )

_LARGEST_COPIED = 32 * MEGABYTE
_BLANK = bytes(PAGE_SIZE)
_PAGE_COUNT_IN_HEADER = slice(28, 32)
_JULIAN_MILLISECONDS_AT_EPOCH = 210_866_760_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class PageLookup(Protocol):
    """Finds a changed page by its number."""

    def get(self, number: int, /) -> bytes | None: ...


def map_template(path: Path) -> Template:
    """A small one is copied, as cutting a mapped file short would kill the process."""
    with path.open("rb") as file:
        if path.stat().st_size <= _LARGEST_COPIED:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def page_count(template: Template, pages: PageLookup) -> int:
    return int.from_bytes((pages.get(0) or template)[_PAGE_COUNT_IN_HEADER])


class Overlay:
    """SQLite's view of the file. Writes gather in `dirty`, and go no further unless the owner takes them."""

    # Python's exit may free APSW before a connection, whose closing then crashes the process as it calls its overlay.
    _keeps_alive = apsw

    def __init__(self, template: Template, pages: PageLookup, *, writable: bool) -> None:
        self.dirty: Pages = {}
        self.discarded = False
        """Its content no longer counts, so the rollback that follows need not be kept, and cannot fail."""
        self._template = template
        self.pages = pages
        # SQLite takes no error from these two, so they are not Python code, in which a deadline could strike.
        traits = apsw.SQLITE_IOCAP_POWERSAFE_OVERWRITE | (0 if writable else apsw.SQLITE_IOCAP_IMMUTABLE)
        self.xDeviceCharacteristics = partial(int, traits)
        self.xSectorSize = partial(int, PAGE_SIZE)

    def xRead(self, amount: int, offset: int) -> bytes:
        number, within = divmod(offset, PAGE_SIZE)
        page = self.dirty.get(number) or self.pages.get(number)
        if page is None:
            return self._template[offset : offset + amount] or _BLANK[:amount]
        return page if amount == PAGE_SIZE else page[within : within + amount]

    def xWrite(self, data: Any, offset: int) -> None:
        if self.discarded:
            return
        if len(self.dirty) * PAGE_SIZE > CHANGED_BYTES_PER_CALL:
            self.discarded = True
            raise Fault(f"one call changed more than the limit of {CHANGED_BYTES_PER_CALL // MEGABYTE} MB")
        self.dirty[offset // PAGE_SIZE] = bytes(data)

    def xFileSize(self) -> int:
        committed = int.from_bytes(self.xRead(PAGE_SIZE, 0)[_PAGE_COUNT_IN_HEADER])
        return max(committed, max(self.dirty, default=0) + 1) * PAGE_SIZE

    def xFileControl(self, operation: int, pointer: int) -> bool:
        return False

    def xCheckReservedLock(self) -> bool:
        return False

    def _nothing_to_do(self, *_: int) -> None:
        """An overlay has one connection and no disk."""

    xLock = xUnlock = xSync = xTruncate = xClose = _nothing_to_do


class FrozenVFS(apsw.VFS):
    """Ordinary files, with every form of SQL's "now" at the case's clock, plus the time that the attempt has waited."""

    def __init__(self, julian_milliseconds: int) -> None:
        self._now = julian_milliseconds
        self.name = f"evalenv-{type(self).__name__}-{self._now}"
        super().__init__(self.name, "")

    def xCurrentTimeInt64(self) -> int:
        return self._now + 1000 * current_wait()


class OverlayVFS(FrozenVFS):
    """Opens overlays by name."""

    _serial = count()

    def __init__(self, julian_milliseconds: int) -> None:
        self._offered: dict[str, Overlay] = {}
        super().__init__(julian_milliseconds)

    def offer(self, overlay: Overlay) -> str:
        """A file name under which the overlay opens, once."""
        name = f"overlay-{next(self._serial)}"
        self._offered[name] = overlay
        return name

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        if name is None:
            return super().xOpen(name, flags)
        flags[1] = flags[0]
        return self._offered.pop(name if isinstance(name, str) else name.filename())

    def xFullPathname(self, name: str) -> str:
        return name

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False

    def xDelete(self, filename: str, syncdir: bool) -> None:
        """Journals stay in memory, so there is nothing to delete."""


_registered = cache(OverlayVFS)
_registered_for_files = cache(FrozenVFS)


def vfs_at(clock: datetime) -> OverlayVFS:
    with ENGINE_LOCK:
        return _registered(_julian_milliseconds(clock))


def file_vfs_at(clock: datetime) -> FrozenVFS:
    with ENGINE_LOCK:
        return _registered_for_files(_julian_milliseconds(clock))


def _julian_milliseconds(clock: datetime) -> int:
    return _JULIAN_MILLISECONDS_AT_EPOCH + (clock - _EPOCH) // timedelta(milliseconds=1)
