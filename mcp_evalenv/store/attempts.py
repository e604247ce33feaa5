"""Stored attempts, with their logs, their tokens and the calls that they lost."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import apsw

from mcp_evalenv.errors import StoreError
from mcp_evalenv.store.connection import Store
from mcp_evalenv.store.references import find_by_reference

_TOKEN = re.compile(rb"(?=(evt_[\w-]{32}))")


class AttemptRow(NamedTuple):
    """An attempt's row in the store."""

    number: int
    id: str
    environment: str
    case_id: str
    compiled: str
    created: float
    began: float
    """Where its clock starts. A fork's is earlier than its making, by the time that it inherits."""
    finished: float | None = None
    expires: float | None = None
    by_hand: bool = False
    """Its client was connected by hand, so its messages reach the harness only if someone records them."""
    parent: str | None = None
    inherited: int = 0
    """How many of its log's entries came from its parent."""
    labels: str = "{}"
    slot: str | None = None
    """Names the fixed client configuration that started it."""


class LogRow(NamedTuple):
    """One log entry as it is stored: its kind, its JSON and its pages."""

    kind: str
    body: str
    pages: bytes | None


_SELECT = f"select {', '.join(AttemptRow._fields)} from attempts"
_INSERT = (
    f"insert into attempts ({', '.join(AttemptRow._fields[1:])}, token_hash) "
    f"values ({', '.join('?' * len(AttemptRow._fields))}) returning number"
)
# By id: in a home that was deleted and made again, the same number is another attempt's.
_NUMBER = "(select number from attempts where id = ?)"
# Trying the number that it had spares a search of the index, which is read anew after each write of another process.
_KNOWN_NUMBER = (
    "coalesce((select number from attempts where number = ?1 and id = ?2), (select number from attempts where id = ?2))"
)
_APPEND = f"insert into log values ({_KNOWN_NUMBER}, ?, ?, ?, ?)"
_END = f"update attempts set finished = ?3, token_hash = null where number = {_KNOWN_NUMBER}"
_CALLS = "select count(*) from log where attempt = number and kind = 'call'"

TOKEN_PREFIX = "evt_"


def new_token() -> str:
    return f"{TOKEN_PREFIX}{secrets.token_urlsafe(24)}"


def token_hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class LostCalls:
    """Attempts that lost a call, until their logs can say so.

    The store was failing, so each is kept as a file beside it, where other processes see it, or else in memory.
    """

    def __init__(self, store: Store) -> None:
        self._folder = store.path.parent / "lost-calls"
        self.in_memory: dict[str, str] = {}

    def note(self, attempt: str, cause: str) -> None:
        try:
            self._folder.mkdir(exist_ok=True)
            (self._folder / attempt).write_text(cause, encoding="utf-8", errors="replace")
        except OSError:
            self.in_memory[attempt] = cause

    def cause(self, attempt: str) -> str | None:
        # Every call asks, so this is spelled for speed.
        if attempt not in self.in_memory and os.access(f"{self._folder}/{attempt}", os.F_OK):
            with suppress(OSError):
                # A full disk still takes an empty file.
                return (self._folder / attempt).read_text("utf-8", "replace") or "the home could not be written"
        return self.in_memory.get(attempt)

    def forget(self, attempt: str) -> None:
        self.in_memory.pop(attempt, None)
        with suppress(OSError):
            (self._folder / attempt).unlink()


class AttemptTable:
    """Reads and writes attempts and their logs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.lost_calls = LostCalls(store)

    def create(self, row: AttemptRow, token: str | None, log: Sequence[LogRow] = ()) -> AttemptRow:
        with self._store.transaction() if log else nullcontext():
            ((number,),) = self._store.rows(_INSERT, [*row[1:], token and token_hash(token)])
            for position, entry in enumerate(log):
                self._store.rows(_APPEND, [number, row.id, position, *entry])
        return row._replace(number=number)

    def append(self, row: AttemptRow, position: int, log: Sequence[LogRow]) -> bool:
        """All or nothing. False if another process has written at this position first, or the attempt is gone."""
        if not self._store.exists():
            return False
        try:
            if len(log) == 1 and log[0].kind != "finish":
                self._store.rows(_APPEND, [row.number, row.id, position, *log[0]])
                return True
            with self._store.transaction():
                for offset, entry in enumerate(log):
                    self._store.rows(_APPEND, [row.number, row.id, position + offset, *entry])
                    if entry.kind == "finish":
                        self._store.rows(_END, [row.number, row.id, time.time()])
        except apsw.ConstraintError:
            return False
        return True

    def set_by_hand(self, attempt: str) -> None:
        self._store.rows("update attempts set by_hand = 1 where id = ?", [attempt])

    def log(self, attempt: str, since: int = 0) -> list[LogRow]:
        sql = f"select position, kind, body, pages from log where attempt = {_NUMBER} and position >= ? order by 1"
        rows = self._store.existing_rows(sql, [attempt, since])
        if rows and rows[-1][0] != since + len(rows) - 1:
            raise StoreError(f"the log of attempt {attempt} has a gap\n  Restore the home from a backup.")
        return [LogRow(*row[1:]) for row in rows]

    def find(self, reference: str) -> AttemptRow:
        mend = "`mcp-evalenv attempt list` shows what a home has, and --home chooses another."
        return AttemptRow(*find_by_reference(self._store, _SELECT, "attempt", reference, mend))

    def with_id(self, attempt: str) -> AttemptRow | None:
        return next((AttemptRow(*row) for row in self._store.existing_rows(f"{_SELECT} where id = ?", [attempt])), None)

    def opened_by(self, token: str) -> AttemptRow | None:
        """None for a token that is wrong or expired, or whose attempt is finished."""
        sql = f"{_SELECT} where token_hash = ? and (expires is null or expires > ?)"
        return next(
            (AttemptRow(*row) for row in self._store.existing_rows(sql, [token_hash(token), time.time()])), None
        )

    def latest_in(self, slot: str) -> AttemptRow | None:
        sql = f"{_SELECT} where slot = ? order by number desc limit 1"
        return next((AttemptRow(*row) for row in self._store.existing_rows(sql, [slot])), None)

    def newest(self, limit: int = -1) -> list[tuple[AttemptRow, int]]:
        """Newest first, each with its number of calls."""
        return self._counted("true", [], limit)

    def page(
        self,
        environments: Sequence[str],
        labels: Mapping[str, str],
        *,
        is_open: bool | None,
        before: int | None,
        limit: int,
    ) -> list[tuple[AttemptRow, int]]:
        """Like `newest`, of those that fit. `before` is a row's number."""
        conditions = [f"environment in ({', '.join('?' * len(environments))})", *["labels ->> ? = ?"] * len(labels)]
        values: list[object] = [*environments, *(part for label in labels.items() for part in label)]
        for condition, value in (("(finished is null) = ?", is_open), ("number < ?", before)):
            if value is not None:
                conditions.append(condition)
                values.append(value)
        return self._counted(" and ".join(conditions), values, limit)

    def holding_tokens(self) -> list[tuple[AttemptRow, float]]:
        """The open attempts that were made in this home, each with the time of its last entry."""
        last = "select body from log where attempt = number order by position desc limit 1"
        seconds = f"select iif(json_valid(body), body ->> 'at', null) from ({last})"
        sql = f"select *, max(created, began + coalesce(({seconds}), 0)) from ({_SELECT} where token_hash is not null)"
        return [(AttemptRow(*row[:-1]), row[-1]) for row in self._store.existing_rows(sql)]

    def _counted(self, condition: str, values: Sequence[object], limit: int) -> list[tuple[AttemptRow, int]]:
        chosen = f"{_SELECT} where {condition} order by number desc limit ?"
        sql = f"select *, ({_CALLS}) from ({chosen}) order by number desc"
        return [(AttemptRow(*row[:-1]), row[-1]) for row in self._store.existing_rows(sql, [*values, limit])]


class AttemptsWithFurtherTokens(AttemptTable):
    """More tokens for an attempt. The first cannot be shown again, and its holder must not be locked out."""

    def issue_token(self, attempt: str) -> str:
        """It opens what the first one opens, for as long as that does."""
        token = new_token()
        self._store.rows("insert into further_tokens values (?, ?)", [token_hash(token), attempt])
        return token

    def opened_by(self, token: str) -> AttemptRow | None:
        if row := super().opened_by(token):
            return row
        sql = (
            "select id from further_tokens join attempts on id = attempt "
            "where hash = ? and token_hash is not null and (expires is null or expires > ?)"
        )
        found = self._store.existing_rows(sql, [token_hash(token), time.time()])
        return self.find(found[0][0]) if found else None

    def tokens_in(self, attempt: str, data: bytes) -> set[str]:
        """Those of an unfinished attempt's tokens that stand in the data, expired or not."""
        sql = "select token_hash from attempts where id = ?1 union select hash from further_tokens where attempt = ?1"
        hashes = {digest for (digest,) in self._store.existing_rows(sql, [attempt])}
        candidates = {match[1].decode() for match in _TOKEN.finditer(data)}
        return {token for token in candidates if token_hash(token) in hashes}
