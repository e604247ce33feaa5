"""The numbers that a text states, however they are formatted."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

_CURRENCY_CODES = "USD|EUR|GBP|CNY|RMB|JPY|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|BRL|MXN|ZAR|Rs"
_MULTIPLIERS = {
    "k": 10**3,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}

# Digits in a date, a time or an identifier such as O-1001 state no number.
_NOT_A_NUMBER = rf"""
    \d{{4}}-\d\d-\d\d(?:T[\d:.]+Z?)? | \d{{1,4}}[/.]\d\d?[/.]\d{{2,4}}(?!\d) | \d\d?:\d\d(?::\d\d)?
  | (?<![A-Za-z])(?!(?i:{_CURRENCY_CODES})-?\d)[A-Za-z]++[_-]?\d[A-Za-z\d_-]*+(?:[.,]\d+)*
"""
_NUMBER = re.compile(
    rf"""
    {_NOT_A_NUMBER}
  | (?P<minus>(?<![\w%)-])[-−][$€£¥₹]?)?
    (?P<digits>\d{{1,3}}(?:[ '’]\d{{3}}(?!\d))+(?:[.,]\d+)? | \d+(?:[.,]\d+)* | (?<![\w.])\.\d+)
    (?:(?P<multiplier>[kK]\b|[千万亿]|\ (?:thousand|million|billion)\b))?
    """,
    re.VERBOSE,
)
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d\d?|0,\d+")
_PLAIN = re.compile(r"\d*\.?\d+")
_EURO = re.compile(r"€|EUR", re.IGNORECASE)


def stated_numbers(text: str) -> Iterator[Decimal]:
    text = unicodedata.normalize("NFKC", text.replace("，", "， "))
    for match in _NUMBER.finditer(text):
        if not match["digits"]:
            continue
        in_euros = bool(_EURO.search(text, max(0, match.start() - 4), match.end() + 4))
        factor = _MULTIPLIERS[match["multiplier"].strip().lower()] if match["multiplier"] else 1
        for number in _readings(re.sub("[ '’]", "", match["digits"]), in_euros):
            yield number * (-factor if match["minus"] else factor)


def _readings(digits: str, in_euros: bool) -> list[Decimal]:
    if _COMMA_GROUPS.fullmatch(digits):
        return [Decimal(digits.replace(",", ""))]
    # Alone, "1.786" is a little under two. Beside a euro sign it is far more likely a thousand and more.
    if _POINT_GROUPS.fullmatch(digits) and (in_euros or not _PLAIN.fullmatch(digits)):
        return [Decimal(digits.replace(".", "").replace(",", "."))]
    if _DECIMAL_COMMA.fullmatch(digits):
        return [Decimal(digits.replace(",", "."))]
    return [Decimal(part) for part in digits.split(",") if _PLAIN.fullmatch(part)]
