"""Checks an author's own `input_schema`, and reads the tool's arguments from it."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from evalenv_common.fields import Field, TypeName
from evalenv_common.json import dump_json
from evalenv_common.model import as_list
from evalenv_common.text import show, suggestion
from mcp_evalenv.compiler.manifest import takes_undeclared
from mcp_evalenv.compiler.offered_schemas import Schema
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import BadValue

_TYPE_OF_SCHEMA: dict[str, TypeName] = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "array": "list",
    "object": "json",
}
_DEEPEST_REFERENCE = 8
_COMBINERS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_SUBSCHEMAS = (
    *(*_COMBINERS, "not", "if", "then", "else", "items", "prefixItems", "contains", "propertyNames"),
    *("additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"),
)
_OTHER_KEYWORDS = (
    *("$schema", "$id", "$defs", "$comment", "$anchor", "definitions", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "then", "else", "minContains", "maxContains"),
)


def check_input_schema(schema: Schema, node: SpecNode) -> bool:
    import jsonschema

    new_errors = node.problems.watch()
    validator = _validator(schema) if isinstance(schema.get("$schema", ""), str) else None
    if validator is None or validator is jsonschema.Draft3Validator:
        (node / "$schema").error("$schema must name JSON Schema draft 4 or later", "Leave it out for 2020-12.")
        return False
    try:
        validator.check_schema(schema)
    except (jsonschema.SchemaError, OverflowError) as error:
        for part in getattr(error, "absolute_path", ()):
            node /= part
        cause = f"not a valid JSON Schema: {getattr(error, 'message', str(error))[:200]}"
        types = "Its types are string, integer, number, boolean, array, object and null."
        node.error(cause, types if node.path.endswith(".type") else "Correct this keyword's value.")
        return False
    if schema.get("type", "object") != "object":
        (node / "type").error("a tool's input_schema must be of type object", "Name each argument under `properties`.")
    for at in _subschemas(node):
        _check_subschema(schema, at, [*validator.VALIDATORS, *_OTHER_KEYWORDS])
    if new_errors():
        return False
    declared = schema_fields(schema)
    if not takes_undeclared(schema):
        for name in [name for name in schema.get("required", ()) if name not in declared]:
            (node / "required").error(f"{show(name)} is required, but is no property", suggestion(name, declared))
    for keyword in [keyword for keyword in _COMBINERS if keyword in schema]:
        (node / keyword).warn(f"clients may flatten a top-level {keyword}", "Explain the choice in the description.")
    return not new_errors()


def check_instance(schema: Schema, value: Any) -> None:
    """Raises `BadValue`."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    # The library divides in binary, where 19.99 is no multiple of 0.01. The call itself is checked exactly.
    if '"multipleOf"' in dump_json(schema):
        return
    if error := best_match(_validator(schema)(schema, registry=Registry()).iter_errors(value)):
        problem = BadValue(error.message[:200])
        problem.way = list(error.absolute_path)
        raise problem


def _validator(schema: Schema) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _check_subschema(root: Schema, node: SpecNode, keywords: list[str]) -> None:
    for key in node.value:
        if key not in keywords and not key.startswith("x-"):
            mend = "".join(f"Did you mean {close}?" for close in get_close_matches(key[:100], keywords, 1))
            (node / key).warn(f"JSON Schema has no keyword {show(key)}, so it checks nothing", mend or "Remove it.")
    if isinstance(reference := node.value.get("$ref"), str):
        mend = "Only references such as #/$defs/leg work."
        if not isinstance(target := _pointed_at(root, reference), dict | bool):
            (node / "$ref").error(f"$ref {reference} points at no schema in this one", mend)
        elif sum(part is target for part in _parts(root, target, _COMBINERS)) > 1:
            (node / "$ref").error(f"$ref {reference} leads back to itself", mend)


def _subschemas(node: SpecNode) -> Iterator[SpecNode]:
    if isinstance(node.value, list):
        for item in node.children():
            yield from _subschemas(item)
    elif isinstance(node.value, dict):
        yield node
        for key, value in node.value.items():
            if key in _SUBSCHEMAS_BY_NAME and isinstance(value, dict):
                for part in (node / key).children():
                    yield from _subschemas(part)
            elif key in _SUBSCHEMAS:
                yield from _subschemas(node / key)


def schema_fields(schema: Schema) -> dict[str, Field]:
    """The arguments that a schema declares, typed as far as patterns and SQL need."""
    fields = {}
    required = {name for part in _parts(schema, schema, ("allOf",)) for name in part.get("required", ())}
    for part in _parts(schema, schema, _COMBINERS):
        for name, declared in part.get("properties", {}).items():
            merged = {key: value for piece in _parts(schema, declared, ("allOf",)) for key, value in piece.items()}
            kinds = [str(kind) for kind in as_list(merged.get("type")) if kind not in (None, "null")]
            kind = _TYPE_OF_SCHEMA.get(kinds[0], "any") if len(kinds) == 1 else "any"
            optional = not kinds or name not in required or merged.get("type") != kinds[0]
            enum = merged.get("enum") or None
            fields[name] = Field(type=kind, optional=optional, default=merged.get("default"), enum=enum)
    return fields


def _parts(root: Schema, schema: Any, keywords: tuple[str, ...], depth: int = 0) -> Iterator[Schema]:
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return
    if isinstance(reference := schema.get("$ref"), str):
        yield from _parts(root, _pointed_at(root, reference), keywords, depth + 1)
    for keyword in keywords:
        for part in schema.get(keyword, ()):
            yield from _parts(root, part, keywords, depth + 1)
    yield schema


def _pointed_at(root: Schema, reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError, AttributeError):
        return None
