"""Stored runs, their results, and what agents' adapters noted. The bodies are JSON that `results` reads."""

import os
import socket
import time
from typing import NamedTuple

from mcp_evalenv.store.connection import Store
from mcp_evalenv.store.references import find_by_reference

HEARTBEAT_SECONDS = 1.0
# A slow handler blocks the runner's whole process, heartbeat and all.
_SILENT_TOO_LONG = 120.0


class RunRow(NamedTuple):
    """A run's row in the store."""

    number: int
    id: str
    created: float
    finished: float | None
    heartbeat: float
    host: str
    pid: int
    body: bytes

    @property
    def is_running(self) -> bool:
        if self.finished is not None or time.time() - self.heartbeat > _SILENT_TOO_LONG:
            return False
        return self.host != socket.gethostname() or _is_alive(self.pid)


# Bodies are read as bytes, so that one that is no longer UTF-8 does not hide the others.
_SELECT = f"select {', '.join(RunRow._fields[:-1])}, cast(body as blob) from runs"


class RunTable:
    """Reads and writes runs, their results and their traces."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, run_id: str, body: str, created: float | None = None) -> int:
        sql = "insert into runs (id, created, heartbeat, host, pid, body) values (?, ?, ?, ?, ?, ?) returning number"
        now = time.time()
        ((number,),) = self._store.rows(sql, [run_id, created or now, now, socket.gethostname(), os.getpid(), body])
        return int(number)

    def beat(self, number: int) -> bool:
        """Say that the run is alive. True if someone has asked it to stop."""
        sql = "update runs set heartbeat = ? where number = ? returning stop_asked"
        return any(asked for (asked,) in self._store.rows(sql, [time.time(), number]))

    def ask_to_stop(self, number: int) -> None:
        self._store.rows("update runs set stop_asked = 1 where number = ?", [number])

    def is_asked_to_stop(self, number: int) -> bool:
        return bool(self._store.rows("select 1 from runs where number = ? and stop_asked", [number]))

    def finish(self, number: int, at: float | None = None) -> None:
        self._store.rows("update runs set finished = ? where number = ?", [at or time.time(), number])

    def abandon(self, number: int) -> None:
        """It stays unfinished, and no longer counts as running."""
        self._store.rows("update runs set heartbeat = 0 where number = ?", [number])

    def put_result(self, number: int, experiment: str, case: str, trial: int, attempt: str | None, body: str) -> None:
        sql = (
            "insert or replace into results (run, experiment, case_id, trial, attempt, body) values (?, ?, ?, ?, ?, ?)"
        )
        self._store.rows(sql, [number, experiment, case, trial, attempt, body])

    def results(self, number: int) -> list[tuple[str, str, int, bytes]]:
        """Experiment, case, trial and body."""
        sql = "select experiment, case_id, trial, cast(body as blob) from results where run = ?"
        return self._store.rows(sql, [number])

    def results_stamp(self, number: int) -> tuple[float, ...]:
        """Changes whenever a result of the run is added, replaced or reviewed."""
        sql = (
            "select count(*), max(results.rowid), count(created), max(created) "
            "from results left join reviews using (attempt) where run = ?"
        )
        return tuple(self._store.rows(sql, [number])[0])

    def result_of(self, attempt: str) -> bytes | None:
        """In the newest run that has the attempt."""
        sql = "select cast(body as blob) from results where attempt = ? order by run desc limit 1"
        return next((body for (body,) in self._store.rows(sql, [attempt])), None)

    def grading_of(self, attempt: str) -> tuple[str, bool, bytes] | None:
        """The newest run that graded the attempt by its own rules, whether that was strict, and its result."""
        sql = (
            "select runs.id, iif(json_valid(runs.body), runs.body ->> 'strict', 0) is 1, cast(results.body as blob) "
            "from results join runs on runs.number = results.run where attempt = ? "
            "and iif(json_valid(runs.body), runs.body ->> 'regraded_from', null) is null order by run desc limit 1"
        )
        return next(((run, bool(strict), body) for run, strict, body in self._store.rows(sql, [attempt])), None)

    def find(self, reference: str) -> RunRow:
        mend = "`mcp-evalenv run` makes one, and --home chooses another home."
        return RunRow(*find_by_reference(self._store, _SELECT, "run", reference, mend))

    def newest(self) -> list[RunRow]:
        if not self._store.exists():
            return []
        return [RunRow(*row) for row in self._store.rows(f"{_SELECT} order by created desc, number desc")]

    def put_trace(self, attempt: str, body: str) -> None:
        self._store.rows("insert or replace into traces (attempt, body) values (?, ?)", [attempt, body])

    def trace(self, attempt: str) -> str | None:
        return next(
            (body for (body,) in self._store.rows("select body from traces where attempt = ?", [attempt])), None
        )


def _is_alive(pid: int) -> bool:
    # On Windows signal 0 is Ctrl-C.
    if os.name == "posix":
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return True
