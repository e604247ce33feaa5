"""Checks what an agent sent, before any of an author's code sees it."""

import math
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

from evalenv_common.deadlines import Deadline
from evalenv_common.fields import Field, Row
from evalenv_common.json import dump_json, load_json
from evalenv_common.text import show, suggestion
from evalenv_common.values import MAX_EXACT_INTEGER
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.limits import ARGUMENT_CHARACTERS, ARGUMENT_DEPTH
from mcp_evalenv.runtime.spellings import Spellings
from mcp_evalenv.spec.values import BadValue, read_fields


class Unreadable:
    """Stands for arguments that a transport could not even parse, so that the call is logged as invalid."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


def as_json(sent: Any) -> tuple[Any, str]:
    """A private copy as plain JSON data, and its text. Raises `BadValue` for what cannot be kept exactly."""
    if isinstance(sent, Unreadable):
        raise BadValue(sent.cause)
    data = _Copier().copy({} if sent is None else sent, 0)
    text = dump_json(data)
    if len(text) > ARGUMENT_CHARACTERS:
        raise _too_long()
    return data, text


class _Copier:
    """Counts a lower bound of the text's length as it goes, so that something huge is refused at once."""

    def __init__(self) -> None:
        self._characters = 0

    def copy(self, value: Any, depth: int) -> Any:
        is_text = isinstance(value, str)
        self._characters += len(value) + 2 if is_text else 1
        if self._characters > ARGUMENT_CHARACTERS:
            raise _too_long()
        if is_text:
            return value if value.isascii() and "\0" not in value else _text(value)
        if isinstance(value, dict):
            return self._copy_mapping(value, depth)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return _exact(int(value))
        if isinstance(value, (float, Decimal)):
            if (isinstance(value, Decimal) and value.is_nan()) or not math.isfinite(value):
                raise BadValue("a number must be finite")
            return float(value)
        if isinstance(value, date):
            return value.isoformat()
        if isinstance(value, (list, tuple)):
            depth = _deeper(depth)
            return [self.copy(item, depth) for item in value]
        if isinstance(value, Mapping):
            return self._copy_mapping(value, depth)
        raise _not_json(value)

    def _copy_mapping(self, mapping: Mapping[Any, Any], depth: int) -> Row:
        copy, depth = {}, _deeper(depth)
        for key, item in mapping.items():
            if not isinstance(key, str):
                raise _not_json(mapping)
            name = self.copy(key, depth)
            copy[name] = self.copy(item, depth)
        return copy


def _deeper(depth: int) -> int:
    if depth >= ARGUMENT_DEPTH:
        raise BadValue(f"the arguments are nested deeper than the limit of {ARGUMENT_DEPTH} levels")
    return depth + 1


def _not_json(value: Any) -> BadValue:
    return BadValue(f"a Python {type(value).__name__} like this one is not JSON data")


def _too_long() -> BadValue:
    return BadValue(f"the arguments are longer than the limit of {ARGUMENT_CHARACTERS:,} characters")


def _exact(value: Any) -> Any:
    """Also for what has been read, where an integer that was written as 1e18 has only just become one."""
    if isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) is not str:
                _exact(part)
    elif isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
        raise BadValue("an integer past 2^53 cannot be held exactly")
    return value


def _text(text: str) -> str:
    if "\0" in text:
        raise BadValue("text cannot hold the character U+0000")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadValue("text must be valid Unicode, and this has half of a surrogate pair") from None
    return text


class ArgumentReader:
    """Validates and converts the arguments of calls."""

    def __init__(self, tool: CompiledTool) -> None:
        self._tool = tool
        self._spellings = Spellings(tool.offered_schema)
        self._has_pattern = any(map(_has_pattern, tool.args.values()))

    @cached_property
    def _check_schema(self) -> Callable[[Row], None] | None:
        if self._tool.input_schema is None:
            return None
        from mcp_evalenv.runtime.raw_schemas import SchemaCheck

        return SchemaCheck(self._tool.offered_schema)

    def read(self, sent: Any, deadline: Deadline) -> Row:
        """Every argument in shown form, with its default if it was left out. Raises `BadValue`."""
        if not isinstance(sent, dict):
            raise BadValue(f"the arguments must be a JSON object, and are {show(sent)}")
        # Only an author's schema or regex can be slow. Importing jsonschema does not count against the deadline.
        if self._check_schema or self._has_pattern:
            return deadline.run(partial(self._read, sent))
        return self._read(sent)

    def _read(self, sent: Row) -> Row:
        sent = self._spellings.restore(sent)
        if self._check_schema is None:
            args = read_fields(self._tool.args, sent, noun="argument")
        else:
            args = self._read_by_schema(sent, self._check_schema)
        for name in sent:
            if type(args[name]) is not str:
                _exact(args[name])
        return args

    def _read_by_schema(self, sent: Row, check: Callable[[Row], None]) -> Row:
        fields = self._tool.args
        for name in () if self._tool.takes_undeclared else sent:
            if name not in fields:
                raise BadValue(f"unknown argument {show(name)}", suggestion(name, fields))
        check(sent)
        args = {name: field.default for name, field in fields.items()} | sent
        whole = [name for name, field in fields.items() if field.type == "integer" and isinstance(args[name], float)]
        return args | {name: int(args[name]) for name in whole}


def _has_pattern(field: Field | None) -> bool:
    if field is None:
        return False
    return field.pattern is not None or any(map(_has_pattern, [field.items, *(field.fields or {}).values()]))


def arguments_from_text(written: str) -> Any:
    """The arguments that a model wrote as JSON text, or `Unreadable`."""
    try:
        # Some models send no text at all to a tool that takes no arguments.
        return load_json(written.strip() or "{}")
    except (ValueError, RecursionError):
        return Unreadable(f"the arguments are not valid JSON: {show(written)}")
