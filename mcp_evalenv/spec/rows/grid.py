"""What CSV files and sheets have in common: rows of cells, one of which is the header."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcp_evalenv.spec.rows.headings import Headings

PADDING = " \t\xa0\u3000\ufeff\u200b"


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
