"""What an author's SQL and jq provably cannot do. Where the text leaves any doubt, nothing is claimed."""

import re
from collections.abc import Iterator

from mcp_evalenv.engine.sql_text import tokens

_AGGREGATES = {"count", "sum", "total", "avg", "group_concat", "json_group_array", "json_group_object", "min", "max"}
_MAY_DROP_THE_ROW = {"group", "having", "limit", "union", "intersect", "except", "over"}

_JQ_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\]|\\.)*"|\d[\d.]*(?:[eE][-+]?\d+)?|\.\.|[.$@]?[A-Za-z_]\w*|[=!<>]=|\S""")
# These run a part of the program on another input with no pipe in sight, or make new names.
_JQ_TOO_HARD = {"def", "reduce", "foreach", "catch", "label", "as", "="}
_JQ_KEYWORDS = {"if", "then", "elif", "else", "and", "or", "try"}
_JQ_OPERATORS = {"", "==", "!=", "<=", ">=", *"([{,:+-*/%<>"}


def always_finds_a_row(sql: str) -> bool:
    """True of a select with an aggregate or with no table, and of a plain insert of values."""
    words, depth, outer = [token[0].lower() for token in tokens(sql)], 0, []
    for index, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if depth == 0:
            outer.append((word, index))
    said = [word for word, _ in outer]
    if said[0] == "insert":
        return "values" in said and not {"ignore", "conflict", "select"} & set(said)
    if said[0] != "select" or _MAY_DROP_THE_ROW & set(said):
        return False
    if "from" not in said:
        return "where" not in said
    return any(word in _AGGREGATES and _has_one_argument(words[at + 1 :]) for word, at in outer[: said.index("from")])


def _has_one_argument(words: list[str]) -> bool:
    """With two, min and max are no aggregates."""
    depth = 0
    for word in words if words[:1] == ["("] else ():
        depth += (word == "(") - (word == ")")
        if depth == 0 or (depth == 1 and word == ","):
            return depth == 0
    return False


def names_read(program: str) -> Iterator[tuple[str, int]]:
    """Keys that a valid jq program surely looks up in its own input, each with its offset."""
    found = [token for token in _JQ_TOKEN.finditer(program) if not token[0].startswith("#")]
    words = ["", *(token[0] for token in found), ""]
    if _JQ_TOO_HARD & set(words):
        return
    on_input = True
    opened: list[tuple[str, bool]] = []
    for token, before, word, after in zip(found, words, words[1:], words[2:], strict=False):
        starts_term = before in _JQ_OPERATORS or before in _JQ_KEYWORDS
        in_object = bool(opened) and opened[-1][0] == "{"
        if "\\(" in word:
            return
        if word in ("(", "[", "{"):
            on_input, outside = on_input and starts_term, on_input
            opened.append((word if on_input else "", outside))
        elif word in (")", "]", "}"):
            on_input = opened.pop()[1] if opened else False
        elif word == "|":
            on_input = False
        elif word == "," and in_object:
            on_input = True
        elif on_input and starts_term and word[0] == "." and word[1:].isidentifier():
            yield word[1:], token.start()
        elif on_input and in_object and before in ("{", ",") and after in (",", "}") and word.isidentifier():
            yield word, token.start()
