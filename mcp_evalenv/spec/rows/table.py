"""Rows from a CSV file or a sheet: finds the header, and reads the rows under it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evalenv_common.fields import Entity, Row
from evalenv_common.text import listing, plural, printable, show, suggestion
from evalenv_common.values import JSON_TYPES
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import BAD_ROWS_SHOWN, HEADER_SEARCH_ROWS
from mcp_evalenv.spec.nodes import Place, Problems, SpecNode, error_at
from mcp_evalenv.spec.rows.documents import json_cell
from mcp_evalenv.spec.rows.notation import DIGITS_LOST, Notation, Unsettled
from mcp_evalenv.spec.rows.row_file import Headings, RowFile
from mcp_evalenv.spec.rows.spellings import read_amount
from mcp_evalenv.spec.rows.totals import SUMS_ROWS, TOTALS_MEND, TotalsFinder, is_labelled_total, totals_among
from mcp_evalenv.spec.values import NUMERIC, BadValue

PADDING = " \t\xa0\u3000\ufeff\u200b"

_SHORTENED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2,3}")
_NULLS = frozenset(("NULL", "null", "\\N"))


class GridRow(NamedTuple):
    """One row of cells, with its place in the file."""

    row: int
    """As a spreadsheet numbers it. A quoted newline puts the line ahead of it."""
    line: int
    cells: list[Any]
    """Text without its padding, or a `SheetValue`."""


class Grid(NamedTuple):
    """The rows of cells of one CSV file or sheet."""

    path: Path
    records: Callable[[], Iterator[GridRow]]
    """Reads the rows that are not blank, anew each time."""
    delimiter: str = ""
    sheet: str = ""

    def where(self, record: GridRow) -> str:
        return f"sheet {self.sheet}, row {record.row}" if self.sheet else f"row {record.row}"


def known_headings(cells: Sequence[Any], headings: Headings) -> int:
    return len({text for cell in cells if (text := str(cell)) and len(text) < 1000 and headings.knows(text)})


class Header(NamedTuple):
    """A grid's header row, and the field of each column."""

    record: GridRow
    fields: dict[int, str]
    """By the column's position."""
    headings: dict[str, str]
    """By field, as the file spells them."""
    width: int
    """The number of cells in each row of a CSV file."""
    needed: list[str]
    """The fields that each row must fill."""


def find_header(grid: Grid, entity: Entity, headings: Headings, *, whole_rows: bool) -> Header:
    """Without `whole_rows`, as in a case, any column may be left out."""
    top = list(islice(grid.records(), HEADER_SEARCH_ROWS))
    if not top:
        raise error_at(grid.path, 1, "the file is empty", f"Start it with a header: {listing(list(entity.fields))}")
    record = max(top, key=lambda record: known_headings(record.cells, headings))
    if not known_headings(record.cells, headings):
        cause = f"no row at the top names a field. The first has {listing([show(str(c)) for c in top[0].cells])}"
        mend = f"Add a header, or map headings to fields with `columns`: {listing(list(entity.fields), most=30)}."
        mend += " If the cells are not split, give the `delimiter`." if grid.delimiter else ""
        raise error_at(grid.path, top[0].line, cause, mend, grid.where(top[0]))
    fields = _fields(grid, record, entity, headings)
    needed = [name for name, field in entity.fields.items() if field.required and name != entity.generated_key]
    needed = needed if whole_rows else []
    if missing := [name for name in needed if name not in fields.values()]:
        mend = "Add it, map another heading to it with `columns`, or make the field optional."
        raise error_at(grid.path, record.line, f"missing column {listing(missing)}", mend, grid.where(record))
    position = top.index(record)
    for above in top[:position]:
        if _is_data(above, fields, entity):
            cause = f"this looks like data, but stands above the header in row {record.row}"
            raise error_at(grid.path, above.line, cause, "Move it below the header, or remove it.", grid.where(above))
    width = len(record.cells) if headings.knows("") else _width(top[position:], grid.delimiter)
    return Header(record, fields, {name: show(str(record.cells[at])) for at, name in fields.items()}, width, needed)


def _fields(grid: Grid, record: GridRow, entity: Entity, headings: Headings) -> dict[int, str]:
    fields: dict[int, str] = {}
    problems = []
    for at, heading in enumerate(map(str, record.cells)):
        name, shown = headings.field(heading), show(heading)
        if not name:
            continue
        if name not in entity.fields:
            cause = f"unknown column {shown}"
            mend = f"Map it with `columns: {{{shown}: FIELD}}`, or skip it with `columns: {{{shown}: null}}`. "
            mend += suggestion(heading, entity.fields, "Fields")
        elif name in fields.values():
            cause = f"duplicate column {shown}: an earlier one also fills {name}"
            mend = "Remove one, or give it another heading and skip that with `columns`."
        else:
            fields[at] = name
            continue
        problems += error_at(grid.path, record.line, cause, mend, f"{grid.where(record)}, column {at + 1}").problems
    if problems:
        raise SpecError(problems[:BAD_ROWS_SHOWN])
    return fields


def _width(records: list[GridRow], delimiter: str) -> int:
    """Some programs end only the header, or all rows but the header, with one more delimiter."""
    header = records[0].cells
    named = max(at for at, cell in enumerate(header, 1) if cell)
    widths = [len(row.cells) for row in records if len(row.cells) >= named and not any(row.cells[named:])]
    if len(header) > named:
        widths = widths[1:] or widths
    usual = Counter(widths).most_common(1)[0][0]
    # One more comma in each row may as well be a decimal comma without quotes.
    return min(usual, len(header)) if delimiter == "," else usual


def _is_data(record: GridRow, fields: dict[int, str], entity: Entity) -> bool:
    """Sorting a sheet can take the header along. `Rows exported, 12` above two columns is only a title."""
    cells = {name: str(record.cells[at]) for at, name in fields.items() if at < len(record.cells) and record.cells[at]}
    numbers = [text for name, text in cells.items() if entity.fields[name].type in NUMERIC]
    complete = all(name in cells for name in fields.values() if entity.fields[name].required)
    return complete and len(cells) > 2 and bool(numbers) and all(map(read_amount, numbers))


class _RowNode(SpecNode):
    headings: dict[str, str]

    def __truediv__(self, part: str | int) -> SpecNode:
        column = self.headings.get(str(part), printable(str(part)))
        return SpecNode(self.value.get(part), self.place, f"{self.path}, column {column}", self.problems)


class GridRows:
    """Reads an entity's rows from a grid."""

    def __init__(self, grid: Grid, entity: Entity, options: RowFile, headings: Headings, *, whole_rows: bool) -> None:
        self._grid, self._entity, self._options = grid, entity, options
        self._header = header = find_header(grid, entity, headings, whole_rows=whole_rows)
        self._notation = Notation(entity.fields, options, grid.delimiter, self._texts)
        readers: dict[str, Callable[[str, str], Any]] = dict(self._notation.readers())
        for name, field in entity.fields.items():
            readers.setdefault(name, _json if field.type in JSON_TYPES else _text)
        self._columns = [(at, name, readers[name], entity.fields[name].type) for at, name in header.fields.items()]
        self._unnamed_skipped = headings.knows("")
        self._unnamed = [at for at, cell in enumerate(header.record.cells) if not cell]

    def rows(self, problems: Problems) -> Iterator[SpecNode]:
        """An empty cell is left out of its row. A row with a problem is reported here, and not handed on."""
        file, new_errors = str(self._grid.path), problems.watch()
        finder = None if self._options.totals else self._finder()
        for record in self._data():
            node = _RowNode({}, Place(file, record.line), self._grid.where(record), problems)
            node.headings = self._header.headings
            try:
                if finder:
                    if is_labelled_total(record.cells):
                        raise Unsettled("this looks like a totals row", TOTALS_MEND)
                    finder.add(node, record.cells)
                self._check_shape(record.cells)
                self._fill(node.value, record.cells)
            except BadValue as error:
                (node / error.way[0] if error.way else node).error(error.cause, error.mend)
                if isinstance(error, Unsettled) or new_errors() >= BAD_ROWS_SHOWN:
                    return
            else:
                yield node
        for total in finder.found()[:1] if finder else ():
            total.error(SUMS_ROWS, TOTALS_MEND)

    def _finder(self) -> TotalsFinder:
        width = len(self._header.record.cells)
        return TotalsFinder(self._entity, self._header.fields, width, finds_all=self._options.totals == "skip")

    def _data(self) -> Iterator[GridRow]:
        below = (record for record in self._grid.records() if record.row > self._header.record.row)
        if self._options.totals != "skip":
            return below
        return (record for record in below if record.row not in self._totals and not is_labelled_total(record.cells))

    @cached_property
    def _totals(self) -> set[int]:
        below = ((row, cells) for row, _, cells in self._grid.records() if row > self._header.record.row)
        return totals_among(below, self._finder())

    def _texts(self) -> Iterator[Row]:
        for _, _, cells in self._data():
            yield {name: cells[at] for at, name in self._header.fields.items() if at < len(cells)}

    def _check_shape(self, cells: list[Any]) -> None:
        header = self._header.record.cells
        if cells == header:
            raise BadValue("the header is repeated here", "Remove this row.")
        if self._grid.delimiter and len(cells) != self._header.width:
            cause = f"the row has {plural(len(cells), 'cell')}, and should have {self._header.width}"
            if len(cells) > self._header.width:
                raise BadValue(cause, f"Put quotes round a cell with {show(self._grid.delimiter)}, the `delimiter`.")
            short = BadValue(cause, "Give each column a cell, even an empty one. Remove a row that is only a note.")
            raise short.within(name) if (name := self._header.fields.get(len(cells))) else short
        if (self._unnamed or len(cells) > len(header)) and not self._unnamed_skipped:
            for at in (*self._unnamed, *range(len(header), len(cells))):
                if at < len(cells) and cells[at]:
                    mend = 'Give the column a heading, or skip all that have none with `columns: {"": null}`.'
                    raise Unsettled(f"{show(str(cells[at]))} stands under no heading", mend).within(at + 1)

    def _fill(self, row: Row, cells: list[Any]) -> None:
        count = len(cells)
        for at, name, read, kind in self._columns:
            if at >= count or not (cell := cells[at]):
                continue
            try:
                if not isinstance(cell, str):
                    row[name] = cell.read(self._entity.fields[name])
                    if kind in NUMERIC:
                        self._notation.note_currency(name, cell.currency_signs)
                elif kind == "text" or cell not in _NULLS:
                    row[name] = read(name, cell)
            except BadValue as error:
                raise error.within(name) from None
        for name in self._header.needed:
            if name not in row:
                mend = "Fill it in, or make the field optional or give it a default."
                raise BadValue("the cell is empty, and the field is required", mend).within(name)


def _text(name: str, text: str) -> str:
    text = str(text)
    if text[0] == "=" and (kept := re.fullmatch(r'="([^"]*)"', text)):
        return kept[1]
    if "E+" in text and _SHORTENED.fullmatch(text):
        mend = f'{DIGITS_LOST} If it is meant, write ="{text}".'
        raise BadValue(f"{show(text)} has lost digits, as a spreadsheet shortens long numbers", mend)
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _json(name: str, text: str) -> Any:
    return json_cell(text)
