"""What the runner asks of an agent, and all that it gives one."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mcp_evalenv.agents.trace import Trace
from mcp_evalenv.errors import AgentError as AgentError
from mcp_evalenv.errors import AgentStopped as AgentStopped
from mcp_evalenv.sandbox.base import NoSandbox, Sandbox

Turn = Callable[[str], Awaitable[str]]
"""Takes the user's message, lets the agent work, and gives its reply."""


class AgentCrashed(AgentStopped):
    """The agent's own code ended with an error. The attempt fails, and is not retried."""


@dataclass(frozen=True)
class Briefing:
    """All that an agent is given for one attempt: the task, the policy and the way to the tools."""

    attempt: str
    url: str
    """The server's base. The token opens this attempt's tools there, and nothing else."""
    token: str
    policy: str
    tools: list[dict[str, Any]]
    folder: Path
    """The working folder. It is removed afterwards."""
    trace: Trace
    task: str = ""
    """The first message."""
    environment: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The case's files, by relative path."""
    aside: Callable[[str], None] = lambda text: None
    """Record text that the agent sent beside a tool call."""
    before_call: list[Callable[[], None]] = field(default_factory=list)
    """The run's own server calls these before each call, so that an adapter can record the text that came first."""
    sandbox: Sandbox = field(default_factory=NoSandbox)
    """Starts the agent's processes, with `files` in their folder. It is for an adapter that has the method `access`."""

    @property
    def outputs(self) -> Path:
        """If an adapter makes this folder, what is in it when the session has ended is kept as evidence."""
        return self.folder / "outputs"

    @property
    def mcp_url(self) -> str:
        return f"{self.url}/mcp"

    @property
    def telemetry(self) -> Mapping[str, str]:
        """`TRACEPARENT`, and the variables by which an OpenTelemetry exporter sends its spans to this attempt."""
        return self.trace.telemetry

    def __repr__(self) -> str:
        return f"<Briefing {self.attempt}>"


class Agent(Protocol):
    """An adapter that the runner drives: it checks itself, and opens a session for each attempt.

    Made once for a run from its `AgentSettings`, by the entry point in `mcp_evalenv.agents` that `use` names.

    class Echo:
        def __init__(self, settings): ...

        async def check(self):
            return "echo 1.0"

        @asynccontextmanager
        async def session(self, briefing):
            async def turn(message):
                return message

            yield turn

    An adapter that starts processes does so in `briefing.sandbox`, and has a further method, `access(self) -> Access`,
    which is called after `check` and gives the paths that they need.
    """

    async def check(self) -> str:
        """Raise `EvalEnvError` if it cannot run, without spending money. Else give its version.

        `--resume` reruns attempts that another version made.
        """

    def session(self, briefing: Briefing) -> AbstractAsyncContextManager[Turn]:
        """One conversation. Several run at once, and any may be cancelled: on exit, leave nothing running."""


# Every adapter must blame the same side for these, or a comparison would favour one.
def overflow(*, has_answered: bool) -> AgentError | AgentStopped:
    """Until the model has answered, all that its context holds is ours."""
    if has_answered:
        return AgentStopped("the conversation overflowed the model's context")
    return AgentError(
        "the model's context has no room for the policy, the tools, the task and an answer of max_tokens", retry=False
    )


def cut_off() -> AgentStopped:
    return AgentStopped("its reply was cut off at the limit on tokens (max_tokens)")
