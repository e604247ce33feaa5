"""Finds the other options in a text that offers an answer as one of several."""

import re
from collections.abc import Iterator

_UNSPACED = "\u3040-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]+(?:[-.][^\W{_UNSPACED}]+|,\d{{3}})*"
_TOKEN = re.compile(rf"{_WORD}|\S")
_LEAD = r"(?:(?:an?|the|by|in|on|to) )?[\"'“`*$€£]*"
_TRAIL = r"[\"'”`*]*"
_ARTICLES = ("a", "an", "the")
# Too much else stands beside these.
_COMMON = frozenset({".", ",", "a", "an", "and", "are", "be", "for", "if", "is", "it", "of", "or", "the", "to"})


def listed_with(answer: str, text: str) -> Iterator[str]:
    """As in "a Nook, a Bay or a Barn"."""
    if answer.casefold() not in text.casefold():
        return
    if re.fullmatch(f"[{_UNSPACED}]+", answer):
        item, joint = f"[{_UNSPACED}]{{{len(answer)}}}", "(?:、|还是|或者|或)"
        for found in re.finditer(f"{item}(?:{joint}{item})+", text):
            if answer in (items := re.split(joint, found[0])):
                yield from items
        return
    words = " ".join([rf"(?!(?:or|and|an?|the)\b){_WORD}"] * len(answer.split()))
    item = f"{_LEAD}{words}{_TRAIL}"
    for found in re.finditer(rf"\b{item}(?:, {item})*,? (or|and) {item}|{item}(?: ?/ ?{item})+", text):
        items = [re.sub(f"^{_LEAD}|{_TRAIL}$", "", part) for part in re.split(",? (?:or|and) |, | ?/ ?", found[0])]
        own = next((part for part in items if part.casefold() == answer.casefold()), None)
        if own and (found[1] != "and" or items[2:]):
            yield from (part for part in items if _shape(part) == _shape(own) and part not in _COMMON)


def parallel_to(answer: str, text: str) -> Iterator[str]:
    """As in "a Nook holds 5, and a Bay holds 20": a word of the same shape, beside the same word."""
    if answer.casefold() not in text.casefold() or not (words := _TOKEN.findall(answer)):
        return
    key = next((word for word in words if _shape(word) in ("number", "id")), words[-1])
    tokens = ["", *(token for token in _TOKEN.findall(text) if token not in _ARTICLES or not key.islower()), ""]
    places = list(zip(tokens[1:], map(str.casefold, tokens), map(str.casefold, tokens[2:]), strict=False))
    for own, before, after in (place for place in places if place[0].casefold() == key.casefold()):
        shape = _shape(own)
        telling = {"", ".", ","} if shape != "word" else {"", *_COMMON}
        for token, left, right in places if shape else ():
            beside = (left == before and left not in telling) or (right == after and right not in telling)
            if beside and _shape(token) == shape and token.casefold() not in _COMMON:
                yield answer.replace(key, token)


def _shape(text: str) -> str | None:
    if re.fullmatch(r"[\d.,]*\d", text):
        return "number"
    if re.search(r"\d", text):
        return "id"
    return "name" if text[:1].isupper() else "word" if text[:1].islower() else None
