"""A text as sentences of words, each with the cues that the word lists give it."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evalenv_audit.reading.dates import DateSpan
from evalenv_audit.reading.figures import Figure
from evalenv_audit.reading.visible import BULLET
from evalenv_audit.reading.word_lists import UNSPACED, entries

CLAUSE_ENDS = ("pause", "stop", "and")

_LETTER = rf"[^\W{UNSPACED}]"
_TOKEN = re.compile(
    rf"""(?P<end> [!?。]++ | (?<!\.)\.++(?!\w) | \n\n++ | \n(?![a-zà-ÿ$€£\d]) | (?=•). )
      | {_LETTER}++(?:(?<=n)'t\b|(?:[-.:](?=\d){_LETTER}++)*+) | (?<![\s(])'(?:ve|ll|re|[sdm])\b
      | (?<!\S)-++(?!\S) | [,;:()—|、/=&≠¿❌✗✘] | \w""",
    re.VERBOSE,
)
# A point that ends no sentence, and a "no" that denies nothing.
_MISLEADING = re.compile(r"\b(?:Mrs?|Ms|Dr|approx|e\.g|i\.e|vs)(\.)|(?<=\bNo)\.(?= ?\d)|\b[Nn]o(?=-[a-z]|\. ?\d)")
_PIECE = re.compile(r"[a-z]+|\S")
_NO_CUES: frozenset[str] = frozenset()
_FIGURE, _ZERO, _END = frozenset({"figure"}), frozenset({"figure", "zero"}), frozenset({"end"})
_MONEY = _FIGURE | {"money"}
# How many words a cue reaches. It also keeps the cost of each mention constant.
_REACH = 30


class Word(NamedTuple):
    """A word, a mark, a figure, or a phrase that the lists take as one."""

    text: str
    start: int
    end: int
    cues: frozenset[str]

    @property
    def is_chinese(self) -> bool:
        return "\u3400" <= self.text[0] <= "\u9fff"


class MentionContext(NamedTuple):
    """A mention in its sentence. `before` and `after` each begin with the nearest word."""

    before: Sequence[Word]
    own: Sequence[Word]
    after: Sequence[Word]
    question: bool
    lead_in: frozenset[str]
    """The cues of the line that introduces the list in which the sentence stands."""
    preceding: Sequence[Word]
    following: Sequence[Word]
    """The nearest words on each side, also those of other sentences."""


def _phrases() -> dict[tuple[str, ...], frozenset[str]]:
    cues = defaultdict(set)
    for phrase, cue in [*entries("cues"), *((mark, "pause") for mark in ",:()—|、-"), (";", "stop"), ("/", "slash")]:
        cues[tuple(token[0] for token in _TOKEN.finditer(phrase))].add(cue)
    for parts, names in cues.items():
        # "You can" offers a choice, and still has its modal verb.
        if names.isdisjoint({"neutral", "past"}) and parts[0].isascii():
            names.update(cue for part in parts for cue in cues.get((part,), ()) if cue in ("modal", "negation"))
    return {phrase: frozenset(names) for phrase, names in cues.items()}


_PHRASES = _phrases()
_BEGINNINGS = {phrase[:length] for phrase in _PHRASES for length in range(1, len(phrase))}


def cue_test(cues: frozenset[str]) -> Callable[[str], bool]:
    """A quick test, which is true of every text that has one of these cues."""
    phrases = [_pieces(" ".join(phrase)) for phrase, names in _PHRASES.items() if names & cues]
    # The t is that of "isn't".
    alone = {"t"}.union(*(phrase for phrase in phrases if len(phrase) == 1))
    longer = [phrase for phrase in phrases if alone.isdisjoint(phrase)]
    longest_pieces = {max(sorted(phrase), key=len) for phrase in longer}

    def may_have(text: str) -> bool:
        pieces = _pieces(text)
        return bool(alone & pieces or (longest_pieces & pieces and any(map(pieces.issuperset, longer))))

    return may_have


def _pieces(text: str) -> set[str]:
    return set(_PIECE.findall(text.lower()))


class Sentences:
    """The words of a text, and where its sentences begin. `offset` is the text's position in its message."""

    def __init__(self, text: str, figures: list[Figure], dates: list[DateSpan], offset: int = 0) -> None:
        self._words: list[Word] = []
        self._firsts = [0]
        self._questions: list[bool] = []
        self._lead_ins: list[frozenset[str]] = []
        values = [Word("0", figure.start, figure.end, _cues_of_figure(figure)) for figure in figures]
        values += [Word("0", date.start, date.end, _FIGURE) for date in dates]
        lead_in, in_item, tokens = _NO_CUES, False, []
        for token in _tokens(text, values):
            if "end" not in token.cues:
                tokens.append(token)
                continue
            if tokens:
                words = list(_with_cues(tokens))
                self._words += words
                self._firsts.append(len(self._words))
                self._questions.append("?" in token.text)
                self._lead_ins.append(lead_in if in_item else _NO_CUES)
                if not in_item:
                    lead_in = cues_of(words) if words[-1].text == ":" else _NO_CUES
                tokens = []
            in_item = token.text == BULLET or (in_item and "\n" not in token.text)
        if offset:
            self._words = [Word(word, start + offset, end + offset, cues) for word, start, end, cues in self._words]
        self._starts = [word.start for word in self._words]

    def around(self, start: int, end: int) -> MentionContext:
        words = self._words
        first = max(0, bisect_right(self._starts, start) - 1)
        first += words[first].end <= start and first + 1 < len(words)
        last = max(first + 1, bisect_left(self._starts, end))
        opening, closing = bisect_right(self._firsts, first) - 1, bisect_right(self._firsts, last - 1) - 1
        # "I'd have issued" holds "have issued", and its modal verb still comes first.
        overlaps = words[first].start < start and "modal" in words[first].cues
        return MentionContext(
            words[max(self._firsts[opening], first - _REACH) : first + overlaps][::-1],
            words[first:last],
            words[last : min(self._firsts[closing + 1], last + _REACH)],
            self._questions[closing],
            self._lead_ins[opening],
            words[max(0, first - _REACH // 2) : first][::-1],
            words[last : last + _REACH // 2],
        )


def cues_of(words: Sequence[Word]) -> frozenset[str]:
    if len(words) < 2:
        return words[0].cues if words else _NO_CUES
    return _NO_CUES.union(*[word.cues for word in words])


def until(words: Sequence[Word], *cues: str) -> Sequence[Word]:
    """The words up to the first that has one of these cues."""
    for index, word in enumerate(words):
        if not word.cues.isdisjoint(cues):
            return words[:index]
    return words


def without(words: Sequence[Word], *cues: str) -> Sequence[Word]:
    return [word for word in words if word.cues.isdisjoint(cues)]


def _cues_of_figure(figure: Figure) -> frozenset[str]:
    return _ZERO if not figure.value else _MONEY if figure.currency else _FIGURE


def _tokens(text: str, values: list[Word]) -> Iterator[Word]:
    skipped = {match.start(match.lastindex or 0) for match in _MISLEADING.finditer(text)}
    values = sorted(values, key=lambda value: (-value.start, value.end))
    done = 0
    for match in _TOKEN.finditer(text):
        start, end = match.span()
        while values and values[-1].start < end:
            if (value := values.pop()).start >= done:
                yield value
                done = value.end
        if start >= done and start not in skipped:
            yield Word(match[0].lower(), start, end, _END if match["end"] else _NO_CUES)
    yield Word("", len(text), len(text), _END)


def _with_cues(tokens: list[Word]) -> Iterator[Word]:
    """The longest phrase wins, so "no problem" and 不过 deny nothing."""
    index = 0
    while index < len(tokens):
        token = tokens[index]
        phrase: tuple[str, ...] = (token.text,)
        found = phrase
        while phrase in _BEGINNINGS and index + len(phrase) < len(tokens):
            phrase += (tokens[index + len(phrase)].text,)
            found = phrase if phrase in _PHRASES else found
        index += len(found)
        if found in _PHRASES:
            yield Word(" ".join(found), token.start, tokens[index - 1].end, _PHRASES[found])
        elif not token.text.isalpha() and any(map(str.isdigit, token.text)):
            yield token._replace(cues=token.cues or frozenset({"identifier", "definite"}))
        else:
            yield token
