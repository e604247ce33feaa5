"""Makes every write fit its field's type: triggers round money, spell dates one way and check constraints."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import apsw

from evalenv_common.fields import Entity, Field
from evalenv_common.json import load_json
from evalenv_common.text import show
from evalenv_common.values import JSON_TYPES, MONEY_DIGITS, is_number, money_number, to_shown, to_stored
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import literal, quote
from mcp_evalenv.errors import Refusal
from mcp_evalenv.spec.values import BadValue, check_constraints, read_typed

# Stored templates call them by these names, so they are part of their format.
STORED_FUNCTION = "evalenv_stored"
RESPELLED_FUNCTION = "evalenv_respelled"
MENDING_FUNCTION = "evalenv_mending"

RESPELLED_TYPES = ("money", "date", "datetime")
_CHECKED_TYPES = (*RESPELLED_TYPES, "boolean", *JSON_TYPES)
_SHOWN_BLOB = re.compile(r"x'((?:[0-9a-f]{2})*)'")


class Conformer:
    """The functions that a template's schema calls, on one connection."""

    def __init__(self, connection: apsw.Connection, entities: Mapping[str, Entity]) -> None:
        self.mending = False
        """Whether the update under way only respells a write. A database's own triggers sit that one out."""
        connection.create_scalar_function(STORED_FUNCTION, partial(stored_value, entities), 3, deterministic=True)
        connection.create_scalar_function(RESPELLED_FUNCTION, _respelled, 3, deterministic=True)
        connection.create_scalar_function(MENDING_FUNCTION, self._mending, -1)

    def _mending(self, *now: Any) -> bool:
        if now:
            self.mending = bool(now[0])
        return self.mending


def conforming_triggers(name: str, entity: Entity, *, strict: bool = True, has_rowid: bool = True) -> Iterator[str]:
    """`strict` is for our own tables. Another may let any type in, and have triggers and unique indexes of its own."""
    watched = {
        column: field
        for column, field in entity.fields.items()
        if field.type in _CHECKED_TYPES or field.constrained or not (strict or field.type == "id")
    }
    if not watched:
        return
    row = " and ".join(f"{key} = new.{key}" for key in (map(quote, entity.key) if not has_rowid else ["_rowid_"]))
    # A write's `or ignore` holds for the mend too, so a mend that made a duplicate would be skipped in silence.
    unmended = " or ".join(
        f"{quote(column)} is not {STORED_FUNCTION}({literal(name)}, {literal(column)}, {quote(column)})"
        for column, field in watched.items()
        if field.type in RESPELLED_TYPES and (not strict or field.unique or column in entity.key)
    )
    clash = f"select raise(abort, 'Such a record already exists.') from {quote(name)}"
    recheck = f"{clash} where {row} and ({unmended}); " if unmended else ""
    # Each attempt parses and compiles these anew, so only the columns that a mend can change are in it.
    mended = [c for c, field in watched.items() if not strict or field.type in (*RESPELLED_TYPES, "list", "object")]
    for event in ("insert", "update"):
        checks: list[str] = []
        tests: list[str] = []
        mends = []
        for column, field in watched.items():
            new = f"new.{quote(column)}"
            stored = f"{STORED_FUNCTION}({literal(name)}, {literal(column)}, {new})"
            written = f"{new} is not null" if event == "insert" else f"{new} is not old.{quote(column)}"
            # The function raises for a value that does not fit, so for any other column this is never true.
            wrong = f"{stored} is not {new}"
            if field.type == "json" and not field.constrained:
                wrong = f"iif(json_valid({new}), 0, {wrong})"
            (tests if column in mended else checks).append(f"({written} and {wrong})")
            if column in mended:
                mends.append(f"{quote(column)} = iif({written}, {stored}, {quote(column)})")
        mend = f"update {quote(name)} set {', '.join(mends)} where {row};" if mends else "select 0;"
        if not strict:
            mend = f"select {MENDING_FUNCTION}(1); {mend} select {MENDING_FUNCTION}(0);"
        columns = f" of {', '.join(map(quote, watched))}" if strict and event == "update" else ""
        # The checks go first, as a test that is true ends the `or`.
        yield (
            f"create trigger {quote(f'evalenv {event} {name}')} after {event}{columns} on {quote(name)} "
            f"when {_any_of([*checks, *tests])} begin {mend} {recheck}end"
        )


def _any_of(tests: list[str]) -> str:
    """Balanced, as a wide table would otherwise pass SQLite's limit on the depth of an expression."""
    half = len(tests) // 2
    return f"({_any_of(tests[:half])} or {_any_of(tests[half:])})" if half else tests[0]


def stored_value(entities: Mapping[str, Entity], entity: str, name: str, value: Any) -> Any:
    """What a written value must be stored as."""
    if value is None:
        return None
    return _stored(entity, name, entities[entity].fields[name], value)


def as_blob(value: Any) -> Any:
    """Text that reads as a shown blob becomes that blob, or the audit could not tell the one from the other."""
    return bytes.fromhex(shown[1]) if isinstance(value, str) and (shown := _SHOWN_BLOB.fullmatch(value)) else value


def _respelled(*arguments: Any) -> Any:
    """A value as it will be stored. One that does not fit is left for the conforming trigger to refuse."""
    kind, scale, value = arguments
    try:
        return None if value is None else _stored("", "", _field_of(kind, scale), value)
    except (Fault, Refusal):
        return value


@cache
def _field_of(kind: Any, scale: int) -> Field:
    return Field(type=kind, scale=scale)


def _stored(entity: str, name: str, field: Field, value: Any) -> Any:
    if field.type == "money" and is_number(value):
        value = _rounded(name, field, value)
    try:
        shown = _shown(field, value)
    except ValueError as error:
        cause = error.cause if isinstance(error, BadValue) else f"expected JSON, found {show(value)}"
        raise Fault(f"a mistyped write to {entity}.{name}: {cause}") from None
    try:
        if field.constrained and shown is not None:
            check_constraints(field, shown)
    except BadValue as error:
        raise Refusal("constraint", str(error.within(name))) from None
    if field.type == "any":
        return as_blob(value)
    return value if field.type == "json" else to_stored(field, shown)


def _shown(field: Field, value: Any) -> Any:
    if field.type in JSON_TYPES:
        return read_typed(field, load_json(value) if isinstance(value, str | bytes) else value)
    if field.type == "boolean" and value in (0, 1):
        return bool(value)
    if field.type == "any":
        return to_shown(field, value)
    return read_typed(field, value)


def _rounded(name: str, field: Field, amount: float) -> float:
    """The digits that money holds are its range, so passing them is a business error like any other range."""
    bound = 10 ** (MONEY_DIGITS - field.scale)
    if abs(amount) >= bound or abs(rounded := money_number(amount, field.scale)) >= bound:
        raise Refusal("constraint", f"{name}: an amount can have at most {MONEY_DIGITS} digits.")
    return rounded
