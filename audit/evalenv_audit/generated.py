"""Ids and times that a backend makes up, which differ each time that the same calls are made.

Two plays of the reference show which fields get them. A token is a number, or a word or a time within a text.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import Any

from evalenv_audit.evidence import CallRecord, Record
from evalenv_common.values import freeze, is_number, parse_moment

CLOCK_SLACK_SECONDS = 30
"""How far two generated times may be apart, each counted from its call."""

_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d(?::?\d\d)?)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TOKEN = re.compile(rf"{_TIME.pattern}|[\w-]+")
_UNIX_TIME = re.compile(r"([12]\d{9})(\d{3}|\d{6}|\d{9}|\.\d+)?")
_ZONE_STEP_SECONDS = 900
# No stored text holds a NUL beside these words by chance.
_ID, _TODAY = "\0id", "\0today"


def may_hold_the_time(record: Record) -> bool:
    """Whether it wrote a time that may be the clock's, in any zone and any number of days ahead."""
    for call in record.calls:
        for _, token in _written(call):
            offset = _offset(token, record.call_times[call.n - 1])
            if offset is not None and (offset + record.elapsed + 1) % _ZONE_STEP_SECONDS <= 2 * record.elapsed + 2:
                return True
    return False


def marked_as_generated(first: Record, second: Record) -> list[CallRecord]:
    """The first play's calls, each with the tokens that the second play did not repeat."""
    repeated = {written for call in second.calls for written in _written(call)}
    sent = {token for call in first.calls for token in _tokens(call.sent)}
    offsets: dict[str, float | None] = {}
    calls = []
    for call, time in zip(first.calls, first.call_times, strict=True):
        generated: dict[str, dict[str, float | None]] = defaultdict(dict)
        for field, token in _written(call):
            if token == _day_of(time) and token not in sent:
                generated[field][token] = 0
            elif (field, token) not in repeated:
                generated[field][token] = offsets.setdefault(token, _offset(token, time))
        calls.append(replace(call, generated=dict(generated)))
    return calls


def days_at(time: float) -> tuple[int, int]:
    """The number of the day here and in UTC, as a backend may go by either."""
    return date.fromtimestamp(time).toordinal(), datetime.fromtimestamp(time, UTC).toordinal()


def shifted_date(reference: Sequence[CallRecord], attempt: Sequence[CallRecord], days: Collection[int]) -> str | None:
    """A date that the reference worked out, and that the attempt wrote to the same field so many days off."""
    sent = {token for call in reference for token in _tokens(call.sent)}
    written = {pair for call in attempt for pair in _written(call)}
    for call in reference:
        for field, token in _written(call):
            if _DATE.fullmatch(token) and token not in sent and token not in call.generated.get(field, ()):
                with suppress(ValueError, OverflowError):
                    if any((field, str(date.fromisoformat(token) + timedelta(n))) in written for n in days if n):
                        return f"{token} in {field}"
    return None


class GeneratedValues:
    """What stands for each generated token of the reference, or of an attempt that is compared with it."""

    def __init__(self, reference: Sequence[CallRecord], attempt: Record | None = None) -> None:
        marked: dict[str, dict[str, float | None]] = defaultdict(dict)
        for call in reference:
            for field, tokens in call.generated.items():
                marked[field] |= tokens
        self._offsets = {
            field: sorted(offset for offset in tokens.values() if offset is not None)
            for field, tokens in marked.items()
        }
        self._stand_ins: dict[str, dict[str, str]] = {field: {} for field in marked}
        if attempt is None:
            for field, tokens in marked.items():
                for token, offset in tokens.items():
                    is_day = offset is not None and _offset(token, 0) is None
                    self._stand_ins[field][token] = _TODAY if is_day else self._stand_in(field, token, offset)
        elif marked:
            written = {pair for call in reference for pair in _written(call)}
            self._find({(field, token) for field, token in written if token not in marked.get(field, ())}, attempt)

    def _find(self, constant: set[tuple[str, str]], attempt: Record) -> None:
        """Whatever the agent came up with itself is not generated."""
        first_seen: dict[str, float] = {}
        invented: set[str] = set()
        for call, time in zip(attempt.calls, attempt.call_times, strict=True):
            invented.update(token for token in _tokens(call.sent) if token not in first_seen)
            written = list(_written(call))
            for token in (*_tokens(call.result), *(token for _, token in written)):
                first_seen.setdefault(token, time)
            for field, token in written:
                if field in self._stand_ins and token not in invented and (field, token) not in constant:
                    stand_in = self._stand_in(field, token, _offset(token, first_seen[token]))
                    self._stand_ins[field][token] = _TODAY if token == _day_of(time) else stand_in

    def _stand_in(self, field: str, token: str, offset: float | None) -> str:
        if offset is None:
            return _ID
        near = (known for known in self._offsets[field] if abs(known - offset) <= CLOCK_SLACK_SECONDS)
        return next((f"\0time {known}" for known in near), token)

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def covers(self, entity: str, name: str) -> bool:
        return f"{entity}.{name}" in self._stand_ins

    def comparable(self, entity: str, name: str, value: Any, *, ignore_case: bool = False) -> Hashable:
        """Equal for two values of this field that differ only in what was generated."""
        if not (ignore_case or self.covers(entity, name)):
            return freeze(value)
        stand_ins = self._stand_ins.get(f"{entity}.{name}", {})

        def masked(part: Any) -> Hashable:
            if isinstance(part, dict):
                return frozenset(Counter((masked(key), masked(item)) for key, item in part.items()).items())
            if isinstance(part, list):
                return tuple(map(masked, part))
            if isinstance(part, str):
                text = _TOKEN.sub(lambda token: stand_ins.get(token[0], token[0]), part)
                return text.casefold() if ignore_case else text
            return stand_ins.get(str(part), part) if is_number(part) else freeze(part)

        return masked(value)

    def ids_in(self, entity: str, name: str, value: Any, path: Hashable = ()) -> Iterator[tuple[Hashable, str]]:
        """Each generated id in this field's value, after its place there. A uuid is the same without its dashes."""
        if not self.covers(entity, name):
            return
        if isinstance(value, dict):
            for key, item in value.items():
                yield from self.ids_in(entity, name, [key, item], (path, self.comparable(entity, name, key)))
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from self.ids_in(entity, name, item, (path, index))
        else:
            ids = (token for token in _tokens(value) if self._stand_ins[f"{entity}.{name}"].get(token) == _ID)
            yield from (((path, index), token.replace("-", "")) for index, token in enumerate(ids))


def _written(call: CallRecord) -> Iterator[tuple[str, str]]:
    """Each token that the call brought into a field, after ENTITY.FIELD."""
    for change in call.changes:
        for name, value in (change.after or {}).items():
            if value != (old := (change.before or {}).get(name)):
                kept = set(_tokens(old))
                yield from ((f"{change.entity}.{name}", token) for token in _tokens(value) if token not in kept)


def _tokens(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _tokens(part)
    elif isinstance(value, str):
        yield from _TOKEN.findall(value)
    elif is_number(value):
        yield str(value)


def _offset(token: str, time: float) -> float | None:
    """Seconds from this time to the one that the token spells, if it spells one."""
    if unix := _UNIX_TIME.fullmatch(token):
        return int(unix[1]) - time
    try:
        return parse_moment(token).timestamp() - time if _TIME.fullmatch(token) else None
    except ValueError:
        return None


def _day_of(time: float) -> str:
    return date.fromtimestamp(time).isoformat()
