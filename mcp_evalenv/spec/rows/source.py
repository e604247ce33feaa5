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


def row_source(site: Site, folder: Folder) -> RowSource:
    if isinstance(site.value, list):
        return lambda entity: (site / index for index in range(len(site.value)))
    if isinstance(site.value, dict):
        options = validated(RowFile, site)
        if options and (path := folder.file(options.file, site / "file")):
            if reader := _READERS.get(path.suffix.lower()):
                return partial(reader, path, site)
            (site / "file").error(f"cannot read rows from {path.name}", f"Row files: {listing(list(_READERS))}")
    elif site.value is not None:
        site.error(f"expected a list of rows or {{file: PATH}}, found {describe(site.value)}")
    return lambda entity: iter(())
