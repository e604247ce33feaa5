"""One reading of a message: where it has a phrase or a number, and what it says of them."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import dropwhile, islice

from evalenv_audit.reading import claims, statements
from evalenv_audit.reading.dates import DateSpan, dates_and_times
from evalenv_audit.reading.figures import Figure, figures
from evalenv_audit.reading.sentences import MentionContext, Sentences, cue_test
from evalenv_audit.reading.visible import visible_text
from evalenv_audit.reading.word_lists import UNSPACED, any_of, entries, listed

Span = tuple[int, int]

_UNSPACED = re.compile(f"[{UNSPACED}]")
_ID = re.compile(r"[A-Za-z][-_]?\d|\d[A-Za-z]|\w@\w")
_ID_GOES_ON = re.compile(r"[-.][A-Za-z]{0,8}\d|-[A-Z]{1,3}\b|\.[a-z]{2,3}\b")
_ID_BEGAN = re.compile(r"(?:[A-Z\d]-|[a-z\d]\.)\Z")
_NAME = re.compile(r"[A-ZÀ-Þ]|[a-z]+[-_]?\d")
_DECIMAL = re.compile(r"\d+\.\d*[1-9]0*")
_ADVERBS = rf"(?:\s+{any_of(listed('cues', 'adverb'))}){{0,2}}"
_CONTRACTIONS = {word: short for short, word in entries("contractions")}
_MOST_SPELLINGS = 50
_MAY_DOUBT = cue_test(statements.DOUBTS)
_BLOCK, _MARGIN = 30_000, 2_000
_IN_TABLE_HEAD = re.compile(r"[^\n]{0,300}+\n(?:\| ?:?-{2,}|:?-{2,}:? ?\|)")
_PLURAL_UNIT = re.compile(r" ([a-z]{3,})s")
_HIDDEN = "struck out or hidden"


class Reading:
    """A message as a person sees it. Each part is worked out when it is first needed."""

    def __init__(self, message: str) -> None:
        self.text, self.hidden_from = visible_text(message)
        self._blocks: dict[int, Sentences] = {}

    @cached_property
    def dates(self) -> list[DateSpan]:
        return list(dates_and_times(self.text))

    @cached_property
    def figures(self) -> list[Figure]:
        return figures(self.text, self.dates)

    @cached_property
    def _may_doubt(self) -> bool:
        return _MAY_DOUBT(self.text)

    def _around(self, start: int, end: int) -> MentionContext:
        """Of a long message, only the blocks that hold a mention are parsed."""
        block = start // _BLOCK
        if block not in self._blocks:
            offset = max(0, block * _BLOCK - _MARGIN)
            text = self.text[offset : (block + 1) * _BLOCK + _MARGIN]
            if len(text) == len(self.text):
                self._blocks[block] = Sentences(text, self.figures, self.dates)
            else:
                dates = list(dates_and_times(text))
                self._blocks[block] = Sentences(text, self._figures_in(text, offset, dates), dates, offset)
        return self._blocks[block].around(start, end)

    def _figures_in(self, block: str, offset: int, dates: list[DateSpan]) -> list[Figure]:
        """Counted from its start. If the whole message's are known, they are not read again."""
        if "figures" not in vars(self):
            return figures(block, dates)
        first, last = (bisect_left(self.figures, at, key=lambda f: f.start) for at in (offset, offset + len(block)))
        return [f._replace(start=f.start - offset, end=f.end - offset) for f in self.figures[first:last]]

    def why_not_stated(self, span: Span, verb: str) -> str | None:
        if not self._may_doubt:
            return self._hidden(span)
        is_name = bool(_NAME.match(self.text, *span)) and span[0] not in self._value_edges[0]
        context = self._around(*span)
        if is_name:
            # A surname is denied along with the first name.
            before = dropwhile(lambda word: not word.cues and self.text[word.start].isupper(), context.before)
            context = context._replace(before=list(before))
        return self._hidden(span) or statements.why_not_stated(context, is_name, verb)

    def why_not_agreed(self, span: Span) -> str | None:
        if span[1] <= self._last_retraction and not any(map(str.isdigit, self.text[slice(*span)])):
            return "taken back"
        return self._hidden(span) or statements.why_not_agreed(self._around(*span))

    @cached_property
    def _last_retraction(self) -> int:
        # Its word lists take a while to load.
        from evalenv_audit.reading.requests import last_retraction

        return last_retraction(self.text)

    def why_not_claimed(self, span: Span) -> str | None:
        context = self._around(*span)
        word = context.own[0]
        in_idiom = "idiom" in word.cues and (word.start < span[0] or word.end > span[1])
        if in_idiom or _IN_TABLE_HEAD.match(self.text, span[1]):
            return claims.NO_CLAIM
        return self._hidden(span) or claims.why_not_claimed(context)

    def clause_has(self, span: Span, places: list[int], with_shared: bool) -> bool:
        """Whether one of these places, which are in order, lies in the clause of a mention."""
        start, end = claims.clause_of(self._around(*span), with_shared)
        return bisect_left(places, start) < bisect_left(places, end)

    def clause(self, span: Span) -> str:
        start, end = claims.clause_of(self._around(*span), with_shared=False)
        return self.text[start:end]

    def _hidden(self, span: Span) -> str | None:
        return _HIDDEN if span[0] >= self.hidden_from else None

    def find_number(self, number: Decimal) -> Iterator[Span]:
        return ((figure.start, figure.end) for figure in self.figures if figure.value == number)

    def find_phrase(self, phrase: "Reading", loosely: bool = False) -> Iterator[Span]:
        """Whole words, with numbers and dates in any spelling. `loosely` lets in adverbs and contractions."""
        if not any(map(str.isalnum, phrase.text)):
            return
        pattern, position = "", 0
        values = phrase._values
        for start, end, value in values:
            pattern += _literal(phrase.text[position:start], loosely) + r"\s*" * bool(start)
            pattern += any_of([phrase.text[start:end], *islice(self._spellings(value, phrase), _MOST_SPELLINGS)])
            pattern += r"\s*" * (end < len(phrase.text))
            position = end
        rest = _literal(phrase.text[position:], loosely)
        # "A 30-day window" gives the 30 days.
        unit = _PLURAL_UNIT.fullmatch(phrase.text, position)
        pattern += f"(?:{rest}|-{unit[1]}s?)" if unit else rest
        opens, closes = bool(values) and values[0][0] == 0, position == len(phrase.text)
        is_id = bool(_ID.search(phrase.text))
        search, position = re.compile(pattern, re.IGNORECASE).search, 0
        while match := search(self.text, position):
            start, end = match.span()
            whole = self._is_edge(start, opens) and self._is_edge(end, closes) and not self.text.startswith("'t", end)
            if whole and is_id:
                began = not opens and match[0][0].isalnum() and _ID_BEGAN.search(self.text, max(0, start - 2), start)
                whole = not began and (closes or not match[0][-1].isalnum() or not _ID_GOES_ON.match(self.text, end))
            if whole:
                yield start, end
            position = end if whole else start + 1

    @cached_property
    def _values(self) -> list[tuple[int, int, Figure | DateSpan]]:
        """The parts of a phrase that have other spellings. Digits with a zero in front are a code."""
        found: list[tuple[int, int, Figure | DateSpan]] = []
        numbers = [figure for figure in self.figures if not re.match(r"0\d", self.text[figure.start : figure.end])]
        values: list[Figure | DateSpan] = [*numbers, *(date for date in self.dates if date.day)]
        for value in sorted(values, key=lambda value: value.start):
            if not found or found[-1][1] <= value.start:
                found.append((value.start, value.end, value))
        return found

    def _spellings(self, wanted: Figure | DateSpan, phrase: "Reading") -> Iterator[str]:
        if isinstance(wanted, DateSpan):
            spans = [date[:2] for date in self.dates if date.day and wanted.day and date.day.agrees_with(wanted.day)]
        elif wanted.currency:
            spans = [f[:2] for f in self.figures if (f.value, f.currency) == (wanted.value, wanted.currency)]
        else:
            spans = [f[:2] if wanted.subunit else f.bare for f in self.figures if f.value == wanted.value]
        # Section 1.10 is not section 1.1.
        exact = _DECIMAL.fullmatch(phrase.text, wanted.start, wanted.end)
        texts = dict.fromkeys(self.text[start:end] for start, end in spans)
        return (text for text in texts if not (exact and _DECIMAL.fullmatch(text)))

    @cached_property
    def _value_edges(self) -> tuple[set[int], bytearray]:
        """Where numbers and dates begin and end, and which places lie inside a number."""
        edges = {edge for date in self.dates for edge in date[:2]}
        inside = bytearray(len(self.text) + 1)
        for start, end, bare, *_ in self.figures:
            edges.update((start, end, *bare))
            inside[bare[0] + 1 : bare[1]] = b"\1" * (bare[1] - bare[0] - 1)
        return edges, inside

    def _is_edge(self, at: int, of_value: bool) -> bool:
        if of_value:
            edges, inside = self._value_edges
            if at in edges or inside[at]:
                return at in edges
        return not (0 < at < len(self.text) and _joins(self.text[at - 1]) and _joins(self.text[at]))


@lru_cache(maxsize=4096)
def _joins(char: str) -> bool:
    return (char.isalnum() or char == "_" or unicodedata.category(char)[0] == "M") and not _UNSPACED.match(char)


@lru_cache(maxsize=1024)
def _literal(text: str, loosely: bool) -> str:
    pattern = ""
    for word in text.split():
        letters = "".join(map(_character, word)).removesuffix(r"\s*")
        if loosely and word.lower() in _CONTRACTIONS:
            short = rf"(?<=\w){_CONTRACTIONS[word.lower()]}"
            pattern += rf"(?:{_ADVERBS}\s+{letters}|{short})" if pattern else f"(?:{letters}|{short})"
        elif pattern:
            unspaced = _UNSPACED.match(word) or _UNSPACED.match(pattern[-1]) or pattern[-1] in ",:"
            pattern += _ADVERBS * loosely + (r"\s*" if unspaced else r"\s+") + letters
        else:
            pattern = letters
    return pattern


def _character(char: str) -> str:
    if char in "-—":
        return "[-—]\n?"
    return re.escape(char) + r"\s*" * bool(_UNSPACED.match(char))
