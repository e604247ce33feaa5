"""An attempt in the order in which things happened, for the formats of other tools."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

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


def user_acts(view: AttemptView) -> dict[int, list[dict[str, Any]]]:
    """The user's calls and waits, by the `id` of the next message. Other formats take any call for the agent's."""
    acts: dict[int, list[dict[str, Any]]] = {}
    waiting: list[dict[str, Any]] = []
    for kind, n in view.order:
        if kind == "event" and (call := view.events[n - 1].call):
            waiting.append({"tool": call.tool, "args": call.sent, "outcome": call.outcome, "result": call.result})
        elif kind == "event" and (seconds := view.events[n - 1].wait):
            waiting.append({"wait": seconds})
        elif kind == "message" and waiting:
            acts[id(view.messages[n - 1])], waiting = waiting, []
    return acts
