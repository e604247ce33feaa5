"""Finds the rows of a file that add up the rows above them, in any language."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evalenv_common.fields import Entity
from mcp_evalenv.spec.rows.spellings import read_amount
from mcp_evalenv.spec.values import NUMERIC, BadValue

TOTALS_MEND = "Add `totals: skip` beside `file` to leave it out, or `totals: keep` if it is data."
SUMS_ROWS = "this looks like a totals row, as it is the sum of rows above it"

_TOTAL = re.compile(
    r"((grand |sub[ -]?)?totals?( amount| général)?|sum|(gesamt|zwischen|end)?summe|(ins)?gesamt(ergebnis|betrag)?"
    r"|totaal|totale|[合总小共] ?计|[合總]計|总和|汇总)\b\s*([(（].*[)）])?\s*[:：]?",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"[0-9]+")
_PLAIN = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,2})?")

Amounts = dict[int, tuple[float, float]]
"""By column: a cell's value under a decimal point, and under a decimal comma."""


def is_labelled_total(cells: list[Any]) -> bool:
    """A word for a total, and beside it nothing but numbers, or formulas that failed to give one."""
    label = cells[0] or next(filter(None, cells))
    if not (isinstance(label, str) and _TOTAL.fullmatch(label)):
        return False
    others = [cell for cell in cells if cell and cell is not label and cell != "-"]
    return bool(others) and all(read_amount(str(c)) or isinstance(getattr(c, "value", c), BadValue) for c in others)


@dataclass(slots=True)
class _Sums:
    """Running sums of some rows. Each column has one for each decimal mark."""

    rows: int = 0
    columns: dict[int, list[float]] = field(default_factory=dict)

    def add(self, amounts: Amounts) -> None:
        self.rows += 1
        for at, (point, comma) in amounts.items():
            sums = self.columns.setdefault(at, [0, 0])
            sums[0] += point
            sums[1] += comma

    def given_in(self, amounts: Amounts, divisor: int = 1) -> dict[int, float]:
        """The cells that hold their column's sum, divided by `divisor`."""
        found = {}
        for at, values in amounts.items():
            for value, total in zip(values, self.columns.get(at, ()), strict=False):
                # Each term may have been rounded for show.
                off = abs(value - total / divisor)
                if off < 0.051 and value and off <= min(0.005 * self.rows, abs(value) / 1000):
                    found[at] = value
        return found


@dataclass(slots=True)
class _Reading:
    """One view of which rows are totals, with the sums of the others."""

    keeps_all: bool
    totals: list[Any] = field(default_factory=list)
    group: _Sums = field(default_factory=_Sums)
    """Since the last total."""
    whole: _Sums = field(default_factory=_Sums)

    def match(self, amounts: Amounts) -> tuple[_Sums, dict[int, float]] | None:
        for sums in (self.whole, self.group) if self.totals else (self.whole,):
            if summed := sums.given_in(amounts):
                return sums, summed
        return None

    def take(self, place: Any, amounts: Amounts, *, is_total: bool) -> None:
        if is_total:
            if self.keeps_all or not self.totals:
                self.totals.append(place)
            self.group = _Sums()
            return
        self.whole.add(amounts)
        if self.totals:
            self.group.add(amounts)


class TotalsFinder:
    """Finds the rows of a file that are totals of other rows.

    Takes a file's rows in order, and keeps only their sums.

    10, 20, 30 may as well be data. So a row in the middle needs a second sign: a word for a total, an empty cell where
    all others have a value, or a last row that adds up only with it as a subtotal. The last row needs none, unless it
    has an id like the row before it.
    """

    def __init__(self, entity: Entity, fields: dict[int, str], width: int, *, finds_all: bool) -> None:
        """`fields` is by column. Without `finds_all` it keeps only the first totals, so that memory does not grow."""
        kinds = {at: entity.fields[name] for at, name in fields.items()}
        ids = {at for at, kind in kinds.items() if kind.references or kind.type == "id"}
        ids |= {at for at, name in fields.items() if [name] == list(entity.key)}
        self._numeric = {at for at, kind in kinds.items() if kind.type in NUMERIC} - ids
        self._ids = ids | ({0} - self._numeric)
        self._summable = set(range(width)) - ids
        self._always_filled = set(range(width))
        self._sure, self._eager = _Reading(finds_all), _Reading(finds_all)
        self._before: Sequence[Any] = ()
        self._if_last: list[Any] = []

    def add(self, place: Any, cells: Sequence[Any]) -> None:
        """An empty cell is empty text."""
        if not (amounts := self._amounts(cells)):
            return
        gaps = {at for at in self._always_filled if at >= len(cells) or cells[at] == ""}
        sure, eager = self._sure.match(amounts), self._eager.match(amounts)
        is_total, self._if_last = False, []
        if sure:
            is_total, if_last = self._judge(cells, amounts, *sure, has_gap=bool(gaps))
            self._if_last = [place] * if_last
        if eager and self._eager.totals and self._judge(cells, amounts, *eager, has_gap=bool(gaps))[1]:
            self._if_last = self._eager.totals
        self._sure.take(place, amounts, is_total=is_total)
        adds_up = self._if_last is self._eager.totals or bool(eager and not self._has_id(cells))
        self._eager.take(place, amounts, is_total=is_total or adds_up)
        if not is_total:
            self._always_filled -= gaps
            self._before = cells

    def found(self) -> list[Any]:
        """The places of the totals, once every row is added."""
        return [*self._if_last, *self._sure.totals]

    def _judge(
        self, cells: Sequence[Any], amounts: Amounts, sums: _Sums, summed: dict[int, float], *, has_gap: bool
    ) -> tuple[bool, bool]:
        """Whether the row is a total wherever it stands, and whether it is one if it is the last."""
        if any(isinstance(cell, str) and _TOTAL.match(cell) for cell in cells) and not self._has_id(cells):
            return True, True
        if sums.rows < 2:
            return False, False
        others = (self._numeric & amounts.keys()) - summed.keys() - sums.given_in(amounts, sums.rows).keys()
        no_chance = sums.rows > 2 and any(len(f"{abs(v):.2f}".replace(".", "").strip("0")) > 2 for v in summed.values())
        if self._has_id(cells):
            return False, has_gap or no_chance
        is_small = all(abs(value) < 10 and value == int(value) for value in summed.values())
        return has_gap and not others, has_gap or no_chance or not (others and is_small)

    def _has_id(self, cells: Sequence[Any]) -> bool:
        """Such as A-17 below A-16."""
        pairs = ((str(cells[at]), str(self._before[at])) for at in self._ids if at < min(len(cells), len(self._before)))
        return any(_DIGITS.search(this) and _DIGITS.sub("0", this) == _DIGITS.sub("0", that) for this, that in pairs)

    def _amounts(self, cells: Sequence[Any]) -> Amounts:
        amounts = {}
        for at in [at for at in self._summable if at < len(cells) and cells[at] != ""]:
            if values := _values(cells[at]):
                amounts[at] = values
            elif at not in self._numeric:
                self._summable.remove(at)
        return amounts


def totals_among(rows: Iterable[tuple[int, Sequence[Any]]], finder: TotalsFinder) -> set[int]:
    for place, cells in rows:
        finder.add(place, cells)
    return set(finder.found())


def _values(cell: Any) -> tuple[float, float] | None:
    value = getattr(cell, "value", cell)
    if not isinstance(value, str) or _PLAIN.fullmatch(value):
        with suppress(TypeError, OverflowError):
            return None if isinstance(value, bool) else (float(value), float(value))
    elif amount := read_amount(value):
        either = next(iter(amount.readings.values()))
        return float(amount.readings.get(".", either)), float(amount.readings.get(",", either))
    return None
