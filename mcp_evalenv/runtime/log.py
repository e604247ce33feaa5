"""An attempt's log, and the state that follows from it.

An entry is JSON text with the pages that it changed. Records are always decoded from that text, so an attempt in
memory and one read from the store cannot differ.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

from evalenv_audit.evidence import CallRecord, EventRecord, MessageRecord, Record, RowChange
from evalenv_audit.report import AuditReport, Event, Message
from evalenv_common.json import dump_json, load_json
from mcp_evalenv.engine.database import InitialState
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.page_codec import against_template, pack_pages, unpack_pages
from mcp_evalenv.limits import RESULT_CHARACTERS
from mcp_evalenv.store.attempts import LogRow

_SHARED_FROM = 4000


class FinishRecord(NamedTuple):
    """How an attempt ended."""

    stopped: str | None = None
    """Why the agent was cut off."""
    error: str | None = None
    """How the harness broke."""


class Entry(NamedTuple):
    """One entry as it is stored. Only this module reads a body: all others get typed records from `Log`."""

    kind: str
    """call, late, event, clock, message or finish."""
    body: str
    pages: Pages | None = None

    @classmethod
    def of(
        cls, kind: str, fields: dict[str, Any], pages: Pages | None = None, texts: dict[str, str] | None = None
    ) -> "Entry":
        """`texts` are further fields that are JSON text already."""
        body = dump_json({name: value for name, value in fields.items() if value is not None})
        if texts:
            body = "".join([body[:-1], *[f',"{name}":{text}' for name, text in texts.items()], "}"])
        return cls(kind, body, pages)

    @property
    def is_call(self) -> bool:
        """Whether it is a call, of the agent's or the user's."""
        return self.kind == "call" or (self.kind == "event" and "actor" in load_json(self.body))

    def with_bad_arguments(self) -> "Entry":
        """A faulted call's entry, marked as the agent's doing."""
        return self._replace(body=f'{self.body[:-1]},"bad_arguments":true}}')

    @classmethod
    def from_row(cls, row: LogRow, initial_state: InitialState) -> "Entry":
        pages = against_template(unpack_pages(row.pages), initial_state.catalog.template) if row.pages else None
        return cls(row.kind, row.body, pages)

    def to_row(self, initial_state: InitialState) -> LogRow:
        blob = pack_pages(against_template(self.pages, initial_state.catalog.template)) if self.pages else None
        return LogRow(self.kind, self.body, blob)


def storable(text: str) -> str:
    """Without the lone surrogates that UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Records:
    def __init__(self) -> None:
        self.calls: list[CallRecord] = []
        self.events: list[EventRecord] = []
        self.message_count = 0
        self._latest_message = 0
        """Its number, if it came since the last call."""
        self._waited = 0
        self._long: dict[int, tuple[str, dict[str, Any]]] = {}

    def add(self, entry: Entry) -> dict[str, Any]:
        kind, body = entry.kind, entry.body
        fields: dict[str, Any] = load_json(body) if len(body) <= _SHARED_FROM else self._shared_fields(body)
        changes = list(starmap(RowChange, fields.get("changes", ())))
        self._waited = fields.get("waited", self._waited)
        if kind == "event":
            self.events.append(self._event(fields, changes))
        elif kind == "message":
            self._latest_message = self.message_count = self.message_count + 1
        elif kind == "late" and changes:
            self._add_late([replace(change, late=True) for change in changes])
        elif kind == "call":
            self.calls.append(self._call(len(self.calls) + 1, fields, changes))
            self._latest_message = 0
        return fields

    def _add_late(self, late: list[RowChange]) -> None:
        """To the latest call, whoever made it."""
        for index, event in reversed(list(enumerate(self.events))):
            if event.call and event.after_call == len(self.calls):
                changes = [*event.changes, *late]
                self.events[index] = replace(event, changes=changes, call=replace(event.call, changes=changes))
                return
        self.calls[-1] = replace(self.calls[-1], changes=[*self.calls[-1].changes, *late])

    def _event(self, fields: dict[str, Any], changes: list[RowChange]) -> EventRecord:
        call = self._call(len(self.calls), fields, changes) if "actor" in fields else None
        return EventRecord(
            id=call.tool if call else fields["id"],
            after_call=len(self.calls),
            changes=changes,
            error=call.cause if call else fields.get("error"),
            after_message=self._latest_message,
            waited=self._waited,
            call=call,
            wait=fields.get("wait"),
            say=fields.get("say"),
        )

    def _call(self, n: int, fields: dict[str, Any], changes: list[RowChange]) -> CallRecord:
        sent = fields["sent"]
        return CallRecord(
            n=n,
            waited=self._waited,
            by_user="actor" in fields,
            tool=fields["tool"],
            sent=sent,
            args=fields.get("args", sent if isinstance(sent, dict) else {}),
            outcome=fields["outcome"],
            result=fields.get("result"),
            error=fields.get("error"),
            changes=changes,
            cause=fields.get("cause"),
            shown=fields.get("shown"),
            bad_arguments=fields.get("bad_arguments", False),
            reply=fields.get("reply"),
            shown_result=fields.get("shown_result"),
        )

    def _shared_fields(self, body: str) -> dict[str, Any]:
        """A looping agent gets one long result again and again, so calls that are alike share their values."""
        head, mark, rest = body.partition(',"sent":')
        if not mark:
            return dict(load_json(body))
        earlier_body, shared = self._long.get(hash(rest), ("", {}))
        if not earlier_body.endswith(rest):
            shared = load_json(f'{{"sent":{rest}')
            self._long[hash(rest)] = body, shared
        return {**load_json(head + "}"), **shared}


class Log:
    """An attempt's calls, events, messages and end as typed records, and the history of its database."""

    def __init__(self, initial_state: InitialState, entries: Iterable[Entry] = (), inherited: int = 0) -> None:
        self.history = History(initial_state)
        self.entries: list[Entry] = []
        self.messages: list[MessageRecord] = []
        self.ending: FinishRecord | None = None
        self.times: dict[str, list[float]] = {
            "call": [],
            "late": [],
            "event": [],
            "clock": [],
            "message": [],
            "finish": [],
        }
        self.elapsed = 0.0
        self.waited = 0
        """The seconds that the attempt's clock has moved. `elapsed` is real time."""
        self.unsaid: list[str] = []
        """What events have given the user to say since the user last spoke."""
        self.outcomes: defaultdict[tuple[str, str], int] = defaultdict(int)
        """How many calls of each tool had each outcome."""
        self.call_characters = 0
        """About how much text its calls' arguments and results have."""
        self.stopped: str | None = None
        """Why it takes no more calls, once they have passed a cap."""
        self.untracked: list[str] = []
        """In words, what changed in a backend's database that no row change tells of."""
        self.call_with_key: dict[str, int] = {}
        self.has_own_reply = False
        """Whether the agent has spoken since the attempt was made or forked."""
        self._inherited = inherited
        self._records: _Records | None = _Records()
        self._call_positions: list[int] = []
        self._versions = [[0, 0]]
        """For the start and each call: the history's version before its events, and after them."""
        self._joint_versions = [[0, 0]]
        """The same, with the user's calls among the agent's."""
        for entry in entries:
            self.adopt(entry)

    @property
    def calls(self) -> list[CallRecord]:
        return self._decoded().calls

    @property
    def call_count(self) -> int:
        return len(self._call_positions)

    @property
    def events(self) -> list[EventRecord]:
        return self._decoded().events

    @property
    def all_calls(self) -> list[CallRecord]:
        """The agent's and the user's, in order."""
        made = (
            self.calls[n - 1] if kind == "call" else self.events[n - 1].call
            for kind, n in in_order(self)
            if kind != "message"
        )
        return [call for call in made if call]

    def drop_decoded_cache(self) -> None:
        """Whoever holds their values may now edit them. Decoding them again if needed costs less than a copy."""
        self._records = None

    def adopt(self, entry: Entry) -> None:
        """Add an entry that was made elsewhere."""
        if entry.pages:
            self.history.adopt(entry.pages)
        self.add(entry)

    def add(self, entry: Entry) -> None:
        """Add an entry whose pages the history has already."""
        own = len(self.entries) >= self._inherited
        records = self._decoded()
        fields = records.add(entry)
        if entry.kind == "call":
            self.outcomes[fields["tool"], fields["outcome"]] += 1
            # Changes have a limit of their own, and a server's images are not the agent's doing.
            is_bulky = entry.pages or "reply" in fields
            self.call_characters += min(len(entry.body), RESULT_CHARACTERS) if is_bulky else len(entry.body)
            self.stopped = fields.get("stopped", self.stopped)
            self._call_positions.append(len(self.entries))
            self._versions.append([self.history.version] * 2)
            self._joint_versions.append([self.history.version] * 2)
            if own and "key" in fields:
                self.call_with_key[fields["key"]] = len(records.calls)
        elif entry.kind == "late":
            is_users = any(event.call and event.after_call == len(records.calls) for event in records.events)
            self._versions[-1] = [self._versions[-1][0] if is_users else self.history.version, self.history.version]
            self._joint_versions[-1] = [self.history.version] * 2
            self.untracked += fields.get("untracked", ())
        elif entry.kind == "event":
            if "actor" in fields:
                self.outcomes[fields["tool"], fields["outcome"]] += 1
                self._joint_versions.append([self.history.version] * 2)
            self._versions[-1][1] = self._joint_versions[-1][1] = self.history.version
            self.unsaid += [fields["say"]] if "say" in fields else []
        elif entry.kind == "message":
            self.messages.append(MessageRecord(fields["role"], fields["text"], len(self.calls), fields["at"]))
            self.has_own_reply |= own and fields["role"] == "agent"
            if fields["role"] == "user":
                self.unsaid = []
        elif entry.kind == "finish":
            self.ending = FinishRecord(fields.get("stopped"), fields.get("error"))
        elif entry.kind != "clock":
            raise ValueError(f"unknown kind of entry {entry.kind}")
        self.waited = fields.get("waited", self.waited)
        self.times[entry.kind].append(fields["at"])
        self.elapsed = max(self.elapsed, fields["at"])
        self.entries.append(entry)

    def version_at(self, calls: int, *, before_events: bool = False, joint: bool = False) -> int:
        """With `joint`, the user's calls count too."""
        return (self._joint_versions if joint else self._versions)[calls][0 if before_events else 1]

    def before_call(self, n: int) -> list[Entry]:
        """All that came before call n, which need not have been made, without the ending."""
        end = self._call_positions[n - 1] if n <= len(self.calls) else len(self.entries)
        return [entry for entry in self.entries[:end] if entry.kind != "finish"]

    def _decoded(self) -> _Records:
        if self._records is None:
            records = _Records()
            for entry in self.entries:
                records.add(entry)
            self._records = records
        return self._records


def in_order(attempt: Record | Log | AuditReport) -> list[tuple[str, int]]:
    """Each call, event and message as its kind and its number among those, in the order in which they happened."""
    events: Sequence[EventRecord | Event] = attempt.events
    messages: Sequence[MessageRecord | Message] = attempt.messages
    placed = [(call.n, 0, 0, "call", call.n) for call in attempt.calls]
    placed += [(event.after_call, event.after_message, 1, "event", n) for n, event in enumerate(events, 1)]
    placed += [(said.after_call, n, 0, "message", n) for n, said in enumerate(messages, 1)]
    return [(kind, n) for *_, kind, n in sorted(placed)]
