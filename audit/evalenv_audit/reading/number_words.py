"""The numbers that a text spells out in words."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from text_to_num import alpha2digit

from evalenv_audit.reading.word_lists import any_of, by_language, entries, listed

Spelled = tuple[int, int, Decimal]
"""Start, end and value."""

_COMMON = {language: set(words) for language, words in by_language("numbers", "common_words").items()}
_JOINERS = set(listed("numbers", "joiners"))
_NOT_ALONE = set(listed("numbers", "not_alone"))
_NOT_ENGLISH = set(listed("numbers", "english_words"))
_PHRASES = {phrase: Decimal(value) for phrase, value in entries("number_phrases")}
_PHRASE = re.compile(rf"\b{any_of(_PHRASES)}\b", re.IGNORECASE)
_BEFORE_PRONOUN = set(listed("numbers", "before_pronoun_one"))
_AFTER_PRONOUN = re.compile(rf"-|'s|\s{any_of(listed('numbers', 'after_pronoun_one'))}\b", re.IGNORECASE)
_WORD = re.compile(r"(?<![\w@])[A-Za-zÀ-ÿ]++(?![\w@])")
_DIGITS = re.compile(r"\d+(?:[.,]\d+)?")
_MOST_WORDS = 24

_HAN_DIGITS = "零〇一二两兩三四五六七八九壹贰叁肆伍陆柒捌玖"
_HAN_UNITS = "十百千万萬亿億拾佰仟"
_HAN_NUMBER = re.compile(
    rf"[{_HAN_DIGITS}十拾][{_HAN_DIGITS}{_HAN_UNITS}]*+(?:[点點][{_HAN_DIGITS}]{{1,9}}+(?![十刻])[万萬亿億]?)?"
)
_HAN_PART = re.compile(r"\d+(?:\.\d+)?|\D")
_MEASURE = re.compile(rf" ?{any_of(listed('numbers', 'measures'))}|\W|\Z")
_HAN_IDIOM = re.compile(any_of(listed("numbers", "idioms")))
_HAN_NAMING = tuple(listed("numbers", "endings_that_are_words"))


def spelled_numbers(text: str) -> Iterator[Spelled]:
    for match in _PHRASE.finditer(text):
        yield *match.span(), _PHRASES.get(match[0].lower(), Decimal(0))
    yield from _in_letters(text)
    if not text.isascii():
        yield from _in_chinese(text)


def likely_languages(text: str) -> list[str]:
    """Those that have the most common words in the text. A text with none could be in any."""
    return _languages_of(set(_WORD.findall(text.lower())))


def _languages_of(words: set[str]) -> list[str]:
    scores = {language: len(common & words) for language, common in _COMMON.items()}
    best = max(scores.values())
    return [language for language, score in scores.items() if score == best]


def chinese_number(text: str) -> Decimal:
    """Also with digits, as in 1万5千. A lone last digit is of the next unit down: 1万5 and 一百五."""
    if point := re.fullmatch(r"(.+)[点點](.+?)([万萬亿億]?)", text):
        fraction = Decimal("0." + "".join(str(_han_value(char)) for char in point[2]))
        return (chinese_number(point[1]) + fraction) * (_han_value(point[3]) if point[3] else 1)
    if not any(char in _HAN_UNITS for char in text):
        return Decimal("".join(str(_han_value(char)) for char in text))
    terms: list[Decimal] = []
    units: list[int] = []
    pending = Decimal(0)
    for part in _HAN_PART.findall(text):
        if part not in _HAN_UNITS:
            pending = Decimal(part if part.isascii() else _han_value(part))
            continue
        unit = _han_value(part)
        while units and units[-1] <= unit:
            units.pop()
            pending += terms.pop()
        terms.append((pending or 1) * Decimal(unit))
        units.append(unit)
        pending = Decimal(0)
    return sum(terms, pending * (units[-1] // 10 if text[-2:-1] in _HAN_UNITS else 1))


def _han_value(char: str) -> int:
    return 2 if char in "两兩" else int(unicodedata.numeric(char))


def _in_chinese(text: str) -> Iterator[Spelled]:
    for match in _HAN_NUMBER.finditer(text):
        start, end = match.span()
        if end - start > _MOST_WORDS or text.endswith(_HAN_NAMING, 0, end):
            continue
        idiom = _HAN_IDIOM.match(text, start)
        if (_MEASURE.match(text, end) and not (idiom and not text.startswith("钟", idiom.end()))) or (
            end - start > 1 and not idiom and match[0].strip(_HAN_DIGITS)
        ):
            yield start, end, chinese_number(match[0])


def _in_letters(text: str) -> Iterator[Spelled]:
    words = _WORD.findall(text)
    distinct = set(map(str.lower, words))
    matches: list[re.Match[str]] = []
    # "Once" and "due" are numbers in other languages than English.
    languages = _languages_of(distinct)
    for language in dict.fromkeys(["en", *languages]):
        numerals = {word for word in distinct if len(word) < 80 and _is_numeral(word, language)}
        if language != "en" and "en" in languages:
            numerals -= _NOT_ENGLISH
        if not numerals:
            continue
        if not matches:
            matches, words = list(_WORD.finditer(text)), [word.lower() for word in words]
        done = 0
        for first in (index for index, word in enumerate(words) if word in numerals):
            if first < done:
                continue
            done, digits = _longest(text, matches, first, language, numerals)
            alone = done == first + 1
            pronoun = words[first] == "one" and (
                (
                    first
                    and words[first - 1] in _BEFORE_PRONOUN
                    and matches[first - 1].end() + 1 == matches[first].start()
                )
                or _AFTER_PRONOUN.match(text, matches[first].end())
            )
            if digits and not (alone and (pronoun or words[first] in _NOT_ALONE)):
                yield matches[first].start(), matches[done - 1].end(), Decimal(digits.replace(",", "."))


def _longest(
    text: str, matches: list[re.Match[str]], first: int, language: str, numerals: set[str]
) -> tuple[int, str | None]:
    """The index after the last word of the number that starts here, and its digits. An ordinal has none."""
    phrase = matches[first][0].lower()
    found = first + 1, _in_digits(phrase, language)
    for index in range(first + 1, min(first + _MOST_WORDS, len(matches))):
        word, gap = matches[index][0].lower(), text[matches[index - 1].end() : matches[index].start()]
        after_scale = gap == ", " and found[1].endswith("000") and word in numerals
        if gap not in (" ", "-", "\n") and not after_scale:
            break
        phrase += f" {word}"
        if _DIGITS.fullmatch(digits := _in_digits(phrase, language)):
            found = index + 1, digits
        elif gap == "-" and " " not in digits:
            return index + 1, None
        elif word not in _JOINERS:
            break
    return found


@lru_cache(maxsize=8192)
def _is_numeral(word: str, language: str) -> bool:
    return bool(_DIGITS.fullmatch(_in_digits(word, language)))


@lru_cache(maxsize=8192)
def _in_digits(phrase: str, language: str) -> str:
    return str(alpha2digit(phrase, language, 0))
