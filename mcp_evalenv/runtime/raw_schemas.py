"""Checks arguments against an author's own JSON Schema."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from evalenv_common.deadlines import search
from evalenv_common.fields import Row
from evalenv_common.values import is_number, parse_moment
from mcp_evalenv.spec.values import BadValue

Test = Callable[[Any], bool]

_ONLY_DESCRIBE = {"title", "description", "default", "examples"}
_UNDERSTOOD = {"type", "enum", "items", "properties", "required", "additionalProperties"}
_CLASSES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}

_LONGEST_MESSAGE = 500


def surely_fits(schema: Any) -> Test:
    """A test that is never true of a value that the schema refuses, and may be false of any."""
    if not isinstance(schema, dict) or schema.keys() - _ONLY_DESCRIBE - _UNDERSTOOD:
        return _unsure
    if not isinstance(kind := schema.get("type"), str) or kind not in _CLASSES:
        return _unsure
    if "enum" in schema:
        return (lambda value: type(value) is str and value in schema["enum"]) if kind == "string" else _unsure
    if kind == "array":
        item_fits = surely_fits(schema.get("items"))
        return lambda value: type(value) is list and all(map(item_fits, value))
    if kind == "object":
        return _object_test(schema)
    return lambda value: type(value) in _CLASSES[kind]


def _object_test(schema: dict[str, Any]) -> Test:
    tests = {name: surely_fits(part) for name, part in schema.get("properties", {}).items()}
    required = set(schema.get("required", ()))

    def fits(value: Any) -> bool:
        if type(value) is not dict or not required <= value.keys():
            return False
        return all(tests.get(name, _unsure)(part) for name, part in value.items())

    return fits


def _unsure(_: Any) -> bool:
    return False


class SchemaCheck:
    """Validates arguments against one JSON Schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        plain = validators.validator_for(schema, Draft202012Validator)

        keywords = {
            "pattern": _pattern,
            "patternProperties": _pattern_properties,
            "additionalProperties": _additional_properties,
            "multipleOf": _multiple_of,
        }
        extended = validators.extend(plain, keywords)  # type: ignore[no-untyped-call]
        # Unchecked, "tomorrow" would get as far as a date field, and be taken for the environment's fault.
        formats = FormatChecker(())
        for name in ("date", "date-time"):
            formats.checks(name, ValueError)(_is_moment)
        # A `$schema` that a reference leads back to would bring the plain validator back.
        own = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
        # With a registry of its own it never fetches a reference.
        self._validator = extended(own, registry=Registry(), format_checker=formats)
        self._surely_fits = surely_fits(schema)

    def __call__(self, sent: Row) -> None:
        """Raises `BadValue`."""
        if self._surely_fits(sent) or (error := best_match(self._validator.iter_errors(sent))) is None:
            return
        half, message = _LONGEST_MESSAGE // 2, error.message
        problem = BadValue(message if len(message) <= 2 * half else f"{message[:half]}…{message[-half:]}")
        problem.way = list(error.absolute_path)
        raise problem


def _pattern(validator: Any, pattern: str, value: Any, part: Any) -> Iterator[ValidationError]:
    """This and the next two replace keywords whose searches have no deadline."""
    if isinstance(value, str) and not search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, schemas: Row, value: Any, part: Any) -> Iterator[ValidationError]:
    for pattern, schema in schemas.items() if isinstance(value, dict) else ():
        for name in value:
            if search(pattern, name):
                yield from validator.descend(value[name], schema, path=name, schema_path=pattern)


def _additional_properties(validator: Any, schema: Any, value: Any, part: Any) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        patterns, named = part.get("patternProperties", ()), {"properties": part.get("properties", {})}
        others = {name: item for name, item in value.items() if not any(search(each, name) for each in patterns)}
        yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, schema, others, named)


def _multiple_of(validator: Any, step: float, value: Any, part: Any) -> Iterator[ValidationError]:
    """As the decimals that were written: in binary, 19.99 is no multiple of 0.01."""
    if is_number(value) and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _is_moment(value: object) -> bool:
    return not isinstance(value, str) or bool(parse_moment(value))
