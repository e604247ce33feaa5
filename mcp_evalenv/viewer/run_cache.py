"""Runs as the pages read them. Each is read again only when it has changed."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.reader import Staleness
from mcp_evalenv.results.records import Run, RunPlan, RunWarning
from mcp_evalenv.results.stored_runs import read_plans, read_run
from mcp_evalenv.results.summary import RunSummary, summarize, summary_of
from mcp_evalenv.results.text.run import headline
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.runs import RunRow

_MOST_RESULTS_KEPT = 200_000
# A large run that is under way is read at most a fifth of the time, however many pages watch it.
_REST_PER_READING = 4


class Digest(NamedTuple):
    """A run's summary and its headline."""

    summary: RunSummary
    headline: str


class _Reading(NamedTuple):
    digest: Digest
    stamp: tuple[object, ...]
    rest_until: float


class RunCache:
    """Keeps the runs that pages have read."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = threading.RLock()
        self._plans: dict[str, RunPlan] = {}
        self._readings: dict[str, _Reading] = {}
        self._runs: OrderedDict[str, Run] = OrderedDict()
        """The results too, of the runs that were used last."""

    def digest(self, row: RunRow) -> Digest:
        with self._lock:
            if not self._is_current(row):
                self._read(row)
            return self._readings[row.id].digest

    def whole(self, row: RunRow) -> tuple[Run, Digest]:
        with self._lock:
            if row.id not in self._runs or not self._is_current(row):
                self._read(row)
            self._runs.move_to_end(row.id)
            return self._runs[row.id], self._readings[row.id].digest

    def digests(self, rows: Sequence[RunRow]) -> tuple[list[Digest], list[RunWarning]]:
        """Those that can be read, and a warning for each of the others."""
        digests, warnings = [], []
        for row in rows:
            try:
                digests.append(self.digest(row))
            except StoreError as error:
                warnings.append(RunWarning(kind="unreadable", run=row.id, detail=str(error)))
        return digests, warnings

    def plans(self) -> dict[str, RunPlan]:
        """By run, newest first, of those that can be read."""
        self._plans = plans = read_plans(self._home, self._plans)
        return plans

    def staleness(self) -> Staleness:
        """Made afresh, as specs change on disk."""
        return Staleness(self._home, self.plans())

    def _stamp(self, row: RunRow) -> tuple[object, ...]:
        return row.finished, row.is_running, self._home.runs.results_stamp(row.number)

    def _is_current(self, row: RunRow) -> bool:
        if not (reading := self._readings.get(row.id)):
            return False
        return (row.is_running and time.monotonic() < reading.rest_until) or reading.stamp == self._stamp(row)

    def _read(self, row: RunRow) -> None:
        # Stamped first, so that a write during the reading is seen the next time.
        began, stamp = time.monotonic(), self._stamp(row)
        run = read_run(self._home, row)
        report = summarize(run)
        digest, now = Digest(summary_of(report), headline(report)), time.monotonic()
        self._readings[row.id] = _Reading(digest, stamp, now + (now - began) * _REST_PER_READING)
        self._runs[row.id] = run
        self._runs.move_to_end(row.id)
        # Two always stay, for a comparison.
        while len(self._runs) > 2 and sum(len(kept.results) for kept in self._runs.values()) > _MOST_RESULTS_KEPT:
            self._runs.popitem(last=False)
