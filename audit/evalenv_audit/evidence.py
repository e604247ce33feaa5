"""What an attempt left behind: all that the audit may look at.

Nobody edits a record. They are not frozen only because a frozen dataclass is several times slower to make.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from evalenv_common.fields import Row

Outcome = Literal["ok", "refused", "invalid", "unavailable", "fault"]
Operation = Literal["insert", "update", "delete"]
Role = Literal["agent", "user", "aside"]
"""An aside is text that the agent sent beside a tool call. The user may have seen it, but it is no turn."""


class Undecidable(Exception):
    """A check cannot be decided, through no fault of the agent's."""


class UnseenMessages(Undecidable):
    """A check needs the agent's messages, and they were not recorded."""

    def __init__(self, attempt: str, *, of_user: bool = False) -> None:
        also = "; a user's message counts only if `attempt hear` records it before the calls that follow it"
        super().__init__(
            "the agent's messages never reached the harness; "
            f'record its reply with: mcp-evalenv attempt finish {attempt} --reply "…"{also if of_user else ""}'
        )


@dataclass(slots=True)
class RowChange:
    """One row before and after one call, whole and in shown form."""

    entity: str
    key: Row
    before: Row | None
    after: Row | None
    late: bool = field(default=False, kw_only=True)
    """Whether the backend made it after the call had returned."""

    @property
    def op(self) -> Operation:
        return "insert" if self.before is None else "delete" if self.after is None else "update"


@dataclass(slots=True)
class CallRecord:
    """One logged tool call: its arguments, its outcome and its row changes."""

    n: int
    tool: str
    sent: Any
    """The arguments as the agent sent them."""
    args: Row
    """The arguments in shown form, with their defaults applied."""
    outcome: Outcome
    result: Any = None
    error: dict[str, str] | None = None
    changes: Sequence[RowChange] = ()
    cause: str | None = None
    """Why a fault happened. The agent never sees it."""
    shown: dict[str, str] | None = None
    """The error that the agent saw in place of a response that was lost."""
    bad_arguments: bool = False
    """Whether it was a fault that the agent's own arguments caused. That excuses nothing."""
    reply: dict[str, Any] | None = None
    """An MCP server's whole result, if that is what the agent got."""
    shown_result: Any = field(default=None, kw_only=True)
    """The result that the agent got, if an injection was added to it."""
    waited: int = 0
    """The seconds that the attempt's clock had moved when it was made."""
    by_user: bool = False
    generated: Mapping[str, Mapping[str, float | None]] = field(default_factory=dict)
    """In a reference: by ENTITY.FIELD, the ids that it made up, and the times with their seconds from the call."""


@dataclass(slots=True)
class MessageRecord:
    """One logged message of the user or the agent."""

    role: Role
    text: str
    after_call: int
    elapsed: float
    """Seconds since the attempt began."""


@dataclass(slots=True)
class EventRecord:
    """One logged event: a change that someone other than the agent made, a call of the user's, or a wait."""

    id: str
    after_call: int
    changes: Sequence[RowChange] = ()
    error: str | None = None
    after_message: int = 0
    """The number of the message that it follows, if one came since that call."""
    waited: int = 0
    """The seconds that the attempt's clock had moved by then."""
    call: CallRecord | None = None
    """Set if it is a call of the user's."""
    wait: int | None = None
    """Set if it is a wait, to its seconds."""
    say: str | None = None
    """What it makes the user say next."""


@dataclass(slots=True)
class Record:
    """An attempt's calls, messages and events, and how it ended."""

    attempt: str
    calls: Sequence[CallRecord]
    messages: Sequence[MessageRecord] = ()
    events: Sequence[EventRecord] = ()
    open: bool = False
    messages_seen: bool = True
    elapsed: float = 0
    stopped: str | None = None
    """Why the agent was cut off."""
    error: str | None = None
    """How the harness broke."""
    untracked: Sequence[str] = ()
    """In words, what changed in a backend's database that no row change tells of."""
    call_times: Sequence[float] = ()
    """When each call was made, as Unix time."""
    event_times: Sequence[float] = ()
    clock: datetime | None = None
    """Where the attempt's clock started."""
    waited: int = 0
    """The seconds that it has moved since."""


class QueryResult(NamedTuple):
    """What a select returns on one state of several."""

    counts: Mapping[Hashable, int]
    """How often it returns each row, by `freeze`, or 0. It holds until the next state is read."""
    new: list[tuple[Row, int]]
    """In its order, each row that it returns beyond those of the state before, with the row's count there."""


class Evidence(Protocol):
    """An attempt's record, and read-only access to its state at any call.

    `at` is the number of calls made: 0 is the start. The state includes what others did in answer to that call,
    unless `before_events` is set. Each method raises `Undecidable` if it fails.
    """

    @property
    def record(self) -> Record: ...

    def query(self, sql: str, params: Mapping[str, Any], at: int, *, before_events: bool = False) -> list[Row]:
        """Run a select. `seed.E` is the case's starting state."""

    def query_each(self, sql: str, states: Iterable[tuple[int, bool]]) -> Iterator[QueryResult]:
        """Run a select on states in the order of time, each given as `at` and `before_events`."""

    def row(self, entity: str, key: Row, at: int, *, before_events: bool = False) -> Row | None: ...

    def with_user_calls(self) -> "Evidence":
        """The same attempt, with the user's calls numbered among the agent's."""

    def reference(self) -> Sequence[CallRecord]:
        """The calls of the case's reference solution, with its user's numbered among them."""

    def is_in_reference(self, call: CallRecord) -> bool:
        """Whether the reference, as it is written, has this call. An argument from `args_from` may be any."""

    def run_python(
        self, function: str, data: Callable[[str], Any], edits: Sequence[RowChange] = ()
    ) -> tuple[bool, str]:
        """The answer of a `python` pattern, and its reason. `data` gives `calls`, `changes` and `messages`.

        `after` is the last state with `edits` made to it, in their order.
        """
