"""Reads Claude Code's events. It exits 0, and says `success`, after many a failure."""

from collections import Counter
from typing import Any

from evalenv_audit.wording import listing
from mcp_evalenv.agents.cli_agent import FINAL_STATUSES, EventReader, text_of
from mcp_evalenv.agents.protocol import AgentError, AgentStopped, Briefing
from mcp_evalenv.sandbox.base import Finished
from mcp_evalenv.server.clients import SERVER_NAME

_PREFIX = f"mcp__{SERVER_NAME}__"
_LIMITS = {"error_max_turns": "max_turns", "error_max_budget_usd": "max_budget_usd"}
# Each count's name in a message's usage, and in a result's.
_COUNTS = {
    "input_tokens": ("input_tokens", "inputTokens"),
    "output_tokens": ("output_tokens", "outputTokens"),
    "cache_read_tokens": ("cache_read_input_tokens", "cacheReadInputTokens"),
    "cache_write_tokens": ("cache_creation_input_tokens", "cacheCreationInputTokens"),
}


class ClaudeEvents(EventReader):
    name = "Claude Code"
    signs_of_life = ("stream_event", "assistant", "user")

    def __init__(self, briefing: Briefing, patience: float) -> None:
        super().__init__(briefing, patience)
        self._wanted = {_PREFIX + tool["name"] for tool in briefing.tools}
        self._called: dict[str, str] = {}
        self._result: dict[str, Any] | None = None
        self._connected = self._answered = False
        self._model = ""
        self._message: Counter[str] = Counter()

    def take(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "system", "subtype": "init"}:
                self._check_tools(event)
            case {"type": "system", "subtype": "model_fallback"}:
                raise AgentError(f"Claude Code turned to another model: {event.get('content')}")
            case {"type": "system", "subtype": "api_retry"}:
                self.trace.event("log", f"the provider failed ({event.get('error_status') or 'no answer'}); retrying")
            case {"type": "stream_event", "event": {"type": "message_start", "message": message}}:
                self._model, self._message = message.get("model", ""), Counter()
                self._count(message.get("usage") or {})
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": dict(usage)}}:
                self._count(usage)
            case {"type": "assistant", "message": {"model": "<synthetic>", "content": content}}:
                self.trace.event("log", text_of(content))
            case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
                self._answered |= event["type"] == "assistant"
                for block in blocks:
                    self._take_block(event["type"], block)
            case {"type": "result"}:
                self._result = event
                self._settle(event)

    def reply(self, done: Finished) -> str:
        result, connected, answered = self._result, self._connected, self._answered
        self._result, self._connected, self._answered = None, False, False
        if result is None:
            raise AgentError(done.complaint(self.name))
        if denied := self._wanted & {denial.get("tool_name") for denial in result.get("permission_denials") or ()}:
            raise AgentError(f"Claude Code denied the use of {_names(denied)}: is it a managed setting?", retry=False)
        if limit := _LIMITS.get(result.get("subtype", "")):
            raise AgentStopped(f"it reached its limit of {limit}")
        if result.get("is_error") or result.get("subtype") != "success":
            cause = result.get("result") or "; ".join(map(str, result.get("errors") or [result.get("subtype")]))
            raise AgentError(f"Claude Code failed: {cause}", retry=result.get("api_error_status") not in FINAL_STATUSES)
        if done.code:
            raise AgentError(done.complaint(self.name))
        if not connected:
            raise AgentError("Claude Code did not say which tools it had")
        if not answered:
            raise AgentError("no model answered: Claude Code may have taken the message for a command of its own")
        return self.last_words()

    def _check_tools(self, init: dict[str, Any]) -> None:
        offered = set(init.get("tools", ()))
        self.trace.tools_offered = sorted(name.removeprefix(_PREFIX) for name in offered)
        self.trace.details["model"] = init.get("model")
        status = {server["name"]: server["status"] for server in init.get("mcp_servers", ())}.get(SERVER_NAME, "absent")
        if status != "connected":
            raise AgentError(f"Claude Code did not connect to the server: its status is {status}")
        if missing := self._wanted - offered:
            raise AgentError(f"Claude Code did not offer the model {_names(missing)}", retry=False)
        # With its built-in tools a model could read the case's answer from the disk.
        if extra := {name for name in offered if not name.startswith(_PREFIX)}:
            raise AgentError(f"Claude Code offered the model tools of its own: {_names(extra)}", retry=False)
        self._connected = True

    def _take_block(self, role: str, block: dict[str, Any]) -> None:
        match block:
            case {"type": "thinking", "thinking": thinking} if thinking:
                self.trace.event("thinking", thinking)
            case {"type": "text", "text": text} if role == "assistant":
                self.say(text)
            case {"type": "tool_use", "id": call, "name": name}:
                self._called[call] = name.removeprefix(_PREFIX)
                self.note_call(self._called[call], block.get("input"))
            case {"type": "tool_result", "tool_use_id": call}:
                self.trace.event("tool_result", text_of(block.get("content")), self._called.get(call))

    def _count(self, usage: dict[str, Any]) -> None:
        """A message's counts come several times, each time as its total. They matter if the turn is cut off."""
        more = Counter({ours: usage.get(theirs) or 0 for ours, (theirs, _) in _COUNTS.items()}) - self._message
        self._message += more
        self.trace.add_usage(f"anthropic:{self._model}", **more)
        self.trace.cost_usd = None

    def _settle(self, result: dict[str, Any]) -> None:
        """A result has the totals of the whole conversation."""
        if not (models := result.get("modelUsage")):
            return
        self.trace.usage_by_model.clear()
        for model, usage in models.items():
            counts = {ours: usage.get(theirs) or 0 for ours, (_, theirs) in _COUNTS.items()}
            self.trace.add_usage(f"anthropic:{usage.get('canonicalModel', model)}", **counts)
        # For a model that it does not know, it charges the price of its default one.
        is_priced = all(usage.get("costBasis") != "unknown" for usage in models.values())
        self.trace.cost_usd = result.get("total_cost_usd") if is_priced else None


def _names(tools: set[str]) -> str:
    return listing(sorted(tool.removeprefix(_PREFIX) for tool in tools))
