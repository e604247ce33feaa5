"""When each attempt's token last came, and how much of its rate it has used."""

import secrets
import time
from collections import OrderedDict
from contextlib import closing
from pathlib import Path

import apsw

# Enough for any client's handshake, however low the rate.
_SMALLEST_BURST = 10
_MOST_KEPT = 100_000
_SHARE_EVERY_SECONDS = 0.1
_BUSY_MILLISECONDS = 10_000
_TABLES = """
create table if not exists visits (attempt text primary key, seen real, spent real) without rowid;
create table if not exists instance (name text);
"""

Visit = tuple[float, float]
"""When, by the monotonic clock, and the requests that the rate has not yet made up for."""


class Visits:
    """Counts each token's requests, and remembers its latest."""

    def __init__(self) -> None:
        self._instance = secrets.token_hex(8)
        self._visits: OrderedDict[str, Visit] = OrderedDict()

    @property
    def instance(self) -> str:
        """Another one means that the server or one of its workers was restarted, and may have dropped requests."""
        return self._instance

    def count(self, attempt: str, rate: float | None) -> float:
        """Note a request. Past the rate, gives the seconds to wait; else 0."""
        self._visits[attempt], wait = _after(self._visits.pop(attempt, None), rate)
        if len(self._visits) > _MOST_KEPT:
            self._visits.popitem(last=False)
        return wait

    def last(self, attempt: str) -> float | None:
        return self._visits[attempt][0] if attempt in self._visits else None


class SharedVisits(Visits):
    """`Visits` for a server with several workers.

    Kept in a scratch file that a server's workers share, so that a token has one rate among them all.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._shared = apsw.Connection(str(path))
        self._shared.set_busy_timeout(_BUSY_MILLISECONDS)
        self._shared.pragma("synchronous", "off")

    @staticmethod
    def begin_instance(path: Path) -> None:
        """Before any worker starts, and whenever one has died."""
        with closing(apsw.Connection(str(path))) as connection:
            connection.set_busy_timeout(_BUSY_MILLISECONDS)
            connection.pragma("synchronous", "off")
            connection.pragma("journal_mode", "wal")
            connection.execute(_TABLES)
            connection.execute("insert or replace into instance (rowid, name) values (1, ?)", [secrets.token_hex(8)])

    @property
    def instance(self) -> str:
        return str(self._shared.execute("select name from instance").get)

    def count(self, attempt: str, rate: float | None) -> float:
        if rate is None:
            if time.monotonic() - (super().last(attempt) or 0) < _SHARE_EVERY_SECONDS:
                return 0
            super().count(attempt, None)
        self._shared.execute("begin immediate")
        try:
            visit, wait = _after(self._visit(attempt), rate)
            self._shared.execute("insert or replace into visits values (?, ?, ?)", [attempt, *visit])
        finally:
            self._shared.execute("commit")
        return wait

    def last(self, attempt: str) -> float | None:
        return visit[0] if (visit := self._visit(attempt)) else None

    def _visit(self, attempt: str) -> Visit | None:
        visit: Visit | None = self._shared.execute("select seen, spent from visits where attempt = ?", [attempt]).get
        return visit


def _after(visit: Visit | None, rate: float | None) -> tuple[Visit, float]:
    now = time.monotonic()
    if rate is None:
        return (now, 0), 0
    spent = max(0, visit[1] - (now - visit[0]) * rate) if visit else 0
    excess = spent + 1 - max(rate, _SMALLEST_BURST)
    return ((now, spent), excess / rate) if excess > 0 else ((now, spent + 1), 0)
