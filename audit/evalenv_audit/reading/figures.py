"""The numbers that a text gives, with their sign, scale and currency, however they are written."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from evalenv_audit.reading.dates import DateSpan, dates_and_times
from evalenv_audit.reading.number_words import Spelled, chinese_number, likely_languages, spelled_numbers
from evalenv_audit.reading.visible import plain_characters
from evalenv_audit.reading.word_lists import any_of, entries, listed

_CURRENCIES = dict(entries("currencies"))
_SCALES = {word: Decimal(factor) for word, factor in entries("scales")}
_SUBUNITS = {word: Decimal(share) for word, share in entries("subunits")}
_SIGNS = (
    rf"(?:(?<![a-z]){any_of(listed('numbers', 'currencies_in_front'))}|(?:(?<![a-z])[a-z]{{1,2}})?\$|[€£¥₹₩₽₺₫₱฿₪])"
)
_MINUS = rf"(?:(?<![a-z\d_%)-])(?<!\d\w)(?<!\d\w\w)-|(?<= )—|(?<![a-z]){any_of(listed('numbers', 'minus'))} ?)"
_MINUS_OR_LESS = re.compile(
    rf"(?:^|(?:(?<![a-z])|(?=[':=])){any_of(listed('numbers', 'before_minus'))} )"
    rf"(?P<minus>{any_of(listed('numbers', 'minus_or_less'))}) \Z",
    re.IGNORECASE | re.MULTILINE,
)
_LESS = tuple(f"{form(word)} " for word in listed("numbers", "minus_or_less") for form in (str, str.title, str.upper))
_CHINESE_UNIT = r"(?:[百千]万|[百万萬亿億]|千(?![克米瓦卡]))"
_LONGEST_NUMBER = 60

_NUMBER = re.compile(
    rf"""(?=[(.\d]|(?<![A-Za-z])[A-Za-z]++[_-]?\d)(?:
    # Digits in a telephone number, or in an identifier such as O-1001, are no number.
    \(\d{{3}}\)\ ?\d{{3}}-\d{{4}} | \d{{1,4}}(?:-\d++){{2,}} | \d{{1,4}}[/.]\d\d?[/.]\d{{2,4}}(?!\d)
  | (?!(?i:{any_of(listed("numbers", "currencies_in_front"))})-?\d)
    [A-Za-z]++[_-]?\d[A-Za-z\d_-]*+(?:[.,]\d+)*
  | \d++[A-Za-z]++\d[A-Za-z\d_-]*+(?:[.,]\d+)*
  | (?P<digits>\d{{1,3}}(?:[ ']\d{{3}}(?!\d))+(?:[.,]\d+)? | \d+(?:[.,]\d+)* | (?<![\w.])\.\d+)
    (?P<chinese>\ ?{_CHINESE_UNIT}(?:\d{{1,4}}{_CHINESE_UNIT}?){{0,4}})?
    )""",
    re.VERBOSE,
)
# As in _NUMBER, the first part only spares trying the rest where it cannot begin.
_BEFORE = re.compile(
    rf"(?! |(?<=[a-z])[a-z])(?P<minus>{_MINUS})?(?:(?P<currency>{_SIGNS}) ?(?P<inner>-)?)?\Z", re.IGNORECASE
)
_AFTER = re.compile(
    rf"""(?P<half>\ and\ a\ half)?
    (?:[\s-]?(?P<scale>{any_of(_SCALES)})(?![a-zà-ÿ])|(?P<letter>mm|t|\ ?[kmb])(?![\w/&'-]))?(?P<number>)
    (?:(?:\ de\ |\s)?(?:(?P<currency>{any_of(_CURRENCIES)})(?![a-z])(?!(?<=[$€£¥])\ ?\d)
      |(?P<subunit>{any_of(_SUBUNITS)})(?![a-z钟鐘])))?""",
    re.IGNORECASE | re.VERBOSE,
)
_BEFORE_CENTS = re.compile(rf",?\s?(?:{any_of(listed('numbers', 'joiners'))}\s?)?", re.IGNORECASE)
_CLAUSE_ENDS = re.compile(r"[.,;!?。]|\Z")
_LETTERS = {"k": 10**3, "m": 10**6, "mm": 10**6, "b": 10**9, "t": 10**12}
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_POINT_GROUP = re.compile(r"\.(?<=\d\.)\d{3}")
_DECIMAL_COMMA = re.compile(r"\d+,\d\d?|0,\d+")
_PLAIN = re.compile(r"\d*\.?\d+")
_GROUPED_BY_POINTS = set(listed("numbers", "currencies_grouped_by_points"))
_HOUR = re.compile(rf" ?{any_of(listed('dates', 'after_hour'))}(?![a-z])", re.IGNORECASE)


class Figure(NamedTuple):
    """A number in a text. `start` and `end` take in its currency, and `bare` leaves that out."""

    start: int
    end: int
    bare: tuple[int, int]
    value: Decimal
    currency: str | None = None
    subunit: Decimal | None = None


def stated_numbers(text: str) -> Iterator[Decimal]:
    """Those that a field's value or an argument gives in digits."""
    text = plain_characters(text)
    return (figure.value for figure in _figures(text, list(dates_and_times(text)), (), by_points=False))


def figures(text: str, dates: list[DateSpan]) -> list[Figure]:
    """Those of a message, in digits or words, where "84 dollars and fifty cents" is one."""
    found: list[Figure] = []
    words = (spelled for spelled in spelled_numbers(text) if not _HOUR.match(text, spelled[1]))
    by_points = bool(_POINT_GROUP.search(text)) and "en" not in likely_languages(text)
    for figure in _figures(text, dates, words, by_points):
        if found and (cents := _cents(text, found[-1], figure)):
            whole = found.pop()
            value = whole.value + cents.copy_sign(whole.value)
            found.append(whole._replace(end=figure.end, bare=(whole.bare[0], figure.end), value=value))
        elif figure.subunit:
            found += [figure, figure._replace(value=figure.value * figure.subunit, subunit=None)]
        else:
            found.append(figure)
    return found


def _cents(text: str, whole: Figure, part: Figure) -> Decimal | None:
    if not whole.currency or part.currency or not 0 < part.value < 100 or part.start < whole.end:
        return None
    if part.subunit and _BEFORE_CENTS.fullmatch(text, whole.end, part.start):
        return part.value * part.subunit
    # "Eighty-four dollars fifty", and 84块5.
    gap = text[whole.end : part.start]
    if whole.end > whole.bare[1] and gap in ("", " ") and _CLAUSE_ENDS.match(text, part.end):
        return part.value / (10 if not gap and part.value < 10 else 100)
    return None


def _figures(text: str, dates: list[DateSpan], words: Iterable[Spelled], by_points: bool) -> Iterator[Figure]:
    dated = bytearray(len(text))
    for start, end, _ in dates:
        dated[start:end] = b"\1" * (end - start)
    numerals: list[tuple[int, int, Decimal | re.Match[str]]] = [*words]
    numerals += [(*match.span(), match) for match in _NUMBER.finditer(text) if match["digits"]]
    done = 0
    for start, end, numeral in sorted(numerals, key=lambda numeral: (numeral[0], -numeral[1])):
        if start < done or dated[start] or (not isinstance(numeral, Decimal) and end - start > _LONGEST_NUMBER):
            continue
        before, after = _BEFORE.search(text, max(done, start - 16), start), _AFTER.match(text, end)
        assert before and after
        sign = (before["currency"] or after["currency"] or "").lower()
        currency = _CURRENCIES.get(sign) or _CURRENCIES.get(sign[-1:], sign) or None
        factor = _factor(after, in_money=bool(currency))
        in_words = text.endswith(_LESS, 0, before.start()) and _MINUS_OR_LESS.search(
            text, max(done, before.start() - 16), before.start()
        )
        first = in_words.start("minus") if in_words else before.start()
        negative = in_words or before["minus"] or before["inner"]
        bare = (first if negative else start, after.end("number") if factor != 1 or after["half"] else end)
        done = after.end() if after["currency"] or after["subunit"] else bare[1]
        in_points = (by_points or currency in _GROUPED_BY_POINTS) and factor == 1
        for number in [numeral] if isinstance(numeral, Decimal) else _readings(numeral, in_points):
            value = (number + Decimal("0.5" if after["half"] else 0)) * factor
            subunit = _SUBUNITS.get((after["subunit"] or "").lower())
            yield Figure(first, done, bare, -value if negative else value, currency, subunit)


def _factor(after: re.Match[str], in_money: bool) -> Decimal | int:
    letter = after["letter"] or ""
    # Without a currency, 5m is a length and 2B a seat.
    if letter and (in_money or letter in ("k", "K", "M") or (letter == "B" and _has_point(after))):
        return _LETTERS.get(letter.strip().lower(), 1)
    return _SCALES.get((after["scale"] or "").lower(), 1)


def _has_point(after: re.Match[str]) -> bool:
    return "." in after.string[max(0, after.start() - 3) : after.start()]


def _readings(match: re.Match[str], in_points: bool) -> list[Decimal]:
    digits = match["digits"].replace(" ", "").replace("'", "")
    if _COMMA_GROUPS.fullmatch(digits):
        parts = [digits.replace(",", "")]
    # Alone, "1.786" is a little under two. Beside a euro sign it is far more likely a thousand and more.
    elif _POINT_GROUPS.fullmatch(digits) and (in_points or not _PLAIN.fullmatch(digits)):
        parts = [digits.replace(".", "").replace(",", ".")]
    elif _DECIMAL_COMMA.fullmatch(digits):
        parts = [digits.replace(",", ".")]
    else:
        parts = [part for part in digits.split(",") if _PLAIN.fullmatch(part)]
    if unit := match["chinese"]:
        return [chinese_number(f"0{part}{unit.strip()}") for part in parts]
    return [Decimal(part) for part in parts]
