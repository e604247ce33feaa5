"""Reads Claude Code's events. It exits 0, and says `success`, after many a failure."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from evalenv_common.llm.chat import ending_of, says_overflow
from evalenv_common.text import listing
from mcp_evalenv.agents.base import AgentError, AgentStopped, Briefing
from mcp_evalenv.agents.cli_agent import FINAL_STATUSES, EventReader, text_of
from mcp_evalenv.agents.failures import altered_result, can_be_sent, cut_off, overflow
from mcp_evalenv.sandbox.base import Finished
from mcp_evalenv.server.clients import SERVER_NAME

_PREFIX = f"mcp__{SERVER_NAME}__"
_LIMITS = {"error_max_turns": "max_turns", "error_max_budget_usd": "max_budget_usd"}
# How a result begins that Claude Code made itself, for a call that it did not send.
_REJECTED = "<tool_use_error>"
_SERVERS_ERROR = '{"error":'
_SHORTENED = re.compile(r"<persisted-output>|Error: result \(.{0,80}exceeds maximum")
# Each count's name in a message's usage, and in a result's.
_COUNTS = {
    "input_tokens": ("input_tokens", "inputTokens"),
    "output_tokens": ("output_tokens", "outputTokens"),
    "cache_read_tokens": ("cache_read_input_tokens", "cacheReadInputTokens"),
    "cache_write_tokens": ("cache_creation_input_tokens", "cacheCreationInputTokens"),
}


class ClaudeEvents(EventReader):
    """Reads the events of one turn of Claude Code."""

    name = "Claude Code"
    signs_of_life = ("stream_event", "assistant", "user")

    def __init__(self, briefing: Briefing, patience: float) -> None:
        super().__init__(briefing, patience)
        self._wanted = {_PREFIX + tool["name"] for tool in briefing.tools}
        self._called: dict[str, tuple[str, Any]] = {}
        self._result: dict[str, Any] | None = None
        self._connected = self._answered = False
        self._model = ""
        self._ending: str | None = None
        self._goes_on = False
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
                self._ending = None
                self._model, self._message = message.get("model", ""), Counter()
                self._count(message.get("usage") or {})
            case {"type": "stream_event", "event": {"type": "message_delta"} as delta}:
                self._ending = (delta.get("delta") or {}).get("stop_reason")
                self._count(delta.get("usage") or {})
            case {"type": "assistant", "message": {"model": "<synthetic>", "content": content}}:
                self.trace.event("log", text_of(content))
            case {"type": "user", "isSynthetic": True}:
                self._take_prompting()
            case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
                self._answered |= event["type"] == "assistant"
                for block in blocks:
                    self._take_block(event, block)
            case {"type": "result"}:
                self._result = event
                self._settle(event)

    def reply(self, done: Finished) -> str:
        result, connected, answered = self._result, self._connected, self._answered
        self._result, self._connected, self._answered, self._goes_on = None, False, False, False
        if result is None:
            raise AgentError(done.complaint(self.name))
        if denied := self._wanted & {denial.get("tool_name") for denial in result.get("permission_denials") or ()}:
            raise _denial(denied)
        if limit := _LIMITS.get(result.get("subtype", "")):
            raise AgentStopped(f"it reached its limit of {limit}")
        if result.get("is_error") or result.get("subtype") != "success":
            raise self._failure(result)
        if done.code:
            raise AgentError(done.complaint(self.name))
        if not connected:
            raise AgentError("Claude Code did not say which tools it had")
        if not answered:
            raise AgentError("no model answered: Claude Code may have taken the message for a command of its own")
        return self.last_words()

    def _failure(self, result: dict[str, Any]) -> Exception:
        cause = result.get("result") or "; ".join(map(str, result.get("errors") or [result.get("subtype")]))
        if result.get("terminal_reason") in ("prompt_too_long", "blocking_limit") or says_overflow(cause):
            return overflow(has_answered=bool(self._model))
        if result.get("api_error") == "max_output_tokens":
            return overflow(has_answered=True) if "context window" in cause else cut_off()
        is_final = result.get("api_error_status") in FINAL_STATUSES or result.get("stop_reason") == "refusal"
        return AgentError(f"Claude Code failed: {cause}", retry=not is_final)

    def _take_prompting(self) -> None:
        """After an answer that was cut or broke off, Claude Code tells its model to go on where it stopped."""
        self._goes_on = self._ending is None or ending_of(self._ending) == "cut"
        if ending_of(self._ending) == "filtered":
            self.set_aside()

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

    def _take_block(self, event: dict[str, Any], block: dict[str, Any]) -> None:
        match block:
            case {"type": "thinking", "thinking": thinking} if thinking:
                self.trace.event("thinking", thinking)
            case {"type": "text", "text": text} if event["type"] == "assistant":
                self.say(text, goes_on=self._goes_on)
                self._goes_on = False
            case {"type": "tool_use", "id": call, "name": name}:
                self._called[call] = name, block.get("input")
                self.note_call(name.removeprefix(_PREFIX), block.get("input"))
            case {"type": "tool_result", "tool_use_id": call}:
                self._take_result(*self._called.pop(call, ("", None)), block, event.get("tool_result_meta") or ())

    def _take_result(self, name: str, args: Any, result: dict[str, Any], notes: Iterable[dict[str, Any]]) -> None:
        """Claude Code hands the model its own errors as results. One that tried again might write twice."""
        tool, text = name.removeprefix(_PREFIX), text_of(result.get("content"))
        self.trace.event("tool_result", text, tool or None)
        if name not in self._wanted:
            return
        if _SHORTENED.match(text):
            raise altered_result(self.name, tool)
        if result.get("is_error") and not text.startswith((_SERVERS_ERROR, _REJECTED)) and can_be_sent(args):
            if any(note.get("permission_decision", {}).get("decision", "accept") != "accept" for note in notes):
                raise _denial({name})
            raise AgentError(f"Claude Code could not make a call of {tool}: {text}")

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


def _denial(tools: set[str]) -> AgentError:
    return AgentError(f"Claude Code denied the use of {_names(tools)}: is it a managed setting?", retry=False)


def _names(tools: set[str]) -> str:
    return listing(sorted(tool.removeprefix(_PREFIX) for tool in tools))
