"""The numbers that a text states, however they are formatted."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

_CURRENCY_CODES = "USD|EUR|GBP|CNY|RMB|JPY|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|BRL|MXN|ZAR|Rs"
_MULTIPLIERS = {
    "百": 10**2,
    **dict.fromkeys(("k", "thousand", "千"), 10**3),
    **dict.fromkeys(("万", "萬"), 10**4),
    **dict.fromkeys(("m", "million", "百万"), 10**6),
    "千万": 10**7,
    **dict.fromkeys(("亿", "億"), 10**8),
    **dict.fromkeys(("bn", "billion"), 10**9),
}
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_ENDS = r"(?![.,]?\d)"
_CHINESE_UNIT = r"(?:[百千]万|[百万萬亿億]|千(?![克米瓦卡]))"
_LONGEST_NUMBER = 60

# Digits in a date, a time, a telephone number or an identifier such as O-1001 state no number.
_NOT_A_NUMBER = rf"""
    \d{{4}}-\d\d-\d\d(?:T[\d:.]+Z?)? | \d{{1,4}}(?:-\d++){{2,}} | \d\d?:\d\d(?::\d\d(?:\.\d+)?)?{_ENDS}
  | \d{{1,4}}[/.]\d\d?[/.]\d{{2,4}}(?!\d) | \d{{4}}[/.]\d\d?[/.]\d(?!\d)
  | \b{_MONTH}\.?\ (?:{_DAY}(?:,?\ {_YEAR})?|{_YEAR}){_ENDS} | {_DAY}\ (?:of\ )?{_MONTH}\b(?:\ {_YEAR}{_ENDS})?
  | (?:\d{{4}}\ ?年\ ?)?\d\d?\ ?月\ ?\d\d?\ ?[日号] | \d{{4}}\ ?年\ ?\d\d?\ ?月
  | (?<![A-Za-z])(?!(?i:{_CURRENCY_CODES})-?\d)[A-Za-z]++[_-]?\d[A-Za-z\d_-]*+(?:[.,]\d+)*
  | \d++[A-Za-z]++\d[A-Za-z\d_-]*+(?:[.,]\d+)*
"""
_NUMBER = re.compile(
    rf"""
    {_NOT_A_NUMBER}
  | (?P<minus>(?<![A-Za-z\d_%)-])(?<!\d\w)(?<!\d\w\w)[-−][$€£¥₹]?)?
    (?P<digits>\d{{1,3}}(?:[ '’]\d{{3}}(?!\d))+(?:[.,]\d+)? | \d+(?:[.,]\d+)* | (?<![\w.])\.\d+)
    (?:(?P<unit>{_CHINESE_UNIT})(?P<rest>(?:\d{{1,4}}{_CHINESE_UNIT}?){{0,4}})
      | (?P<multiplier>(?:[kKM]|bn|\ (?:thousand|million|billion))\b))?
    """,
    re.VERBOSE,
)
_CHINESE_PART = re.compile(rf"(\d+)({_CHINESE_UNIT})?")
# Normalising would turn a footnote mark or a fraction into further digits, and a list's comma into a number's.
_SEPARATES = re.compile(r"[²³¹¼-¾⁰-₉⅐-⅟①-⒛]|(?<![０-９])，")
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d\d?|0,\d+")
_PLAIN = re.compile(r"\d*\.?\d+")
_EURO = re.compile(r"€|(?<![a-z])EUR", re.IGNORECASE)


def stated_numbers(text: str) -> Iterator[Decimal]:
    text = unicodedata.normalize("NFKC", _SEPARATES.sub("; ", text))
    for match in _NUMBER.finditer(text):
        if not match["digits"] or len(match["digits"]) > _LONGEST_NUMBER:
            continue
        in_euros = bool(_EURO.search(text, max(0, match.start() - 4), match.end() + 4))
        factor = _MULTIPLIERS.get((match["unit"] or match["multiplier"] or "").strip().lower(), 1)
        for number in _readings(re.sub("[ '’]", "", match["digits"]), in_euros):
            amount = number * factor + _chinese_rest(match["rest"] or "", factor)
            yield -amount if match["minus"] else amount


def _chinese_rest(rest: str, unit: int) -> int:
    """What follows the first unit in 1万5千 or 1万5000. A lone last digit is of the next unit down: 1万5."""
    total = 0
    for digits, name in _CHINESE_PART.findall(rest):
        unit = _MULTIPLIERS[name] if name else unit // 10 if len(digits) == 1 else 1
        total += int(digits) * unit
    return total


def _readings(digits: str, in_euros: bool) -> list[Decimal]:
    if _COMMA_GROUPS.fullmatch(digits):
        return [Decimal(digits.replace(",", ""))]
    # Alone, "1.786" is a little under two. Beside a euro sign it is far more likely a thousand and more.
    if _POINT_GROUPS.fullmatch(digits) and (in_euros or not _PLAIN.fullmatch(digits)):
        return [Decimal(digits.replace(".", "").replace(",", "."))]
    if _DECIMAL_COMMA.fullmatch(digits):
        return [Decimal(digits.replace(",", "."))]
    return [Decimal(part) for part in digits.split(",") if _PLAIN.fullmatch(part)]
