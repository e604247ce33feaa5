"""Keeps an attempt's log and the store in step, also when other processes write to the same attempt."""

import atexit
import json
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, TypeVar, cast

from evalenv_audit.evidence import CallRecord
from evalenv_common.deadlines import WouldBlock, before_waiting, quickly
from evalenv_common.json import dump_json
from evalenv_common.text import plural
from mcp_evalenv.backends.base import BackendSession, Observation, ObservedSession, StartsAhead
from mcp_evalenv.backends.choice import ReplayingSession, is_replayable
from mcp_evalenv.compiler.wait_tool import WAIT_TOOL
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.limits import CALL_SECONDS, ERROR_CHARACTERS
from mcp_evalenv.runtime.late_changes import log_observation
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.runtime.waiting import AttemptLock
from mcp_evalenv.store.attempts import AttemptRow, LogRow, new_token
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id

T = TypeVar("T")

# It is logged as an event that failed, which errors an attempt and leaves it open, so that later harm still counts.
_LOST_CALL = "(lost call)"
_HURRIED_SECONDS = 0.5
_WATCH_SECONDS = 0.25
_SETTLE_SECONDS = 15.0

_watched: "weakref.WeakSet[LogWriter]" = weakref.WeakSet()


@dataclass(frozen=True)
class AttemptOptions:
    """Where to store an attempt, its labels and its token's lifetime."""

    home: Home | None = None
    ttl: float | None = None
    by_hand: bool = False
    slot: str | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)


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

    @classmethod
    def begin(
        cls,
        loaded_env: LoadedEnvironment,
        case: str,
        options: AttemptOptions,
        past: Sequence[Entry] = (),
        parent: str | None = None,
    ) -> "LogWriter":
        if options.ttl is not None and not (0 < options.ttl < math.inf):
            raise EvalEnvError(f"the ttl must be a positive number of seconds, and is {options.ttl}")
        if options.ttl is not None and options.home is None:
            raise EvalEnvError("a ttl is for a token, and an attempt in memory has none\n  Give a home as well.")
        has_calls = any(entry.is_call for entry in past)
        if has_calls and not (loaded_env.backend.rewindable or is_replayable(loaded_env.compiled)):
            raise EvalEnvError(
                f"the backend of {loaded_env.manifest.name} cannot copy its state, "
                "so an attempt cannot start after a call\n"
                "  Start a new attempt."
            )
        if not (has_calls or loaded_env.backend.rewindable):
            # What a backend writes as it starts, the new attempt's own will write again.
            past = list(takewhile(lambda entry: not entry.pages, past))
        now = time.time()
        row = AttemptRow(
            number=0,
            id=new_id(),
            environment=loaded_env.manifest.name,
            case_id=case,
            compiled=loaded_env.compiled.id,
            created=now,
            began=now,
            expires=options.ttl and now + options.ttl,
            by_hand=options.by_hand,
            parent=parent,
            inherited=len(past),
            labels=dump_json(options.labels),
            slot=options.slot,
        )
        log_writer = cls(loaded_env, row, options.home, new_token() if options.home else None)
        for entry in past:
            log_writer.log.adopt(entry)
        log_writer.row = row._replace(began=now - log_writer.log.elapsed)
        if has_calls and is_replayable(loaded_env.compiled):
            log_writer._replay()
        if options.home:
            options.home.prepare()
            options.home.compile_cache.pin(loaded_env.compiled)
            log_writer.row = options.home.attempts.create(log_writer.row, log_writer.token, log_writer._rows(0))
        if isinstance(loaded_env.backend, StartsAhead):
            loaded_env.backend.prepare()
        return log_writer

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
            if isinstance(self._session, ObservedSession):
                log_observation(self.log, self._session.observe(), self.elapsed(), is_start=True)
                if self.home:
                    _watch(self)
        return self._session

    @property
    def is_observed(self) -> bool:
        """Whether it has a session whose rows may change between calls."""
        return isinstance(self._session, ObservedSession)

    def observe(self, *, thorough: bool = False, last: bool = False, settle: bool = False) -> None:
        """Log what its backend did since the last call.

        With `last`, the backend is ended first. That and `settle` also log that the comparison is complete.
        """
        with self.lock:
            if not isinstance(session := self._session, ObservedSession):
                if last:
                    self._await_settling()
                return
            before_waiting()
            if last:
                session.stop()
            found = session.observe(thorough=thorough or last or settle)
            try:
                if any(found):
                    self._drop_unstored()
                    self._write(lambda: log_observation(self.log, found, self.elapsed()))
                if last or (settle and not found.changes):
                    self._write(self._add_settled)
            except StoreError as error:
                self.note_lost_call(str(error))
                raise
            finally:
                if last:
                    self._session = None
                    session.close()

    @property
    def is_settled(self) -> bool:
        """Whether a server's database was compared whole after its last write. An empty late entry says so."""
        backend = self.loaded_env.manifest.backend
        if not (self.home and backend and backend.server and self._calls_to_backend()):
            return True
        latest = next(
            entry for entry in reversed(self.log.entries) if entry.is_call or entry.kind == "late" or entry.pages
        )
        return latest.kind == "late" and not latest.pages

    def _add_settled(self) -> None:
        if not self.is_settled:
            self.log.add(Entry.of("late", {"at": self.log.elapsed}))

    def _await_settling(self) -> None:
        """The server is another process's. A verdict without its last comparison could be a false pass."""
        if self.home is None or self.loaded_env.backend.rewindable or self.current().ending is not None:
            return
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not self.is_settled and time.monotonic() < deadline:
            before_waiting()
            time.sleep(_WATCH_SECONDS / 5)
            self.current()
        if not self.is_settled:
            lost = Observation(broken="the process that has its server did not report what the last call left behind")
            self._write(lambda: log_observation(self.log, lost, self.log.elapsed))

    @property
    def has_own_state(self) -> bool:
        """Whether its calls have left anything outside its database."""
        return self._session is not None and self._session.has_own_state()

    def elapsed(self) -> float:
        return max(round(time.time() - self.row.began, 3), self.log.elapsed)

    def current(self) -> Log:
        """The log, with all that other processes have added."""
        with self.lock:
            self._drop_unstored()
            self._catch_up()
            try:
                self._log_lost_call()
            except StoreError:
                # A full or read-only home must not turn an errored attempt into one with a verdict.
                if self.home and (cause := self.home.attempts.lost_calls.cause(self.row.id)) is not None:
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
            self._drop_unstored()
            self._log_lost_call()
            result = self._write(add_entries)
            if self.log.ending is not None:
                self.observe(last=True)
            if self.log.ending is not None and self._session:
                session, self._session = self._session, None
                session.close()
            return result

    def write_call(self, add_entries: Callable[[], T]) -> T:
        """Like `write`, but a backend that cannot take a call back gets it only once."""
        with self.lock:
            if not self.loaded_env.backend.rewindable:
                before_waiting()
                self.observe()
                log = self.current()
                if log.ending is None and is_replayable(self.loaded_env.compiled):
                    self._replay()
                elif self._session is None and log.ending is None and self._calls_to_backend():
                    raise EvalEnvError(
                        f"attempt {self.row.id} has its state in a backend that another process started\n"
                        "  Send its calls to that process, or start a new attempt."
                    )
            return self.write(partial(self._add_once, add_entries, []))

    def _calls_to_backend(self) -> list[CallRecord]:
        case = self.loaded_env.compiled.case(self.row.case_id)
        calls = self.log.all_calls if case.user_tools else self.log.calls
        return [call for call in calls if _reached_backend(call) and not (case.wait_tool and call.tool == WAIT_TOOL)]

    def _replay(self) -> None:
        """Bring its session to the log's state, if another session made some of the calls."""
        if not (calls := self._calls_to_backend()):
            return
        before_waiting()
        self.loaded_env.compiled.handlers.require_trust()
        session = cast(ReplayingSession, self.session())
        try:
            session.catch_up(calls)
        except BaseException as error:
            self._session = None
            session.close()
            if not isinstance(error, EvalEnvError):
                raise
            raise EvalEnvError(
                f"the backend of {self.loaded_env.manifest.name} cannot copy its state, "
                f"and when the earlier calls were run again, {error}\n  Start a new attempt."
            ) from None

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

    def fork(self, at: int | None, options: AttemptOptions | None = None) -> "LogWriter":
        with self.lock:
            log = self.current()
            if at is not None and not 0 <= at <= len(log.calls):
                made = plural(len(log.calls), "call")
                raise EvalEnvError(
                    f"cannot fork at {at}: attempt {self.row.id} has {made}, so choose from 0 to {len(log.calls)}"
                )
            past = log.before_call((len(log.calls) if at is None else at) + 1)
            options = options or AttemptOptions(self.home)
            # What went unseen before the fork is unseen in it too.
            unseen = not self.messages_seen and bool(past)
            return LogWriter.begin(
                self.loaded_env,
                self.row.case_id,
                replace(options, by_hand=options.by_hand or unseen),
                past,
                self.row.id,
            )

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
        with self.home.store.synced() if self._has_outside_client else nullcontext():
            return self.home.attempts.append(self.row.id, position, rows)

    def _rows(self, position: int) -> list[LogRow]:
        return [entry.to_row(self.log.history.initial_state) for entry in self.log.entries[position:]]

    def _forget(self, position: int) -> None:
        log = self.log
        log.history.release()
        self.log = Log(log.history.initial_state, log.entries[:position], self.row.inherited)


def _reached_backend(call: CallRecord) -> bool:
    return call.outcome not in ("invalid", "unavailable")


def _watch(log_writer: LogWriter) -> None:
    """Keep a stored attempt's log whole for other processes, which may audit or finish it but have no session."""
    _watched.add(log_writer)
    # Registered anew, so that it runs before whatever closes the session at exit.
    atexit.unregister(_observe_at_exit)
    atexit.register(_observe_at_exit)
    threading.Thread(
        target=_keep_observing, args=[weakref.ref(log_writer)], name="mcp-evalenv late writes", daemon=True
    ).start()


def _keep_observing(reference: weakref.ref[LogWriter]) -> None:
    seen = 0
    while True:
        time.sleep(_WATCH_SECONDS)
        if (log_writer := reference()) is None or not log_writer.is_observed:
            return
        with suppress(EvalEnvError):
            log = log_writer.current()
            with log_writer.lock:
                # A whole comparison is slow, so it waits for a pause.
                is_due = seen == len(log_writer.log.entries) and not log_writer.is_settled
                log_writer.observe(settle=is_due, last=log.ending is not None)
                seen = len(log_writer.log.entries)
        del log_writer


def _observe_at_exit() -> None:
    for log_writer in list(_watched):
        with suppress(EvalEnvError), log_writer.about_to_end(has_failed=True):
            log_writer.observe(last=True)
