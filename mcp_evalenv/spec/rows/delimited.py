"""The records of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import HEADER_SEARCH_ROWS, ROW_CHARACTERS
from mcp_evalenv.spec.rows.decoding import TextFile, refusal
from mcp_evalenv.spec.rows.grid import PADDING, Grid, Record, known_headings
from mcp_evalenv.spec.rows.headings import Headings
from mcp_evalenv.spec.rows.numbers import PaddedDash

_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n?', re.IGNORECASE)
_PADDED_DASH = re.compile("[ \xa0]*-[ \xa0]+").fullmatch


def delimited_grid(file: TextFile, stated: str | None, headings: Headings) -> Grid:
    """The delimiter is the one under which a row names the most fields."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    declared = _SEPARATOR_LINE.fullmatch(next(file.lines(), ""))
    skipped = 1 if declared else 0
    usual = "\t,;|" if file.path.suffix.lower() == ".tsv" else ",;\t|"
    candidates = stated or (declared[1] if declared else usual)
    delimiter = max(candidates, key=lambda mark: _fit(_records(file, mark, skipped, strict=False), headings))
    return Grid(file.path, partial(_records, file, delimiter, skipped), delimiter)


def _fit(records: Iterator[Record], headings: Headings) -> tuple[int, int]:
    best = (0, 0)
    try:
        for record in islice(records, HEADER_SEARCH_ROWS):
            if known := known_headings(record.cells, headings):
                best = max(best, (known, len(record.cells)))
    except SpecError:
        pass  # With the right delimiter it is reported when the rows are read.
    return best


def _records(file: TextFile, delimiter: str, skipped: int, *, strict: bool = True) -> Iterator[Record]:
    lines = islice(file.lines(), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)
    row, line = 1, 1 + skipped
    try:
        for cells in reader:
            if any(cells := [PaddedDash("-") if _PADDED_DASH(cell) else cell.strip(PADDING) for cell in cells]):
                yield Record(row, line, cells)
            row, line = row + 1, reader.line_num + 1 + skipped
    except csv.Error as error:
        cause = "text follows a closing quote" if "expected after" in str(error) else "a quote is never closed"
        mend = 'Put the whole cell in quotes, and write each quote inside it twice: "a ""b"" c".'
        raise refusal(file.path, line, cause, mend, f"row {row}") from None
