"""The cells of a sheet that are not text, read by the field that they go into."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from evalenv_common.fields import Field
from evalenv_common.model import as_written
from mcp_evalenv.spec.rows.notation import DIGITS_LOST
from mcp_evalenv.spec.rows.numbers import CURRENCY, PLAIN_FORMS
from mcp_evalenv.spec.values import MOMENTS, NUMERIC, BadValue

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|(.)')
_EXACT_BELOW = 10**15
_GENERAL_DIGITS = 10


class SheetValue(NamedTuple):
    """A sheet's cell that is not text, with its number format."""

    value: Any
    """A number, a boolean, a date, a time, or the `BadValue` that says why there is none."""
    number_format: str = "General"

    def __str__(self) -> str:
        return str(as_written(self.value))

    @property
    def currency_signs(self) -> list[str]:
        return _currency_signs(self.number_format)

    def read(self, field: Field) -> Any:
        value = self.value
        if isinstance(value, BadValue):
            raise value
        if isinstance(value, bool):
            return value
        if isinstance(value, date | time | timedelta):
            return self._moment(field)
        if field.type in MOMENTS and not (isinstance(value, int) and len(str(value)) == len("20260325")):
            raise BadValue(f"expected a {field.type}, found the number {value}", "Format the cell as a date.")
        if field.type != "number" and not abs(value) < _EXACT_BELOW:
            raise BadValue(f"{value} may have lost digits, as a spreadsheet keeps only 15", DIGITS_LOST)
        if field.type == "text":
            return _as_displayed(_without_noise(value), self.number_format)
        if field.type in NUMERIC and field.type != "number":
            value = _rounded_as_shown(value, self.number_format, field.scale if field.type == "money" else 0)
        return int(value) if field.type != "number" and value == int(value) else value

    def _moment(self, field: Field) -> str:
        value, code = self.value, _codes(self.number_format).lower()
        if field.type in NUMERIC or (field.type in MOMENTS and not isinstance(value, date)):
            raise BadValue(f"the cell is formatted as a date or a time, and holds {value}", "Correct the cell.")
        if isinstance(value, timedelta):
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if seconds or "s" in code else "")
        if isinstance(value, time):
            return value.isoformat("auto" if value.second or "s" in code else "minutes")
        if field.type not in MOMENTS and not (("y" in code or "e" in code) and "d" in code):
            cause = f"the cell holds the date {value:%Y-%m-%d}, which a spreadsheet may have made of text like 3-4"
            raise BadValue(cause, "Format the column as text, and type the value again.")
        whole_day = isinstance(value, datetime) and value.time() == time() and "h" not in code
        return str((value.date() if whole_day else value).isoformat())


@lru_cache(maxsize=256)
def _currency_signs(number_format: str) -> list[str]:
    """Those of `[$€-407]`, `"USD"` or `$`. The `$` that opens a bracket is no dollar."""
    shown = re.sub(r"\[(?:\$([^\]-]*))?[^\]]*\]|[_*].", lambda found: found[1] or "", number_format.split(";")[0])
    return CURRENCY.findall(shown.replace("\\", "").translate(PLAIN_FORMS).upper())


def _without_noise(value: float) -> Decimal:
    """A spreadsheet shows 15 digits at most."""
    return Decimal(f"{value:.15g}")


def _rounded_as_shown(value: float, number_format: str, decimals: int) -> float:
    """Rounded to `decimals`, unless the cell shows a digit beyond them."""
    number, sections = _without_noise(value), _codes(number_format).split(";")
    code = sections[1] if value < 0 and sections[1:] else sections[0]
    if re.search(r"[0#]", code) and not re.search(r"/|[Ee][-+]", code):
        places = len(re.sub(r"[^0#?]", "", code.partition(".")[2])) + 2 * code.count("%")
    else:
        places = _GENERAL_DIGITS - len(str(abs(int(number))))
    shown = _rounded(number, min(max(places, decimals), 12))
    return float(shown) if shown == _rounded(shown, decimals) else value


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def _codes(number_format: str) -> str:
    """A format without its literal text, colours and padding."""
    return "".join(bare for _, _, bare in _TOKEN.findall(number_format))


def _as_displayed(number: Decimal, number_format: str) -> str:
    """With the zeros and literal text of a format such as `00000`, `"INV-"0000` or `0.00`."""
    tokens = _TOKEN.findall(number_format.split(";")[0])
    code = "".join(bare for _, _, bare in tokens)
    if fixed := re.fullmatch(r"(0+)\.(0+)", code):
        padded = _rounded(number, min(len(fixed[2]), 12))
        return f"{padded:0{len(code)}f}" if padded == number else f"{number:f}"
    if number < 0 or number != int(number) or "0" not in code or re.search(r"[.,%?@/]|E[-+]", code):
        return f"{number:f}"
    digits, shown = list(str(int(number))), []
    places = sum(bare in ("0", "#") for _, _, bare in tokens)
    for quoted, escaped, bare in reversed(tokens):
        if bare not in ("0", "#"):
            shown.append(quoted or escaped or bare)
        elif places := places - 1:
            shown.append(digits.pop() if digits else bare.strip("#"))
        else:
            shown.append("".join(digits) or bare.strip("#"))
    return "".join(reversed(shown)).strip()
