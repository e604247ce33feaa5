"""The order of all that happened in an attempt, with the agent's own notes put in among it."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mcp_evalenv.runtime.log import Entry

Note = dict[str, Any]


class Moment(NamedTuple):
    kind: str
    """call, message, event or finish."""
    n: int
    """From 1, among those of its kind."""
    at: float
    tool: str | None
    by_agent: bool


def moments_of(entries: Sequence[Entry]) -> list[Moment]:
    counts: Counter[str] = Counter()
    moments = []
    for entry in entries:
        fields = json.loads(entry.body)
        counts[entry.kind] += 1
        by_agent = entry.kind == "call" or fields.get("role") == "agent"
        moments.append(Moment(entry.kind, counts[entry.kind], fields["at"], fields.get("tool"), by_agent))
    return moments


def placed_notes(moments: Sequence[Moment], events: Sequence[Note], inherited: int) -> dict[int, list[Note]]:
    """A trace's events by the position of the moment that they precede.

    A trace has a clock of its own, so the calls that both have bound an event's place, and time decides within that.
    """
    offset = moments[inherited - 1].at if inherited else 0
    acts = [p for p in range(inherited, len(moments)) if moments[p].by_agent or moments[p].kind == "finish"]
    times = [moments[position].at for position in acts]
    placed: dict[int, list[Note]] = defaultdict(list)
    for notes, low, high in _between_calls([moments[position].tool for position in acts], events):
        for note in notes:
            index = bisect_left(times, note.get("at", 0) + offset, low, high)
            placed[acts[index] if index < len(acts) else len(moments)].append(note)
    return dict(placed)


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
