"""An attempt's states: the pages that each of its writes left."""

from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from mcp_evalenv.engine.database import Database, InitialState
from mcp_evalenv.engine.overlay import PageLookup, Pages, page_count

_MOST_CONNECTIONS = 64
_MOST_PAST_READERS = 3

# A connection is only a cache. One that is in use is not here, so any of these may be closed at any time.
# Each use is one atomic operation: a deadline may strike between any two lines, and must not leave a lock held.
_idle: OrderedDict[Hashable, Database] = OrderedDict()


def _disconnect(key: Hashable) -> None:
    if database := _idle.pop(key, None):
        database.retire()


class History:
    """An attempt's states, for one thread at a time. Version 0 is the case's start, and each write adds one."""

    def __init__(self, initial_state: InitialState, writes: Iterable[Pages] = ()) -> None:
        self.initial_state = initial_state
        self.writes: list[Pages] = []
        self.page_count = 0
        self._key = object()
        self._head = dict(initial_state.start)
        self._written_at: dict[int, list[int]] = defaultdict(list)
        self._past: list[int] = []
        for pages in writes:
            self._append(pages)

    @property
    def version(self) -> int:
        return len(self.writes)

    @contextmanager
    def reading(self, version: int) -> Iterator[Database]:
        database = self.take_reader(version)
        try:
            yield database
        finally:
            self.give_back(database)

    def take_reader(self, version: int) -> Database:
        """A connection that nobody else uses until it is given back."""
        if version == 0:
            # All attempts at their start are in the very same state, so they share a warm connection.
            return _idle.pop(self.initial_state, None) or Database(
                self.initial_state, self.initial_state.start, writable=False, key=self.initial_state
            )
        if version == self.version:
            return self.take_writer()
        if version not in self._past:
            self._past.append(version)
            if len(self._past) > _MOST_PAST_READERS:
                _disconnect((self._key, self._past.pop(0)))
        key, past = (self._key, version), self.pages_at(version)
        return _idle.pop(key, None) or Database(self.initial_state, past, writable=False, key=key)

    def pages_at(self, version: int) -> PageLookup:
        return _Past(self.initial_state.start, self.writes, self._written_at, version)

    def take_writer(self) -> Database:
        return _idle.pop(self._key, None) or Database.writer(self.initial_state, self._head, self._key)

    def give_back(self, database: Database) -> None:
        if _idle.setdefault(database.key, database) is not database:
            database.close()
        elif len(_idle) > _MOST_CONNECTIONS:
            _idle.popitem(last=False)[1].retire()

    def keep_written(self, writer: Database) -> Pages:
        """Make a new version of what the writer has committed."""
        pages, writer.overlay.dirty = writer.overlay.dirty, {}
        if pages:
            self._append(pages)
            writer.page_count = page_count(self.initial_state.catalog.template, self._head)
        return pages

    def adopt(self, pages: Pages) -> None:
        """Make a new version of pages that were written elsewhere."""
        _disconnect(self._key)
        self._append(pages)

    def rewind(self, version: int) -> None:
        self.release()
        if version < self.version:
            kept = self.writes[:version]
            self.writes, self.page_count, self._written_at = [], 0, defaultdict(list)
            self._head = dict(self.initial_state.start)
            for pages in kept:
                self._append(pages)

    def release(self) -> None:
        """Close its idle connections. Any thread may, at any time."""
        _disconnect(self._key)
        for version in tuple(self._past):
            _disconnect((self._key, version))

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
