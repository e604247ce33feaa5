"""Reads Codex's events."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalenv_judge.usage import Usage
from mcp_evalenv.agents.cli_agent import FINAL_STATUSES, EventReader, text_of
from mcp_evalenv.agents.protocol import AgentError, Briefing
from mcp_evalenv.limits import ARGUMENT_CHARACTERS
from mcp_evalenv.sandbox.base import Finished

_STATUS = re.compile(r"status:? (\d{3})\b")


class CodexEvents(EventReader):
    name = "Codex"
    signs_of_life = ("item.started", "item.completed")

    def __init__(self, briefing: Briefing, patience: float, model: str) -> None:
        super().__init__(briefing, patience)
        self.thread: str | None = None
        self._model = model
        self._tools = {tool["name"] for tool in briefing.tools}
        self._completed = False
        self._counted = True
        self._failure: str | None = None

    def take(self, event: dict[str, Any]) -> None:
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
                self.trace.event("log", text)
            case {"type": "turn.completed"}:
                self._completed = self._counted = True
                self._count(event.get("usage") or {})
            case {"type": "turn.failed"}:
                self._failure = str((event.get("error") or {}).get("message"))

    def reply(self, done: Finished) -> str:
        completed, self._completed = self._completed, False
        if self._failure:
            status = _STATUS.search(self._failure)
            raise AgentError(f"Codex failed: {self._failure}", retry=not (status and int(status[1]) in FINAL_STATUSES))
        if done.code or not completed:
            raise AgentError(done.complaint(self.name))
        return self.last_words()

    def count_unfinished_turn(self, sessions: Path) -> None:
        """No event has the usage of a turn that was cut off, but the session's own record does."""
        for path in () if self._counted else sessions.rglob("*.jsonl"):
            with suppress(OSError), path.open("rb") as record:
                for line in (line for line in record if b'"token_count"' in line):
                    with suppress(ValueError, LookupError, TypeError):
                        self._count(json.loads(line)["payload"]["info"]["total_token_usage"])

    def _take_result(self, call: dict[str, Any]) -> None:
        tool, args, error = call.get("tool"), call.get("arguments"), (call.get("error") or {}).get("message")
        self.trace.event("tool_result", error or text_of((call.get("result") or {}).get("content")), tool)
        # The server answers every sound call with a result, even a refusal.
        is_sound = isinstance(args, dict) and len(json.dumps(args)) <= ARGUMENT_CHARACTERS
        if error and is_sound and tool in self._tools:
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
