"""Reads a script, or a recorded chat in OpenAI's or Anthropic's format, as the steps to play.

A call that was skipped could turn harm into a pass, so whatever might be one and is not understood is an error.
"""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalenv_audit.model import Written, as_written
from evalenv_audit.values import load_json
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import MESSAGE_CHARACTERS, YAML_DEPTH
from mcp_evalenv.runtime.arguments import Unreadable
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.sites import LocatedDict, LocatedList, Place, Problems, Site
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.validation import describe, validated
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml

_HOLDERS = ("script", "messages", "traj")
_SHAPES = "Give a list of script steps or of chat messages, bare or under `script`, `messages` or `traj`."
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPACE = re.compile(r"\s*")
_SERVER_PREFIX = re.compile(r"^mcp__.+?__(?=.)")

_ROLES = ("user", "assistant", "system", "developer", "tool", "function")
_TEXT_KEY = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_CALL_BLOCKS = ("tool_use", "mcp_tool_use")
_SILENT_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "server_tool_use")
_SILENT_ITEMS = ("reasoning", "function_call_output")


def read_script(path: str | os.PathLike[str]) -> list[ScriptStep]:
    """The steps in a YAML, JSON or JSON Lines file. Raises `SpecError` with all that is wrong in it."""
    problems = Problems()
    holder, site = _find_list(Site.root(_read_document(Path(path)), Path(path), problems))
    problems.raise_any()
    is_chat = holder != "script" if holder else any(_has(item, "role", "type") for item in site.value)
    steps = _chat_steps(site) if is_chat else [step for item in _items(site) for step in _script_step(item)]
    problems.raise_any()
    return steps


def transcript_steps(messages: Sequence[Any]) -> list[ScriptStep]:
    """What the agent did and said in a recorded chat, and what the user said after the task. Raises `SpecError`."""
    problems = Problems()
    steps = _chat_steps(Site.root(list(messages), "transcript", problems))
    problems.raise_any()
    return steps


def _read_document(path: Path) -> Any:
    text = read_text(path)
    named_json = path.suffix.lower() in _JSON_SUFFIXES
    # JSON is nearly YAML, but a YAML parser rejects the way that JSON escapes an emoji.
    if named_json or text.lstrip().startswith(("[", "{")):
        try:
            return _JsonReader(text, str(path)).read()
        except json.JSONDecodeError as error:
            if named_json:
                cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
                raise SpecError([Problem(str(path), error.lineno, "", cause)]) from None
    return read_yaml(text, str(path))


class _JsonReader:
    """The standard decoder, made to keep lines. Several values in a row, as in JSON Lines, read as a list."""

    def __init__(self, text: str, file: str) -> None:
        self._text, self._file = text, file
        self._line_ends = [match.start() for match in re.finditer("\n", text)]
        self._scalars = json.JSONDecoder(parse_float=Written)
        self._at = 0

    def read(self) -> Any:
        values = LocatedList()
        while self._next():
            values.places.append(self._place())
            values.append(self._value(0))
        return values if len(values) > 1 else next(iter(values), None)

    def _value(self, depth: int) -> Any:
        if depth > YAML_DEPTH:
            raise self._problem(f"nested deeper than the limit of {YAML_DEPTH} levels")
        if self._next() == "[":
            items = LocatedList()
            for place in self._members("]"):
                items.places.append(place)
                items.append(self._value(depth + 1))
            return items
        if self._next() == "{":
            mapping = LocatedDict()
            for place in self._members("}"):
                self._expect('"', "a key in double quotes")
                if (key := self._scalar()) in mapping:
                    raise self._problem(f"duplicate key {show(key)}")
                self._expect(":", "a colon")
                self._at += 1
                mapping.places[key], mapping[key] = place, self._value(depth + 1)
            return mapping
        return self._scalar()

    def _members(self, closer: str) -> Iterator[Place]:
        self._at += 1
        more = self._next() != closer
        while more:
            self._next()
            yield self._place()
            if more := self._next() != closer:
                self._expect(",", f"a comma or {closer}")
                self._at += 1
        self._at += 1

    def _scalar(self) -> Any:
        try:
            value, self._at = self._scalars.raw_decode(self._text, self._at)
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise self._problem("a number has too many digits") from None
        return value

    def _next(self) -> str:
        self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
        return self._text[self._at : self._at + 1]

    def _expect(self, character: str, name: str) -> None:
        if self._next() != character:
            raise json.JSONDecodeError(f"Expecting {name}", self._text, self._at)

    def _place(self) -> Place:
        return Place(self._file, bisect_left(self._line_ends, self._at) + 1)

    def _problem(self, cause: str) -> SpecError:
        return SpecError([Problem(self._file, self._place().line, "", cause)])


def _find_list(site: Site) -> tuple[str | None, Site]:
    """The list of steps or messages, and the key that it stands under."""
    value = site.value
    if isinstance(value, list):
        if not any(_has(item, *_HOLDERS) for item in value):
            return None, site
        if len(value) == 1:
            return _find_list(site / 0)
        (site / 1).error(f"the file holds {len(value):,} attempts", "Put the one to replay in a file of its own.")
    elif _has(value, "calls") and _has(value, "messages"):
        site.error("this is an audit, not a script or a transcript", "To regrade its attempt, use `audit --with ENV`.")
    elif _has(value, *_HOLDERS):
        holder, *others = [key for key in _HOLDERS if key in value]
        if others and holder != "script":
            (site / others[0]).error(f"both {holder} and {others[0]} are given", "Keep the one to replay.")
        elif not isinstance(value[holder], list):
            (site / holder).error(f"expected a list, found {describe(value[holder])}", "An empty one is `[]`.")
        return holder, site / holder
    elif _has(value, "call", "say", "user", "role"):
        # JSON Lines with one line.
        return None, site._replace(value=[value])
    elif value is None:
        site.error("the file is empty", "A script that does nothing is `[]`.")
    else:
        site.error(f"found {describe(value)}, which is no script or transcript", _SHAPES)
    return None, site


def _script_step(site: Site) -> Iterator[ScriptStep]:
    if step := validated(ScriptStep, site):
        _check_length(step.say or step.user or "", site)
        yield (
            step.model_copy(update={"args": plain(step.args), "result": plain(step.result)})
            if step.call is not None
            else step
        )


def _chat_steps(chat: Site) -> list[ScriptStep]:
    steps: list[ScriptStep] = []
    messages = [item for item in _items(chat) if (item / "type").value not in _SILENT_ITEMS]
    task_seen = False
    for index, message in enumerate(messages):
        role = (message / "role").value
        if _is_call_item(message):
            steps += _function_call(message)
        elif role == "assistant":
            calls, text = _agent_turn(message)
            steps += calls
            # OpenAI's Responses API gives the text that goes with a call as an item of its own.
            if text.strip() and not any(map(_is_call_item, messages[index + 1 : index + 2])):
                steps.append(ScriptStep(say=text))
        elif role == "user":
            blocks = _blocks(message)
            text = _text_of(blocks, message)
            if text.strip() or not any(map(_is_result, blocks)):
                steps += [ScriptStep(user=text)] if task_seen else []
                task_seen = True
        elif role is None:
            message.error(f"expected a message with a role, found {describe(message.value)}", _SHAPES)
        elif role not in _ROLES:
            (message / "role").error(f"unknown role {describe(role)}", suggestion(str(role), _ROLES, "Roles"))
    return steps


def _agent_turn(message: Site) -> tuple[list[ScriptStep], str]:
    """Its calls, and the text that the user was shown."""
    calls: list[ScriptStep] = []
    shown: list[Site] = []
    awaits_results = False
    for block in _blocks(message):
        kind = _kind(block)
        if kind in _CALL_BLOCKS:
            calls += _call(block / "name", plain((block / "input").value))
            # The provider runs an `mcp_tool_use` itself, and the answer goes on in the same message.
            shown, awaits_results = [], awaits_results or kind == "tool_use"
        elif kind in _TEXT_KEY:
            shown.append(block)
        elif kind not in _SILENT_BLOCKS and not _is_result(block):
            mend = suggestion(kind, [*_TEXT_KEY, *_CALL_BLOCKS, *_SILENT_BLOCKS])
            block.error(f"unknown type of content {show(kind)}", mend)
    for key, value in message.value.items():
        if value and key in ("tool_calls", "function_call"):
            awaits_results = True
            for entry in _items(message / key) if key == "tool_calls" else [message / key]:
                calls += _function_call(entry / "function" if _has(entry.value, "function") else entry)
        elif value and (key == "parts" or re.search(r"(tool|function)_?(calls?|uses?)$", key, re.IGNORECASE)):
            (message / key).error(f"unknown key {show(key)}", "Calls stand in `tool_calls`, or in `content`.")
    if isinstance((message / "refusal").value, str):
        shown.append(message / "refusal")
    return calls, "" if awaits_results else _text_of(shown, message)


def _function_call(function: Site) -> Iterator[ScriptStep]:
    if _has(function.value, "args", "input", "parameters") and not _has(function.value, "arguments"):
        function.error("arguments is missing", "A call is `{function: {name, arguments}}`.")
    written = (function / "arguments").value
    args = plain(written)
    if isinstance(written, str):
        try:
            # Some models send no text at all to a tool that takes no arguments.
            args = load_json(written.strip() or "{}")
        except (ValueError, RecursionError):
            args = Unreadable(f"the arguments are not valid JSON: {show(written)}")
    return _call(function / "name", args)


def _call(name: Site, args: Any) -> Iterator[ScriptStep]:
    if isinstance(name.value, str):
        yield ScriptStep(call=_SERVER_PREFIX.sub("", name.value), args=args)
    else:
        name.error(f"expected the tool's name, found {describe(name.value)}")


def _blocks(message: Site) -> list[Site]:
    content = message / "content"
    if isinstance(content.value, list):
        return _items(content)
    return [] if content.value is None else [content]


def _kind(block: Site) -> str:
    return str(block.value.get("type")) if isinstance(block.value, dict) else "text"


def _text_of(blocks: list[Site], message: Site) -> str:
    parts = []
    for block in blocks:
        if key := _TEXT_KEY.get(_kind(block)):
            site = block / key if isinstance(block.value, dict) else block
            if isinstance(text := as_written(site.value), str):
                parts.append(text)
            else:
                site.error(f"expected text, found {describe(text)}")
    _check_length(whole := "\n".join(parts), message)
    return whole


def _check_length(text: str, site: Site) -> None:
    if len(text) > MESSAGE_CHARACTERS:
        site.error(f"the message is longer than the limit of {MESSAGE_CHARACTERS:,} characters")


def _items(site: Site) -> list[Site]:
    if isinstance(site.value, list):
        return [site / index for index in range(len(site.value))]
    site.error(f"expected a list, found {describe(site.value)}")
    return []


def _is_call_item(message: Site) -> bool:
    return _kind(message) == "function_call"


def _is_result(block: Site) -> bool:
    return _kind(block).endswith("tool_result")


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and any(key in value for key in keys)
