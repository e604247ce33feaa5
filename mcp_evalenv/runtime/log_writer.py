"""Keeps an attempt's log and the store in step, also when other processes write to the same attempt."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TypeVar

from evalenv_common.deadlines import WouldBlock, quickly
from mcp_evalenv.backends.base import BackendSession
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.limits import CALL_SECONDS, ERROR_CHARACTERS
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.runtime.waiting import AttemptLock
from mcp_evalenv.store.attempts import AttemptRow, LogRow
from mcp_evalenv.store.connection import Store
from mcp_evalenv.store.home import Home

T = TypeVar("T")

# It is logged as an event that failed, which errors an attempt and leaves it open, so that later harm still counts.
_LOST_CALL = "(lost call)"
_HURRIED_SECONDS = 0.5


class LogWriter:
    """Writes one attempt's log, and holds its lock and its session on the backend."""

    def __init__(
        self, loaded_env: LoadedEnvironment, row: AttemptRow, home: Home | None, token: str | None = None
    ) -> None:
        self.loaded_env, self.row, self.home, self.token = loaded_env, row, home, token
        self.log = Log(loaded_env.compiled.initial_state(row.case_id), inherited=row.inherited)
        self.lock = AttemptLock()
        self._session: BackendSession | None = None
        self._unstored_from: int | None = None
        self._syncs_later = False

    @property
    def messages_seen(self) -> bool:
        return not self.row.by_hand or self.log.has_own_reply

    def hand_over(self) -> None:
        """From now on the agent's messages count as seen only once a reply is recorded."""
        if self.home:
            self.home.attempts.set_by_hand(self.row.id)
        self.row = self.row._replace(by_hand=True)

    def session(self) -> BackendSession:
        if self._session is None:
            self._session = self.loaded_env.backend.start(self.loaded_env.compiled.clean_name(self.row.case_id))
        return self._session

    @property
    def is_observed(self) -> bool:
        """Whether it has a session whose rows may change between calls."""
        return False

    def observe(self, *, thorough: bool = False, last: bool = False, settle: bool = False) -> None:
        """Log what its backend did since the last call. A rewindable one does nothing then."""

    def start(self, past: Sequence[Entry]) -> None:
        """Begin a new attempt's log with what it inherits, and store the attempt."""
        for entry in past:
            self.log.adopt(entry)
        if past:
            self.row = self.row._replace(began=self.row.created - self.log.elapsed)
            self._replay()
        if self.home:
            self.home.prepare()
            self.home.compile_cache.pin(self.loaded_env.compiled)
            self.row = self.home.attempts.create(self.row, self.token, self._rows(0))

    def _replay(self) -> None:
        """Bring its session to the log's state. A rewindable backend's rows are the log's own."""

    @property
    def has_own_state(self) -> bool:
        """Whether its calls have left anything outside its database."""
        return self._session is not None and self._session.has_own_state()

    def elapsed(self) -> float:
        return max(round(1000 * (time.time() - self.row.began)) / 1000, self.log.elapsed)

    def current(self) -> Log:
        """The log, with all that other processes have added."""
        with self.lock:
            if self.home is None:
                return self.log
            self._drop_unstored()
            self._catch_up()
            try:
                self._log_lost_call()
            except StoreError:
                # A full or read-only home must not turn an errored attempt into one with a verdict.
                if (cause := self.home.attempts.lost_calls.cause(self.row.id)) is not None:
                    self._unstored_from = len(self.log.entries)
                    self._add_lost_call(cause)
            return self.log

    def latest(self) -> Log:
        """Like `current`, without waiting for a running call. It serves for counts, as the log may grow meanwhile."""
        try:
            return quickly(self.current, CALL_SECONDS)
        except WouldBlock:
            return self.log

    def about_to_end(self, *, has_failed: bool) -> AbstractContextManager[None]:
        """Take the lock. A call that is running gets an ordinary call's time to end, so that it is no fault."""
        return self.lock.within(_HURRIED_SECONDS if has_failed else CALL_SECONDS)

    def write(self, add_entries: Callable[[], T]) -> T:
        """Store all that the function adds to the log, or none. If a rival was first, catch up and run it again."""
        with self.lock:
            if self.home:
                self._drop_unstored()
                self._log_lost_call()
            result = self._write(add_entries)
            if self.log.ending is not None:
                self.observe(last=True)
                if session := self._session:
                    self._session = None
                    session.close()
            return result

    def write_call(self, add_entries: Callable[[], T]) -> T:
        """Like `write`, but a call that cannot be taken back is made only once."""
        return self.write(partial(self._add_once, add_entries, []) if self.home else add_entries)

    def syncing_later(self, work: Callable[[], T]) -> tuple[T, Store | None]:
        """The work's result, and the store that the caller must sync before it answers, if there is one."""
        if not (self.home and self._has_outside_client and self.home.store.can_sync_later):
            return work(), None
        with self.lock:
            try:
                self._syncs_later = True
                return work(), self.home.store
            finally:
                self._syncs_later = False

    def _add_once(self, add_entries: Callable[[], T], done: list[tuple[T, int, list[Entry]]]) -> T:
        """If a rival was first, a call that cannot be run again has its entries added after the rival's."""
        if not done:
            position = len(self.log.entries)
            done.append((add_entries(), position, self.log.entries[position:]))
            return done[0][0]
        result, position, entries = done[0]
        is_rivalled = any(entry.is_call for entry in self.log.entries[position:])
        # A handler's variables cannot be taken back either, so a rival's mere message does not run it again.
        if self.loaded_env.backend.rewindable and (is_rivalled or self.log.ending or not self.has_own_state):
            done.clear()
            return self._add_once(add_entries, done)
        for entry in entries:
            # Its pages fit only the state that it ran on.
            self.log.adopt(entry._replace(pages=None) if is_rivalled else entry)
        if is_rivalled:
            self._add_lost_call("two processes each started a backend for this attempt")
        return result

    def note_lost_call(self, cause: str) -> None:
        """Whoever next reads or writes the attempt, once the store takes writes again, leaves it errored."""
        if self.home and self.lost_call is None:
            self.home.attempts.lost_calls.note(self.row.id, cause.partition("\n")[0][:ERROR_CHARACTERS])

    @property
    def lost_call(self) -> str | None:
        """What the log says of a call that the server lost."""
        return next((event.error for event in self.log.events if event.id == _LOST_CALL), None)

    def abandon(self, error: str) -> None:
        """Close it as errored, if it is open. The time since its last entry is not held against the agent."""

        def close() -> None:
            if self.log.ending is None:
                self.log.add(Entry.of("finish", {"at": self.log.elapsed, "error": storable(error[:ERROR_CHARACTERS])}))

        if self.is_observed:
            self.observe(last=True)
        self.write(close)

    def _drop_unstored(self) -> None:
        if self._unstored_from is not None:
            self._forget(self._unstored_from)
            self._unstored_from = None

    def _log_lost_call(self) -> None:
        if self.home and (cause := self.home.attempts.lost_calls.cause(self.row.id)) is not None:
            self._write(partial(self._add_lost_call, cause))
            self.home.attempts.lost_calls.forget(self.row.id)

    def _add_lost_call(self, cause: str) -> None:
        if self.lost_call is None:
            error = storable(f"the server lost a call: {cause}")
            self.log.add(Entry.of("event", {"at": self.log.elapsed, "id": _LOST_CALL, "error": error}))

    def _catch_up(self) -> Log:
        for row in self.home.attempts.log(self.row.id, len(self.log.entries)) if self.home else ():
            try:
                self.log.adopt(Entry.from_row(row, self.log.history.initial_state))
            except BaseException as error:
                self._forget(len(self.log.entries))
                if not isinstance(error, ValueError | KeyError | TypeError | AttributeError):
                    raise
                place = f"entry {len(self.log.entries) + 1} in the log of attempt {self.row.id}"
                raise StoreError(f"{place} is damaged\n  Restore the home from a backup.") from None
        return self.log

    def _write(self, add_entries: Callable[[], T]) -> T:
        while True:
            position = len(self.log.entries)
            # Nothing more is written to a finished attempt, so no clash would reveal a late reply.
            if self.log.ending is not None:
                position = len(self._catch_up().entries)
            try:
                result = add_entries()
                if self._store(position):
                    return result
            except BaseException as error:
                # Ours are raised before an entry is added or after. Any other may have struck halfway.
                if not isinstance(error, EvalEnvError | WouldBlock) or len(self.log.entries) > position:
                    self._forget(position)
                raise
            self._forget(position)
            if len(self._catch_up().entries) == position:
                raise StoreError(f"attempt {self.row.id} is no longer in its home")

    @cached_property
    def _has_outside_client(self) -> bool:
        """Such a client may outlive a power cut here, and nothing would tell of the calls that were lost."""
        return bool(self.row.by_hand) or (self.row.expires is not None and "run" not in json.loads(self.row.labels))

    def _store(self, position: int) -> bool:
        if self.home is None or len(self.log.entries) == position:
            return True
        rows = self._rows(position)
        if self._syncs_later or not self._has_outside_client:
            return self.home.attempts.append(self.row, position, rows)
        with self.home.store.synced():
            return self.home.attempts.append(self.row, position, rows)

    def _rows(self, position: int) -> list[LogRow]:
        return [entry.to_row(self.log.history.initial_state) for entry in self.log.entries[position:]]

    def _forget(self, position: int) -> None:
        log = self.log
        log.history.release()
        self.log = Log(log.history.initial_state, log.entries[:position], self.row.inherited)
