"""The dates and times of day in a text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from evalenv_audit.reading.number_words import chinese_number
from evalenv_audit.reading.word_lists import any_of, by_language, entries, listed

_MONTHS = {name: int(number) for name, number in entries("months")}
_DAYS = {name: n for n, name in enumerate(listed("dates", "days"), 1)}
_ALSO_WORDS = set(listed("dates", "months_that_are_words"))
_ENGLISH = {name for number in range(1, 13) for name in by_language("months", str(number))["en"]}
_BEFORE_DAY = set(listed("dates", "before_day"))
_ENDS = r"(?![.,:]?\d)"
_DAY = rf"(?:(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th|er|o)?{_ENDS}|{any_of(_DAYS)})\b"
_YEAR = rf"(?P<year>(?:19|20)\d\d){_ENDS}"
_STARTS = r"(?<![0-9a-z$€£¥])(?<!\d[.,])"
_HAN = "[〇零一二三四五六七八九十]"
_MONTH_NAME = re.compile(r"(?<![a-zà-ÿ])[a-zà-ÿ]{3,10}(?![a-zà-ÿ])", re.IGNORECASE)
_DAY_BEFORE = re.compile(
    rf"{_STARTS}(?:{_DAY}\.? ?(?:-|to|and|or) ?)?(?P<day>{_DAY})(?P<joint>\.? ?|-| (?:of|de) )\Z", re.I
)
_YEAR_BEFORE = re.compile(rf"{_STARTS}{_YEAR}[ -]\Z")
_YEAR_AFTER = re.compile(rf"\.?(?:,?\s|-|\sdel?\s)?{_YEAR}")
_DAY_AFTER = re.compile(rf"\.?[\s-](?:the\s)?(?P<day>{_DAY})(?:-\d\d?\b)?(?:(?:,\s?|\s){_YEAR})?", re.IGNORECASE)
_NUMERIC = re.compile(
    rf"(?=\d|{_HAN})(?:"
    r"(?<![0-9A-Za-z])(?<!\d[-/.])(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)(?![-/.]?\d)"
    rf"|(?:((?:\d|{_HAN}){{4}}) ?[年년] ?)?(\d\d?|{_HAN}{{1,2}}) ?[月월](?: ?(\d\d?|{_HAN}{{1,3}}) ?[日号號일])?)"
)
_THREE_NUMBERS = re.compile(r"\d[-/.]\d\d?[-/.]\d")
_DIGIT = re.compile(r"\d")
_HOUR = r"(?:[01]?\d|2[0-4])"
_LEADS_TIME = any_of(["the", *listed("dates", "before_hour")])
_LONGEST_LEAD = 1 + max(map(len, ["the", *listed("dates", "before_hour")]))
_TIME = re.compile(
    rf"""(?=\d|\b{_LEADS_TIME}\ \d)(?:{_STARTS}(?: \d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?![.,]?\d) | {_HOUR}h[0-5]\d\b
      | (?:{_HOUR}\ ?(?:-|to|and|or)\ ?)?{_HOUR}(?:[.:][0-5]\d)?\ ?{any_of(listed("dates", "after_hour"))}(?![a-z])
        (?:(?<=[点點时時])\d\d?分?)? )
      | (?<=\bon\ )\d\d?/\d\d?\b | (?<=à\ ){_HOUR}\ ?h(?:eures?)?\b
      | (?:(?<=\bon\ )|(?<=\bby\ )|(?<=day\ )|(?<=day,\ ))the\ \d\d?(?:st|nd|rd|th)(?!\ (?!at\b|of\b|and\b)[a-z])
      | \b{any_of(listed("dates", "before_hour"))}\ {_HOUR}\b{_ENDS})""",
    re.IGNORECASE | re.VERBOSE,
)


class Day(NamedTuple):
    """A day of the calendar, whose year may have gone unsaid."""

    year: int | None
    month: int
    day: int

    def agrees_with(self, other: "Day") -> bool:
        return self[1:] == other[1:] and (self.year == other.year or None in (self.year, other.year))


class DateSpan(NamedTuple):
    """The position of a date or a time in a text. It has no day if it names none, or could be either of two."""

    start: int
    end: int
    day: Day | None


def dates_and_times(text: str) -> Iterator[DateSpan]:
    for match in _NUMERIC.finditer(text) if _THREE_NUMBERS.search(text) or not text.isascii() else ():
        yield DateSpan(*match.span(), _numeric_day(*match.group(1, 2, 3, 4)) if match[1] else _chinese_day(match))
    if not _MONTHS.keys().isdisjoint(_MONTH_NAME.findall(text.lower())):
        for match in _MONTH_NAME.finditer(text):
            if match[0].lower() in _MONTHS and (span := _around_month(text, match)):
                yield span
    if digit := _DIGIT.search(text):
        for match in _TIME.finditer(text, max(0, digit.start() - _LONGEST_LEAD)):
            yield DateSpan(*match.span(), None)


def _numeric_day(first: str, mark: str, second: str, third: str) -> Day | None:
    if len(first) == 4:
        return Day(int(first), int(second), int(third))
    year = int(third) if len(third) == 4 else 2000 + int(third)
    # With points the day always comes first.
    orders = [(second, first)] if mark == "." else [(first, second), (second, first)]
    days = {Day(year, int(month), int(day)) for month, day in orders if int(month) <= 12}
    return days.pop() if len(days) == 1 and len(third) > 1 else None


def _chinese_day(match: re.Match[str]) -> Day | None:
    year, month, day = (int(chinese_number(part)) if part else None for part in match.group(5, 6, 7))
    return Day(year, month, day) if month and day else None


def _is_german(text: str, day: re.Match[str], month: re.Match[str]) -> bool:
    """As in "2. Mai". In "You have 2. May I help?", the point ends a sentence."""
    led = text[max(0, day.start() - 8) : day.start()].lower().split()[-1:]
    return month[0].lower() not in _ENGLISH or bool(_YEAR_AFTER.match(text, month.end()) or _BEFORE_DAY & {*led})


def _around_month(text: str, name: re.Match[str]) -> DateSpan | None:
    start, end = name.span()
    before = _DAY_BEFORE.search(text, max(0, start - 30), start)
    after = _DAY_AFTER.match(text, end)
    if before and "." in before["joint"] and not _is_german(text, before, name):
        before = None
    if before and not (after and after["year"]):
        day, start, dated = before["day"], before.start(), _YEAR_AFTER.match(text, end)
        end = dated.end() if dated else end
    elif after:
        day, end = after["day"], after.end()
        dated = after if after["year"] else _YEAR_BEFORE.search(text, max(0, start - 5), start)
        start = min(start, dated.start()) if dated else start
    else:
        dated = _YEAR_AFTER.match(text, end)
        return DateSpan(start, dated.end(), None) if dated else None
    if name[0] in _ALSO_WORDS and not dated:
        return None
    number = _DAYS.get(day.lower()) or int(re.sub(r"\D", "", day) or 0)
    return DateSpan(start, end, Day(int(dated["year"]) if dated else None, _MONTHS[name[0].lower()], number))
