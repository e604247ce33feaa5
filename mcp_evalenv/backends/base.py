"""The protocol between an attempt and whatever runs its tools. tests/backends checks every backend against it.

The attempt validates arguments, schedules outages and events, and keeps the log. A backend only runs tools.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, Protocol

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Row
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.history import History


class ToolRequest(NamedTuple):
    """One call of a tool that the case offers, with arguments that fit its schema."""

    tool: str
    sent: Row
    """The arguments as the agent sent them."""
    args: Row
    """Every argument in shown form, with its default if it was left out."""
    scope: CallScope
    """The call's deadline and random numbers. Work under `scope.run`, and call `check_deadline` while you wait."""
    history: History
    """The attempt's database. Only a rewindable backend writes to it."""

    @property
    def now(self) -> datetime:
        """What the attempt's clock reads."""
        return self.history.initial_state.clock + timedelta(seconds=self.scope.waited)


class ToolResult(NamedTuple):
    """What came of a call."""

    result_json: str = "null"
    changes: Sequence[RowChange] = ()
    """Every row that it changed and that stays changed, also if it failed."""
    failure: BaseException | None = None
    """A `Refusal` is shown to the agent. Anything else is a fault, whose cause only the audit gets."""
    reply_json: str | None = None
    """An MCP server's whole result, which the agent gets in place of the result or the refusal."""
    shown_json: str | None = None
    """What the agent gets in place of `result_json`. Only a hook sets it."""


class Observation(NamedTuple):
    """What a session found between calls."""

    changes: Sequence[RowChange] = ()
    untracked: Sequence[str] = ()
    """Each change so far that no `RowChange` tells of, in words."""
    broken: str | None = None
    """Why the backend takes no more calls."""


class BackendSession(Protocol):
    """A backend's side of one attempt. Its calls come one at a time, but not always on one thread."""

    def call(self, request: ToolRequest) -> ToolResult:
        """Run the tool. To raise is to fail with no changes."""

    def has_own_state(self) -> bool:
        """Whether a later call may depend on anything that earlier ones left outside the attempt's database."""

    def close(self) -> None:
        """Free all that it holds. No call follows."""


class ObservedSession(BackendSession, ABC):
    """A session whose rows may also change between calls, as a server's do."""

    @abstractmethod
    def observe(self, *, thorough: bool = False) -> Observation:
        """What changed since the last call or observation. `thorough` also compares the whole state with the start."""

    @abstractmethod
    def stop(self) -> None:
        """Let it finish its work, and end it. An observation follows, and no call."""


class StartsAhead(ABC):
    """A backend whose sessions are slow to start."""

    @abstractmethod
    def prepare(self) -> None:
        """An attempt has begun, and will probably want a session. This returns at once."""


class Backend(Protocol):
    """Runs the tools of one compiled environment. Threads share it."""

    @property
    def rewindable(self) -> bool:
        """Whether its rows are in `ToolRequest.history`, so that a call can be taken back and an attempt forked.

        Otherwise each call is sent at most once, off the event loop, and the attempt copies its changes into the
        history for the audit. A fork or a second process then needs a session that replays calls, or is refused.
        """

    def start(self, case: str) -> BackendSession:
        """A session at the case's start. An attempt asks for it at its first call, so an audit starts none."""
