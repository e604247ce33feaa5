"""What the runner asks of an agent, and all that it gives one."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from evalenv_common.llm.usage import Price, Usage, estimate_cost
from mcp_evalenv.errors import AgentError as AgentError
from mcp_evalenv.errors import AgentStopped as AgentStopped
from mcp_evalenv.sandbox.base import NoSandbox, Sandbox

EventKind = Literal["thinking", "text", "tool_call", "tool_result", "log"]

_LONGEST_EVENT = 20_000
_MOST_CHARACTERS = 4_000_000
_EVENT_OVERHEAD = 50

Turn = Callable[[str], Awaitable[str]]
"""Takes the user's message, lets the agent work, and gives its reply."""


class Trace:
    """The events and the token usage that an adapter notes in one attempt. The audit and the judge read none of it."""

    def __init__(self) -> None:
        self.version: str | None = None
        self.tools_offered: list[str] | None = None
        """Every tool that the model had, the agent's built-in ones too. None if the agent does not tell."""
        self.cost_usd: float | None = None
        """Only what the agent itself reports. Without it, the cost is estimated from the usage."""
        self.details: dict[str, Any] = {}
        """JSON data on how the agent was set up."""
        self.events: list[dict[str, Any]] = []
        self.events_dropped = 0
        self.usage_by_model: dict[str, Usage] = {}
        self.telemetry: dict[str, str] = {}
        """The variables that lead an agent's spans here. The runner sets them, and at the end `spans`."""
        self.spans: list[dict[str, Any]] = []
        self._began = time.monotonic()
        self._characters = 0

    def event(self, kind: EventKind, text: str, name: str | None = None) -> None:
        """`text` is for words beside a tool call, and `name` for a tool's. A flood is cut off."""
        self._characters += min(len(text), _LONGEST_EVENT) + _EVENT_OVERHEAD
        if self._characters > _MOST_CHARACTERS:
            self.events_dropped += 1
            return
        if len(text) > _LONGEST_EVENT:
            text = f"{text[:_LONGEST_EVENT]}… ({len(text) - _LONGEST_EVENT:,} more characters)"
        event = {"at": round(time.monotonic() - self._began, 3), "kind": kind, "text": text}
        self.events.append(event if name is None else event | {"name": name[:200]})

    def add_usage(self, model: str, **tokens: int) -> None:
        """For `PROVIDER:NAME`: input_tokens (not cached), output_tokens, cache_read_tokens and cache_write_tokens."""
        self._add(model, Usage.model_validate(tokens))

    def add_request(self, model: str, usage: Usage | None) -> None:
        """Once one request's usage is unknown, all of it is, as a part would pass for the whole."""
        if usage is None or self.details.get("usage_unknown"):
            self.details["usage_unknown"] = True
            self.usage_by_model.clear()
        else:
            self._add(model, usage)

    def _add(self, model: str, usage: Usage) -> None:
        self.usage_by_model[model] = self.usage_by_model.get(model, Usage()) + usage


def total_usage(trace: Trace) -> Usage | None:
    return sum(trace.usage_by_model.values(), Usage()) if trace.usage_by_model else None


def cost_of(trace: Trace, prices: Mapping[str, Price]) -> tuple[float | None, Literal["measured", "estimated"] | None]:
    """Unknown stays None: a guess of zero would flatter the agent, and get past a budget."""
    if trace.cost_usd is not None:
        return trace.cost_usd, "measured"
    costs = [estimate_cost(model, usage, prices) for model, usage in trace.usage_by_model.items()]
    known = [cost for cost in costs if cost is not None]
    return (sum(known), "estimated") if known and len(known) == len(costs) else (None, None)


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
