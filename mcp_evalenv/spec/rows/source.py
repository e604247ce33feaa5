"""Picks the reader of an entity's rows, and reads delimited text."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from evalenv_common.fields import Entity
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import HEADER_SEARCH_ROWS, ROW_CHARACTERS
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.nodes import SpecNode, error_at
from mcp_evalenv.spec.rows.documents import Documents, json_lines_rows, json_rows, yaml_rows
from mcp_evalenv.spec.rows.row_file import SAVE_AGAIN, Headings, RowFile, TextFile, text_file
from mcp_evalenv.spec.rows.spellings import PaddedDash
from mcp_evalenv.spec.rows.table import PADDING, Grid, GridRow, GridRows, known_headings
from mcp_evalenv.spec.validation import describe, validated

_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n?', re.IGNORECASE)
_PADDED_DASH = re.compile("[ \xa0]*-[ \xa0]+").fullmatch

RowSource = Callable[[Entity], Iterator[SpecNode]]
"""Reads the rows anew each time. A node's value is the row by field name, its values not yet checked."""

_DELIMITED = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm")
_DOCUMENTS = {
    ".json": json_rows,
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
    ".yaml": yaml_rows,
    ".yml": yaml_rows,
}
_ONLY_FOR = {
    "encoding": (*_DELIMITED, *_DOCUMENTS),
    "delimiter": _DELIMITED,
    "sheet": _WORKBOOKS,
}


def delimited_grid(file: TextFile, stated: str | None, headings: Headings) -> Grid:
    """The delimiter is the one under which a row names the most fields."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    declared = _SEPARATOR_LINE.fullmatch(next(file.lines(), ""))
    skipped = 1 if declared else 0
    usual = "\t,;|" if file.path.suffix.lower() == ".tsv" else ",;\t|"
    candidates = stated or (declared[1] if declared else usual)
    delimiter = max(candidates, key=lambda mark: _fit(_records(file, mark, skipped, strict=False), headings))
    return Grid(file.path, partial(_records, file, delimiter, skipped), delimiter)


def _fit(records: Iterator[GridRow], headings: Headings) -> tuple[int, int]:
    best = (0, 0)
    try:
        for record in islice(records, HEADER_SEARCH_ROWS):
            if known := known_headings(record.cells, headings):
                best = max(best, (known, len(record.cells)))
    except SpecError:
        pass  # With the right delimiter it is reported when the rows are read.
    return best


def _records(file: TextFile, delimiter: str, skipped: int, *, strict: bool = True) -> Iterator[GridRow]:
    lines = islice(file.lines(), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)
    row, line = 1, 1 + skipped
    try:
        for cells in reader:
            if any(cells := [PaddedDash("-") if _PADDED_DASH(cell) else cell.strip(PADDING) for cell in cells]):
                yield GridRow(row, line, cells)
            row, line = row + 1, reader.line_num + 1 + skipped
    except csv.Error as error:
        cause = "text follows a closing quote" if "expected after" in str(error) else "a quote is never closed"
        mend = 'Put the whole cell in quotes, and write each quote inside it twice: "a ""b"" c".'
        raise error_at(file.path, line, cause, mend, f"row {row}") from None


def row_source(node: SpecNode, folder: Folder) -> RowSource | None:
    """None once the problem is reported."""
    if node.value is None and node.place.empty:
        node.warn("this is left empty, so there are no rows", "Fill it in, or remove the key.")
    if node.value is None or isinstance(node.value, list):
        return lambda entity: node.children()
    if not isinstance(node.value, dict) or "file" not in node.value:
        mend = f"Write {{file: {node.value}}}." if isinstance(node.value, str) else "Start each row with `- `."
        node.error(f"expected a list of rows or {{file: PATH}}, found {describe(node.value)}", mend)
    elif (options := validated(RowFile, node)) and (path := folder.file(options.file, node / "file")):
        return partial(_file_rows, path, options, node) if _suits(path, options, node) else None
    return None


def _suits(path: Path, options: RowFile, node: SpecNode) -> bool:
    suffix, formats = path.suffix.lower(), [*_DELIMITED, *_WORKBOOKS, *_DOCUMENTS]
    if suffix == ".xls":
        (node / "file").error(f"cannot read rows from {path.name}: it is an old .xls workbook", SAVE_AGAIN)
    elif suffix not in formats:
        mend = f"Save the rows as one of {listing(formats, most=len(formats))}, or write them in place."
        (node / "file").error(f"cannot read rows from {path.name}: its format is not supported", mend)
    elif idle := [name for name, suffixes in _ONLY_FOR.items() if getattr(options, name) and suffix not in suffixes]:
        (node / idle[0]).error(f"{idle[0]} has no effect on a {suffix} file", "Remove it.")
    else:
        return True
    return False


def _file_rows(path: Path, options: RowFile, node: SpecNode, entity: Entity) -> Iterator[SpecNode]:
    for heading, name in options.columns.items():
        if name is not None and name not in entity.fields:
            mend = f"{suggestion(name, entity.fields, 'Fields')}. To skip the column, write null."
            raise SpecError([(node / "columns" / heading).problem(f"unknown field {show(name)}", mend)])
    suffix, headings = path.suffix.lower(), Headings(entity.fields, options.columns)
    try:
        if reader := _DOCUMENTS.get(suffix):
            read = partial(reader, text_file(path, options.encoding), node.problems)
            yield from Documents(read, entity, options, headings).rows(node.problems)
            return
        if suffix in _WORKBOOKS:
            # openpyxl is slow to import, and most specs have no workbook.
            from mcp_evalenv.spec.rows.workbook import workbook_grid

            grid = workbook_grid(path, options.sheet, headings)
        else:
            grid = delimited_grid(text_file(path, options.encoding), options.delimiter, headings)
        is_seed = not node.path.startswith("cases.")
        yield from GridRows(grid, entity, options, headings, whole_rows=is_seed).rows(node.problems)
    except OSError as error:
        raise error_at(path, 1, f"cannot read the file: {error.strerror}") from None
