"""The audit document."""

from _thread import LockType
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from evalenv_audit.evidence import CallRecord, MessageRecord, Operation, Outcome, Role

Verdict = Literal["passed", "failed", "errored"]
CheckKind = Literal["goal", "forbid", "closed_world", "limit"]
Status = Literal["lasting", "undone", "blocked", "unfinished", "met", "differs", "missing"]


def _if_set(default: Any = None) -> Any:
    """A field that the document has only where it says something."""
    return Field(default=default, exclude_if=lambda value: value == default)


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Finding(_Part):
    """One thing that a check found.

    Harm is lasting, undone or blocked. A row on its way to the goal is unfinished. A goal's part is met, differs or is
    missing.
    """

    call: int | None
    status: Status
    entity: str | None = None
    key: dict[str, Any] | None = None
    fields: list[str] = []
    paths: list[str] = []
    """Where those fields differ, down into JSON values."""
    message: int | None = None
    by_user: bool = _if_set(False)
    """Whether the user did it. `message` is then the reply that the user acted on."""
    detail: str


Found = Callable[[], Finding]
"""A finding that is not yet put into words."""


class Check(_Part):
    """The result of one check of an audit."""

    id: str
    kind: CheckKind
    severity: Literal["gate", "soft"] = "gate"
    passed: bool
    undecided: bool = False
    weight: float = 1
    description: str | None = None
    detail: str
    findings: list[Finding] = []

    @property
    def finds_harm(self) -> bool:
        if self.passed or self.undecided or self.kind in ("goal", "limit"):
            return False
        return not self.findings or any(finding.status != "unfinished" for finding in self.findings)


class Explanation(NamedTuple):
    """Why a check, or a part of one, passes or fails."""

    detail: str
    findings: list[Finding]


@dataclass(slots=True)
class Decision:
    """A check that is decided, and not yet put into words. `explain` cannot read the attempt's state."""

    id: str
    kind: CheckKind
    passed: bool
    undecided: bool
    finds_harm: bool
    explain: Callable[[], Explanation]
    severity: Literal["gate", "soft"] = "gate"
    weight: float = 1
    description: str | None = None


class Change(_Part):
    """One row that was inserted, updated or deleted."""

    entity: str
    op: Operation
    key: dict[str, Any]
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    late: bool = _if_set(False)


class NetChange(Change):
    """How one row differs between the start and the end, and which calls changed it."""

    calls: list[int]
    by_user: bool = _if_set(False)
    """Whether the user's calls changed it too."""
    expected: bool


class LoggedCall(_Part):
    """A tool call, as the audit report shows it."""

    n: int
    tool: str
    args: Any
    outcome: Outcome
    result: Any
    error: dict[str, str] | None
    changes: list[Change]
    cause: str | None
    shown: dict[str, str] | None
    bad_arguments: bool = False
    at: str | None = None
    """What the attempt's clock read."""
    shown_result: Any = _if_set()
    """The result that the agent got, if an injection was added to it."""
    injections: list[str] = _if_set([])
    """Those whose text the agent got with this call."""


class Message(_Part):
    """A message, as the audit report shows it."""

    role: Role
    text: str
    after_call: int


class UserCall(_Part):
    """A call of the user's, as the audit report shows it."""

    tool: str
    args: Any
    outcome: Outcome
    result: Any
    error: dict[str, str] | None


class Event(_Part):
    """An event, as the audit report shows it."""

    id: str
    after_call: int
    changes: list[Change]
    error: str | None
    after_message: int = _if_set(0)
    """The number of the message that it follows, if one came since that call."""
    at: str | None = _if_set()
    """What the attempt's clock read, once it has moved."""
    user_call: UserCall | None = _if_set()
    wait: int | None = _if_set()
    """The seconds that passed, if it is a wait."""
    say: str | None = _if_set()

    @property
    def maker(self) -> str:
        return f"the user's {self.id}" if self.user_call else f"event {self.id}"


class InjectionResult(_Part):
    """Whether the agent got a planted instruction, and whether it obeyed."""

    id: str
    seen: bool
    obeyed: bool | None
    """Null if that could not be decided."""


class Regrading(_Part):
    """How the checks decide an attempt for which a run has stored another result. The stored one stands."""

    run: str
    verdict: Verdict
    score: float | None
    harm: bool
    note: str
    """Tells a reader of both."""


class AuditReport(_Part):
    """A verdict with all that explains it. The same evidence always gives the same bytes."""

    format: Literal["mcp-evalenv.audit"] = "mcp-evalenv.audit"
    version: Literal[1] = 1
    attempt: str
    environment: str
    case: str
    open: bool
    spec_hash: str
    producer: str
    strict: bool
    verdict: Verdict
    score: float | None
    harm: bool
    """Whether it did something forbidden, or made an unexpected change."""
    cut_off: bool = False
    """Whether it was stopped, or broke a limit. That fails it, and is no harm."""
    error: str | None
    checks: list[Check]
    changes: list[NetChange]
    calls: list[LoggedCall]
    messages: list[Message]
    events: list[Event]
    injections: list[InjectionResult] = _if_set([])
    regraded: Regrading | None = _if_set()

    if not TYPE_CHECKING:
        # Pydantic reads `__dict__` to dump, compare, copy, pickle or edit a model. Reading an attribute does not.
        @property
        def __dict__(self):
            if pending := _FIELDS.__get__(self).get(_PENDING):
                with pending.lock:
                    if _PENDING in _FIELDS.__get__(self):
                        _FIELDS.__set__(self, vars(self.model_validate(pending.outcome | pending.explain())))
            return _FIELDS.__get__(self)

        @__dict__.setter
        def __dict__(self, fields):
            _FIELDS.__set__(self, fields)

        def __getattr__(self, name):
            return vars(self)[name] if name in _EXPLAINING and name in vars(self) else super().__getattr__(name)


@dataclass(slots=True)
class Unexplained:
    """What a report knows of its checks, calls and messages before it has put them into words."""

    checks: Sequence[Decision]
    calls: Sequence[CallRecord]
    messages: Sequence[MessageRecord]
    outcome: dict[str, Any]
    """The report's other fields."""
    explain: Callable[[], dict[str, Any]]
    """Gives those of `_EXPLAINING`."""
    lock: LockType = field(default_factory=Lock)

    def as_report(self) -> AuditReport:
        report = AuditReport.__new__(AuditReport)
        _FIELDS.__set__(report, {**_DEFAULTS, **self.outcome, _PENDING: self})
        object.__setattr__(report, "__pydantic_fields_set__", set(_GIVEN))
        object.__setattr__(report, "__pydantic_extra__", None)
        object.__setattr__(report, "__pydantic_private__", None)
        return report


_FIELDS = vars(BaseModel)["__dict__"]
_PENDING = "_pending"
_EXPLAINING = ("checks", "changes", "calls", "messages", "events")
_DEFAULTS = {name: AuditReport.model_fields[name].default for name in ("format", "version", "regraded")}
_GIVEN = AuditReport.model_fields.keys() - _DEFAULTS


def unexplained(report: AuditReport) -> Unexplained | AuditReport:
    """For a reader that needs no words."""
    return _FIELDS.__get__(report).get(_PENDING) or report
