"""Read-only access to an attempt, for the rest of the harness. Users of the public API never need it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from evalenv_audit.evidence import CallRecord, EventRecord, MessageRecord
from mcp_evalenv.engine.database import Database
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, logged_evidence
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.log import FinishRecord, in_order


class AttemptView:
    """An attempt's case, its log, and its state at any call. Making one reads nothing from the store."""

    def __init__(self, attempt: Attempt) -> None:
        self._log_writer = log_writer = log_writer_of(attempt)
        self.row, self.home, self.loaded_env = log_writer.row, log_writer.home, log_writer.loaded_env
        self.compiled = log_writer.loaded_env.compiled
        self.case = self.compiled.case(attempt.case)
        self.entities = self.compiled.manifest.entities

    @contextmanager
    def current(self) -> Iterator[None]:
        """Read what other processes have added, and keep this one's threads from adding more meanwhile."""
        with self._log_writer.lock:
            self._log_writer.current()
            yield

    @property
    def calls(self) -> Sequence[CallRecord]:
        return self._log_writer.log.calls

    @property
    def events(self) -> Sequence[EventRecord]:
        return self._log_writer.log.events

    @property
    def messages(self) -> Sequence[MessageRecord]:
        return self._log_writer.log.messages

    @property
    def order(self) -> list[tuple[str, int]]:
        return in_order(self._log_writer.log)

    @property
    def inherited(self) -> int:
        """How many entries of `order` it has from the attempt that it was forked from."""
        past = self._log_writer.log.entries[: self.row.inherited]
        return sum(entry.kind in ("call", "event", "message") for entry in past)

    @property
    def unsaid(self) -> Sequence[str]:
        """What events have given the user to say since the user last spoke."""
        return self._log_writer.log.unsaid

    @property
    def ending(self) -> FinishRecord | None:
        return self._log_writer.log.ending

    @property
    def times(self) -> Mapping[str, Sequence[float]]:
        """For each kind of entry, when each was logged, in seconds since the attempt began."""
        return self._log_writer.log.times

    def elapsed(self) -> float:
        return self._log_writer.elapsed()

    def evidence(self) -> LogEvidence:
        with self.current():
            return logged_evidence(self._log_writer)

    @contextmanager
    def state_at(self, calls: int) -> Iterator[Database]:
        """The database after this many calls and their events."""
        with self._log_writer.lock:
            log = self._log_writer.log
            with log.history.reading(log.version_at(calls)) as database:
                yield database
