"""Where an entity's rows come from."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from evalenv_audit.model import Model, Text
from evalenv_audit.schema import Entity
from evalenv_audit.wording import listing
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.rows.json_rows import json_rows
from mcp_evalenv.spec.sites import Site
from mcp_evalenv.spec.validation import describe, validated

RowSource = Callable[[Entity], Iterator[Site]]
"""Reads the rows anew each time. A site's value is the row by field name, its values not yet checked."""

_READERS: dict[str, Callable[[Path, Site, Entity], Iterator[Site]]] = {".json": json_rows}


class RowFile(Model):
    file: Text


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
        if reader := _READERS.get(path.suffix.lower()):
            return partial(reader, path, site)
        mend = f"Save the rows as {listing(list(_READERS))}, or write them in place."
        (site / "file").error(f"cannot read rows from {path.name}: its format is not supported yet", mend)
    return None
