"""Checks what an agent sent, before any of an author's code sees it."""

import math
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

from evalenv_audit.schema import Row
from evalenv_audit.values import MAX_EXACT_INTEGER, dump_json
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.compiler.manifest import Tool
from mcp_evalenv.limits import ARGUMENT_CHARACTERS, ARGUMENT_DEPTH
from mcp_evalenv.spec.values import BadValue, read_fields

_LONGEST_SCHEMA_MESSAGE = 500


class Unreadable:
    """Stands for arguments that a transport could not even parse, so that the call is logged as invalid."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


def as_json(sent: Any) -> tuple[Any, str]:
    """A private copy as plain JSON data, and its text. Raises `BadValue` for what cannot be kept exactly."""
    if isinstance(sent, Unreadable):
        raise BadValue(sent.cause)
    data = _copy({} if sent is None else sent, 0)
    text = dump_json(data)
    if len(text) > ARGUMENT_CHARACTERS:
        raise BadValue(f"the arguments are longer than the limit of {ARGUMENT_CHARACTERS:,} characters")
    return data, text


def _copy(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return _text(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) > MAX_EXACT_INTEGER:
            raise BadValue("an integer past 2^53 cannot be held exactly")
        return int(value)
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            raise BadValue("a number must be finite")
        return float(value)
    if isinstance(value, date):
        return value.isoformat()
    if depth >= ARGUMENT_DEPTH:
        raise BadValue(f"the arguments are nested deeper than the limit of {ARGUMENT_DEPTH} levels")
    if isinstance(value, list | tuple):
        return [_copy(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {_text(key): _copy(item, depth + 1) for key, item in value.items()}
    raise BadValue(f"a Python {type(value).__name__} like this one is not JSON data")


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
    def __init__(self, tool: Tool) -> None:
        self._tool = tool

    def read(self, sent: Any) -> Row:
        """Every argument in shown form, with its default if it was left out. Raises `BadValue`."""
        tool = self._tool
        if not isinstance(sent, dict):
            raise BadValue(f"the arguments must be a JSON object, and are {show(sent)}")
        if tool.input_schema is None:
            return read_fields(tool.args, sent, noun="argument")
        for name in () if tool.takes_undeclared else sent:
            if name not in tool.args:
                raise BadValue(f"unknown argument {show(name)}", suggestion(name, tool.args))
        self._check_schema(sent)
        args = {name: field.default for name, field in tool.args.items()} | sent
        whole = [name for name, field in tool.args.items() if field.type == "integer" and isinstance(args[name], float)]
        return args | {name: int(args[name]) for name in whole}

    def _check_schema(self, sent: Row) -> None:
        if self._validator.is_valid(sent):
            return
        from jsonschema.exceptions import best_match

        error = best_match(self._validator.iter_errors(sent))
        half = _LONGEST_SCHEMA_MESSAGE // 2
        message = error.message
        problem = BadValue(message if len(message) <= 2 * half else f"{message[:half]}…{message[-half:]}")
        problem.way = list(error.absolute_path)
        raise problem

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        from referencing import Registry

        schema = self._tool.offered_schema
        # With a registry of its own it never fetches a reference.
        return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema, registry=Registry())
