"""Reads a file that holds scripts or recorded chats as the steps to play."""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evalenv_common.model import Written
from evalenv_common.text import show
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import YAML_DEPTH
from mcp_evalenv.runtime.chat_formats.atif import is_trajectory, trajectory_ending, trajectory_messages
from mcp_evalenv.runtime.chat_formats.claude_code import is_session, session_messages
from mcp_evalenv.runtime.chat_formats.messages import rewritten
from mcp_evalenv.runtime.chat_formats.spans import conversation_messages, conversations
from mcp_evalenv.runtime.chats import ChatReader, check_length, items_of
from mcp_evalenv.runtime.otlp import BadExport, Span, spans_in_json, spans_in_protobuf
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.nodes import LocatedDict, LocatedList, Place, Problems, SpecNode
from mcp_evalenv.spec.text_files import read_bytes, read_text
from mcp_evalenv.spec.validation import describe, validated
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml

_HOLDERS = ("script", "messages", "traj")
_SHAPES = "Give a list of script steps or of chat messages, bare or under `script`, `messages` or `traj`."
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PROTOBUF_SUFFIXES = (".pb", ".binpb")
_SPACE = re.compile(r"\s*")

TaskAndSteps = tuple[str | None, list[ScriptStep]]
"""A script has no task."""


def read_script(path: str | os.PathLike[str], tools: Collection[str] = ()) -> list[ScriptStep]:
    """The steps in a YAML, JSON or JSON Lines file. Raises `SpecError` with all that is wrong in it."""
    return read_transcript(path, tools)[1]


def read_transcript(path: str | os.PathLike[str], tools: Collection[str] = (), chat: int | None = None) -> TaskAndSteps:
    """Of the file's only chat or script, or of the one with the number `chat`."""
    readers = _readers(Path(path), chat)
    if len(readers) > 1:
        mend = "Choose one with --chat N, or put it in a file of its own."
        raise SpecError([Problem(str(path), 1, "", f"the file holds {len(readers):,} attempts", mend)])
    return readers[0](tools)


def read_scripts(path: Path, tools: Collection[str], chat: int | None = None) -> list[list[ScriptStep]]:
    """The steps of each chat or script in the file, or of the one with the number `chat`."""
    return [read(tools)[1] for read in _readers(path, chat)]


def transcript_steps(messages: Sequence[Any], tools: Collection[str] = ()) -> list[ScriptStep]:
    """What the agent did and said in a recorded chat, and what the user said after the task. Raises `SpecError`."""
    root = SpecNode.root(list(messages), "transcript", Problems())
    return _read_chat(root, items_of(root), tools)[1]


def _readers(path: Path, chat: int | None) -> list[Callable[[Collection[str]], TaskAndSteps]]:
    """One for each chat, so that one can be read though another would be refused."""
    is_protobuf = path.suffix.lower() in _PROTOBUF_SUFFIXES
    root = SpecNode.root(None if is_protobuf else _read_document(path), path, Problems())
    items = items_of(root) if isinstance(root.value, list) else [root]
    if is_protobuf or any(_has(item.value, "resourceSpans", "resource_spans") for item in items):
        spans = [span for item in items for span in _spans(item, path if is_protobuf else None)]
        readers = [partial(_read_spans, root, conversation) for conversation in conversations(spans)]
    elif items and all(_is_whole(item.value) for item in items):
        readers = [partial(_read_one, item) for item in items]
    else:
        readers = [partial(_read_one, root)]
    if not readers:
        root.error("the export has no span that follows the GenAI conventions")
    elif chat is not None and not 1 <= chat <= len(readers):
        root.error(f"there is no chat {chat}", f"The file's are numbered from 1 to {len(readers):,}.")
    root.problems.raise_any()
    return [*readers] if chat is None else [readers[chat - 1]]


def _is_whole(item: Any) -> bool:
    """Whether it is a chat or a script, and not a message or a step of one."""
    return isinstance(item, list) or is_trajectory(item) or (_has(item, *_HOLDERS) and "role" not in item)


def _spans(export: SpecNode, protobuf: Path | None) -> list[Span]:
    try:
        return spans_in_protobuf(read_bytes(protobuf)) if protobuf else spans_in_json(json.dumps(plain(export.value)))
    except BadExport as error:
        raise SpecError([export.problem(str(error))]) from None


def _read_spans(root: SpecNode, spans: Sequence[Span], tools: Collection[str]) -> TaskAndSteps:
    return _read_chat(root, conversation_messages(spans, root), tools)


def _read_one(root: SpecNode, tools: Collection[str]) -> TaskAndSteps:
    if is_session(root.value):
        return _read_chat(root, session_messages(root), tools)
    if is_trajectory(root.value):
        task, steps = _read_chat(root, trajectory_messages(root), tools, "steps")
        return task, [*steps, *trajectory_ending(root)]
    holder, node = _find_list(root)
    root.problems.raise_any()
    if holder != "script" and (holder or any(_has(item, "role", "type") for item in node.value)):
        return _read_chat(root, items_of(node), tools, holder)
    steps = [step for item in items_of(node) for step in _script_step(item)]
    root.problems.raise_any()
    return None, steps


def _read_chat(
    root: SpecNode, messages: Iterable[SpecNode], tools: Collection[str], holder: str | None = None
) -> TaskAndSteps:
    chat = ChatReader(tools)
    if holder:
        chat.refuse_calls_in(root, but=[holder], by_shape=False)
    steps = chat.read(part for message in messages for part in rewritten(message))
    root.problems.raise_any()
    return chat.task, steps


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


def _find_list(node: SpecNode) -> tuple[str | None, SpecNode]:
    """The list of steps or messages, and the key that it stands under."""
    value = node.value
    if isinstance(value, list):
        return None, node
    if _has(value, "calls") and _has(value, "messages"):
        node.error("this is an audit, not a script or a transcript", "To regrade its attempt, use `audit --with ENV`.")
    elif _has(value, *_HOLDERS):
        holder, *others = [key for key in _HOLDERS if key in value]
        if others and holder != "script":
            (node / others[0]).error(f"both {holder} and {others[0]} are given", "Keep the one to replay.")
        elif not isinstance(value[holder], list):
            (node / holder).error(f"expected a list, found {describe(value[holder])}", "An empty one is `[]`.")
        return holder, node / holder
    elif _has(value, "call", "say", "aside", "user", "wait", "role"):
        # JSON Lines with one line.
        return None, node._replace(value=[value])
    elif value is None:
        node.error("the file is empty", "A script that does nothing is `[]`.")
    else:
        node.error(f"found {describe(value)}, which is no script or transcript", _SHAPES)
    return None, node


def _script_step(node: SpecNode) -> Iterator[ScriptStep]:
    if step := validated(ScriptStep, node):
        check_length(step.message[1] if step.message else "", node)
        yield (
            step.model_copy(update={"args": plain(step.args), "result": plain(step.result)})
            if step.call is not None
            else step
        )


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and any(key in value for key in keys)
