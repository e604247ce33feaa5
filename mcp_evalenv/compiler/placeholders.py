"""Writes a row's values into text, SQL, jq and regular expressions, so that in each they stay data.

Each function raises `BadValue` for a placeholder that cannot be filled.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evalenv_common.json import dump_json
from evalenv_common.model import as_written
from mcp_evalenv.engine.sql_text import literal
from mcp_evalenv.spec.values import BadValue

PLACEHOLDER = re.compile(r"\{\{\s*(?P<name>[^\W\d][\w.-]*)\s*\}\}")

_SQL_PART = re.compile(
    rf"""{PLACEHOLDER.pattern}|--[^\n]*|/\*.*?(?:\*/|\Z)|(?:'[^']*')+|"[^"]*"|`[^`]*`|\[[^\]]*\]""", re.DOTALL
)
_REGEX_PART = re.compile(rf"{PLACEHOLDER.pattern}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?#[^)]*\)", re.DOTALL)
_JQ_CODE_PART = re.compile(rf'{PLACEHOLDER.pattern}|#[^\n]*|["()]')
_JQ_TEXT_PART = re.compile(rf'{PLACEHOLDER.pattern}|\\.|"', re.DOTALL)


class Value(NamedTuple):
    """A placeholder's value, as text shows it and as the database stores it."""

    shown: Any
    stored: Any


Values = Mapping[str, Value]
Filler = Callable[[str, Values], str]


def text_of(name: str, values: Values) -> str:
    if (value := values[name].shown) is None:
        mend = "Give it a value with coalesce(), or leave such rows out with `where`."
        raise BadValue(f"{name} is null, which cannot be written into text", mend)
    return dump_json(value) if isinstance(value, dict | list) else str(as_written(value))


def fill_text(text: str, values: Values) -> str:
    return PLACEHOLDER.sub(lambda found: text_of(found["name"], values), text)


def fill_sql(sql: str, values: Values) -> str:
    def within_quotes(found: re.Match[str]) -> str:
        shown, stored = text_of(found["name"], values), values[found["name"]].stored
        return (stored if isinstance(stored, str) else shown).replace("'", "''")

    def fill(part: re.Match[str]) -> str:
        if name := part["name"]:
            stored = values[name].stored
            # The parentheses keep a minus before a negative number from starting a comment.
            return f"({'null' if stored is None else literal(stored)})"
        if part[0][0] == "'":
            return PLACEHOLDER.sub(within_quotes, part[0])
        if part[0][0] in '"`[' and PLACEHOLDER.search(part[0]):
            raise BadValue("a placeholder is a value, and cannot be a name in SQL", "Remove the quotes around it.")
        return part[0]

    return _SQL_PART.sub(fill, sql)


def fill_regex(pattern: str, values: Values) -> str:
    def fill(part: re.Match[str]) -> str:
        if name := part["name"]:
            if not (text := text_of(name, values)):
                raise BadValue(f"{name} is empty, so it would match anything", "Leave such rows out with `where`.")
            return f"(?:{re.escape(text)})"
        if part[0][0] == "[" and PLACEHOLDER.search(part[0]):
            raise BadValue("a placeholder cannot stand inside […] in a regex", r"For a bracket itself, write \[.")
        return part[0]

    return _REGEX_PART.sub(fill, pattern)


def fill_jq(program: str, values: Values) -> str:
    filled, end = [], 0
    # Strings and parentheses nest in each other, through `\(`.
    opened = ["("]
    while part := (_JQ_TEXT_PART if opened[-1] == '"' else _JQ_CODE_PART).search(program, end):
        word, in_string = part[0], opened[-1] == '"'
        if name := part["name"]:
            word = json.dumps(text_of(name, values))[1:-1] if in_string else f"({json.dumps(values[name].shown)})"
        elif word == ('"' if in_string else ")") and len(opened) > 1:
            opened.pop()
        elif word in ('"', "(", "\\("):
            opened.append(word[-1])
        filled += [program[end : part.start()], word]
        end = part.end()
    return "".join([*filled, program[end:]])
