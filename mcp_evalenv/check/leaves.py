"""The single values inside a call's arguments or its result, and the nearest wrong value to each."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from evalenv_common.fields import UNTYPED, Field
from evalenv_common.values import is_number, parse_moment, same_value, shown_moment, to_decimal
from mcp_evalenv.spec.values import show_way

IDENTIFIER = re.compile(r"\S*[\d@_]\S*")
TIME_OF_DAY = re.compile(r"([01]\d|2[0-3]):([0-5]\d)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_CHOICES = 8

Way = tuple[str | int, ...]


def neighbours(field: Field, value: Any) -> Iterator[Any]:
    """Other choices of an enum, or one unit up and down. Free text has none."""
    if field.enum:
        yield from [choice for choice in field.enum if not same_value(choice, value)][:_MOST_CHOICES]
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, list) and value:
        yield from (value[:-1], [*value, value[-1]])
    else:
        yield from (found for direction in (-1, 1) if (found := stepped(field, value, direction)) is not None)


def mistyped(text: str) -> str | None:
    """An account number or an address with one character wrong. None for words, which are free text."""
    if not IDENTIFIER.fullmatch(text) or not (places := [found.start() for found in re.finditer("[0-9a-zA-Z]", text)]):
        return None
    at = next((place for place in reversed(places) if text[place].isdigit()), places[0])
    other = chr(ord(text[at]) + (-1 if text[at] in "9zZ" else 1))
    return f"{text[:at]}{other}{text[at + 1 :]}"


def stepped(field: Field, value: Any, direction: int) -> Any:
    """The next value in a direction, or None if its type has no order."""
    if is_number(value):
        if field.type in ("integer", "id") or (field.type not in ("money", "number") and isinstance(value, int)):
            return int(value) + direction
        exponent = -field.scale if field.type == "money" else min(-2, int(to_decimal(value).as_tuple().exponent))
        return float(to_decimal(value) + direction * Decimal(1).scaleb(exponent))
    if isinstance(value, str) and (time := TIME_OF_DAY.fullmatch(value)):
        hour, minute = divmod(int(time[1]) * 60 + int(time[2]) + direction, 60)
        return f"{hour % 24:02}:{minute:02}"
    try:
        if field.type == "datetime":
            return shown_moment(parse_moment(value) + timedelta(seconds=direction))
        if isinstance(value, str) and (field.type == "date" or _DATE.fullmatch(value)):
            return (parse_moment(value) + timedelta(days=direction)).date().isoformat()
    except (ValueError, OverflowError):
        pass
    return None


class Leaf(NamedTuple):
    """A part of a JSON value, with the path to it."""

    way: Way
    field: Field
    value: Any

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.way) if isinstance(part, str)), "")

    @property
    def path(self) -> str:
        return show_way(self.way)


def parts_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    """Every value, lists and objects too, the shallower ones first."""
    level = [Leaf((), Field.model_construct(type="object", fields=fields), args)]
    while level := [part for leaf in level for part in _inside(leaf)]:
        yield from level


def leaves_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    if not isinstance(args, dict | list):
        return iter([] if args is None else [Leaf((), UNTYPED, args)])
    return (leaf for leaf in parts_of(args, fields) if not isinstance(leaf.value, dict | list | None))


def _inside(leaf: Leaf) -> list[Leaf]:
    way, field, value = leaf
    if isinstance(value, dict):
        return [Leaf((*way, name), (field.fields or {}).get(name, UNTYPED), part) for name, part in value.items()]
    if isinstance(value, list):
        return [Leaf((*way, index), field.items or UNTYPED, item) for index, item in enumerate(value)]
    return []


def with_value(data: Any, way: Way, value: Any) -> Any:
    """A copy that has another value at the end of the way."""
    if not way:
        return value
    copy = data.copy()
    copy[way[0]] = with_value(data[way[0]], way[1:], value)
    return copy
