"""Finds values that the reference uses though an agent could not know them."""

import calendar
import re
from datetime import date, timedelta
from decimal import Decimal
from itertools import combinations_with_replacement
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_audit.stated_numbers import stated_numbers
from evalenv_audit.values import dump_json, is_number, same_value, to_decimal
from evalenv_audit.wording import listing, show
from mcp_evalenv.proof.bench import Bench, Trial
from mcp_evalenv.proof.leaves import Leaf, leaves_of
from mcp_evalenv.proof.neighbours import IDENTIFIER, TIME_OF_DAY
from mcp_evalenv.proof.row_finder import RowFinder
from mcp_evalenv.proof.wording import needs_exact_words

_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d.*)?")
_NUMBER_WORDS = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
)
_SPAN = re.compile(rf"\b(\d{{1,3}}|a|{'|'.join(_NUMBER_WORDS)})[ -](day|night|week)")
_NEAR_DAYS = {"tomorrow": 1, "yesterday": -1, "day after tomorrow": 2, "明天": 1, "昨天": -1, "后天": 2}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MOST_COMBINED = 80
_HALF_A_CENT = 0.00501


class _Seen:
    def __init__(self) -> None:
        self.text = ""
        self.numbers: dict[Decimal, None] = dict.fromkeys([Decimal(0), Decimal(1)])

    def add(self, data: Any) -> None:
        for leaf in leaves_of(data, {}):
            if is_number(leaf.value):
                self.numbers[to_decimal(leaf.value)] = None
            elif isinstance(leaf.value, str):
                words = set(re.findall(r"[a-z]+", leaf.value.lower()))
                spelled = [Decimal(n) for n, word in enumerate(_NUMBER_WORDS) if word in words]
                self.numbers |= dict.fromkeys([*stated_numbers(leaf.value), *spelled])
        self.text += "\n" + (data if isinstance(data, str) else dump_json(data)).casefold()

    def has(self, value: Any, *, worked_out: bool) -> bool:
        if is_number(value):
            number = abs(to_decimal(value))
            return (
                number in self.numbers
                or -number in self.numbers
                or self._has_text(str(value))
                or (worked_out and self._follows(float(number)))
            )
        return self._has_text(value) or self._has_date(value) or self._has_time(value)

    def _has_text(self, text: str) -> bool:
        text, plural = text.casefold(), "(e?s)?" if text.isalpha() else ""
        # The text leads, as a pattern that starts with a lookbehind is tried at every position.
        return (
            re.search(rf"{re.escape(text)}(?<![a-z\d.]{re.escape(text)}){plural}(?![a-z\d]|\.\d)", self.text)
            is not None
        )

    def _follows(self, number: float) -> bool:
        """By one step of arithmetic, as a balance or a share does."""
        recent = [float(seen) for seen in list(self.numbers)[-_MOST_COMBINED:]]
        return any(
            abs(result - number) <= _HALF_A_CENT
            for a, b in combinations_with_replacement(recent, 2)
            for result in (a + b, abs(a - b), a * b, a * b / 100, a * (100 - b) / 100, b * (100 - a) / 100)
        )

    def _has_date(self, value: str) -> bool:
        try:
            day = date.fromisoformat(found[1] if (found := _DATE.fullmatch(value)) else "")
            return any(self._has_day(day - timedelta(days)) for days in self._spans_to(day))
        except (ValueError, OverflowError):
            return False

    def _spans_to(self, day: date) -> set[int]:
        """The days that may lie between a date that was shown and this one, as in "tomorrow" or "within 14 days"."""
        spans = {0, *(days for words, days in _NEAR_DAYS.items() if words in self.text)}
        for count, unit in _SPAN.findall(self.text):
            number = int(count) if count.isdigit() else 1 if count == "a" else _NUMBER_WORDS.index(count)
            spans |= {sign * number * (7 if unit == "week" else 1) for sign in (1, -1)}
        return spans | set(range(-7, 15) if _WEEKDAYS[day.weekday()] in self.text else ())

    def _has_time(self, value: str) -> bool:
        if not (found := TIME_OF_DAY.fullmatch(value)):
            return False
        hour, minutes = int(found[1]), f"[:.]{found[2]}" if found[2] != "00" else "([:.]00)?"
        spoken = rf"(?<![\d:.])0?{hour % 12 or 12}{minutes} ?({'p' if hour >= 12 else 'a'}\.?m\b|o'clock)"
        return re.search(rf"{spoken}|(?<![\d:.])0?{hour}[:.]{found[2]}(?!\d)", self.text) is not None

    def _has_day(self, when: date) -> bool:
        if when.isoformat() in self.text:
            return True
        month, day = when.month, when.day
        name = calendar.month_name[month].lower()[:3]
        in_words = rf"{name}\w*\.? 0?{day}(?!\d)|(?<!\d)0?{day}\w*\.? (of )?{name}"
        spellings = rf"{in_words}|(?<!\d)(0?{month}[-/.月]0?{day}|0?{day}[/.]0?{month})(?!\d)"
        return re.search(spellings, self.text) is not None


def check_values_are_knowable(bench: Bench, reference: Trial, rows: RowFinder) -> None:
    seen = _Seen()
    for tool in bench.tools.values():
        seen.text += f"\n{tool.description} {dump_json(tool.offered_schema)}".casefold()
        seen.numbers |= dict.fromkeys(stated_numbers(tool.description))
    user = bench.case.user
    for text in (bench.stage.manifest.policy, bench.case.task, user.persona if user else None):
        seen.add(text or "")
    calls = dict(reference.calls)
    for position, step in enumerate(reference.script):
        if (call := calls.get(position)) is None:
            seen.add(step.user or "")
            continue
        leaves = leaves_of(call.sent, bench.tools[call.tool].args) if call.outcome != "invalid" else ()
        unseen = [
            leaf
            for leaf in leaves
            if _is_unseen(leaf, call, seen, rows)
            and (not _is_free_text(leaf, call, rows) or needs_exact_words(bench, reference, position, call, leaf))
        ]
        if unseen:
            worded = any(_is_free_text(leaf, call, rows) for leaf in unseen)
            loosen = "Have the goal leave that text out, or `ignore` it, or put it in the task."
            reveal = "Put it in the task, or have the reference look it up first."
            values = listing([f"{leaf.path} {show(leaf.value, leaf.field)}" for leaf in unseen])
            bench.report(
                "value_never_shown",
                f"the reference's call {call.n} {call.tool} uses {values}, in no task, policy or earlier result",
                f"{loosen if worded else reveal} As it is, an agent must guess.",
                reference.script[: position + 1],
                severity="warning",
            )
            seen.add([leaf.value for leaf in unseen])
        seen.add(call.shown or call.error or call.result)


def _is_unseen(leaf: Leaf, call: CallRecord, seen: _Seen, rows: RowFinder) -> bool:
    value, field = leaf.value, leaf.field
    if isinstance(value, bool) or field.enum or same_value(value, field.default):
        return False
    return not seen.has(value, worked_out=rows.named_by(leaf, call) is None)


def _is_free_text(leaf: Leaf, call: CallRecord, rows: RowFinder) -> bool:
    return isinstance(leaf.value, str) and not IDENTIFIER.fullmatch(leaf.value) and not rows.named_by(leaf, call)
