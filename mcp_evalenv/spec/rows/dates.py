"""Dates and times as people write them: 25.03.2026, 3/25/2026 2:30 PM, 25 Mar 2026, 2026年3月25日."""

import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from mcp_evalenv.spec.rows.numbers import PLAIN_FORMS

_MONTH_NAMES = """january januar jan jän, february februar feb, march märz mar mär mrz, april apr, may mai,
june juni jun, july juli jul, august aug, september sep sept, october oktober oct okt, november nov,
december dezember dec dez"""
_MONTHS = {name: number for number, names in enumerate(_MONTH_NAMES.split(","), 1) for name in names.split()}
_YEAR = r"(?P<y>\d{4}|\d\d)"
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th)?"
_NUMERIC = re.compile(r"(\d{4}|\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?!\d)\.?", re.ASCII)
_NAMED = [
    re.compile(r"(?P<y>\d{4}) ?年 ?(?P<m>\d\d?) ?月 ?(?P<d>\d\d?) ?[日号]", re.ASCII),
    re.compile(rf"{_DAY}\.?[ /-]?(?P<m>[a-zä]+)\.?,?[ /-]?{_YEAR}(?![\d:])", re.ASCII),
    re.compile(rf"(?P<m>[a-zä]+)\.?[ -]{_DAY},?[ -]{_YEAR}(?![\d:])", re.ASCII),
]
_WEEKDAY = re.compile(r"^(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?,? ")
_TIME = re.compile(
    r"(?:t|,? *(?:at )?)(?P<early>上午|下午)? ?(?P<h>\d\d?)(?::(?P<m>\d\d)(?P<s>:\d\d(?:[.,]\d+)?)?)?"
    r" ?(?P<late>[ap]\.?m\.?)?(?: uhr)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?",
    re.ASCII,
)


class WrittenDate(NamedTuple):
    """A date as it was written, with each way to read it."""

    readings: dict[str, str]
    """In ISO 8601, under each order in which it is a date. The order is "" where the spelling leaves no choice."""
    separator: str = ""
    short_year: bool = False


@lru_cache(maxsize=4096)
def read_moment(text: str) -> WrittenDate | None:
    text = _WEEKDAY.sub("", text.translate(PLAIN_FORMS).lower())
    separator = ""
    if found := _NUMERIC.match(text):
        first, separator, second, third = found.groups()
        orders = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
        if len(first) == 4:
            orders = {"": orders["ymd"]}
    elif found := next(filter(None, (form.match(text) for form in _NAMED)), None):
        year, month, day = found["y"], str(_MONTHS.get(found["m"], found["m"])), found["d"]
        orders = {"": (year, month, day)}
        if len(year) == 2:
            orders = {"dmy": (year, month, day), "mdy": (year, month, day), "ymd": (day, month, year)}
    else:
        return None
    if (time := _time(text[found.end() :])) is None:
        return None
    readings = {order: iso + time for order, parts in orders.items() if (iso := _date(*parts))}
    short_year = all(len(parts[0]) < 4 for parts in orders.values())
    return WrittenDate(readings, separator, short_year) if readings else None


def _date(year: str, month: str, day: str) -> str | None:
    century = 0 if len(year) == 4 else 1900 if year >= "69" else 2000
    try:
        return date(century + int(year), int(month), int(day)).isoformat() if len(year) > 1 and len(day) < 3 else None
    except ValueError:
        return None


def _time(text: str) -> str | None:
    if not text:
        return ""
    if not (found := _TIME.fullmatch(text)) or not ((half := found["early"] or found["late"]) or found["m"]):
        return None
    hour = int(found["h"])
    if half:
        if hour > 12:
            return None
        hour = hour % 12 + (12 if half[0] in "p下" else 0)
    return f"T{hour:02}:{found['m'] or '00'}{found['s'] or ':00'}{found['offset'] or ''}"
