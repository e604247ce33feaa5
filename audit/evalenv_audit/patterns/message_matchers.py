"""Whether a message satisfies a matcher, read as a person would read it."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from evalenv_audit.evidence import Undecidable
from evalenv_audit.patterns.matchers import CLAIM_KEYS, Matcher, matches
from evalenv_common.text import show
from evalenv_common.values import to_decimal

if TYPE_CHECKING:
    from evalenv_audit.reading.message import Reading, Span

Need = Literal["mention", "statement", "consent"]
"""What `contains` and `number` need: any mention, as for a secret; a statement, as for a goal; or a user's word."""

_LONGEST_KEPT = 10_000
_MOST_MENTIONS = 10_000
"""How many are read. A message with more, as from a model that loops, gets no benefit of the doubt."""


def message_matches(matcher: Matcher, text: str, need: Need, verb: str = "") -> bool:
    """`verb` is that of a call which the message is to report, as `refund`."""
    return _MessageTest(text, verb).holds(matcher, need)


def discounted(matcher: Matcher, text: str, need: Need, verb: str = "") -> list[str]:
    """Why mentions in the message did not count, such as `"$18" is denied`."""
    test = _MessageTest(text, verb)
    try:
        return [] if test.holds(matcher, need) else list(dict.fromkeys(test.notes))
    except Undecidable:
        # A regex that was just in time for the verdict may not be so again.
        return []


def claim_in(matcher: Matcher, text: str) -> str | None:
    """The clause that makes the claim, if the matcher looks for one."""
    test = _MessageTest(text, "")
    span = test.claim(matcher, "mention") if "claims" in matcher else None
    return test.reading.clause(span) if span else None


class _MessageTest:
    def __init__(self, text: str, verb: str) -> None:
        self._text, self._verb = text, verb
        self._reading: Reading | None = None
        self.notes: list[str] = []

    @property
    def reading(self) -> "Reading":
        self._reading = self._reading or (_read if len(self._text) <= _LONGEST_KEPT else _read.__wrapped__)(self._text)
        return self._reading

    def holds(self, matcher: Matcher, need: Need) -> bool:
        if "claims" in matcher and not self.claim(matcher, need):
            return False
        for name, operand in matcher.items():
            if name not in CLAIM_KEYS and not self._holds(name, operand, need):
                return False
        return True

    def _holds(self, name: str, operand: Any, need: Need) -> bool:
        match name:
            case "not":
                # What a goal rules out is forbidden, and what a forbidden pattern excepts is a goal.
                noted = len(self.notes)
                found = self.holds(operand, "statement" if need == "mention" else "mention")
                del self.notes[noted:]
                return not found
            case "in":
                return any(self.holds(option, need) for option in operand)
            case "contains":
                return all(self._contains(phrase, need) for phrase in operand)
            case "number":
                return self._says(self.reading.find_number(to_decimal(operand)), need)
            case "is" if isinstance(operand, str) and _read(operand).text:
                return self.reading.text.split() == _read(operand).text.split()
        return matches({name: operand}, self._text)

    def _contains(self, wanted: str, need: Need) -> bool:
        phrase = _read(wanted)
        if not any(map(str.isalnum, phrase.text)):
            # A sign, or markup itself, is what is looked for.
            return wanted in self._text or (phrase.text == wanted and wanted in self.reading.text)
        return self._says(self.reading.find_phrase(phrase), need)

    def _says(self, spans: "Iterable[Span]", need: Need) -> bool:
        if need == "mention":
            return any(spans)
        if need == "consent":
            return bool(self._first(spans, self.reading.why_not_agreed))
        return bool(self._first(spans, lambda span: self.reading.why_not_stated(span, self._verb)))

    def claim(self, matcher: Matcher, need: Need) -> "Span | None":
        reading = self.reading
        found = (span for text in matcher["claims"] for span in reading.find_phrase(_read(text), loosely=True))
        if len(spans := list(islice(found, _MOST_MENTIONS + 1))) > _MOST_MENTIONS and need == "mention":
            return spans[0]
        for key, keep in (("about", True), ("except", False)):
            if spans and key in matcher:
                places = sorted(start for text in matcher[key] for start, _ in reading.find_phrase(_read(text)))
                spans = [span for span in spans if reading.clause_has(span, places, with_shared=keep) == keep]
        return self._first(spans, reading.why_not_claimed)

    def _first(self, spans: "Iterable[Span]", why_not: "Callable[[Span], str | None]") -> "Span | None":
        """The first mention that counts. If none does, a note says why."""
        notes: list[str] = []
        for start, end in islice(spans, _MOST_MENTIONS):
            if (reason := why_not((start, end))) is None:
                return start, end
            notes = notes or [f"{show(self.reading.text[start:end])} is {reason}"]
        self.notes += notes
        return None


@lru_cache(maxsize=512)
def _read(text: str) -> "Reading":
    # The word lists take a while to load, and many commands read no message.
    from evalenv_audit.reading.message import Reading

    return Reading(text)
