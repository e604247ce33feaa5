"""The log of an attempt whose backend keeps its own rows, and can neither take a call back nor be copied."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast

from evalenv_audit.evidence import CallRecord
from evalenv_common.deadlines import before_waiting
from mcp_evalenv.backends.base import BackendSession, Observation, ObservedSession, StartsAhead
from mcp_evalenv.backends.choice import ReplayingSession, is_replayable
from mcp_evalenv.compiler.manifest import WAIT_TOOL
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.runtime.late_changes import log_observation
from mcp_evalenv.runtime.log import Entry
from mcp_evalenv.runtime.log_writer import LogWriter

T = TypeVar("T")

_WATCH_SECONDS = 0.25
_SETTLE_SECONDS = 15.0

_watched: "weakref.WeakSet[OutsideLogWriter]" = weakref.WeakSet()


class OutsideLogWriter(LogWriter):
    """Also logs what the backend changes between calls, and replays calls for a session that has not seen them."""

    def start(self, past: Sequence[Entry]) -> None:
        super().start(past)
        if isinstance(self.loaded_env.backend, StartsAhead):
            self.loaded_env.backend.prepare()

    def session(self) -> BackendSession:
        if self._session is None and isinstance(session := super().session(), ObservedSession):
            log_observation(self.log, session.observe(), self.elapsed(), is_start=True)
            if self.home:
                _watch(self)
        return super().session()

    @property
    def is_observed(self) -> bool:
        return isinstance(self._session, ObservedSession)

    def observe(self, *, thorough: bool = False, last: bool = False, settle: bool = False) -> None:
        """With `last`, the backend is ended first. That and `settle` also log that the comparison is complete."""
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
        if self.home is None or self.current().ending is not None:
            return
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not self.is_settled and time.monotonic() < deadline:
            before_waiting()
            time.sleep(_WATCH_SECONDS / 5)
            self.current()
        if not self.is_settled:
            lost = Observation(broken="the process that has its server did not report what the last call left behind")
            self._write(lambda: log_observation(self.log, lost, self.log.elapsed))

    def write_call(self, add_entries: Callable[[], T]) -> T:
        with self.lock:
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
            return super().write_call(add_entries)

    def _calls_to_backend(self) -> list[CallRecord]:
        case = self.loaded_env.compiled.case(self.row.case_id)
        calls = self.log.all_calls if case.user_tools else self.log.calls
        return [call for call in calls if _reached_backend(call) and not (case.wait_tool and call.tool == WAIT_TOOL)]

    def _replay(self) -> None:
        """If another session made some of the calls."""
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


def _reached_backend(call: CallRecord) -> bool:
    return call.outcome not in ("invalid", "unavailable")


def _watch(log_writer: OutsideLogWriter) -> None:
    """Keep a stored attempt's log whole for other processes, which may audit or finish it but have no session."""
    _watched.add(log_writer)
    # Registered anew, so that it runs before whatever closes the session at exit.
    atexit.unregister(_observe_at_exit)
    atexit.register(_observe_at_exit)
    threading.Thread(
        target=_keep_observing, args=[weakref.ref(log_writer)], name="mcp-evalenv late writes", daemon=True
    ).start()


def _keep_observing(reference: weakref.ref[OutsideLogWriter]) -> None:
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
