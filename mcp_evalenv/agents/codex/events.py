"""Reads Codex's events."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalenv_common.llm.chat import says_overflow
from evalenv_common.llm.usage import Usage
from mcp_evalenv.agents.base import AgentError, Briefing
from mcp_evalenv.agents.cli_agent import FINAL_STATUSES, EventReader, text_of
from mcp_evalenv.agents.failures import altered_result, can_be_sent, cut_off, overflow
from mcp_evalenv.sandbox.base import Finished

_STATUS = re.compile(r"status:? (\d{3})\b")
# It names no status for these. Of a 400 it gives the bare body.
_FINAL = re.compile(r"^\s*\{|quota exceeded|usage limit|content_filter", re.IGNORECASE)
_REROUTED = re.compile(r"model rerouted: (\S+) -> (\S+)")
_SNAPSHOT_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")
_SHORTENED = "Truncated tool output:"
_DROPPED = "failed to parse ResponseItem from output_item.done"


class CodexEvents(EventReader):
    """Reads the events of one turn of Codex."""

    name = "Codex"
    signs_of_life = ("item.started", "item.completed")

    def __init__(self, briefing: Briefing, patience: float, model: str) -> None:
        super().__init__(briefing, patience)
        self.thread: str | None = None
        self._model = model
        self._tools = {tool["name"] for tool in briefing.tools}
        self._completed = self._has_answered = False
        self._counted = True
        self._failure: str | None = None

    def take(self, event: dict[str, Any]) -> None:
        self._has_answered |= event.get("item", {}).get("type") in ("mcp_tool_call", "agent_message", "reasoning")
        match event:
            case {"type": "thread.started", "thread_id": thread}:
                if self.thread not in (None, thread):
                    raise AgentError("Codex lost the conversation, and began another")
                self.thread, self._counted = thread, False
            case {"type": "item.started", "item": {"type": "mcp_tool_call", "tool": tool} as call}:
                self.note_call(tool, call.get("arguments"))
            case {"type": "item.completed", "item": {"type": "mcp_tool_call"} as call}:
                self._take_result(call)
            case {"type": "item.completed", "item": {"type": "agent_message", "text": text}}:
                self.say(text)
            case {"type": "item.completed", "item": {"type": "reasoning", "text": text}}:
                self.trace.event("thinking", text)
            case {"type": "error", "message": text} | {"item": {"type": "error", "message": text}}:
                self._take_error(text)
            case {"type": "turn.completed"}:
                self._completed = self._counted = self._has_answered = True
                self._count(event.get("usage") or {})
            case {"type": "turn.failed"}:
                self._failure = str((event.get("error") or {}).get("message"))

    def reply(self, done: Finished) -> str:
        completed, self._completed = self._completed, False
        if self._failure:
            raise self._blame(self._failure)
        if done.code or not completed:
            raise AgentError(done.complaint(self.name))
        if not (reply := self.last_words()) and _DROPPED in done.stderr:
            raise AgentError("Codex dropped its model's answer, as it does with a refusal", retry=False)
        return reply

    def count_unfinished_turn(self, sessions: Path) -> None:
        """No event has the usage of a turn that was cut off, but the session's own record does."""
        for path in () if self._counted else sessions.rglob("*.jsonl"):
            with suppress(OSError), path.open("rb") as record:
                for line in (line for line in record if b'"token_count"' in line):
                    with suppress(ValueError, LookupError, TypeError):
                        self._count(json.loads(line)["payload"]["info"]["total_token_usage"])

    def _blame(self, failure: str) -> Exception:
        if "ran out of room" in failure or says_overflow(failure):
            return overflow(has_answered=self._has_answered)
        if "reason: max_output_tokens" in failure:
            return cut_off()
        status = _STATUS.search(failure)
        is_final = int(status[1]) in FINAL_STATUSES if status else bool(_FINAL.search(failure))
        return AgentError(f"Codex failed: {failure}", retry=not is_final)

    def _take_error(self, text: str) -> None:
        self.trace.event("log", text)
        if (models := _REROUTED.match(text)) and models[1] != _SNAPSHOT_DATE.sub("", models[2]):
            raise AgentError(f"Codex was answered by another model: {models[2]} in place of {models[1]}")
        if "reason: content_filter" in text:
            self.set_aside()

    def _take_result(self, call: dict[str, Any]) -> None:
        tool, args, error = call.get("tool"), call.get("arguments"), (call.get("error") or {}).get("message")
        text = error or text_of((call.get("result") or {}).get("content"))
        self.trace.event("tool_result", text, tool)
        if text.startswith(_SHORTENED):
            raise altered_result(self.name, str(tool))
        if error and isinstance(args, dict) and can_be_sent(args) and tool in self._tools:
            raise AgentError(f"Codex could not make a call of {tool}: {error}")

    def _count(self, total: dict[str, Any]) -> None:
        """These are the totals of the whole conversation, and the input includes what was cached."""
        read, written = total.get("cached_input_tokens", 0), total.get("cache_write_input_tokens", 0)
        usage = Usage(
            input_tokens=max(total.get("input_tokens", 0) - read - written, 0),
            output_tokens=total.get("output_tokens", 0),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
        # Zeros mean that the provider told nothing.
        if usage != Usage():
            self.trace.usage_by_model[self._model] = usage
