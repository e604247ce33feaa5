"""What an adapter notes of how an agent worked. The audit and the judge read none of it."""

import time
from collections.abc import Mapping
from typing import Any, Literal

from evalenv_common.llm.usage import Price, Usage, estimate_cost

EventKind = Literal["thinking", "text", "tool_call", "tool_result", "log"]

_LONGEST_EVENT = 20_000
_MOST_CHARACTERS = 4_000_000
_EVENT_OVERHEAD = 50


class Trace:
    """The events and the token usage that an adapter notes during one attempt."""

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
