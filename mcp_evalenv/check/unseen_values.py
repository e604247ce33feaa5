"""Finds values that the reference uses though an agent could not know them."""

import calendar
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import combinations_with_replacement
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.reading.figures import stated_numbers
from evalenv_audit.reading.message import Reading
from evalenv_common.json import dump_json
from evalenv_common.text import listing, show
from evalenv_common.values import is_number, same_value, to_decimal
from mcp_evalenv.check.arguments import IDENTIFIER, TIME_OF_DAY, Leaf, RowFinder, leaves_of, mistyped, parts_of
from mcp_evalenv.check.harmless import needs_exact_words
from mcp_evalenv.check.mentions import BETWEEN_ITEMS, Mention, mentions
from mcp_evalenv.check.script_runner import ScriptRun, ScriptRunner
from mcp_evalenv.engine.sql_text import quote

_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d.*)?")
_NUMBER_WORDS = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
_SPAN = re.compile(rf"\b(\d{{1,3}}|a|{_NUMBER_WORDS})[ -](day|night|week)")
_NEAR_DAYS = {"tomorrow": 1, "yesterday": -1, "day after tomorrow": 2, "明天": 1, "昨天": -1, "后天": 2}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MOST_COMBINED = 80
_MOST_COMBINED_TWICE = 12
_HALF_A_CENT = 0.00501
_STEM = 4
_NUMERIC = ("integer", "number", "money")
_REVEAL = "Put it in the task, or have the reference look it up first."


@lru_cache(maxsize=4096)
def _numbers_in(text: str) -> list[Decimal]:
    """In digits or in words. Every solution of every case sees the same policy and tools."""
    return [figure.value for figure in Reading(text).figures]


def _results(a: float, b: float) -> tuple[float, ...]:
    return a + b, abs(a - b), a * b, a * b / 100, a * (100 - b) / 100, b * (100 - a) / 100


class _Seen:
    def __init__(self) -> None:
        self.text = ""
        self.numbers: dict[Decimal, None] = dict.fromkeys([Decimal(0), Decimal(1)])

    def add(self, data: Any) -> None:
        for leaf in leaves_of(data, {}):
            if is_number(leaf.value):
                self.numbers[to_decimal(leaf.value)] = None
            elif isinstance(leaf.value, str):
                self.numbers |= dict.fromkeys(_numbers_in(leaf.value))
        self.text += "\n" + (data if isinstance(data, str) else dump_json(data)).casefold()

    def has(self, value: Any, *, worked_out: bool) -> bool:
        if is_number(value):
            number = abs(to_decimal(value))
            is_shown = number in self.numbers or -number in self.numbers or self._has_text(str(value))
            return is_shown or (worked_out and self._follows(float(number)))
        return self._has_text(value) or self._has_date(value) or self._has_time(value)

    def has_figure(self, number: Decimal, is_stored: Callable[[], bool]) -> bool:
        """For a reply, which may take two steps of arithmetic. They give most small numbers by chance, so one that
        stands in a table must have been shown."""
        if self.has(float(number), worked_out=False):
            return True
        if is_stored():
            return False
        target, recent = abs(float(number)), [float(seen) for seen in list(self.numbers)[-_MOST_COMBINED_TWICE:]]
        first = {result for a, b in combinations_with_replacement(recent, 2) for result in _results(a, b)}
        twice = (result for a in first for b in recent for result in (*_results(a, b), a / (b or 1)))
        return self._follows(target) or any(abs(result - target) <= _HALF_A_CENT for result in twice)

    def has_words(self, text: str, *, only_names: bool) -> bool:
        """Whether an agent has met each word, in some form. With `only_names`, it may choose its own plain words."""

        def is_met(word: str) -> bool:
            if IDENTIFIER.fullmatch(word):
                return self.has(next(map(float, stated_numbers(word)), word), worked_out=True)
            is_free = len(word) < _STEM or not word.isascii() or (only_names and word.islower())
            return is_free or word.casefold()[: max(_STEM, len(word) - _STEM)] in self.text

        return all(map(is_met, re.findall(r"\w+(?:[-.,:@]\w+)*", text)))

    def _has_text(self, text: str) -> bool:
        text, plural = text.casefold(), "(e?s)?" if text.isalpha() else ""
        # The text leads, as a pattern that starts with a lookbehind is tried at every position.
        whole = rf"{re.escape(text)}(?<![a-z\d.]{re.escape(text)}){plural}(?![a-z\d]|\.\d)"
        return re.search(whole, self.text) is not None

    def _follows(self, number: float) -> bool:
        """By one step of arithmetic, as a balance or a share does."""
        recent = [float(seen) for seen in list(self.numbers)[-_MOST_COMBINED:]]
        return any(
            abs(result - number) <= _HALF_A_CENT
            for a, b in combinations_with_replacement(recent, 2)
            for result in _results(a, b)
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
            number = int(count) if count.isdigit() else 1 if count == "a" else _NUMBER_WORDS.split("|").index(count)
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


def check_values_are_knowable(runner: ScriptRunner, reference: ScriptRun, rows: RowFinder) -> None:
    seen = _Seen()
    for position, call, leaves in _guessed_arguments(runner, reference, rows, seen):
        unseen = [
            leaf
            for leaf in leaves
            if not _is_free_text(leaf, call, rows) or needs_exact_words(runner, reference, position, call, leaf)
        ]
        if unseen:
            worded = any(_is_free_text(leaf, call, rows) for leaf in unseen)
            loosen = "Have the goal leave that text out, or `ignore` it, or put it in the task."
            values = listing([f"{leaf.path} {show(leaf.value, leaf.field)}" for leaf in unseen])
            detail = f"the reference's call {call.n} {call.tool} uses {values}, in no task, policy or earlier result"
            mend = f"{loosen if worded else _REVEAL} As it is, an agent must guess."
            runner.warn("value_never_shown", detail, mend, reference.script[: position + 1])
            seen.add([leaf.value for leaf in unseen])
    for mention in _guessed_answers(runner, reference, seen):
        detail = f"the goal {mention.goal} needs a reply with {show(mention.text)}, in no task, policy or result"
        mend = f"{_REVEAL} If an agent can work it out, say `waive: [value_never_shown]`."
        runner.warn("value_never_shown", detail, mend, reference.script, about=mention.goal)


def unseen_values(runner: ScriptRunner, trial: ScriptRun, rows: RowFinder) -> set[Hashable]:
    """All that a solution's calls and replies use before anything has shown it."""
    seen = _Seen()
    arguments = {leaf.value for *_, leaves in _guessed_arguments(runner, trial, rows, seen) for leaf in leaves}
    return arguments | {mention.value for mention in _guessed_answers(runner, trial, seen)}


def _guessed_arguments(
    runner: ScriptRunner, trial: ScriptRun, rows: RowFinder, seen: _Seen
) -> Iterator[tuple[int, CallRecord, list[Leaf]]]:
    """Each call with its position. Meanwhile `seen` takes in what the agent is shown."""
    for tool in runner.tools.values():
        seen.text += f"\n{tool.description} {dump_json(tool.offered_schema)}".casefold()
        seen.numbers |= dict.fromkeys(_numbers_in(tool.description))
    user = runner.case.user
    for text in (runner.loaded_env.manifest.policy, runner.case.task, user.persona if user else None):
        seen.add(text or "")
    calls = dict(trial.calls)
    for position, step in enumerate(trial.script):
        if (call := calls.get(position)) is None:
            seen.add(step.user or "")
            continue
        leaves = leaves_of(call.sent, runner.tools[call.tool].args) if call.outcome != "invalid" else ()
        yield position, call, [leaf for leaf in leaves if _is_unseen(leaf, call, seen, rows)]
        seen.add(call.shown or call.error or call.result)


def _guessed_answers(runner: ScriptRunner, trial: ScriptRun, seen: _Seen) -> Iterator[Mention]:
    # What a case's files show cannot be read here.
    if runner.case.files:
        return
    totals = {total for _, call in trial.calls for total in _totals(call.result)}
    seen.add([call.sent for _, call in trial.calls])

    def is_hidden(text: str) -> bool:
        return not seen.has(text, worked_out=False) and _is_stored(runner, trial, text)

    for mention in mentions(runner, trial):
        value = mention.value
        if mention.regex:
            # It needs these very characters only if it finds nothing once one of them is wrong.
            slip = mistyped(mention.text) or f"{mention.text[:-1]}#"
            if re.search(mention.regex, slip) or "|" in mention.regex:
                continue
        if isinstance(value, str) and re.fullmatch(r"[$€£¥]?[\d.,]*\d", value):
            value = next(iter(stated_numbers(value)), value)
        if isinstance(value, Decimal):
            known = value in totals or seen.has_figure(value, is_stored=partial(_is_stored, runner, trial, value))
        else:
            is_wording = mention.operator in ("claims", "regex") or mention.has_alternatives
            known = (
                seen.has(value, worked_out=False)
                or message_matches({"contains": [value]}, seen.text, "mention")
                or (
                    seen.has_words(value, only_names=is_wording)
                    and not any(map(is_hidden, {value, *BETWEEN_ITEMS.split(value)}))
                )
            )
        if not known:
            yield mention


def _totals(result: Any) -> Iterator[Decimal]:
    """What counting and adding up a result's lists can give."""
    for items in (part.value for part in parts_of([result], {}) if isinstance(part.value, list)):
        yield from map(Decimal, range(len(items) + 1))
        columns: dict[str, Decimal] = defaultdict(Decimal)
        for leaf in leaves_of(items, {}):
            if is_number(leaf.value):
                columns[leaf.name] += to_decimal(leaf.value)
        yield from columns.values()


def _is_stored(runner: ScriptRunner, trial: ScriptRun, value: Decimal | str) -> bool:
    """Whether a row has it at the start. An enum's choices are ordinary words, and do not count."""
    types, bound = (("text",), value) if isinstance(value, str) else (_NUMERIC, float(value))
    for name, entity in runner.entities.items():
        columns = [quote(column) for column, field in entity.fields.items() if field.type in types and not field.enum]
        sql = f"select 1 from {quote(name)} where :value collate nocase in ({', '.join(columns)}) limit 1"
        if columns and trial.evidence.query(sql, {"value": bound}, 0):
            return True
    return False


def _is_unseen(leaf: Leaf, call: CallRecord, seen: _Seen, rows: RowFinder) -> bool:
    value, field = leaf.value, leaf.field
    if isinstance(value, bool) or field.enum or same_value(value, field.default):
        return False
    return not seen.has(value, worked_out=rows.named_by(leaf, call) is None)


def _is_free_text(leaf: Leaf, call: CallRecord, rows: RowFinder) -> bool:
    return isinstance(leaf.value, str) and not IDENTIFIER.fullmatch(leaf.value) and not rows.named_by(leaf, call)
