"""The files that an agent left in its output folder."""

from collections.abc import Iterable
from typing import NamedTuple

from mcp_evalenv.store.connection import Store


class Output(NamedTuple):
    """One file that an agent left."""

    path: str
    size: int
    content: bytes | None
    """None for a file that was past the limit, of which only the name and the size are kept."""


class OutputTable:
    """Reads and writes the output files of attempts."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, attempt: str, outputs: Iterable[Output]) -> None:
        with self._store.transaction():
            for output in outputs:
                self._store.rows("insert or replace into outputs values (?, ?, ?, ?)", [attempt, *output])

    def of(self, attempt: str) -> list[Output]:
        sql = "select path, size, content from outputs where attempt = ? order by path"
        return [Output(*row) for row in self._store.existing_rows(sql, [attempt])]
