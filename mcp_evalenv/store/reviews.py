"""People's verdicts, kept beside the attempts that they are of."""

from typing import NamedTuple

from mcp_evalenv.store.connection import Store


class ReviewRow(NamedTuple):
    """A review's row in the store."""

    verdict: str
    note: str
    created: float


class ReviewTable:
    """Reads and writes reviews. An attempt has at most one."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, attempt: str, review: ReviewRow) -> None:
        self._store.rows("insert or replace into reviews values (?, ?, ?, ?)", [attempt, *review])

    def remove(self, attempt: str) -> None:
        self._store.rows("delete from reviews where attempt = ?", [attempt])

    def of(self, attempt: str) -> ReviewRow | None:
        sql = "select verdict, note, created from reviews where attempt = ?"
        return next((ReviewRow(*row) for row in self._store.existing_rows(sql, [attempt])), None)

    def of_run(self, number: int) -> dict[str, ReviewRow]:
        sql = "select attempt, verdict, note, created from reviews join results using (attempt) where run = ?"
        return {attempt: ReviewRow(*row) for attempt, *row in self._store.rows(sql, [number])}
