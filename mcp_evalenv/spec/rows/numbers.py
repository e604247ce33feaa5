"""Numbers as people write them: 1.234,50 €, (1,200), CHF 1'000.–"""  # noqa: RUF002

import re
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
