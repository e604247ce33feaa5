"""Numbers and dates as people write them, each with every way to read it.

Such as 1.234,50 €, (1,200), CHF 1'000.-, 25.03.2026, 3/25/2026 2:30 PM, 25 Mar 2026 and 2026年3月25日.
"""

import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

_CODES = """AED ARS AUD BDT BGN BHD BRL CAD CHF CLP CNH CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK JOD JPY
KES KRW KWD KZT LKR MAD MXN MYR NGN NOK NZD OMR PEN PHP PKR PLN QAR RON RSD RUB SAR SEK SGD THB TRY TWD UAH USD VND
ZAR"""
_SIGNS = """$:USD,CAD,AUD,NZD,SGD,HKD,TWD,MXN,ARS,CLP,COP US$:USD C$:CAD CA$:CAD A$:AUD AU$:AUD NZ$:NZD S$:SGD HK$:HKD
NT$:TWD MX$:MXN R$:BRL €:EUR EURO:EUR £:GBP ¥:CNY,JPY CN¥:CNY JP¥:JPY 元:CNY,TWD RMB:CNY 円:JPY ₹:INR RS:INR,PKR,LKR
RS.:INR,PKR,LKR ₩:KRW ₽:RUB ₺:TRY ₪:ILS ₫:VND ₱:PHP ₦:NGN ₴:UAH ฿:THB ZŁ:PLN KČ:CZK FR.:CHF SFR.:CHF
KR:SEK,NOK,DKK,ISK KR.:SEK,NOK,DKK,ISK"""
CURRENCIES = {code: frozenset([code]) for code in _CODES.split()} | {
    sign: frozenset(codes.split(",")) for sign, codes in (entry.split(":") for entry in _SIGNS.split())
}
"""Each sign or code, with the currencies that it may stand for."""

CURRENCY = re.compile("|".join(map(re.escape, sorted(CURRENCIES, key=len, reverse=True))))
PLAIN_FORMS = str.maketrans(
    "０１２３４５６７８９．，－＋（）：／＄￥￡−–’\xa0\u202f\u2009\u3000", "0123456789.,-+():/$¥£--'    "
)

_PARTS = re.compile(r"([^0-9]*)([0-9](?:[0-9.,' ]*[0-9])?)(E[-+]?[0-9]{1,3})?(?:[.,]-{1,2}|\.(?=$))?([^0-9]*)")
_NEGATIVE = {"#": False, "+#": False, "-#": True, "#-": True, "(#)": True}
_GROUPED = r"[1-9][0-9]{0,2}(?P<group>[%s' ])[0-9]{3}(?:(?P=group)[0-9]{3})*"
_INDIAN = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
_BY_MARK = {
    ".": re.compile(rf"(?P<whole>[0-9]*|{_GROUPED % ','}|{_INDIAN})(?:\.(?P<part>[0-9]+))?"),
    ",": re.compile(rf"(?P<whole>[0-9]*|{_GROUPED % '.'})(?:,(?P<part>[0-9]+))?"),
}
_NO_GROUPS = str.maketrans("", "", ".,' ")
_DASH = re.compile(r" *[-—]([.,]-{1,2})? *")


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


class PaddedDash(str):
    """A cell's dash that had spaces after it. Accounting formats save zero so; a bare one may mean "unknown"."""

    __slots__ = ()


class Amount(NamedTuple):
    """A number as it was written, with each way to read it."""

    readings: dict[str, str]
    """In plain digits, under each decimal mark with which the text is well formed."""
    signs: list[str]
    """Its currency signs and codes."""


def read_amount(text: str) -> Amount | None:
    plain = (text if text.isascii() else text.translate(PLAIN_FORMS)).upper()
    if not (parts := _PARTS.fullmatch(plain)):
        signs = CURRENCY.findall(plain)
        is_zero = (signs or isinstance(text, PaddedDash)) and _DASH.fullmatch(CURRENCY.sub("", plain))
        return Amount(dict.fromkeys(_BY_MARK, "0"), signs) if is_zero else None
    before, digits, exponent, after = parts.groups("")
    signs, negative = [], False
    if before or after:
        signs = CURRENCY.findall(f"{before}#{after}")
        before, after = CURRENCY.sub("", before), CURRENCY.sub("", after)
        if before.endswith((".", ",")):
            before, digits = before[:-1], before[-1] + digits
        if (shape := f"{before}#{after}".replace(" ", "")) not in _NEGATIVE:
            return None
        negative = _NEGATIVE[shape]
    readings = {}
    for mark, form in _BY_MARK.items():
        if found := form.fullmatch(digits):
            whole, part = found["whole"].translate(_NO_GROUPS) or "0", found["part"]
            if exponent and found["group"]:
                continue
            readings[mark] = f"{'-' if negative else ''}{whole}{'.' if part else ''}{part or ''}{exponent}"
    return Amount(readings, signs) if readings else None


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
