"""Where an entity's rows come from."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from evalenv_common.fields import Entity
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import SpecError
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.nodes import Site
from mcp_evalenv.spec.rows.decoding import SAVE_AGAIN, refusal, text_file
from mcp_evalenv.spec.rows.delimited import delimited_grid
from mcp_evalenv.spec.rows.documents import Documents, yaml_rows
from mcp_evalenv.spec.rows.headings import Headings
from mcp_evalenv.spec.rows.json_rows import json_lines_rows, json_rows
from mcp_evalenv.spec.rows.options import RowFile
from mcp_evalenv.spec.rows.table import Table
from mcp_evalenv.spec.validation import describe, validated

RowSource = Callable[[Entity], Iterator[Site]]
"""Reads the rows anew each time. A site's value is the row by field name, its values not yet checked."""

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


def row_source(site: Site, folder: Folder) -> RowSource | None:
    """None once the problem is reported."""
    if site.value is None and site.place.empty:
        site.warn("this is left empty, so there are no rows", "Fill it in, or remove the key.")
    if site.value is None or isinstance(site.value, list):
        return lambda entity: (site / index for index in range(len(site.value or ())))
    if not isinstance(site.value, dict) or "file" not in site.value:
        mend = f"Write {{file: {site.value}}}." if isinstance(site.value, str) else "Start each row with `- `."
        site.error(f"expected a list of rows or {{file: PATH}}, found {describe(site.value)}", mend)
    elif (options := validated(RowFile, site)) and (path := folder.file(options.file, site / "file")):
        return partial(_file_rows, path, options, site) if _suits(path, options, site) else None
    return None


def _suits(path: Path, options: RowFile, site: Site) -> bool:
    suffix, formats = path.suffix.lower(), [*_DELIMITED, *_WORKBOOKS, *_DOCUMENTS]
    if suffix == ".xls":
        (site / "file").error(f"cannot read rows from {path.name}: it is an old .xls workbook", SAVE_AGAIN)
    elif suffix not in formats:
        mend = f"Save the rows as one of {listing(formats, most=len(formats))}, or write them in place."
        (site / "file").error(f"cannot read rows from {path.name}: its format is not supported", mend)
    elif idle := [name for name, suffixes in _ONLY_FOR.items() if getattr(options, name) and suffix not in suffixes]:
        (site / idle[0]).error(f"{idle[0]} has no effect on a {suffix} file", "Remove it.")
    else:
        return True
    return False


def _file_rows(path: Path, options: RowFile, site: Site, entity: Entity) -> Iterator[Site]:
    for heading, name in options.columns.items():
        if name is not None and name not in entity.fields:
            mend = f"{suggestion(name, entity.fields, 'Fields')}. To skip the column, write null."
            raise SpecError([(site / "columns" / heading).problem(f"unknown field {show(name)}", mend)])
    suffix, headings = path.suffix.lower(), Headings(entity.fields, options.columns)
    try:
        if reader := _DOCUMENTS.get(suffix):
            read = partial(reader, text_file(path, options.encoding), site.problems)
            yield from Documents(read, entity, options, headings).rows(site.problems)
            return
        if suffix in _WORKBOOKS:
            # openpyxl is slow to import, and most specs have no workbook.
            from mcp_evalenv.spec.rows.workbook import workbook_grid

            grid = workbook_grid(path, options.sheet, headings)
        else:
            grid = delimited_grid(text_file(path, options.encoding), options.delimiter, headings)
        is_seed = not site.path.startswith("cases.")
        yield from Table(grid, entity, options, headings, whole_rows=is_seed).rows(site.problems)
    except OSError as error:
        raise refusal(path, 1, f"cannot read the file: {error.strerror}") from None
