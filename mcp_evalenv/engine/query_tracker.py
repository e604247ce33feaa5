"""Follows a select's result through an attempt's states, and runs it only where pages that it reads were written."""

from collections import Counter
from collections.abc import Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import ref

from evalenv_audit.evidence import QueryResult
from evalenv_common.fields import Row
from evalenv_common.values import freeze
from mcp_evalenv.engine.btree import Tree, as_leaf, changed_pages, filtered_root, read_tree
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.database import Database
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import PAGE_SIZE, PageLookup, Pages
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import SQL_RESULT_ROWS

QUERY_ERRORS = (Fault, Refusal, KeyError, ValueError, OverflowError)

_FEWEST_PAGES_WORTH_SPLITTING = 16
_MOST_KEPT = 500_000
"""Rows and page numbers, in all the results on starting states."""


@dataclass(slots=True)
class _Result:
    version: int
    waited: int
    counts: Counter[Hashable]
    reads: set[int]
    """While these pages, the tree's and the time (if it was read) stay as they are, so does the result."""
    read_clock: bool
    tree: Tree | None
    """Of the table or index that the select filters. Empty if it does more, and None while it reads little."""


_at_start: dict[Hashable, _Result] = {}


@dataclass
class _RecordedPages:
    pages: PageLookup
    replaced: Pages = field(default_factory=dict)
    read: set[int] = field(default_factory=set)

    def get(self, number: int) -> bytes | None:
        self.read.add(number)
        return self.replaced.get(number) or self.pages.get(number)


class QueryTracker:
    """One select's result, moved forward from state to state.

    A filter's result is the sum of its results on each page of its table. So for a page that was written, the same
    statement runs on a database in which that page stands in for the table's root, with its old and its new content.
    """

    def __init__(self, history: History, statement: Statement) -> None:
        self._history, self._statement = history, statement
        self._result: _Result | None = None
        self._recorded = _RecordedPages({})
        self._page_reader: Database | None = None

    def move_to(self, version: int, scope: CallScope) -> QueryResult:
        """Call it within the scope, which has the state's time."""
        if (result := self._result) is None:
            self._result = self._first(version, scope)
            return QueryResult(self._result.counts, [])
        # Page 0 has the schema, which never changes, and counters that every write does.
        written = {number for pages in self._history.writes[result.version : version] for number in pages if number}
        tree = result.tree
        if tree and written:
            tree = read_tree(partial(self._page, version), min(tree[-1]), tree, written)
        if scope.waited == result.waited or not result.read_clock:
            # A whole run reports the error that the state really gives.
            with suppress(*QUERY_ERRORS):
                if (new := self._update(result, version, written, tree or {})) is not None:
                    result.version, result.waited, result.tree = version, scope.waited, tree
                    result.read_clock |= scope.clock_was_read
                    return QueryResult(result.counts, new)
        self._result, rows = self._run(version, scope, tree)
        return QueryResult(self._result.counts, _new_rows(rows, self._result.counts - result.counts, result.counts))

    def close(self) -> None:
        if self._page_reader:
            self._page_reader.close()

    def _first(self, version: int, scope: CallScope) -> _Result:
        if version:
            return self._run(version, scope)[0]
        key = ref(self._history.initial_state), self._statement.sql, scope.waited
        if (known := _at_start.get(key)) is None:
            if sum(len(kept.counts) + len(kept.reads) + 1000 for kept in list(_at_start.values())) > _MOST_KEPT:
                _at_start.clear()
            known = _at_start[key] = self._run(0, scope)[0]
        return replace(known, counts=known.counts.copy(), reads=known.reads.copy())

    def _run(self, version: int, scope: CallScope, tree: Tree | None = None) -> tuple[_Result, dict[Hashable, Row]]:
        history, rows = self._history, dict[Hashable, Row]()
        recorded = _RecordedPages(history.pages_at(version))
        # Only a new connection shows all that it reads. After the last write, that does not matter.
        with (
            history.reading(version)
            if version == history.version > 0
            else closing(Database(history.initial_state, recorded, writable=False))
        ) as database:
            counts = Counter(self._select(database, rows))
            if tree is None and len(recorded.read) >= _FEWEST_PAGES_WORTH_SPLITTING:
                root = filtered_root(database, self._statement.sql)
                tree = read_tree(partial(self._page, version), root, {}, set()) if root else {}
        return _Result(version, scope.waited, counts, recorded.read, scope.clock_was_read, tree), rows

    def _update(self, result: _Result, version: int, written: set[int], tree: Tree) -> list[tuple[Row, int]] | None:
        """Brings the counts up to date and gives the new rows, or gives None if the select must run in whole."""
        gone, come = changed_pages(result.tree or {}, tree, written)
        if not gone >= written & result.reads or len(gone) + len(come) > len(result.reads) // 2 + 1:
            return None
        if not gone:
            return []
        root, rows = min(tree[-1]), dict[Hashable, Row]()
        lost = Counter(row for page in self._on_pages(result.version, root, gone, {}) for row in page)
        pages = self._on_pages(version, root, come, rows)
        found = Counter(row for page in pages for row in page)
        if new := found - lost:
            # New rows must come in the order and the spelling of a whole run, which is known only within one page.
            is_spread = sum(not new.keys().isdisjoint(page) for page in pages) > 1
            if is_spread or any(result.counts[row] > lost[row] for row in new):
                return None
            if result.counts.total() + found.total() - lost.total() > SQL_RESULT_ROWS:
                return None
        listed = _new_rows(rows, new, result.counts)
        result.counts.update(found)
        result.counts.subtract(lost)
        result.reads |= self._recorded.read
        return listed

    def _on_pages(self, version: int, root: int, numbers: set[int], rows: dict[Hashable, Row]) -> list[list[Hashable]]:
        recorded, found = self._recorded, []
        # The last header, as SQLite keeps the size that the file had when it was opened.
        recorded.replaced[0] = self._page(self._history.version, 0)
        recorded.pages, recorded.read = self._history.pages_at(version), set()
        self._page_reader = self._page_reader or Database(self._history.initial_state, recorded, writable=False)
        for leaf in filter(None, (as_leaf(self._page(version, number)) for number in numbers)):
            recorded.replaced[root] = leaf
            recorded.read.discard(root)
            # It empties the page cache, which SQLITE_FCNTL_RESET_CACHE does not for an immutable file.
            self._page_reader.connection.release_memory()
            found.append(self._select(self._page_reader, rows))
            if root not in recorded.read:
                raise Fault("SQLite kept the page before this one")
        return found

    def _select(self, database: Database, rows: dict[Hashable, Row]) -> list[Hashable]:
        decoded = [self._statement.decode(values) for values in database.run(self._statement, {})]
        frozen = [freeze(row) for row in decoded]
        rows.update(zip(frozen, decoded, strict=True))
        return frozen

    def _page(self, version: int, number: int) -> bytes:
        template, offset = self._history.initial_state.catalog.template, number * PAGE_SIZE
        return self._history.pages_at(version).get(number) or template[offset : offset + PAGE_SIZE]


def _new_rows(rows: dict[Hashable, Row], new: Counter[Hashable], before: Counter[Hashable]) -> list[tuple[Row, int]]:
    return [(rows[row], before[row]) for row in new.elements()]
