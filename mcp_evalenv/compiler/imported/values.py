"""The type nearest to a column's declared one, and its values in that type's stored form."""

import math
import re
from collections.abc import Sequence
from datetime import time
from typing import Any

from evalenv_common.fields import Field, TypeName
from evalenv_common.json import load_json
from evalenv_common.text import show
from evalenv_common.values import JSON_TYPES, is_number, parse_moment, to_shown, to_stored
from mcp_evalenv.engine.conformance import as_blob
from mcp_evalenv.spec.values import BadValue, check_constraints, read_typed

_MOST_DECIMALS = 12
_DECIMAL = re.compile(r"(?:dec|decimal|numeric|number)\s*\(\s*\d+\s*(?:,\s*(\d+)\s*)?\).*")
_NEAREST: list[tuple[str, TypeName]] = [
    (r"^bool|^bit$|^(bit|tinyint)\s*\(\s*1\s*\)", "boolean"),
    (r"money|currency", "money"),
    (r"datetime|timestamp", "datetime"),
    (r"^date", "date"),
    (r"^json", "json"),
    (r"char|clob|text|string|uuid|guid|enum|^time|^interval|^point", "text"),
    (r"int|serial|^year", "integer"),
    (r"real|floa|doub|^dec|^num", "number"),
    (r"^$|^any$|blob|binary|bytea", "any"),
]
_AFFINITIES = [("int", "int"), ("char|clob|text", "text"), ("blob|^$", "any"), ("real|floa|doub", "real")]
_LOOSER: dict[str, Sequence[TypeName]] = {
    "money": ("number", "integer", "text"),
    "number": ("integer", "text"),
    "date": ("datetime", "text", "integer", "number"),
    "datetime": ("text", "integer", "number"),
    "json": ("text",),
    "text": (),
    "any": (),
}
STORAGE_CLASSES = {"text": "text", "integer": "integer", "id": "integer"}
"""Every value of the class fits the type, so only the others need a look."""


def affinity(declared: str) -> str:
    return next((name for pattern, name in _AFFINITIES if re.search(pattern, declared.lower())), "numeric")


def nearest(declared: str) -> Field | None:
    """None for a type's name that says nothing."""
    name = declared.lower().strip()
    if decimal := _DECIMAL.fullmatch(name):
        scale = int(decimal[1] or 0)
        if 0 < scale <= _MOST_DECIMALS:
            return Field(type="money", scale=scale)
        return Field(type="number" if scale else "integer")
    return next((Field(type=kind) for pattern, kind in _NEAREST if re.search(pattern, name)), None)


def candidates(first: Field | None) -> list[Field]:
    """From the strictest to `any`, which takes all."""
    looser = _LOOSER.get(first.type, ("integer", "number", "text")) if first else ("text", "integer", "number")
    kinds: list[TypeName] = [*looser, "any"]
    return [*([first] if first else []), *(Field(type=kind) for kind in kinds if not first or kind != first.type)]


def stored(field: Field, value: Any, *, lenient: bool) -> Any:
    """Raises `BadValue` unless the value fits with nothing lost. With `lenient`, "7" is a number and 7 is text."""
    if value is None:
        if field.optional or field.type == "id":
            return None
        raise BadValue("must not be null")
    shown = _shown(field, value, lenient)
    if field.constrained and shown is not None:
        check_constraints(field, shown)
    if field.type == "any":
        return as_blob(value)
    return value if field.type == "json" and isinstance(value, str) else to_stored(field, shown)


def _shown(field: Field, value: Any, lenient: bool) -> Any:
    if field.type == "any" or (field.type == "text" and isinstance(value, str)):
        return to_shown(field, value)
    if isinstance(value, bytes) or value in (math.inf, -math.inf):
        raise BadValue(f"expected {field.type}, found {'a blob' if isinstance(value, bytes) else 'infinity'}")
    if field.type in JSON_TYPES:
        try:
            return read_typed(field, load_json(value) if isinstance(value, str) else value, lenient=lenient)
        except BadValue:
            raise
        except (ValueError, RecursionError):
            raise BadValue(f"expected JSON, found {show(value)}") from None
    if field.type == "boolean" and value in (0, 1):
        return bool(value)
    # Lenient reading also takes a double's noise for what it is.
    shown = read_typed(field, value, lenient=lenient or (field.type == "money" and is_number(value)))
    if field.type == "date" and parse_moment(str(value)).time() != time():
        raise BadValue(f"expected a date, and {show(value)} has a time of day")
    if field.type == "number" and is_number(value) and shown != value:
        raise BadValue(f"{value} has more digits than a number holds")
    return shown
