"""Judgments, kept beside the attempts that they are of. The bodies are JSON that `results` reads."""

import time
from typing import NamedTuple

from mcp_evalenv.store.connection import Store


class JudgmentRow(NamedTuple):
    """A judgment's row in the store."""

    number: int
    fingerprint: str
    created: float
    body: bytes


class JudgmentTable:
    """Reads and writes judgments and their transcripts."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, attempt: str, fingerprint: str, body: str, transcript: str) -> None:
        sql = "insert into judgments (attempt, fingerprint, created, body, transcript) values (?, ?, ?, ?, ?)"
        self._store.rows(sql, [attempt, fingerprint, time.time(), body, transcript])

    def renew(self, number: int, body: str) -> None:
        """Makes it the newest."""
        newest = "(select max(number) + 1 from judgments)"
        sql = f"update judgments set number = {newest}, created = ?, body = ? where number = ?"
        self._store.rows(sql, [time.time(), body, number])

    def of(self, attempt: str) -> list[JudgmentRow]:
        """Newest first."""
        sql = "select number, fingerprint, created, cast(body as blob) from judgments where attempt = ? order by 1 desc"
        return [JudgmentRow(*row) for row in self._store.existing_rows(sql, [attempt])]

    def transcript(self, number: int) -> bytes:
        ((transcript,),) = self._store.rows("select cast(transcript as blob) from judgments where number = ?", [number])
        return bytes(transcript)
