"""Values in their two forms.

The *shown* form is plain JSON data, as agents and the evidence have it. The *stored* form is what SQLite holds.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import TYPE_CHECKING, Any

from evalenv_common.json import dump_json, load_json

# Child processes import this module, and would take five times as long to start with pydantic.
if TYPE_CHECKING:
    from evalenv_common.fields import Field, Row

MONEY_DIGITS = 15
# jq and JavaScript hold every number as a double, and would silently change a larger integer.
MAX_EXACT_INTEGER = 2**53
JSON_TYPES = ("json", "list", "object")

_MOST_UNITS = 10**MONEY_DIGITS - 1
_SHOWN_AS_STORED = frozenset(("text", "integer", "id", "number", "any"))
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)
_ORDINAL_DATE = re.compile(r"(\d{4})-?(\d{3})(?=$|[T ])")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def to_decimal(number: float | Decimal) -> Decimal:
    """The decimal that a double stands for, without the noise past its fifteenth digit."""
    return Decimal(f"{number:.{MONEY_DIGITS}g}") if isinstance(number, float) else Decimal(number)


def round_money(amount: float | Decimal, scale: int) -> Decimal:
    """Round half away from zero."""
    rounded = to_decimal(amount).quantize(Decimal(1).scaleb(-scale), context=_WIDE)
    return rounded if rounded else abs(rounded)


def is_round_money(amount: float, scale: int) -> bool:
    """Most amounts are, and need no decimal, which is slow."""
    if not 0 <= scale < MONEY_DIGITS:
        return False
    unit: int = 10**scale
    return abs(units := amount * unit) < _MOST_UNITS and round(units) / unit == amount


def money_number(amount: float, scale: int) -> float:
    """`round_money` as a float."""
    return float(amount if is_round_money(amount, scale) else round_money(amount, scale)) or 0.0


def parse_moment(text: str) -> datetime:
    """Read any ISO 8601 spelling of a date or a time. No offset means UTC."""
    text = text.strip().upper()
    try:
        if ordinal := _ORDINAL_DATE.match(text):
            day = date(int(ordinal[1]), 1, 1) + timedelta(int(ordinal[2]) - 1)
            if day.year != int(ordinal[1]):
                raise ValueError(text)
            text = day.isoformat() + text[ordinal.end() :]
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError(text) from None


def stored_moment(moment: datetime) -> str:
    """SQLite's own spelling, which sorts rightly as text."""
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    fraction = moment.microsecond
    return moment.isoformat(" ", "microseconds" if fraction % 1000 else "milliseconds" if fraction else "seconds")


def shown_moment(moment: datetime) -> str:
    return stored_moment(moment).replace(" ", "T") + "Z"


def to_stored(field: Field, value: Any) -> Any:
    """From the shown form to the one that SQL binds."""
    if value is None:
        return None
    if field.type in JSON_TYPES or isinstance(value, (list, dict)):
        return dump_json(_with_moments(field, value, to_stored))
    if field.type == "datetime" and isinstance(value, str):
        return value.replace("T", " ").removesuffix("Z")
    return value


def _with_moments(field: Field, value: Any, convert: Callable[[Field, Any], Any]) -> Any:
    """Datetimes in a typed list or object take each form too, so that `json_each` compares them rightly."""
    if field.items and isinstance(value, list):
        return [_with_moments(field.items, item, convert) for item in value]
    if field.fields and isinstance(value, dict):
        known = field.fields
        return {name: _with_moments(known[name], v, convert) if name in known else v for name, v in value.items()}
    return convert(field, value) if field.type == "datetime" and isinstance(value, str) else value


def to_shown(field: Field, value: Any) -> Any:
    """From what SQL returned to the shown form. A value that is not of the field's type stays as it is."""
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    kind = field.type
    if value is None or kind in _SHOWN_AS_STORED:
        return value
    try:
        if isinstance(value, str):
            if kind in JSON_TYPES:
                return _with_moments(field, load_json(value), to_shown)
            if kind == "datetime":
                return shown_moment(parse_moment(value))
            if kind == "date":
                return parse_moment(value).date().isoformat()
        elif kind == "money" and math.isfinite(value):
            return money_number(value, field.scale)
        elif kind == "boolean" and value in (0, 1):
            return bool(value)
    except ValueError:
        pass
    return value


def row_reader(names: Sequence[str], fields: Sequence[Field]) -> Callable[[Sequence[Any]], Row]:
    """`to_shown` for whole rows. Most columns need nothing done."""
    last = {name: index for index, name in enumerate(names)}
    typed = [(name, index, fields[index]) for name, index in last.items() if fields[index].type not in _SHOWN_AS_STORED]

    def read(values: Sequence[Any]) -> Row:
        if bytes in map(type, values):
            return dict(zip(names, map(to_shown, fields, values), strict=True))
        row = dict(zip(names, values, strict=True))
        for name, index, field in typed:
            row[name] = to_shown(field, values[index])
        return row

    return read


def same_value(left: Any, right: Any) -> bool:
    """JSON equality: key order aside, 1 equals 1.0, and true does not equal 1."""
    if left != right:
        return False
    if type(left) is str:
        return True
    if isinstance(left, dict):
        return all(same_value(value, right[key]) for key, value in left.items() if type(value) is not str)
    if isinstance(left, list):
        return all(map(same_value, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def freeze(value: Any) -> Hashable:
    """A dictionary key that is equal wherever `same_value` holds."""
    if isinstance(value, dict):
        return frozenset([(key, item if type(item) is str else freeze(item)) for key, item in value.items()])
    if isinstance(value, list):
        return tuple(map(freeze, value))
    frozen: Hashable = (bool, value) if isinstance(value, bool) else value
    return frozen


def compare(field: Field, left: Any, right: Any) -> int | None:
    """Order two shown values: negative, zero or positive. None if they have no order, as with null."""
    if isinstance(left, str) and isinstance(right, str):
        if field.type == "datetime":
            left, right = to_stored(field, left), to_stored(field, right)
    elif not (is_number(left) and is_number(right)):
        return None
    return int(left > right) - int(left < right)


ABSENT: Any = object()
