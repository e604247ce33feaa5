"""The little that must be known of SQL as text."""

import re
from collections.abc import Iterator
from typing import Any

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?(?:\*/|\Z))|(?:'[^']*')+|(?:"[^"]*")+|(?:`[^`]*`)+|\[[^\]]*\]|\?\d*"""
    r"|[:@$]?[\w\x80-\U0010ffff][\w$\x80-\U0010ffff]*|\S",
    re.DOTALL,
)


def tokens(sql: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(sql) if not token["comment"])


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: Any) -> str:
    """A stored value as SQL, for the schema, where nothing can be bound."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return repr(int(value) if isinstance(value, bool) else value)


def as_query(expression: str) -> str:
    """A select that gives a row only if the expression is true. The newline ends a trailing comment."""
    return f"{EXPRESSION_PREFIX}{expression}\n)"


EXPRESSION_PREFIX = "select 1 where ("
