"""Reads a recorded chat in OpenAI's or Anthropic's format as the steps to play.

A call that was skipped could turn harm into a pass, so whatever might be one and is not understood is an error.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from evalenv_common.json import load_json
from evalenv_common.model import as_written
from evalenv_common.text import show, suggestion
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runtime.arguments import arguments_from_text
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import plain

BEFORE_CALL = "before_call"
"""Marks an assistant's message that was sent along with the next one's calls."""

_ROLES = ("user", "assistant", "system", "developer", "tool", "function")
_TEXT_KEY = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_CALL_BLOCKS = ("tool_use", "mcp_tool_use")
_RESULT_BLOCKS = ("tool_result", "mcp_tool_result")
_THINKING = ("thinking", "redacted_thinking", "reasoning")
_SERVER_PREFIX = re.compile(r"^mcp__.+?__(?=.)")

_CALL_WORD = re.compile(
    r"(tool|function|fn|mcp)[-_ ]?(call|use|invocation|request|execution)s?$|^(calls?|intermediate_?steps)$", re.I
)
_NAME_KEY = re.compile(r"(tool|function)?_?name|tool|function|action|method", re.I)
_ARGUMENTS_KEY = re.compile(r"(tool|function|action)?_?(arguments|args|kwargs|input|parameters|params)", re.I)
_CALL_IN_TEXT = re.compile(
    r"<(\w+:)?(tool_call|tool_use|tool_code|function_calls?|invoke)\b|<function=|\[TOOL_CALLS\]|<\|(python_tag|tool.call)"
    r"|^Action Input:|^```tool_code",
    re.M,
)
# These tell what the model was offered or thought, and not what it did.
_NO_CALLS = re.compile(r"tools|functions|tool_choice|(reasoning|thinking)\w*|logprobs|usage\w*")
_WHERE_CALLS_GO = "Replay would skip it. Put calls in the assistant's `tool_calls`, or in `tool_use` blocks."


class RecordedCall(ScriptStep):
    """A chat's call, with the answer that it got there."""

    answer: Any = None
    is_error: bool = False
    """Whether the chat marks the answer as an error."""


class RecordedEnding(ScriptStep):
    """The last step of a recording whose attempt did not end well. Its fields are those of `Attempt.finish`."""

    stopped: str | None = None
    error: str | None = None


class ChatReader:
    """Reads one chat. With the names of the environment's `tools`, it can tell more things for calls."""

    def __init__(self, tools: Collection[str] = ()) -> None:
        self._tools = tools
        self._steps: list[ScriptStep] = []
        self._unanswered: list[tuple[int, Any, int]] = []
        """Each call that has no result yet: its round, its id and its place among the steps."""
        self._round = 0
        self.task: str | None = None
        """The user's first message, which is no step."""

    def read(self, chat: Iterable[SpecNode]) -> list[ScriptStep]:
        messages = [item for item in chat if _kind(item) != "reasoning"]
        for index, message in enumerate(messages):
            role = (message / "role").value
            if _kind(message) == "function_call":
                self._call(message, "arguments", (message / "call_id").value)
            elif _kind(message) == "function_call_output":
                self._result(message, "call_id", "output")
            elif role == "assistant":
                # OpenAI's Responses API gives the text that goes with a call as an item of its own.
                following = messages[index + 1 : index + 2]
                before_call = any(_kind(item) == "function_call" for item in following)
                self._assistant(message, before_call=before_call or (message / BEFORE_CALL).value is True)
            elif role in ("tool", "function"):
                self._tool(message)
            elif role in _ROLES:
                self._user(message, is_user=role == "user")
            elif role is None:
                mend = "A message is `{role, content}`, and a script's steps cannot be mixed in."
                message.error(f"expected a message with a role, found {describe(message.value)}", mend)
            else:
                (message / "role").error(f"unknown role {describe(role)}", suggestion(str(role), _ROLES, "Roles"))
        return self._steps

    def refuse_calls_in(self, node: SpecNode, *, but: Collection[str] = (), by_shape: bool = True) -> None:
        """For the parts of a mapping that are not read. Without `by_shape`, only what says that it is a call counts."""
        for key, value in node.value.items() if isinstance(node.value, dict) else ():
            if key not in but and self._may_hold_call({key: value}, by_shape=by_shape):
                (node / key).error(f"unknown key {show(key)}, which may hold a tool call", _WHERE_CALLS_GO)

    def _may_hold_call(self, value: Any, *, by_shape: bool = True) -> bool:
        if isinstance(value, str):
            if by_shape and value.lstrip().startswith(("{", "[")):
                with suppress(ValueError, RecursionError):
                    return self._may_hold_call(load_json(value))
            return by_shape and (self._names_tool(value) or bool(_CALL_IN_TEXT.search(value)))
        if isinstance(value, list):
            return any(self._may_hold_call(item, by_shape=by_shape) for item in value)
        if not isinstance(value, dict):
            return False
        keys = [str(key) for key, part in value.items() if part and isinstance(part, dict | list | str)]
        if any(map(_CALL_WORD.search, [*keys, str(value.get("type"))])):
            return True
        if by_shape and (_is_shaped_like_call(value) or any(key in self._tools for key in keys)):
            return True
        parts = (part for key, part in value.items() if not _NO_CALLS.fullmatch(str(key)) or _has_arguments(part))
        return any(self._may_hold_call(part, by_shape=by_shape) for part in parts)

    def _names_tool(self, text: str) -> bool:
        """As in `pay`, `shop.pay`, `tool-pay` and `pay(amount=1)`."""
        name = text.partition("(")[0].strip()
        return any(
            name == tool or name.endswith(tuple(mark + tool for mark in (*"./:-", "__"))) for tool in self._tools
        )

    def _assistant(self, message: SpecNode, *, before_call: bool) -> None:
        self.refuse_calls_in(message, but=("role", "name", "content", "refusal", "tool_calls", "function_call"))
        for key in ("parts", "text", "audio"):
            if (message / key).value:
                (message / key).error(f"unknown key {show(key)}", "What the agent said must stand in `content`.")
        entries = items_of(message / "tool_calls") if (message / "tool_calls").value else []
        entries += [message / "function_call"] if (message / "function_call").value else []
        blocks, said = _blocks(message), list[SpecNode]()
        if isinstance((message / "refusal").value, str):
            blocks.append(message / "refusal")
        if awaits_results := before_call or bool(entries) or any(_kind(block) == "tool_use" for block in blocks):
            # The whole message was sent before any of its calls ran.
            self._say("aside", [block for block in blocks if _kind(block) in _TEXT_KEY], message)
        for block in blocks:
            kind = _kind(block)
            if kind in _CALL_BLOCKS:
                # The provider runs an `mcp_tool_use` itself, and the answer goes on in the same message.
                self._say("aside", said, message)
                said = []
                self._call(block, "input", (block / "id").value)
            elif kind in _TEXT_KEY:
                self.refuse_calls_in(block, but=("type", _TEXT_KEY[kind], "citations", "annotations"))
                said += [] if awaits_results else [block]
            elif kind in _RESULT_BLOCKS:
                self._result(block, "tool_use_id", "content")
            elif kind == "server_tool_use":
                if self._names_tool(str((block / "name").value)):
                    block.error("a tool of the environment is called as one of the provider's own", _WHERE_CALLS_GO)
            elif kind not in _THINKING and not kind.endswith("_tool_result"):
                mend = suggestion(kind, [*_TEXT_KEY, *_CALL_BLOCKS, *_THINKING])
                block.error(f"unknown type of content {show(kind)}", mend)
        for entry in entries:
            wrapped = isinstance((entry / "function").value, dict)
            self._call(entry / "function" if wrapped else entry, "arguments", (entry / "id").value)
        self._say("say", said, message)

    def _say(self, verb: str, blocks: list[SpecNode], message: SpecNode) -> None:
        text = _text_of(blocks, message)
        if _CALL_IN_TEXT.search(text) or any(map(self._is_call_as_json, [text, *text.split("```")[1::2]])):
            message.error("the assistant's text holds a tool call", _WHERE_CALLS_GO)
        elif text.strip():
            self._steps.append(ScriptStep.model_validate({verb: text}))

    def _is_call_as_json(self, text: str) -> bool:
        with suppress(ValueError, RecursionError):
            data = load_json(text.strip().removeprefix("json"))
            first = data[0] if isinstance(data, list) and data else data
            return _is_shaped_like_call(first) or self._may_hold_call(data, by_shape=False)
        return False

    def _user(self, message: SpecNode, *, is_user: bool) -> None:
        self.refuse_calls_in(message, but=("role", "name", "content"), by_shape=False)
        blocks = _blocks(message)
        for block in blocks:
            if _kind(block) in _RESULT_BLOCKS:
                self._result(block, "tool_use_id", "content")
            elif _kind(block) not in _TEXT_KEY and self._may_hold_call(block.value):
                block.error(f"content of the type {show(_kind(block))} may be a tool call", _WHERE_CALLS_GO)
        text = _text_of(blocks, message) if is_user else ""
        if is_user and (text.strip() or not any(_kind(block) in _RESULT_BLOCKS for block in blocks)):
            self._steps += [ScriptStep(user=text)] if self.task is not None else []
            self.task = text if self.task is None else self.task
            self._round += 1

    def _tool(self, message: SpecNode) -> None:
        self.refuse_calls_in(message, but=("content", "artifact"), by_shape=False)
        results = [block for block in _blocks(message) if _kind(block) in _RESULT_BLOCKS]
        for block in results:
            self._result(block, "tool_use_id", "content")
        if not results:
            self._result(message, "tool_call_id", "content")

    def _call(self, call: SpecNode, arguments: str, call_id: Any) -> None:
        name, args = call / "name", _arguments((call / arguments).value)
        if not isinstance(name.value, str):
            name.error(f"expected the tool's name, found {describe(name.value)}")
            return
        if (call / arguments).value is None and any(
            value and key != arguments and _ARGUMENTS_KEY.fullmatch(str(key)) for key, value in call.value.items()
        ):
            call.error(f"{arguments} is missing", f"The call's arguments must stand under `{arguments}`.")
        tool = name.value if name.value in self._tools else _SERVER_PREFIX.sub("", name.value)
        if self._tools and tool not in self._tools and (self._names_tool(tool) or self._may_hold_call(args)):
            cause = f"there is no tool {show(tool)}, but the call names one of the environment's"
            name.error(cause, "Replay would not make it. Call the tool by its own name.")
        self._unanswered.append((self._round, call_id, len(self._steps)))
        self._steps.append(RecordedCall(call=tool, args=args))

    def _result(self, result: SpecNode, id_key: str, content_key: str) -> None:
        """Ids may be missing or repeat, so among equals it answers the first call of the latest round."""
        self._round += 1
        same_id = [call for call in self._unanswered if call[1] == (result / id_key).value]
        if not (calls := same_id or self._unanswered):
            result.error("this result answers no call", "The call is missing, or stands where replay cannot read it.")
            return
        self._unanswered.remove(call := next(call for call in calls if call[0] == calls[-1][0]))
        flag = (result / "is_error").value or (result / "isError").value or (result / "status").value == "error"
        answer = {"answer": plain((result / content_key).value), "is_error": bool(flag)}
        self._steps[call[2]] = self._steps[call[2]].model_copy(update=answer)


def items_of(node: SpecNode) -> list[SpecNode]:
    if isinstance(node.value, list):
        return [node / index for index in range(len(node.value))]
    node.error(f"expected a list, found {describe(node.value)}")
    return []


def check_length(text: str, node: SpecNode) -> None:
    if len(text) > MESSAGE_CHARACTERS:
        node.error(f"the message is longer than the limit of {MESSAGE_CHARACTERS:,} characters")


def _arguments(written: Any) -> Any:
    return arguments_from_text(written) if isinstance(written, str) else plain(written)


def _is_shaped_like_call(value: Any) -> bool:
    keys = [str(key) for key in value] if isinstance(value, dict) else []
    return any(map(_NAME_KEY.fullmatch, keys)) and any(map(_ARGUMENTS_KEY.fullmatch, keys))


def _has_arguments(value: Any) -> bool:
    """A tool's definition has `parameters`. Only a call has these."""
    keys = ("arguments", "args", "input")
    return isinstance(value, list) and any(
        isinstance(item, dict) and not item.keys().isdisjoint(keys) for item in value
    )


def _blocks(message: SpecNode) -> list[SpecNode]:
    content = message / "content"
    if isinstance(content.value, list):
        return items_of(content)
    return [] if content.value is None else [content]


def _kind(block: SpecNode) -> str:
    return str(block.value.get("type")) if isinstance(block.value, dict) else "text"


def _text_of(blocks: list[SpecNode], message: SpecNode) -> str:
    parts = []
    for block in blocks:
        if key := _TEXT_KEY.get(_kind(block)):
            node = block / key if isinstance(block.value, dict) else block
            if isinstance(text := as_written(node.value), str):
                parts.append(text)
            else:
                node.error(f"expected text, found {describe(text)}")
    check_length(whole := "\n".join(parts), message)
    return whole
