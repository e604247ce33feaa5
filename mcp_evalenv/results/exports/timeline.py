"""An attempt in the order in which things happened, for the formats of other tools."""

from datetime import UTC, datetime
from typing import NamedTuple

from evalenv_audit.evidence import CallRecord, MessageRecord
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.records import AgentTrace
from mcp_evalenv.results.timeline import timed_entries
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.view import AttemptView


class Thought(NamedTuple):
    """A piece of an agent's reasoning."""

    text: str


class ExportEntry(NamedTuple):
    """One step of an exported attempt, with its time."""

    at: float
    """In seconds since 1970."""
    what: CallRecord | MessageRecord | Thought


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def logged(attempt: Attempt) -> list[ExportEntry]:
    """Its calls and messages."""
    view = AttemptView(attempt)
    with view.current():
        entries = timed_entries(view)
    return [ExportEntry(view.row.began + entry.at, entry.record) for entry in entries if entry.record]


def conversation(attempt: Attempt, trace: AgentTrace | None, scrub: Scrubber) -> list[ExportEntry]:
    """From the task on. The agent's thinking has a clock of its own, and is fitted in by time."""
    row, moments = AttemptView(attempt).row, logged(attempt)
    first = moments[0].what if moments else None
    if not (isinstance(first, MessageRecord) and (first.role, first.text) == ("user", attempt.task)):
        moments.insert(0, ExportEntry(row.began, MessageRecord("user", attempt.task, 0, 0)))
    for event in trace.events if trace else ():
        if event.get("kind") == "thinking":
            moments.append(ExportEntry(row.created + event.get("at", 0), Thought(scrub(str(event.get("text", ""))))))
    return [moments[0], *sorted(moments[1:], key=lambda moment: moment.at)]
