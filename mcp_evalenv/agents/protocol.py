"""What the runner asks of an agent, and all that it gives one."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mcp_evalenv.agents.trace import Trace

Turn = Callable[[str], Awaitable[str]]
"""Takes the user's message, lets the agent work, and gives its reply."""


class AgentError(Exception):
    """The attempt broke through no fault of the agent's: a provider's error, say. It is errored, and not scored."""

    def __init__(self, message: str, *, retry: bool = True) -> None:
        super().__init__(message)
        self.retry = retry


class AgentStopped(Exception):
    """The agent had to be cut off: it flooded its output, say, or used up its steps. The attempt fails."""


class AgentCrashed(AgentStopped):
    """The agent's own code ended with an error. The attempt fails, and is not retried."""


@dataclass(frozen=True)
class Briefing:
    attempt: str
    url: str
    """The server's base. The token opens this attempt's tools there, and nothing else."""
    token: str
    policy: str
    tools: list[dict[str, Any]]
    folder: Path
    """Empty, and removed afterwards."""
    trace: Trace
    task: str = ""
    """The first message."""
    environment: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The case's files, by relative path."""
    aside: Callable[[str], None] = lambda text: None
    """Record text that the agent sent beside a tool call."""

    @property
    def outputs(self) -> Path:
        """If an adapter makes this folder, what is in it when the session has ended is kept as evidence."""
        return self.folder / "outputs"

    @property
    def mcp_url(self) -> str:
        return f"{self.url}/mcp"

    def __repr__(self) -> str:
        return f"<Briefing {self.attempt}>"


class Agent(Protocol):
    """Made once for a run from its `AgentSettings`, by the entry point in `mcp_evalenv.agents` that `use` names.

    class Echo:
        def __init__(self, settings): ...

        async def check(self):
            return "echo 1.0"

        @asynccontextmanager
        async def session(self, briefing):
            async def turn(message):
                return message

            yield turn
    """

    async def check(self) -> str:
        """Raise `EvalEnvError` if it cannot run, without spending money. Else give its version.

        `--resume` reruns attempts that another version made.
        """

    def session(self, briefing: Briefing) -> AbstractAsyncContextManager[Turn]:
        """One conversation. Several run at once, and any may be cancelled: on exit, leave nothing running."""
