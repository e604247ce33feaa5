"""An attempt's states: the pages that each of its writes left."""

from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable

from mcp_evalenv.engine.database import Database, World
from mcp_evalenv.engine.overlay import Pages

_MOST_CONNECTIONS = 64
_MOST_PAST_READERS = 3

# A connection is only a cache. Any of these may be closed between calls, and is opened again when needed.
_open: OrderedDict[Hashable, Database] = OrderedDict()


def _connection(key: Hashable, connect: Callable[[], Database]) -> Database:
    if (database := _open.get(key)) is not None:
        _open.move_to_end(key)
        return database
    if len(_open) >= _MOST_CONNECTIONS:
        _open.popitem(last=False)[1].close()
    database = _open[key] = connect()
    return database


def _disconnect(key: Hashable) -> None:
    if database := _open.pop(key, None):
        database.close()


class History:
    """Version 0 is the case's start, and each write adds one."""

    def __init__(self, world: World, writes: Iterable[Pages] = ()) -> None:
        self.world = world
        self.writes: list[Pages] = []
        self.page_count = 0
        self._key = object()
        self._head = dict(world.start)
        self._written_at: dict[int, list[int]] = defaultdict(list)
        self._past: list[int] = []
        for pages in writes:
            self._append(pages)

    @property
    def version(self) -> int:
        return len(self.writes)

    def reader(self, version: int) -> Database:
        if version == 0:
            # All attempts at their start are in the very same state, so they share a warm connection.
            return _connection(self.world, lambda: Database(self.world, self.world.start, writable=False))
        if version == self.version:
            return self.writer()
        if version not in self._past:
            self._past.append(version)
            if len(self._past) > _MOST_PAST_READERS:
                _disconnect((self._key, self._past.pop(0)))
        past = _Past(self.world.start, self.writes, self._written_at, version)
        return _connection((self._key, version), lambda: Database(self.world, past, writable=False))

    def writer(self) -> Database:
        return _connection(self._key, lambda: Database(self.world, self._head, writable=True))

    def keep_written(self) -> Pages:
        """Make a new version of what the writer has committed."""
        overlay = self.writer().overlay
        pages, overlay.dirty = overlay.dirty, {}
        if pages:
            self._append(pages)
        return pages

    def adopt(self, pages: Pages) -> None:
        """Make a new version of pages that were written elsewhere."""
        self.drop_writer()
        self._append(pages)

    def rewind(self, version: int) -> None:
        self.release()
        if version < self.version:
            kept = self.writes[:version]
            self.writes, self.page_count, self._written_at = [], 0, defaultdict(list)
            self._head = dict(self.world.start)
            for pages in kept:
                self._append(pages)

    def drop_writer(self) -> None:
        """Forget whatever was written and not kept."""
        _disconnect(self._key)

    def release(self) -> None:
        self.drop_writer()
        while self._past:
            _disconnect((self._key, self._past.pop()))

    def _append(self, pages: Pages) -> None:
        self.writes.append(pages)
        self.page_count += len(pages)
        self._head.update(pages)
        for number in pages:
            self._written_at[number].append(len(self.writes))


class _Past:
    """The pages as they stood at one version, found without merging the writes before it."""

    def __init__(self, start: Pages, writes: list[Pages], written_at: dict[int, list[int]], version: int) -> None:
        self._start, self._writes, self._written_at, self._version = start, writes, written_at, version

    def get(self, number: int) -> bytes | None:
        versions = self._written_at.get(number, ())
        if position := bisect_right(versions, self._version):
            return self._writes[versions[position - 1] - 1][number]
        return self._start.get(number)
