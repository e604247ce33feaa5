"""Logs what a backend does between calls: late writes, changes that no row tells of, and its own failure."""

from typing import Any

from mcp_evalenv.backends.base import Observation
from mcp_evalenv.backends.results import changes_json
from mcp_evalenv.engine.transaction import copy_changes
from mcp_evalenv.limits import ERROR_CHARACTERS
from mcp_evalenv.runtime.log import Entry, Log, storable

BACKEND_START, _BACKEND = "(backend's start)", "(backend)"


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
    if found.changes and (is_start or not any(log.outcomes.values())):
        log.add(Entry.of("event", {"at": at, "id": BACKEND_START}, pages, {"changes": changes}))
    elif found.changes or untracked:
        fields: dict[str, Any] = {"at": at, "untracked": untracked or None}
        log.add(Entry.of("late", fields, pages, {"changes": changes}))
    # An event that failed errors the attempt, even one whose goal was to do nothing.
    if broken and all(event.id != _BACKEND for event in log.events):
        log.add(Entry.of("event", {"at": at, "id": _BACKEND, "error": storable(broken[:ERROR_CHARACTERS])}))
