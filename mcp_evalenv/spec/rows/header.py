"""Finds a grid's header below any title rows, and checks it against the entity."""

from collections import Counter
from itertools import islice
from typing import NamedTuple

from evalenv_common.fields import Entity
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import BAD_ROWS_SHOWN, HEADER_SEARCH_ROWS
from mcp_evalenv.spec.rows.decoding import refusal
from mcp_evalenv.spec.rows.grid import Grid, Record, known_headings
from mcp_evalenv.spec.rows.headings import Headings
from mcp_evalenv.spec.rows.notation import NUMERIC
from mcp_evalenv.spec.rows.numbers import read_amount


class Header(NamedTuple):
    record: Record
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
        raise refusal(grid.path, 1, "the file is empty", f"Start it with a header: {listing(list(entity.fields))}")
    record = max(top, key=lambda record: known_headings(record.cells, headings))
    if not known_headings(record.cells, headings):
        cause = f"no row at the top names a field. The first has {listing([show(str(c)) for c in top[0].cells])}"
        mend = f"Add a header, or map headings to fields with `columns`: {listing(list(entity.fields), most=30)}."
        mend += " If the cells are not split, give the `delimiter`." if grid.delimiter else ""
        raise refusal(grid.path, top[0].line, cause, mend, grid.where(top[0]))
    fields = _fields(grid, record, entity, headings)
    needed = [name for name, field in entity.fields.items() if field.required and name != entity.generated_key]
    needed = needed if whole_rows else []
    if missing := [name for name in needed if name not in fields.values()]:
        mend = "Add it, map another heading to it with `columns`, or make the field optional."
        raise refusal(grid.path, record.line, f"missing column {listing(missing)}", mend, grid.where(record))
    position = top.index(record)
    for above in top[:position]:
        if _is_data(above, fields, entity):
            cause = f"this looks like data, but stands above the header in row {record.row}"
            raise refusal(grid.path, above.line, cause, "Move it below the header, or remove it.", grid.where(above))
    width = len(record.cells) if headings.knows("") else _width(top[position:], grid.delimiter)
    return Header(record, fields, {name: show(str(record.cells[at])) for at, name in fields.items()}, width, needed)


def _fields(grid: Grid, record: Record, entity: Entity, headings: Headings) -> dict[int, str]:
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
        problems += refusal(grid.path, record.line, cause, mend, f"{grid.where(record)}, column {at + 1}").problems
    if problems:
        raise SpecError(problems[:BAD_ROWS_SHOWN])
    return fields


def _width(records: list[Record], delimiter: str) -> int:
    """Some programs end only the header, or all rows but the header, with one more delimiter."""
    header = records[0].cells
    named = max(at for at, cell in enumerate(header, 1) if cell)
    widths = [len(row.cells) for row in records if len(row.cells) >= named and not any(row.cells[named:])]
    if len(header) > named:
        widths = widths[1:] or widths
    usual = Counter(widths).most_common(1)[0][0]
    # One more comma in each row may as well be a decimal comma without quotes.
    return min(usual, len(header)) if delimiter == "," else usual


def _is_data(record: Record, fields: dict[int, str], entity: Entity) -> bool:
    """Sorting a sheet can take the header along. `Rows exported, 12` above two columns is only a title."""
    cells = {name: str(record.cells[at]) for at, name in fields.items() if at < len(record.cells) and record.cells[at]}
    numbers = [text for name, text in cells.items() if entity.fields[name].type in NUMERIC]
    complete = all(name in cells for name in fields.values() if entity.fields[name].required)
    return complete and len(cells) > 2 and bool(numbers) and all(map(read_amount, numbers))
