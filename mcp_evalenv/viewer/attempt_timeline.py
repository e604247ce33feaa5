"""Places the notes of an agent's trace among its attempt's entries."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalenv_audit.evidence import CallRecord, MessageRecord
from mcp_evalenv.results.timeline import TimedEntry

Note = dict[str, Any]


def placed_notes(moments: Sequence[TimedEntry], events: Sequence[Note], inherited: int) -> dict[int, list[Note]]:
    """A trace's events by the position of the moment that they precede.

    A trace has a clock of its own, so the calls that both have bound an event's place, and time decides within that.
    """
    offset = moments[inherited - 1].at if inherited else 0
    acts = [p for p in range(inherited, len(moments)) if _is_act(moments[p])]
    times = [moments[position].at for position in acts]
    placed: dict[int, list[Note]] = defaultdict(list)
    tools = [call.tool if isinstance(call := moments[position].record, CallRecord) else None for position in acts]
    for notes, low, high in _between_calls(tools, events):
        for note in notes:
            index = bisect_left(times, note.get("at", 0) + offset, low, high)
            placed[acts[index] if index < len(acts) else len(moments)].append(note)
    return dict(placed)


def _is_act(entry: TimedEntry) -> bool:
    by_user = isinstance(entry.record, MessageRecord) and entry.record.role == "user"
    return not by_user and entry.position.kind != "event"


def _between_calls(tools: Sequence[str | None], events: Sequence[Note]) -> Iterator[tuple[list[Note], int, int]]:
    """Runs of events, each with the first and the last act that it can precede."""
    calls = [index for index, tool in enumerate(tools) if tool is not None]
    notes: list[Note] = []
    low = matched = 0
    for event in events:
        is_logged = event["kind"] == "tool_call" and matched < len(calls)
        # Clients put their name for the server before a tool's.
        if is_logged and str(event.get("name")).endswith(tools[calls[matched]] or ""):
            yield notes, low, calls[matched]
            notes, low, matched = [], calls[matched] + 1, matched + 1
        elif event["kind"] != "tool_result":
            notes.append(event)
    yield notes, low, len(tools)
