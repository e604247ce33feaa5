"""Reads YAML strictly: only JSON's scalars are special, keys are unique, aliases are bounded, and lines are kept.

`as_yaml` writes a value so that it reads back the same.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from evalenv_common.model import Written
from evalenv_common.text import printable
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import YAML_ALIAS_CHARACTERS, YAML_ALIAS_NODES, YAML_DEPTH
from mcp_evalenv.spec.nodes import LocatedDict, LocatedList, Place, Problems, error_at

BLOCK_HINT = "Text with `: `, ` #`, `{` or `[` in it, as SQL and jq often have, needs quotes or a `|` block."

_TOO_DEEP = f"nested deeper than the limit of {YAML_DEPTH} levels"
_WORDS = {"": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_COLLECTION_TAGS = (None, "tag:yaml.org,2002:map", "tag:yaml.org,2002:seq")
_TIGHT_HASH = re.compile(r" (#[^\s#]\S{0,39})")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}\n]|[-+.\w]+')
_SURROGATE = re.compile("[\ud800-\udfff]")
_COLON = re.compile(r"\s*:")
_BARE = re.compile(r"[^\W\d][\w.-]*")
# Other readers of YAML take the last four for booleans.
_NEVER_BARE = ("true", "false", "null", "yes", "no", "on", "off")


def read_yaml(text: str, file: str, problems: Problems | None = None) -> Any:
    """The file's one document. Mappings and lists come back as `LocatedDict` and `LocatedList`.

    With `problems`, those that leave the document readable are added to it rather than raised.
    """
    text = text.lstrip("\ufeff")
    builder = _Builder(text, file, problems or Problems())
    try:
        # The C parser, because the pure-Python one rejects `text?` inside `{…}`.
        for event in _json_events(text, file) if is_json(text) else yaml.parse(text, Loader=yaml.CSafeLoader):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        # A `#` inside `{…}` takes the closing brace with it, and the parser only notices further down.
        raise SpecError([builder.cut_in_flow or _syntax_problem(error, text, file)]) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        cause = f"the control character U+{error.character:04X} cannot stand in YAML"
        raise error_at(file, line, cause, "Remove it.") from None
    if problems is None:
        builder.problems.raise_any()
    return builder.document


def as_yaml(value: Any) -> str:
    """On one line, as it can be pasted into a spec."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if isinstance(value, str) and _BARE.fullmatch(value) and value.lower() not in _NEVER_BARE:
        return value
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _json_events(text: str, file: str) -> Iterator[Any]:
    """YAML's parser refuses some valid JSON, such as an escaped emoji, and folds some characters in its strings."""
    line = 0
    for token in _JSON_TOKEN.finditer(text):
        written = token[0]
        line += written == "\n"
        marks: list[Any] = [yaml.Mark(file, at, line, 0, None, 0) for at in token.span()]
        if written in ("{", "["):
            yield (yaml.MappingStartEvent if written == "{" else yaml.SequenceStartEvent)(None, None, True, *marks)
        elif written in ("}", "]"):
            yield yaml.CollectionEndEvent(*marks)
        elif written.startswith('"'):
            if half := _SURROGATE.search(value := json.loads(written)):
                cause = f"\\u{ord(half[0]):04x} is half of a surrogate pair"
                raise error_at(file, line + 1, cause, "Add the other half, or remove it.")
            yield yaml.ScalarEvent(None, None, (False, True), value, marks[0], marks[1], '"')
        elif written != "\n":
            yield yaml.ScalarEvent(None, None, (True, False), written, *marks)


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, file: str) -> Problem:
    lines = text.split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    cause = f"not valid YAML: {error.problem}"
    if "nesting depth" in cause:
        return Problem(file, line, "", _TOO_DEEP)
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
    start = error.context_mark.line if error.context_mark else line - 1
    if error.context == "while scanning a simple key":
        line, cause = start + 1, f"not valid YAML: {error.problem}"
    elif line > 1 and (":\xa0" in lines[line - 2] or lines[line - 2].lstrip().startswith("//")):
        # YAML took that line for the start of a text, and only stumbles on the next.
        line -= 1
    return Problem(file, line, "", cause, _syntax_mend(cause, lines[line - 1], "".join(lines[start : start + 1])))


def _syntax_mend(cause: str, line: str, first_line: str) -> str:
    if line[: len(line) - len(line.lstrip())].strip(" "):
        return "Indent with plain spaces, not tabs or other blanks."
    if ":\xa0" in line + first_line:
        return "There is a no-break space after the colon. Type a plain one."
    if line.lstrip().startswith("//"):
        return "Remove the comment, or start it with `# `."
    if line.startswith("```"):
        return "Remove the Markdown fence."
    if "expected ':'" in cause:
        return f"A key ends in a plain colon and a space{', not in ：' if '：' in first_line else ''}."
    if "Unicode character escape" in cause:
        return "Write the character itself, or one escape of eight digits, as in \\U0001F600."
    if "escape" in cause:
        return "Single quotes keep backslashes as they are."
    if "while scanning a quoted scalar" in cause:
        return "Close the quotes."
    if "while parsing a flow" in cause:
        return f"Close each `{{` and `[`. {BLOCK_HINT}"
    return f"Check the indentation. {BLOCK_HINT}"


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(number := Written(text)):
        return number
    return text


@dataclass(slots=True)
class _Node:
    """A value, with the size that it has once every alias in it is spelled out."""

    value: Any
    line: int
    anchor: str | None = None
    nodes: int = 1
    characters: int = 0
    height: int = 0
    flow: bool = False
    key: tuple[str, int] | None = None
    """In an open mapping: the key that awaits its value, and its line."""
    merging: bool = False
    """That key is a `<<` without quotes."""
    merged: frozenset[str] = frozenset()


class _Builder:
    def __init__(self, text: str, file: str, problems: Problems) -> None:
        self.document: Any = None
        self.problems = problems
        self.cut_in_flow: Problem | None = None
        self._text, self._file = text, file
        self._open: list[_Node] = []
        self._anchors: dict[str | None, _Node] = {}
        self._aliased_nodes = self._aliased_characters = 0

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            self._check_tag(event.tag, (None, *_TEXT_TAGS), line)
            self._check_whole(event)
            literal = event.style or event.tag or self._awaits_key()
            node = _Node(event.value if literal else _scalar(event.value), line, event.anchor)
            node.characters = len(event.value)
            if self._awaits_key():
                self._open[-1].merging = event.value == "<<" and not event.style
            self._place(node, line, block=event.style == "|", empty=not (literal or event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            self._check_tag(event.tag, _COLLECTION_TAGS, line)
            self._check_depth(1, line)
            self._anchors.pop(event.anchor, None)
            value = LocatedDict() if isinstance(event, yaml.MappingStartEvent) else LocatedList()
            self._open.append(_Node(value, line, event.anchor, height=1, flow=bool(event.flow_style)))
        elif isinstance(event, yaml.CollectionEndEvent):
            node = self._open.pop()
            self._place(node, node.line)
        elif isinstance(event, yaml.AliasEvent):
            self._place(self._aliased(event.anchor, line), line)

    def _check_tag(self, tag: str | None, known: tuple[str | None, ...], line: int) -> None:
        if tag not in known:
            raise error_at(self._file, line, f"the YAML tag {tag} is not supported", "Quote text that starts with `!`.")

    def _check_whole(self, scalar: Any) -> None:
        """YAML silently ends unquoted text at ` #`, and inside `{…}` at a comma."""
        text, end, line = scalar.value, scalar.end_mark.index, scalar.end_mark.line + 1
        in_flow = bool(self._open) and self._open[-1].flow
        cut = None if scalar.style else _TIGHT_HASH.match(self._text, end)
        if in_flow and self._text.startswith(":", end):
            cut = _TIGHT_HASH.match(self._text, end + 1)
        if cut and (in_flow or not text or " " in text or not text.isascii() or re.search(r"\d", cut[1])):
            cause = f"YAML takes {printable(cut[1])} for a comment, and drops the rest of the line"
            mend = "Put the text in quotes or a `|` block. If it is a comment, put a space after the #."
            problem = Problem(self._file, line, "", cause, mend)
            self.problems.add(problem, misread=True)
            self.cut_in_flow = self.cut_in_flow or (problem if in_flow else None)
        elif in_flow and self._awaits_key() and not _COLON.match(self._text, end):
            cause = f"inside {{…}}, YAML takes `{printable(text[:60])}` for a key without a value"
            mend = "Put a space after each colon. Quote text that has a comma in it, and quote jq."
            self.problems.add(Problem(self._file, line, "", cause, mend), misread=True)

    def _awaits_key(self) -> bool:
        return bool(self._open) and self._open[-1].key is None and isinstance(self._open[-1].value, dict)

    def _aliased(self, anchor: str | None, line: int) -> _Node:
        if anchor not in self._anchors:
            inside = any(node.anchor == anchor for node in self._open)
            cause = "refers to the value that holds it" if inside else f"has no &{anchor} before it"
            raise error_at(self._file, line, f"the alias *{anchor} {cause}", "Quote text that starts with `*`.")
        node = self._anchors[anchor]
        self._check_depth(node.height, line)
        self._aliased_nodes += node.nodes
        self._aliased_characters += node.characters
        if self._aliased_nodes > YAML_ALIAS_NODES or self._aliased_characters > YAML_ALIAS_CHARACTERS:
            limit = f"{YAML_ALIAS_NODES:,} values or {YAML_ALIAS_CHARACTERS:,} characters"
            raise error_at(
                self._file, line, f"aliases expand past the limit of {limit}", "Keep bulk data in a row file."
            )
        return _Node(node.value, line, None, node.nodes, node.characters, node.height)

    def _check_depth(self, more: int, line: int) -> None:
        if len(self._open) + more > YAML_DEPTH:
            raise error_at(self._file, line, _TOO_DEEP)

    def _place(self, node: _Node, line: int, *, block: bool = False, empty: bool = False) -> None:
        if node.anchor:
            self._anchors[node.anchor] = node
        if not self._open:
            if self.document is not None and node.value is not None:
                raise error_at(self._file, line, "a second YAML document starts here", "Remove the `---` line above.")
            self.document = self.document if node.value is None else node.value
            return
        parent = self._open[-1]
        parent.nodes += node.nodes
        parent.characters += node.characters
        parent.height = max(parent.height, node.height + 1)
        if isinstance(parent.value, LocatedList):
            parent.value.append(node.value)
            parent.value.places.append(Place(self._file, line, block))
        elif parent.key is None:
            if not isinstance(node.value, str):
                raise error_at(self._file, line, "a key must be plain text", BLOCK_HINT)
            parent.key = node.value, line
        else:
            (key, key_line), parent.key = parent.key, None
            if key == "<<" and parent.merging:
                self._merge(parent, node.value, key_line)
            else:
                self._set(parent, key, node.value, Place(self._file, key_line, block and line == key_line, empty))

    def _set(self, parent: _Node, key: str, value: Any, place: Place) -> None:
        if key in parent.merged:
            parent.merged -= {key}
        elif key in parent.value:
            mend = f"It first stands on line {parent.value.places[key].line}. Keep one of them."
            self.problems.add(Problem(self._file, place.line, "", f"duplicate key {printable(key[:80])}", mend))
            # With one of two `tools:` left out, every use of its tools would look wrong.
            if len(self._open) > 1 or not (isinstance(value, LocatedDict) and isinstance(parent.value[key], dict)):
                return
            value = LocatedDict(value | parent.value[key], value.places | parent.value[key].places)
        parent.value[key] = value
        parent.value.places[key] = place

    def _merge(self, parent: _Node, value: Any, line: int) -> None:
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, LocatedDict):
                raise error_at(self._file, line, "`<<` takes a mapping, or a list of mappings")
            new = [key for key in source if key not in parent.value]
            parent.merged |= frozenset(new)
            for key in new:
                parent.value[key] = source[key]
                parent.value.places[key] = source.places[key]
