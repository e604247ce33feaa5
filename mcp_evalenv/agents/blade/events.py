"""Reads the events of one chat with Blade into the trace, and finds its reply or whose failure it was."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from evalenv_common.json import text_or_json as _text
from evalenv_common.text import show
from mcp_evalenv.agents.base import AgentError, AgentStopped, Trace

_MAIN_LOOP = "root"
_LONGEST_THOUGHT = 10_000
_USAGE_NAMES = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
# What call_tool.sh prints once it has given up. A bad tool's name can cause the statuses that are left out.
_LOST_CALL = re.compile(
    r"call_tool\.sh: (no reply from|the certificate of|curl is not installed|cannot read|HTTP (?!40[045]|414)\d+ from)"
    r'[^\n"\\]{0,300}'
)


class BladeEvents:
    """Reads the events of one Blade chat."""

    def __init__(self, trace: Trace, aside: Callable[[str], None]) -> None:
        self.running_tools: dict[str, str] = {}
        self._trace, self._aside = trace, aside
        self._thoughts: dict[str, str] = {}
        self._announced: dict[str, dict[str, str]] = {}
        self._said = ""
        self._is_recorded = False
        self._responded = False
        self._question: tuple[str, int] | None = None

    def take(self, kind: str, payload: Mapping[str, Any]) -> None:
        loop = _text(payload.get("loop_name")) or _MAIN_LOOP
        if kind == "llm:thinking:delta":
            self._thoughts[loop] = self._thoughts.get(loop, "") + _text(payload.get("content"))
            if len(self._thoughts[loop]) > _LONGEST_THOUGHT:
                self._note_thought(loop)
        elif kind == "llm:tool_call:created":
            call = self._announced.setdefault(_text(payload.get("id")), {"loop": loop, "name": "", "arguments": ""})
            function = _mapping(payload.get("function"))
            call["name"] = call["name"] or _text(function.get("name"))
            call["arguments"] += _text(payload.get("arguments_delta") or function.get("arguments"))
        elif kind == "llm:response:done":
            self._take_response(loop, payload)
        elif kind == "tool:result:done":
            name = self.running_tools.pop(_text(payload.get("tool_call_id")), None)
            text = _text(payload.get("content", payload.get("result", payload)))
            self._trace.event("tool_result", text, name)
            if lost := _LOST_CALL.search(text):
                raise AgentError(f"Blade's sandbox could not reach the tools: {lost[0]}")
        elif kind == "agent:start" and loop != _MAIN_LOOP:
            self._trace.event("log", f"started the sub-agent {loop}")

    def reply(self, end: Mapping[str, Any]) -> str:
        status, reason = end.get("status"), end.get("finish_reason")
        if reason == "max_turns":
            raise AgentStopped("it reached Blade's limit of turns")
        if "paused" in (status, reason):
            return self._ask(end)
        if status == "interrupted":
            raise AgentError("the chat was interrupted on Blade's side")
        if status not in ("completed", "ok") or reason == "tool_error":
            detail = _text(_mapping(end.get("result")).get("err_msg") or end.get("error"))
            ending = show(status) + (f" ({show(reason)})" if reason else "")
            raise AgentError(f"Blade ended the chat as {ending}" + (f": {detail}" if detail else ""))
        if not self._responded:
            raise AgentError("Blade ended the chat with no response of a model's. Is the SDK of the server's version?")
        said, self._said = self._said, ""
        return said

    def answer(self, message: str) -> dict[str, Any]:
        """What the next chat must add, for its message to answer the question on which this one paused."""
        if self._question is None:
            return {}
        call, count = self._question
        custom = {str(index): message for index in range(count)}
        return {"askuser_answer": {"tool_call_id": call, "selections": {}, "custom": custom}}

    def note_the_rest(self) -> None:
        self._note_said()
        for loop in list(self._thoughts):
            self._note_thought(loop)

    def _take_response(self, loop: str, payload: Mapping[str, Any]) -> None:
        self._note_thought(loop)
        self._note_usage(payload)
        content = _words(payload.get("content"))
        if loop == _MAIN_LOOP:
            self._note_said()
            self._said, self._responded = content, True
        elif content:
            self._trace.event("text", content, loop)
        # Some providers' responses list no calls, which are then known only from their fragments.
        announced = [name for name, call in self._announced.items() if call["loop"] == loop]
        calls: dict[str, Mapping[str, Any]] = {name: self._announced.pop(name) for name in announced}
        for call in _mappings(payload.get("tool_calls")):
            calls[_text(call.get("id"))] = _mapping(call.get("function")) or call
        if loop == _MAIN_LOOP:
            self._is_recorded = bool(calls)
            if calls:
                # At once, so that it stands before its calls in the log. It may yet be the reply too.
                self._aside(content)
        for name, call in calls.items():
            self.running_tools[name] = _text(call.get("name"))
            self._trace.event("tool_call", _text(call.get("arguments")), self.running_tools[name])

    def _ask(self, end: Mapping[str, Any]) -> str:
        pause = _mapping(end.get("pause_tool_data"))
        questions = _mappings(_mapping(pause.get("arguments")).get("questions"))
        if not (questions and pause.get("tool_call_id")):
            raise AgentError(f"Blade paused for {show(end.get('pause_tool'))}, with no question that a user can answer")
        self._question = pause["tool_call_id"], len(questions)
        said, self._said = self._said, ""
        return "\n\n".join(filter(None, [said, *map(_question_text, questions)]))

    def _note_usage(self, payload: Mapping[str, Any]) -> None:
        usage = _mapping(payload.get("usage"))
        counts = {name: usage.get(name, usage.get(other)) for name, other in _USAGE_NAMES.items()}
        if known := {name: count for name, count in counts.items() if isinstance(count, int) and count >= 0}:
            self._trace.add_usage(f"blade:{_text(payload.get('model'))[:200] or 'unknown'}", **known)

    def _note_thought(self, loop: str) -> None:
        if thought := self._thoughts.pop(loop, ""):
            self._trace.event("thinking", thought, None if loop == _MAIN_LOOP else loop)

    def _note_said(self) -> None:
        said, self._said = self._said, ""
        if said:
            self._trace.event("text", said)
            if not self._is_recorded:
                self._aside(said)


def _question_text(question: Mapping[str, Any]) -> str:
    options = question.get("options")
    lines = [_text(question.get("question"))]
    for option in options if isinstance(options, list) else ():
        parts = [option.get("label"), option.get("description")] if isinstance(option, dict) else [option]
        lines.append("- " + ": ".join(filter(None, map(_text, parts))))
    return "\n".join(lines)


def _words(content: Any) -> str:
    if isinstance(content, list):
        texts = [block for block in _mappings(content) if block.get("type") == "text"]
        return "".join(_text(block.get("text", block.get("content"))) for block in texts)
    return _text(content)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _mappings(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
