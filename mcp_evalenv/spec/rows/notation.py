"""Decides how each column of a file writes its numbers and dates.

A value that can be read in one way only binds its column. One that can be read in two waits for such a value, for
which the file is read ahead. So a plain file is read once, and no row is ever held back in memory.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from evalenv_common.fields import Field
from evalenv_common.text import show
from mcp_evalenv.spec.rows.row_file import RowFile
from mcp_evalenv.spec.rows.spellings import CURRENCIES, Amount, read_amount, read_moment
from mcp_evalenv.spec.values import MOMENTS, NUMERIC, BadValue

DIGITS_LOST = "Export it again with the column formatted as text."

_DECIMAL = "decimal"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?)?", re.ASCII)
_OTHER_ISO = re.compile(r"\d{4}-?(W\d\d-?\d?|\d{3}|\d\d-?\d\d)([T ][\d:]+(\d\d:?\d\d[.,]\d+)?(Z|[-+][\d:]+)?)?", re.I)
_ONLY_POINT = re.compile(r"-?[0-9]+\.[0-9]{1,2}")
_SERIAL = re.compile(r"\d{5}([.,]\d+)?")
_WORDS = {".": "a decimal point", ",": "a decimal comma", "dmy": "the day first", "mdy": "the month first"}


class Unsettled(BadValue):
    """A value cannot be read because of a doubt about its whole column, which further values would repeat."""


@dataclass
class _Column:
    kind: Field
    shown: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For decimals, and for dates by their separator: the way that the column has shown, and the value that did."""
    assumed: dict[str, str] = field(default_factory=dict)
    fractional: bool = False
    """It has a value like 1,234 which, unlike 1,000, is whole in only one reading."""
    has_signs: bool = False
    has_three_decimals: bool = False
    """It has a value like 0.125 or 1234.500, whose last three digits cannot be thousands."""
    currency: tuple[frozenset[str], str] | None = None


class Notation:
    """Reads a file's numbers and dates, each by the way that its column writes them."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        options: RowFile,
        delimiter: str,
        read_ahead: Callable[[], Iterator[Mapping[str, Any]]],
    ) -> None:
        self._columns = {name: _Column(kind) for name, kind in fields.items() if kind.type in NUMERIC + MOMENTS}
        self._options, self._delimiter, self._read_ahead = options, delimiter, read_ahead
        self._seen_all = False

    def readers(self) -> dict[str, Callable[[str, str], str]]:
        """For each field of numbers or dates: from its name and a text to the plain spelling."""
        return {name: self.number if c.kind.type in NUMERIC else self.moment for name, c in self._columns.items()}

    def number(self, name: str, text: str) -> str:
        if text.isascii() and text.isdigit():
            return text
        column = self._columns[name]
        if column.assumed.get(_DECIMAL) == "." and _ONLY_POINT.fullmatch(text):
            return text
        if not (amount := read_amount(text)):
            mend = "Write 12% as 0.12 or as 12, whichever is meant." if "%" in text else "Write it like 1786.50."
            mend = "Write 0 for zero, or leave the cell empty for no value." if text in ("-", "–", "—") else mend
            raise BadValue(f"expected a{' whole' * _is_whole(column)} number, found the text {show(text)}", mend)
        self.note_currency(name, amount.signs)
        stated = self._options.decimal
        if stated and stated not in amount.readings:
            raise BadValue(f"{show(text)} is not written with {_WORDS[stated]}", "Correct it, or the option `decimal`.")
        likely = partial(self._likely_mark, column, amount)
        mark = stated or self._choose(column, _DECIMAL, amount.readings, text, likely)
        if not mark or (not stated and self._may_be_thousands(column, amount, mark)):
            cause = f"{show(text)} could be {' or '.join(amount.readings.values())}, and the file does not show which"
            raise Unsettled(cause, 'Add `decimal: "."` or `decimal: ","` beside `file`, to name the decimal mark.')
        plain = amount.readings[mark]
        if "E" in plain and column.kind.type != "number" and _is_rounded(Decimal(plain)):
            raise BadValue(f"{show(text)} has lost digits, as a spreadsheet shortens long numbers", DIGITS_LOST)
        return plain

    def moment(self, name: str, text: str) -> str:
        if _ISO.fullmatch(text):
            return text
        if not (moment := read_moment(text)):
            if _OTHER_ISO.fullmatch(text):
                return text
            serial = "It may be a spreadsheet's day number: format the column as dates, and save it again."
            mend = serial if _SERIAL.fullmatch(text) else "Write it like 2026-03-25 or 2026-03-25 14:30 +01:00."
            raise BadValue(f"expected a {self._columns[name].kind.type}, found {show(text)}", mend)
        readings, stated = moment.readings, self._options.date_order
        if "" in readings:
            return readings[""]
        if stated and stated not in readings:
            raise BadValue(f"{show(text)} is no date in the order {stated}", "Correct it, or the option `date_order`.")
        mend = " or ".join(f"`date_order: {order}`" for order in readings)
        if not stated and moment.short_year:
            mend = f"Write the year in full, or add {mend} beside `file`, which reads years as 1969 to 2068."
            raise Unsettled(f"the year in {show(text)} has only two digits", mend)
        column, topic = self._columns[name], moment.separator
        if not (order := stated or self._choose(column, topic, readings, text, lambda: self._likely_order(topic))):
            both = " or ".join(reading[:10] for reading in readings.values())
            cause = f"{show(text)} could be {both}, and the file does not show which"
            raise Unsettled(cause, f"Add {mend} beside `file`, or write the dates in ISO 8601.")
        return readings[order]

    def note_currency(self, name: str, signs: list[str]) -> None:
        column = self._columns[name]
        for sign in () if self._options.mixed_currencies else signs:
            possible, first = column.currency or (CURRENCIES[sign], sign)
            if not (left := possible & CURRENCIES[sign]):
                mend = "Convert the amounts, or add `mixed_currencies: true` beside `file` to drop the signs."
                raise Unsettled(f"the column has amounts in both {first} and {sign}", mend)
            column.currency = left, first if left == possible else sign

    def _choose(
        self, column: _Column, topic: str, readings: dict[str, str], text: str, likely: Callable[[], str | None]
    ) -> str | None:
        if len(readings) == 1:
            (way,) = readings
            shown, example = column.shown.setdefault(topic, (way, text))
            if way != shown:
                cause = f"{show(text)} has {_WORDS[way]}, but {show(example)} in the same column has {_WORDS[shown]}"
                option = "decimal" if topic == _DECIMAL else "date_order"
                mend = f"Write the column in one way. With `{option}`, the values that differ are named."
                raise Unsettled(cause, mend)
            column.assumed[topic] = way
        elif len(set(readings.values())) == 1:
            return next(iter(readings))
        elif topic not in column.assumed:
            self._look_for(lambda: topic in column.shown)
            if not (found := column.shown[topic][0] if topic in column.shown else likely()):
                return None
            column.assumed[topic] = found
        return column.assumed[topic]

    def _may_be_thousands(self, column: _Column, amount: Amount, mark: str) -> bool:
        """1.200 € is 1.20 only if its own column says so: no convention or other column is enough for money."""
        if len(set(amount.readings.values())) == 1 or "." not in amount.readings[mark]:
            return False
        if column.kind.type == "money" and column.kind.scale < 3:
            self._look_for(lambda: column.has_three_decimals)
            return not column.has_three_decimals
        return (column.has_signs or bool(amount.signs)) and _DECIMAL not in column.shown

    def _look_for(self, is_found: Callable[[], bool]) -> None:
        if self._seen_all or is_found():
            return
        for row in self._read_ahead():
            for name, column in self._columns.items():
                if isinstance(text := row.get(name), str):
                    _observe(column, text.strip())
            if is_found():
                return
        self._seen_all = True

    def _elsewhere(self, topic: str) -> set[str]:
        return {column.shown[topic][0] for column in self._columns.values() if topic in column.shown}

    def _likely_mark(self, column: _Column, amount: Amount) -> str | None:
        """For a column in which nothing but the likes of 1,234 or 1.234 has a mark."""
        written = "." if "." in amount.readings["."] else ","
        marks = self._elsewhere(_DECIMAL)
        if written == "." and self._delimiter == "," and not _is_whole(column):
            marks.add(".")
        if marks:
            return marks.pop() if len(marks) == 1 else None
        if _is_whole(column):
            usual_group = "." if self._delimiter == ";" else ","
            grouped = written == usual_group and (column.fractional or self._delimiter == ",")
        else:
            too_fine = column.kind.type == "money" and column.kind.scale < 3
            grouped = too_fine and written == "," and bool({"$", "US$", "£", "¥", "₹"} & set(amount.signs))
        return ("," if written == "." else ".") if grouped else None

    def _likely_order(self, separator: str) -> str | None:
        orders = self._elsewhere(separator)
        continental = self._delimiter == ";" or self._options.decimal == "," or self._elsewhere(_DECIMAL) == {","}
        if not orders and separator == "." and continental:
            return "dmy"
        return orders.pop() if len(orders) == 1 else None


def _observe(column: _Column, text: str) -> None:
    if column.kind.type in MOMENTS:
        moment = None if _ISO.fullmatch(text) else read_moment(text)
        if moment and not moment.short_year and len(moment.readings) == 1 and "" not in moment.readings:
            column.shown.setdefault(moment.separator, (next(iter(moment.readings)), text))
    elif not text.isdigit() and (amount := read_amount(text)):
        if len(amount.readings) == 1:
            ((mark, plain),) = amount.readings.items()
            column.shown.setdefault(_DECIMAL, (mark, text))
            column.has_three_decimals |= len(plain.partition(".")[2]) == 3
        column.has_signs |= bool(amount.signs)
        column.fractional |= any(reading.partition(".")[2].strip("0") for reading in amount.readings.values())


def _is_whole(column: _Column) -> bool:
    return column.kind.type in ("integer", "id")


def _is_rounded(number: Decimal) -> bool:
    """Excel turns to an exponent at twelve digits, and saves only those that it shows."""
    return number.adjusted() >= 11 and len(number.as_tuple().digits) <= number.adjusted()
