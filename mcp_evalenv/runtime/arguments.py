"""Checks what an agent sent, before any of an author's code sees it."""

import math
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from evalenv_common.fields import Row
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
        self._characters += len(value) + 2 if isinstance(value, str) else 1
        if self._characters > ARGUMENT_CHARACTERS:
            raise _too_long()
        if isinstance(value, str):
            return _text(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return _exact(int(value))
        if isinstance(value, float | Decimal):
            if (isinstance(value, Decimal) and value.is_nan()) or not math.isfinite(value):
                raise BadValue("a number must be finite")
            return float(value)
        if isinstance(value, date):
            return value.isoformat()
        if depth >= ARGUMENT_DEPTH:
            raise BadValue(f"the arguments are nested deeper than the limit of {ARGUMENT_DEPTH} levels")
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {self.copy(key, depth): self.copy(item, depth + 1) for key, item in value.items()}
        raise BadValue(f"a Python {type(value).__name__} like this one is not JSON data")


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
        self._check_schema: Callable[[Row], None] | None = None

    def prepare(self) -> None:
        """Apart from `read`, so that importing jsonschema does not count against a call's deadline."""
        if self._tool.input_schema is not None and self._check_schema is None:
            from mcp_evalenv.runtime.raw_schemas import SchemaCheck

            self._check_schema = SchemaCheck(self._tool.offered_schema)

    def read(self, sent: Any) -> Row:
        """Every argument in shown form, with its default if it was left out. Raises `BadValue`."""
        if not isinstance(sent, dict):
            raise BadValue(f"the arguments must be a JSON object, and are {show(sent)}")
        self.prepare()
        sent = self._spellings.restore(sent)
        if self._check_schema is None:
            args = read_fields(self._tool.args, sent, noun="argument")
        else:
            args = self._read_by_schema(sent, self._check_schema)
        _exact([args[name] for name in sent])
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


def arguments_from_text(written: str) -> Any:
    """The arguments that a model wrote as JSON text, or `Unreadable`."""
    try:
        # Some models send no text at all to a tool that takes no arguments.
        return load_json(written.strip() or "{}")
    except (ValueError, RecursionError):
        return Unreadable(f"the arguments are not valid JSON: {show(written)}")
