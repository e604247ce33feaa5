"""Loads a plain `pg_dump` as psql would, but into one database, with one role that owns all of it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psycopg
from psycopg.pq import TransactionStatus

from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import MEGABYTE, SCRIPT_BYTES, SCRIPT_SECONDS
from mcp_evalenv.postgres.server import Connection, run
from mcp_evalenv.spec.nodes import error_at
from mcp_evalenv.spec.text_files import marked_encoding

_NAME = rb'(?:"(?:[^"]|"")+"|[^\s",;]+)'
_TOKEN = re.compile(
    rb"""(?P<comment>--[^\n]*|/\*.*?\*/)|(?P<command>\\[^\n]*)
    |e'(?:[^'\\]++|\\.|'')*+'|'[^']*'|"[^"]*"|(?P<tag>\$(?:[a-z_\x80-\xff][\w\x80-\xff]*)?\$).*?(?P=tag)
    |begin\s+atomic\b|[\w\x80-\xff][\w$\x80-\xff]*|\S""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_END_OF_ROWS = re.compile(rb"^\\\.\r?$", re.MULTILINE)


def _pattern(text: bytes) -> re.Pattern[bytes]:
    return re.compile(text.replace(b" ", rb"\s+").replace(b"NAME", _NAME), re.DOTALL | re.IGNORECASE)


_COPY = _pattern(rb"copy .* from stdin\b")
_EXTENSION = _pattern(rb"create extension\b")
_SETTING = _pattern(rb"alter database NAME (set .*)")
_POLICY_ROLES = _pattern(rb"\A(create policy NAME on (?:NAME)+?(?: as \w+)?(?: for \w+)? to) NAME(?:, NAME)*")
_CLEANING = _pattern(rb"(drop|alter|select pg_catalog\.lo_unlink)\b")
# These speak of the server that was dumped: its roles, its other databases, its disks and its replicas.
_LEFT_OUT = _pattern(
    rb"(grant|revoke|alter default privileges|security label|(set|reset) (session authorization|role)"
    rb"|set (default_tablespace|\w+_timeout)|comment on (extension|database|publication|subscription)"
    rb"|(create|alter|drop) (database|role|user|group|tablespace|publication|subscription))\b"
    rb"|create schema (public|\"public\")\s*;|alter .* owner to NAME\s*;?\Z"
)
_SUPERUSERS_TABLES = """
    select schemaname, tablename from pg_tables
    where tableowner = current_user and schemaname !~ '^(pg_|information_schema$)'
"""


class _Statement(NamedTuple):
    line: int
    text: bytes
    rows: bytes = b""
    """What follows a COPY."""


def read_dump(path: Path) -> bytes:
    """As bytes, since a dump states its own encoding."""
    with path.open("rb") as file:
        data = file.read(SCRIPT_BYTES + 1)
    if len(data) > SCRIPT_BYTES:
        raise error_at(path, 1, f"larger than the limit of {SCRIPT_BYTES // MEGABYTE} MB", "Dump fewer rows.")
    if encoding := marked_encoding(data):
        data = data.decode(encoding, "replace").encode()
    if b"\0" in data[:1024]:
        mend = "Make one with `pg_dump --format=plain`, or convert an archive with `pg_restore --file dump.sql`."
        raise error_at(path, 1, "not a dump in plain SQL", mend)
    if is_from_pg_dump(data) and b"-- PostgreSQL database dump complete" not in data:
        raise error_at(path, data.count(b"\n") + 1, "the dump is cut short", "Run pg_dump again.")
    return data


def is_from_pg_dump(data: bytes) -> bool:
    return b"-- PostgreSQL database dump" in data[:100]


def load_dump(path: Path, data: bytes, owner: Connection, admin: Connection) -> list[bytes]:
    """The `SET` clauses that the dump gives its database, which a copy does not inherit. Raises `SpecError`."""
    settings, has_created, last_line = [], False, 1
    seconds = int(SCRIPT_SECONDS) + len(data) // MEGABYTE
    run(owner, "set synchronous_commit = off; set statement_timeout = {limit}", limit=f"{seconds}s")
    for statement in _statements(path, data):
        text, last_line = statement.text, statement.line
        if setting := _SETTING.match(text):
            settings.append(setting[1])
        # `pg_dump --clean` begins by dropping what is not there.
        elif not _LEFT_OUT.match(text) and (has_created or not _CLEANING.match(text)):
            has_created = has_created or text[:6].lower() == b"create"
            try:
                _execute(statement, owner, admin)
            except psycopg.Error as error:
                raise _explained(path, statement, error) from None
    if owner.info.transaction_status != TransactionStatus.IDLE:
        raise error_at(path, last_line, "a transaction is never committed", "Add COMMIT.")
    return settings


def _execute(statement: _Statement, owner: Connection, admin: Connection) -> None:
    if _COPY.match(statement.text):
        with owner.cursor().copy(statement.text) as copy:
            copy.write(statement.rows)
    elif _EXTENSION.match(statement.text) and owner.info.transaction_status == TransactionStatus.IDLE:
        admin.execute(statement.text)
        # A dump holds the rows that were added to an extension's own tables.
        for schema, table in admin.execute(_SUPERUSERS_TABLES).fetchall():
            run(admin, "alter table {}.{} owner to {}", schema, table, owner.info.user)
    else:
        owner.execute(_POLICY_ROLES.sub(rb"\1 public", statement.text))


def _statements(path: Path, data: bytes) -> Iterator[_Statement]:
    """A semicolon ends one, except in parentheses and in a function's BEGIN ATOMIC."""
    position = counted = depth = blocks = 0
    line, start = 1, None
    databases: set[bytes] = set()
    while token := _TOKEN.search(data, position):
        position, word = token.end(), token[0][:20].lower()
        if token["comment"]:
            continue
        if start is None:
            line, counted = line + data.count(b"\n", counted, token.start()), token.start()
            if token["command"]:
                _check_command(path, line, token[0], databases)
                continue
            start = token.start()
        depth += (word == b"(") - (word == b")")
        if word.split()[:1] == [b"begin"] != [word] or (blocks and word == b"case"):
            blocks += 1
        elif blocks and word == b"end":
            blocks -= 1
        elif word == b";" and depth <= 0 and not blocks:
            text, rows = data[start:position], b""
            if _COPY.match(text):
                if not (end := _END_OF_ROWS.search(data, position)):
                    raise error_at(path, line, "the rows of this COPY have no end", "See if the file was cut short.")
                rows, position = data[data.index(b"\n", position) + 1 : end.start()], end.end()
            yield _Statement(line, text, rows)
            start = None
    if start is not None:
        yield _Statement(line, data[start:])


def _check_command(path: Path, line: int, command: bytes, databases: set[bytes]) -> None:
    name, _, rest = command.strip().partition(b" ")
    if name in (b"\\connect", b"\\c"):
        databases.add(rest)
        if len(databases) > 1:
            raise error_at(path, line, "the dump holds a second database", "Use pg_dump, not pg_dumpall.")
    elif name not in (b"\\restrict", b"\\unrestrict", b"\\encoding"):
        raise error_at(
            path, line, f"{name[:200].decode(errors='replace')} is a command of psql, and no SQL", "Remove it."
        )


def _explained(path: Path, statement: _Statement, error: psycopg.Error) -> SpecError:
    found = error.diag
    within = statement.text.decode(errors="replace")[: int(found.statement_position or 0)].count("\n")
    if row := re.search(r"^COPY .*?, line (\d+)", found.context or "", re.MULTILINE):
        within = statement.text.count(b"\n") + int(row[1])
    mend = " ".join(filter(None, [found.message_detail, found.message_hint]))
    return error_at(path, statement.line + within, (found.message_primary or str(error))[:300], mend[:300])
