import io
import zipfile

import openpyxl
import pytest

from evalenv_common.fields import Entity
from mcp_evalenv import SpecError
from mcp_evalenv.compiler.template import take_rows
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.rows import row_source
from mcp_evalenv.spec.values import BadValue, read_fields


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """A file's rows as lists of typed values, without the cost of a whole compile."""
    folder = tmp_path_factory.mktemp("rows")

    def rows(content, fields, name="t.csv", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        entity, problems, found = Entity(fields=fields, key=next(iter(fields))), Problems(), []

        def take(node):
            try:
                found.append(list(read_fields(entity.fields, node.value, lenient=True).values()))
            except BadValue as error:
                (node / error.way[0] if error.way else node).error(error.cause, error.mend)

        node = SpecNode.root({"file": name, **options}, "env_spec.yaml", problems)
        take_rows(row_source(node, Folder(folder / "env_spec.yaml")), entity, take, problems)
        problems.raise_any()
        return found

    return rows


@pytest.fixture(scope="session")
def refused(read):
    """The message with which a file is refused."""

    def message(*args, **options):
        with pytest.raises(SpecError) as raised:
            read(*args, **options)
        return str(raised.value)

    return message


@pytest.fixture(scope="session")
def workbook():
    """The bytes of a workbook. A cell may be (value, format). `edit` replaces bytes in its XML."""

    def save(rows, prepare=None, edit=None):
        book = openpyxl.Workbook()
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                made = book.active.cell(row, column, cell[0] if isinstance(cell, tuple) else cell)
                if isinstance(cell, tuple):
                    made.number_format = cell[1]
        if prepare:
            prepare(book)
        book.save(saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(edited := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                data = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
                for before, after in (edit or {}).items():
                    data = data.replace(before, after)
                new.writestr(name, data)
        return edited.getvalue()

    return save
