"""Words and values for messages. An agent's text comes out quoted, bounded and printable."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from os.path import commonprefix
from typing import Any

from evalenv_common.fields import UNTYPED, Field
from evalenv_common.json import dump_json
from evalenv_common.values import ABSENT, is_number

_WORD = re.compile(r"[\w@][\w@.:+/-]*")
_LOOKS_TYPED = re.compile(r"true|false|null|[\d.]+")
_LONGEST_VALUE = 100
_MOST_LISTED = 8


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise redraw a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_parts(tool: str) -> list[list[str]]:
    """The words of each part of a tool's name, without versions: `shop.cancelOrder_v2` has shop, and cancel order."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tool).lower()
    parts = (re.findall(r"[^\W_]+", part) for part in re.split(r"[./:]|__", spaced))
    return [words for part in parts if (words := [w for w in part if not re.fullmatch(r"v\d+", w)])] or [[tool]]


def listing(items: Sequence[str], separator: str = ", ", most: int = _MOST_LISTED) -> str:
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def suggestion(word: str, known: Iterable[str], label: str = "Known") -> str:
    """The mend for a name that does not exist."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    close = get_close_matches(word[:_LONGEST_VALUE].casefold(), by_folded, 1)
    guess = f"Did you mean {by_folded[close[0]]}? " if close else ""
    return f"{guess}{label}: {listing(names, most=30) or 'none'}"


def near_difference(old: Any, new: Any, most: int = _LONGEST_VALUE) -> tuple[Any, Any]:
    """Two values that will be cut to `most` characters. Long texts start shortly before they first differ."""
    if not (isinstance(old, str) and isinstance(new, str)) or max(len(repr(old)), len(repr(new))) <= most:
        return old, new
    start = len(commonprefix([old, new])) - most // 5  # noqa: RUF071, as these are not paths
    return (f"…{old[start:]}", f"…{new[start:]}") if start > most // 5 else (old, new)


def show_pair(old: Any, new: Any, field: Field = UNTYPED) -> tuple[str, str]:
    """Two values that differ, so that the difference is seen."""
    old, new = near_difference(old, new)
    return show(old, field), show(new, field)


def show(value: Any, field: Field = UNTYPED) -> str:
    if value is ABSENT:
        return "(absent)"
    if field.type == "money" and is_number(value) and round(value, field.scale) == value:
        return f"{value:.{field.scale}f}"
    bare = isinstance(value, str) and _WORD.fullmatch(value) and not _LOOKS_TYPED.fullmatch(value)
    try:
        text = value if bare else dump_json(value)
    except (TypeError, ValueError):
        text = repr(value)
    return printable(text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…")
