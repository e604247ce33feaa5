"""A judge's jq, regex and SQL. All of this runs in a worker process."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any, Protocol

from evalenv_audit.evidence_tools.abridging import abridge, size, step
from evalenv_audit.evidence_tools.items import KINDS, Data, NoAnswer
from evalenv_common.fields import Row
from evalenv_common.json import dump_json, load_json
from evalenv_common.values import MAX_EXACT_INTEGER

ANSWER_CHARACTERS = 16_384
MOST_MATCHES = 50
_ROOM_FOR_NOTES = 600
_EXCERPT_CHARACTERS = 200
_MOST_COUNTED = 100_000
_COUNTING_SECONDS = 1.0

_BARRED = "env input inputs input_filename modulemeta get_search_list get_prog_origin get_jq_origin halt halt_error now"
# No parentheses, so there are none to break out of. `include` and `import` are only legal before any `def`.
_JQ_PREFIX = "".join(
    f'def {name}: error("{name} is not available: the whole evidence is the input, `.`"); '
    for name in [*_BARRED.split(), "halt_error(code)"]
)
_JQ_EXAMPLE = 'The input is the evidence. Example: .calls[] | select(.outcome != "ok") | {n, tool, error}'
_LONG_INTEGER = re.compile(r"(?<=[:,\[])-?(\d{16,309})(?=[,}\]])")


class States(Protocol):
    """An attempt's database at every call. It is pickled to reach the worker."""

    def open(self) -> Callable[[str, int], Iterable[Row]]:
        """Open all the files needed. The result runs a select after so many calls, or raises `NoAnswer`."""


@dataclass(frozen=True)
class DocumentQueries:
    """Runs a judge's jq programs and regular expressions on the evidence document."""

    text: str

    def open(self) -> dict[str, Callable[..., Data]]:
        # For \N{…} in a regex. No module can be loaded later.
        import_module("unicodedata")
        jq, document = import_module("jq"), load_json(self.text)
        return {
            "jq": lambda program, offset: _jq(jq, self.text, program, offset),
            "search": lambda pattern, offset: _search(document, pattern, offset),
        }


@dataclass(frozen=True)
class StateQueries:
    """Runs a judge's SQL on an attempt's states."""

    states: States

    def open(self) -> dict[str, Callable[..., Data]]:
        select = self.states.open()
        cut = "Row {offset} is cut at its markers. Select fewer columns, or a part: substr(COLUMN, START, 10000)."
        return {"sql": lambda query, at, offset: {"at": at} | _page("rows", select(query, at), offset, cut)}


def _jq(jq: Any, text: str, program: str, offset: int) -> Data:
    cut = "Result {offset} is cut at its markers. For a marker's PATH, run: nth({offset}; YOUR PROGRAM) | PATH"
    try:
        answer = _page("results", jq.compile(f"{_JQ_PREFIX}{{}} as $ENV |\n{program}").input_text(text), offset, cut)
    except ValueError as error:
        cause = str(error).removeprefix("jq: error: ")
        cause = re.sub(r"( \(Unix shell quoting issues\?\))? at <top-level>.*", "", cause, flags=re.DOTALL)
        other = "For SQL, use sql(query, at). " if re.match(r"\s*select\s+[^(\s]", program, re.IGNORECASE) else ""
        raise NoAnswer("bad_program", f"jq: {cause}", other + _JQ_EXAMPLE) from None
    if any(int(digits) >= MAX_EXACT_INTEGER for digits in _LONG_INTEGER.findall(dump_json(answer))):
        answer["note"] = "jq rounds integers past 2^53. read, search and sql give them exactly."
    elif not offset and all(result is None for result in answer["results"]):
        answer["note"] = "A field that does not exist is null. `keys` and `.calls[0]` show the shape."
    return answer


def _search(document: Data, pattern: str, offset: int) -> Data:
    try:
        regex = re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, ValueError) as error:
        mend = r"The pattern is a Python regular expression. Escape its signs to match them: \$49\.90"
        raise NoAnswer("bad_pattern", f"regex: {error}", mend) from None
    found = [(keys, match) for keys, text in _values(document, ()) if (match := regex.search(text))]
    matches = (_match_data(keys, match) for keys, match in found)
    answer = _page("matches", matches, offset, "Match {offset} is cut.", most=MOST_MATCHES, total=len(found))
    if not found:
        answer["note"] = "This searches the evidence's values. For field names use jq, and for untouched rows sql."
    elif any(len(match.string) > _EXCERPT_CHARACTERS for _, match in found[offset:][: len(answer["matches"])]):
        answer["note"] = "A text with … is an excerpt. jq(path) gives all of it."
    return answer


def _values(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(part, (*keys, key))
    elif value is not None:
        yield keys, value if isinstance(value, str) else dump_json(value)


def _match_data(keys: tuple[Any, ...], match: re.Match[str]) -> Data:
    path, text = ".", match.string
    for key in keys:
        path = step(path, key)
    start = max(0, min(match.start() - _EXCERPT_CHARACTERS // 4, len(text) - _EXCERPT_CHARACTERS))
    end = start + _EXCERPT_CHARACTERS
    excerpt = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    item = {"kind": keys[0][:-1], "id": keys[1] + 1} if keys[0][:-1] in KINDS else {}
    return item | {"path": path, "text": excerpt}


def _page(
    name: str, values: Iterable[Any], offset: int, if_cut: str, *, most: int = _MOST_COUNTED, total: int | None = None
) -> Data:
    """As many whole values as fit, from the offset on. Only one that is too large by itself is cut."""
    stream = iter(values)
    skipped = sum(1 for _ in islice(stream, offset))
    room = ANSWER_CHARACTERS - _ROOM_FOR_NOTES
    kept: list[Any] = []
    notes, more = [], False
    for value in stream:
        needed = size(value) + 1
        if more := bool(kept) and (needed > room or len(kept) == most):
            break
        if needed > room:
            value = abridge(value, room, ".")
            notes.append(if_cut.format(offset=offset))
        kept.append(value)
        room -= needed
    seen = skipped + len(kept)
    if more and total is None:
        rest = _count(stream)
        total = None if rest is None else seen + 1 + rest
    if more:
        left = f"More {name}" if total is None else f"{total - seen} more {name}"
        notes.append(f"{left} follow. Ask for less, or call again with offset={seen}.")
    answer = {name: kept, "total": total if more else seen}
    return answer | ({"next_offset": seen} if more else {}) | ({"left_out": " ".join(notes)} if notes else {})


def _count(stream: Iterator[Any]) -> int | None:
    """None if there may be no end to them."""
    deadline, count = time.monotonic() + _COUNTING_SECONDS, 0
    for count, _ in enumerate(stream, 1):
        if count >= _MOST_COUNTED or time.monotonic() > deadline:
            return None
    return count
