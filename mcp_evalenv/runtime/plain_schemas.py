"""A quick yes for arguments that plainly fit a simple JSON Schema. jsonschema decides, and words, all else."""

from collections.abc import Callable
from typing import Any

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
