"""Reads a value by its field's type, into the shown form.

An agent's arguments are read strictly. An author's values are read as they were meant: `1001` in a text field is
text, and `Yes` in a boolean field is true.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from evalenv_common.deadlines import search
from evalenv_common.fields import UNTYPED, Field, Row
from evalenv_common.json import load_json
from evalenv_common.model import Written, as_written
from evalenv_common.text import listing, plural, show, suggestion
from evalenv_common.values import (
    MONEY_DIGITS,
    compare,
    is_number,
    is_round_money,
    parse_moment,
    round_money,
    same_value,
    shown_moment,
    to_decimal,
)

LARGEST_INTEGER = 2**63 - 1
NUMERIC = ("integer", "id", "number", "money")
MOMENTS = ("date", "datetime")
MEASURED_BY_LENGTH = {"text": "character", "list": "item"}

_YES = ("true", "t", "yes", "y", "on", "1", "wahr", "ja", "vrai", "oui", "verdadero", "sí", "是", "真")
_NO = ("false", "f", "no", "n", "off", "0", "falsch", "nein", "faux", "non", "falso", "否", "假")
_TRUTH = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class BadValue(ValueError):
    """A value does not fit its field. `way` leads to it inside a list or an object."""

    def __init__(self, cause: str, mend: str = "", *, unknown: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.mend = cause, mend
        self.unknown = unknown
        """The key at the end of the way that has no field."""
        self.way: list[str | int] = []

    def within(self, part: str | int) -> "BadValue":
        self.way.insert(0, part)
        return self

    def __str__(self) -> str:
        path = show_way(self.way)
        return f"{path}{': ' if path else ''}{self.cause}.{' ' if self.mend else ''}{self.mend}"


def show_way(way: Iterable[str | int]) -> str:
    """As in `parts[0].amount`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in way).lstrip(".")


def read_value(field: Field, value: Any, *, lenient: bool = False) -> Any:
    """A value of the field's type that meets its constraints."""
    if value is None:
        if field.optional or field.type == "any":
            return None
        raise BadValue("must not be null")
    shown = read_typed(field, value, lenient=lenient)
    if field.constrained:
        check_constraints(field, shown)
    return shown


def read_typed(field: Field, value: Any, *, lenient: bool = False) -> Any:
    """A value of the field's type, whatever its constraints."""
    return _READERS[field.type](field, value, lenient)


def read_fields(fields: Mapping[str, Field], given: Row, *, lenient: bool = False, noun: str = "field") -> Row:
    """Every field's value, with defaults applied. Null for a field with a default means that default."""
    for name in given:
        if name not in fields:
            raise BadValue(f"unknown {noun} {show(name)}", suggestion(name, fields), unknown=name)
    row = {}
    for name, field in fields.items():
        value = given.get(name)
        if value is None and not field.required:
            row[name] = None if field.optional and name in given else field.default
        elif name not in given:
            missing = [other for other in fields if fields[other].required and other not in given]
            raise BadValue(f"missing {noun}{'s' if len(missing) > 1 else ''} {listing(missing)}")
        else:
            try:
                row[name] = read_value(field, value, lenient=lenient)
            except BadValue as error:
                raise error.within(name) from None
    return row


def check_constraints(field: Field, value: Any) -> None:
    if field.enum is not None and not any(same_value(value, choice) for choice in field.enum):
        choices = [choice if isinstance(choice, str) else show(choice) for choice in field.enum]
        raise BadValue(f"{show(value)} is not one of its values", suggestion(str(value), choices, "Allowed"))
    unit = MEASURED_BY_LENGTH.get(field.type)
    for bound, sign, word in ((field.min, -1, "at least"), (field.max, 1, "at most")):
        if bound is not None and compare(field, len(value) if unit else value, bound) == sign:
            if unit:
                raise BadValue(f"must have {word} {plural(bound, unit)}, and has {len(value):,}")
            raise BadValue(f"must be {word} {show(bound, field)}, and is {show(value, field)}")
    if field.pattern is not None and not search(field.pattern, value):
        raise BadValue(f"{show(value)} does not match the pattern {field.pattern}")


def plain(value: Any) -> Any:
    """An author's JSON value, without the lines and spellings that it was read with."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return float(value) if isinstance(value, Written) else value


def _expected(what: str, value: Any, mend: str = "") -> BadValue:
    found = f"the text {show(value)}" if isinstance(value, str) else show(value)
    return BadValue(f"expected {what}, found {found}", mend)


def _text(field: Field, value: Any, lenient: bool) -> str:
    text = as_written(value) if lenient else value
    if not isinstance(text, str):
        raise _expected("text", value)
    if "\0" in text:
        # SQLite's text functions stop at it, so rules would see less than what was stored.
        raise BadValue("text cannot hold the character U+0000")
    if lenient and not text.isascii() and _SURROGATE.search(text):
        raise BadValue("text must be valid Unicode, and this has half of a surrogate pair")
    return text


def _exact(value: Any, lenient: bool, what: str) -> Decimal:
    if isinstance(value, Written):
        if not _NUMBER.fullmatch(value.text):
            raise BadValue(f"{value.text[:40]} is out of a number's range")
        return Decimal(value.text)
    if is_number(value) and (isinstance(value, int) or math.isfinite(value)):
        return Decimal(repr(value))
    if lenient and isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return Decimal(value.strip())
    spelled = lenient and isinstance(value, str)
    raise _expected(what, value, "Write digits and a decimal point only, as in 1786.50." if spelled else "")


def _integer(field: Field, value: Any, lenient: bool) -> int:
    number: int | Decimal = value if type(value) is int else _exact(value, lenient, "a whole number")
    if not -LARGEST_INTEGER <= number <= LARGEST_INTEGER:
        raise BadValue(f"{show(value)} is too large for an integer")
    if number != int(number):
        raise _expected("a whole number", value)
    return int(number)


def _number(field: Field, value: Any, lenient: bool) -> float:
    if not math.isfinite(number := float(_exact(value, lenient, "a number"))):
        raise BadValue(f"{show(value)} is too large for a number")
    return number


def _money(field: Field, value: Any, lenient: bool) -> float:
    if type(value) is float and is_round_money(value, field.scale):
        return value or 0.0
    amount = _exact(value, lenient, "an amount as a number")
    if abs(amount) >= 10 ** (MONEY_DIGITS - field.scale):
        raise BadValue(f"{show(value)} has more than the {MONEY_DIGITS} digits that money holds exactly")
    rounded = round_money(amount, field.scale)
    # An export's 0.30000000000000004 is a double's noise, not a third decimal.
    if rounded != amount and not (lenient and rounded == to_decimal(float(amount))):
        raise BadValue(f"{show(value)} has more than {plural(field.scale, 'decimal')}")
    return float(rounded)


def _boolean(field: Field, value: Any, lenient: bool) -> bool:
    truth = _TRUTH.get(str(value).strip().casefold()) if lenient else value
    if not isinstance(truth, bool):
        raise _expected("true or false", value)
    return truth


def _moment(field: Field, value: Any, lenient: bool) -> str:
    text = as_written(value) if lenient else value
    try:
        if isinstance(text, str):
            moment = parse_moment(text)
            return moment.date().isoformat() if field.type == "date" else shown_moment(moment)
    except ValueError:
        pass
    example = "2026-03-25" if field.type == "date" else "2026-03-25T14:30:00Z"
    raise _expected(f"an ISO 8601 {field.type} such as {example}", value)


def _json(field: Field, value: Any, lenient: bool) -> Any:
    return plain(value) if lenient else value


def _list(field: Field, value: Any, lenient: bool) -> list[Any]:
    value = _decoded(value) if lenient else value
    if not isinstance(value, list):
        raise _expected("a list", value)
    items = []
    for index, item in enumerate(value):
        try:
            items.append(read_value(field.items or UNTYPED, item, lenient=lenient))
        except BadValue as error:
            raise error.within(index) from None
    return items


def _object(field: Field, value: Any, lenient: bool) -> Any:
    value = _decoded(value) if lenient else value
    if not isinstance(value, dict):
        raise _expected("an object", value)
    return _json(field, value, lenient) if field.fields is None else read_fields(field.fields, value, lenient=lenient)


def _decoded(value: Any) -> Any:
    try:
        return load_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


_READERS: dict[str, Callable[[Field, Any, bool], Any]] = {
    "text": _text,
    "integer": _integer,
    "id": _integer,
    "number": _number,
    "money": _money,
    "boolean": _boolean,
    "date": _moment,
    "datetime": _moment,
    "json": _json,
    "any": _json,
    "list": _list,
    "object": _object,
}
