"""Reads the events of our plugin, and the summary that OpenClaw prints after them."""

import json
import re
from collections import Counter
from typing import Any

from evalenv_common.llm.chat import says_overflow
from mcp_evalenv.agents.base import AgentError, Briefing
from mcp_evalenv.agents.cli_agent import FINAL_STATUSES, EventReader, text_of
from mcp_evalenv.agents.failures import altered_result, can_be_sent, cut_off, overflow
from mcp_evalenv.agents.openclaw.plugin import EVENT_START
from mcp_evalenv.sandbox.base import Finished
from mcp_evalenv.server.clients import SERVER_NAME

TOOL_PREFIX = f"{SERVER_NAME}__"

_STATUS = re.compile(r"(?:^|HTTP |error \()(\d{3})\b")
_NO_TOOLS = "No callable tools remain"
_MASK = re.compile(r"\*\*\*|…")
_TOKENS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cacheRead": "cache_read_tokens",
    "cacheWrite": "cache_write_tokens",
}


class OpenClawEvents(EventReader):
    """Reads the events of one turn of OpenClaw."""

    name = "OpenClaw"
    signs_of_life = ("assistant", "toolResult")

    def __init__(self, briefing: Briefing, patience: float) -> None:
        super().__init__(briefing, patience)
        self._printed: list[str] = []
        self._instructed = self._reminded = self._has_answered = False
        self._last: dict[str, Any] = {}
        self._arguments: dict[str, Any] = {}
        self._sent: set[str] = set()
        self._received: dict[str, str] = {}
        self._told: set[str] = set()
        self._counted: Counter[str] = Counter()

    def take_line(self, line: str) -> None:
        if line.startswith(EVENT_START):
            super().take_line(line)
        else:
            self._printed.append(line)

    def take(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "instructed"}:
                self._instructed = True
            case {"type": "reminded"}:
                self._reminded = True
            case {"type": "user", "message": message}:
                self._told.add(text_of(message.get("content")))
            case {"type": "received", "toolCallId": call, "result": result}:
                self._received[call] = text_of(result.get("content"))
            case {"type": "recalled", "role": "user" | "toolResult"}:
                # It masks more in the transcript, from which each later turn starts, than at first.
                if _MASK.search(text := text_of(event.get("content"))) and text not in self._told:
                    raise AgentError("OpenClaw masked a part of an earlier turn for its model", retry=False)
            case {"type": "sending", "toolCallId": call}:
                self._sent.add(call)
            case {"type": "called", "toolCallId": call, "toolName": tool} if call not in self._arguments:
                # It leaves a call of a tool that it does not have out of the model's message.
                self.note_call(tool.removeprefix(TOOL_PREFIX), event.get("params"))
            case {"type": "assistant", "message": message}:
                self._take_answer(message)
            case {"type": "toolResult", "message": message}:
                self._take_result(message)

    def reply(self, done: Finished) -> str:
        summary, last, instructed, reminded = self._summary(), self._last, self._instructed, self._reminded
        self._printed, self._last, self._instructed, self._reminded = [], {}, False, False
        meta = summary.get("meta") or {}
        error = meta.get("error") or summary.get("error") or {}
        self._count_the_rest(meta.get("agentMeta") or {})
        if error.get("kind") == "context_overflow" or says_overflow(last.get("errorMessage") or ""):
            raise overflow(has_answered=self._has_answered)
        if "length" in (last.get("stopReason"), meta.get("stopReason")):
            raise cut_off()
        if last.get("stopReason") == "error":
            failure = str(last.get("errorMessage"))
            status = _STATUS.search(failure)
            raise AgentError(f"OpenClaw failed: {failure}", retry=not (status and int(status[1]) in FINAL_STATUSES))
        if not last and _NO_TOOLS in f"{summary}{done.stderr}":
            raise AgentError(f"OpenClaw could not connect to the server: {done.complaint('it')}")
        # A model that ends its turn with no words has replied, though OpenClaw calls that an error.
        is_silent = error.get("kind") == "incomplete_turn"
        if last.get("stopReason") != "stop" or not meta or (done.code and not is_silent):
            raise AgentError(
                f"OpenClaw failed: {error['message']}" if "message" in error else done.complaint(self.name)
            )
        if not instructed:
            raise AgentError("OpenClaw did not give its model the policy", retry=False)
        self._take_tools(meta)
        if reply := self.last_words():
            return reply
        # Only the summary has what the model said when it was asked again, after a silence.
        shown = [payload.get("text") or "" for payload in summary.get("payloads") or () if not payload.get("isError")]
        if (reply := "".join(shown[-1:])) and not reminded:
            raise AgentError("OpenClaw's reply was written without the policy", retry=False)
        return reply

    def _summary(self) -> dict[str, Any]:
        """It is indented, so only its own brace has a line to itself."""
        try:
            text = "\n".join(self._printed[self._printed.index("{") :])
            return dict(json.JSONDecoder().raw_decode(text)[0])
        except ValueError:
            return {}

    def _count(self, source: dict[str, Any], usage: dict[str, Any]) -> None:
        """Zeros mean that the provider told nothing."""
        if tokens := {name: usage[name] for name in _TOKENS if usage.get(name)}:
            self._counted.update(tokens)
            model = f"{source.get('provider')}:{source.get('model')}"
            self.trace.add_usage(model, **{_TOKENS[name]: count for name, count in tokens.items()})

    def _count_the_rest(self, turn: dict[str, Any]) -> None:
        """The turn's total may have requests that left no message."""
        total = Counter({name: (turn.get("usage") or {}).get(name, 0) for name in _TOKENS})
        self._count(turn, total - self._counted)
        self._counted.clear()

    def _take_answer(self, message: dict[str, Any]) -> None:
        self._last = message
        self._count(message, message.get("usage") or {})
        if message.get("stopReason") == "error":
            self.trace.event("log", str(message.get("errorMessage")))
            return
        self._has_answered = True
        for block in message.get("content") or ():
            match block:
                case {"type": "thinking", "thinking": text} if text:
                    self.trace.event("thinking", text)
                case {"type": "text", "text": text} if text:
                    self.say(text)
                case {"type": "toolCall", "id": call, "name": tool}:
                    self._arguments[call] = block.get("arguments")
                    self.note_call(tool.removeprefix(TOOL_PREFIX), block.get("arguments"))

    def _take_result(self, message: dict[str, Any]) -> None:
        call, tool = message.get("toolCallId", ""), message.get("toolName", "")
        text = text_of(message.get("content"))
        self.trace.event("tool_result", text, tool.removeprefix(TOOL_PREFIX))
        self._told.add(text)
        is_servers = "mcpServer" in (message.get("details") or {})
        if self._received.pop(call, text) != text and is_servers:
            raise altered_result(self.name, tool.removeprefix(TOOL_PREFIX))
        is_lost = message.get("isError") and not is_servers
        if is_lost and call in self._sent and tool.startswith(TOOL_PREFIX) and can_be_sent(self._arguments.get(call)):
            raise AgentError(f"OpenClaw could not make a call of {tool.removeprefix(TOOL_PREFIX)}: {text}")

    def _take_tools(self, meta: dict[str, Any]) -> None:
        entries = meta.get("systemPromptReport", {}).get("tools", {}).get("entries")
        if entries is None:
            return
        names = [entry["name"] for entry in entries]
        self.trace.tools_offered = sorted(name.removeprefix(TOOL_PREFIX) for name in names)
        # By count, because it shortens long names.
        offered, served = sum(name.startswith(TOOL_PREFIX) for name in names), len(self.briefing.tools)
        if offered < served:
            raise AgentError(f"OpenClaw offered its model only {offered} of the {served} tools")
