"""Tells UTF-8, Windows-1252 and GBK apart, by which reading of a file's words looks like writing.

Statistical detectors always name a winner, and on a few words often the wrong one. This may answer with none.
"""

import re
import unicodedata
from collections.abc import Collection

_ALPHABETS = "äöüßé àâçéèêëîïôœùûü áéíñóúüç àáâãçéêíóôõú àèéìíòóùúïç åäöéü æøåé".split()  # noqa: SIM905
_ONE_LETTER_WORDS = "àáåéèêíóúøôÀÁÅÉÈÍÓØÄÖÜäöüß"
_PUNCTUATION = "’‘“”„«»‹›–—…\xa0"
_IN_A_WORD = "’‘´–—·…\xa0\xad×®™°"
_BEFORE_A_WORD = _IN_A_WORD + _PUNCTUATION + "¿¡µ•©§€"
_SIGNS = _BEFORE_A_WORD + "£¥¢±÷²³¼½¾ºª‰†"
# What Polish and Czech letters turn into, in places where no Western language has these.
_MISPLACED = re.compile("œ(?![ui])|ñ(?![aeiouáéíóú])|[ìù][a-z]|è[aeiouíá]|ø[aeíá]|[aeiouy]æ|[aeijouy]ê$", re.IGNORECASE)
_RUN = re.compile(r"([A-Za-z]?)([^\0-\x7f]+)(?=([A-Za-z]?))")
_LETTER = r"[^\W\d_µºª²³¼½¾]"
_FREQUENT_HANGUL = set(
    "가간감강개거건게결경계고공과관광구국권그금기김길나남내네녀년노는니다단달담당대도동드들라래러로료르를름리마만매명"
    "모무문물미민박반배번보복본부불비사산상생서석선성세소송수순스습시식신아안양어업없에여연영예오완요용우울원유윤은을"
    "음의이인일임입있자장재전정제조종주준중지진차처천철청최취치트품하한함합해행현호홍화환회훈희"
)


def legacy_encoding(words: Collection[bytes]) -> str | None:
    """The encoding of a file that is not UTF-8, from a sample of its words that are not ASCII."""
    if 2 * sum(map(_looks_utf8, words)) >= len(words):
        return None
    western, chinese = _looks_western(words), _looks_chinese(words)
    return None if western == chinese else "windows-1252" if western else "gbk"


def valid_utf8_encoding(words: Collection[bytes]) -> str | None:
    """A few words of GBK can be valid UTF-8 by chance: 谢伟 reads as a Cyrillic and a Greek letter."""
    if not words or any(map(_looks_utf8, words)) or not _looks_chinese(words):
        return "utf-8"
    return "gbk" if any(len(_scripts(word.decode(errors="ignore"))) > 1 for word in words) else None


def _scripts(text: str) -> set[str]:
    return {unicodedata.name(char, "?").split()[0] for char in text if not char.isascii()}


def _looks_utf8(word: bytes) -> bool:
    try:
        text = word.decode()
    except UnicodeDecodeError:
        return False
    rare = [char for char in text if char > "\xff"]
    if len(scripts := _scripts(text)) > 1 and all("\xff" < char < "\u0800" for char in text):
        return False
    if not rare or max(rare) >= "\u0800" or re.search("[A-Za-z]", text):
        return True
    if scripts == {"LATIN"}:
        return len(text) > 1
    return bool(re.fullmatch("[Ά-ώЁ-џҐґԱ-ևא-ת،-٩پ-ی۰-۹]+", "".join(rare)))


def _looks_western(words: Collection[bytes]) -> bool:
    try:
        texts = [word.decode("windows-1252") for word in words]
    except UnicodeDecodeError:
        return False
    if any(re.search("Ã[\xa0-\xbfŸ–œ„]|â€|â‚¬", text) for text in texts):
        return False
    return sum(map(_is_western, texts)) >= 0.9 * len(texts)


def _is_western(text: str) -> bool:
    for before, run, after in _RUN.findall(text):
        signs = re.sub(_LETTER, "", run)
        allowed = _IN_A_WORD if before and after else _BEFORE_A_WORD if after else _SIGNS
        symbols = set(signs) - set(_PUNCTUATION)
        if len(set(run)) > 4 or len(symbols) > 1 or any(sign not in allowed for sign in signs):
            return False
    for word in re.findall(f"{_LETTER}+", text):
        if not (accented := {char.lower() for char in word if not char.isascii()}):
            continue
        if not re.search("[A-Za-z]", word) and not (len(word) == 1 and word in _ONE_LETTER_WORDS):
            return False
        cased = re.sub("(?<=[a-z])(?=[A-Z])", " ", word.replace("ß", "")).split()
        if not all(part.islower() or part.isupper() or part.istitle() for part in cased):
            return False
        if _MISPLACED.search(word) or not any(accented <= set(alphabet) for alphabet in _ALPHABETS):
            return False
    return True


def _looks_chinese(words: Collection[bytes]) -> bool:
    try:
        text = b" ".join(words).decode("gbk")
    except UnicodeDecodeError:
        return False
    if 2 * len(re.findall(r"[A-Za-z][^\0-\x7f][A-Za-z]|[^\0-\x7f][a-z]{2}", text)) > len(
        re.findall(r"[^\0-\x7f]", text)
    ):
        return False  # Two accented letters inside a Latin word.
    codes = [char.encode("gbk") for char in set(text) if not char.isascii()]
    # GB 2312 has punctuation in rows A1 to A3, everyday characters in B0 to D7, and rarer ones up to F7.
    rows = [row for row, cell in codes if cell >= 0xA1 and (0xA1 <= row <= 0xA3 or 0xB0 <= row <= 0xF7)]
    everyday = sum(row <= 0xD7 for row in rows)
    if len(rows) < 0.75 * len(codes) or everyday < 0.5 * len(codes):
        return False
    return not _looks_korean(codes) and (everyday == len(codes) or not _looks_russian(words))


def _looks_korean(codes: list[bytes]) -> bool:
    syllables = [code.decode("euc-kr", "replace") for code in codes if code[0] > 0xA3]
    if len(syllables) < 2 or not all("가" <= syllable <= "힣" for syllable in syllables):
        return False
    frequent = sum(syllable in _FREQUENT_HANGUL for syllable in syllables)
    return len(syllables) >= 16 or frequent >= max(2, 0.4 * len(syllables))


def _looks_russian(words: Collection[bytes]) -> bool:
    return all(re.fullmatch("[А-Я]?[а-яё]+", word.decode("windows-1251", "replace")) for word in words)
