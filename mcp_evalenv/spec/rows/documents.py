"""Rows from JSON, JSON Lines and YAML, where each row names its own fields."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from evalenv_common.fields import Entity, Row
from evalenv_common.model import as_written
from evalenv_common.text import show
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import BAD_ROWS_SHOWN, MEGABYTE, SPEC_FILE_BYTES
from mcp_evalenv.spec.nodes import Problems, SpecNode, error_at
from mcp_evalenv.spec.rows.decoding import TextFile
from mcp_evalenv.spec.rows.headings import Headings
from mcp_evalenv.spec.rows.json_rows import SHAPE, KeyedRows
from mcp_evalenv.spec.rows.notation import Notation, Unsettled
from mcp_evalenv.spec.rows.options import RowFile
from mcp_evalenv.spec.rows.totals import SUMS_ROWS, TOTALS_MEND, TotalsFinder, totals_among
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue
from mcp_evalenv.spec.yaml_reader import read_yaml


def yaml_rows(file: TextFile, problems: Problems) -> KeyedRows:
    if file.path.stat().st_size > SPEC_FILE_BYTES:
        cause = f"larger than the limit of {SPEC_FILE_BYTES // MEGABYTE} MB for YAML"
        raise error_at(file.path, 1, cause, "Save the rows as JSON Lines or CSV.")
    with file.open() as stream:
        root = SpecNode.root(read_yaml(stream.read(), str(file.path)), file.path, problems)
    if isinstance(root.value, list):
        return ((None, row) for row in root.children())
    if isinstance(root.value, dict):
        return ((key, root / key) for key in root.value)
    raise error_at(file.path, 1, f"expected rows, found {describe(root.value)}", "Start each row with `- `.")


class _RenamedNode(SpecNode):
    """A row by field name, whose parts are found under the file's own keys."""

    original: SpecNode
    keys: dict[str, str]

    def __truediv__(self, part: str | int) -> SpecNode:
        return self.original / self.keys.get(str(part), part)


class Documents:
    """Reads rows from a JSON, JSON Lines or YAML file."""

    def __init__(self, read: Callable[[], KeyedRows], entity: Entity, options: RowFile, headings: Headings) -> None:
        self._read, self._entity, self._renames = read, entity, bool(options.columns)
        self._totals = options.totals
        self._field = lru_cache(maxsize=1024)(headings.field)
        self._readers = Notation(entity.fields, options, ",", self._texts).readers()

    def rows(self, problems: Problems) -> Iterator[SpecNode]:
        new_errors = problems.watch()
        finder = None if self._totals else self._finder()
        cells = enumerate(map(self._cells, self._texts()))
        skipped = totals_among(cells, self._finder()) if self._totals == "skip" else ()
        for index, (key, node) in enumerate(self._read()):
            if index in skipped:
                continue
            if key is not None and not isinstance(node.value, dict):
                raise SpecError([node.problem("expected a row under each key of the outermost object", SHAPE)])
            try:
                if isinstance(node.value, dict):
                    node = self._by_field(node)
                    self._take_key(node.value, key)
                    if finder:
                        finder.add(node, self._cells(node.value))
                    self._respell(node.value)
            except BadValue as error:
                (node / error.way[0]).error(error.cause, error.mend)
                if isinstance(error, Unsettled) or new_errors() >= BAD_ROWS_SHOWN:
                    return
            else:
                yield node
        for total in finder.found()[:1] if finder else ():
            total.error(SUMS_ROWS, TOTALS_MEND)

    def _finder(self) -> TotalsFinder:
        fields = dict(enumerate(self._entity.fields))
        return TotalsFinder(self._entity, fields, len(fields), finds_all=self._totals == "skip")

    def _cells(self, row: Row) -> list[Any]:
        return ["" if (value := row.get(name)) is None else value for name in self._entity.fields]

    def _texts(self) -> Iterator[Row]:
        for under, node in self._read():
            given = node.value if isinstance(node.value, dict) else {}
            row = {self._field(key) or "": value for key, value in given.items()}
            yield row if under is None else {self._entity.key[0]: under} | row

    def _by_field(self, node: SpecNode) -> SpecNode:
        """With a row of its own, since YAML's aliases share theirs."""
        if not self._renames and node.value.keys() <= self._entity.fields.keys() and type(node.value) is dict:
            return node
        keys: dict[str, str] = {}
        for key in node.value:
            if (name := self._field(key)) is not None and keys.setdefault(name, key) != key:
                cause = f"duplicate key {show(key)}: {show(keys[name])} also fills {name}"
                raise BadValue(cause, "Remove one, or skip it with `columns`.").within(key)
        renamed = _RenamedNode({name: node.value[key] for name, key in keys.items()}, *node[1:])
        renamed.original, renamed.keys = node, keys
        return renamed

    def _take_key(self, row: Row, key: str | None) -> None:
        name = self._entity.key[0]
        if key is not None and len(self._entity.key) == 1 and as_written(given := row.setdefault(name, key)) != key:
            cause = f"the row stands under the key {show(key)}, but its {name} is {show(given)}"
            raise BadValue(cause, "Make the two agree, or write the rows as a list.").within(name)

    def _respell(self, row: dict[str, Any]) -> None:
        for name, read in self._readers.items():
            if isinstance(text := row.get(name), str):
                try:
                    row[name] = read(name, text.strip())
                except BadValue as error:
                    raise error.within(name) from None
