"""Logs what a backend does between calls: late writes, changes that no row tells of, and its own failure."""

import atexit
import threading
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mcp_evalenv.backends.base import Observation
from mcp_evalenv.backends.results import changes_json
from mcp_evalenv.engine.transaction import copy_changes
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import ERROR_CHARACTERS
from mcp_evalenv.runtime.log import Entry, Log, storable

if TYPE_CHECKING:
    from mcp_evalenv.runtime.log_writer import LogWriter

_START, _BACKEND = "(backend's start)", "(backend)"
_WATCH_SECONDS = 0.25

_watched: "weakref.WeakSet[LogWriter]" = weakref.WeakSet()


def log_observation(log: Log, found: Observation, at: float, *, is_start: bool = False) -> None:
    """A late write belongs to the call before it. What a backend writes as it starts is nobody's, as an event is."""
    version, broken, changes = log.history.version, found.broken, "[]"
    try:
        changes = changes_json(found.changes)
        copy_changes(log.history, found.changes)
    except Exception as error:
        broken = broken or f"its changes do not fit the entities: {error}"
    pages = log.history.writes[-1] if log.history.version > version else None
    untracked = [text for text in map(storable, found.untracked) if text not in log.untracked]
    if found.changes and (is_start or not log.calls):
        log.add(Entry.of("event", {"at": at, "id": _START}, pages, changes=changes))
    elif found.changes or untracked:
        fields: dict[str, Any] = {"at": at, "untracked": untracked or None}
        log.add(Entry.of("late", fields, pages, changes=changes))
    # An event that failed errors the attempt, even one whose goal was to do nothing.
    if broken and all(event.id != _BACKEND for event in log.events):
        log.add(Entry.of("event", {"at": at, "id": _BACKEND, "error": storable(broken[:ERROR_CHARACTERS])}))


def watch(log_writer: "LogWriter") -> None:
    """Keep a stored attempt's log whole for other processes, which may audit or finish it but have no session."""
    _watched.add(log_writer)
    # Registered anew, so that it runs before whatever closes the session at exit.
    atexit.unregister(_observe_at_exit)
    atexit.register(_observe_at_exit)
    threading.Thread(target=_watch, args=[weakref.ref(log_writer)], name="mcp-evalenv late writes", daemon=True).start()


def _watch(reference: "weakref.ref[LogWriter]") -> None:
    seen = compared = 0
    while True:
        time.sleep(_WATCH_SECONDS)
        if (log_writer := reference()) is None or not log_writer.is_observed:
            return
        with suppress(EvalEnvError):
            log = log_writer.current()
            # A whole comparison is slow, so it waits for a pause after a write.
            is_due = compared != log.history.version == seen
            log_writer.observe(thorough=is_due, last=log.ending is not None)
            seen, compared = log.history.version, seen if is_due else compared
        del log_writer


def _observe_at_exit() -> None:
    for log_writer in list(_watched):
        with suppress(EvalEnvError), log_writer.about_to_end(has_failed=True):
            log_writer.observe(last=True)
