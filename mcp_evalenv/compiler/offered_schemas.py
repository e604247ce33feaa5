"""The JSON Schema that agents are shown for a tool's `args`."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalenv_common.fields import Field
from evalenv_common.json import dump_json
from evalenv_common.text import plural
from mcp_evalenv.spec.values import MEASURED_BY_LENGTH

Schema = dict[str, Any]

_SCHEMA_OF_TYPE: dict[str, Schema] = {
    "text": {"type": "string"},
    "integer": {"type": "integer"},
    "id": {"type": "integer"},
    "number": {"type": "number"},
    "money": {"type": "number"},
    "boolean": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "datetime": {"type": "string", "format": "date-time"},
    # OpenAI's API refuses an array schema without `items`.
    "list": {"type": "array", "items": {}},
    "object": {"type": "object"},
}
_BOUND_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
}
_STRIPPED_BY_CODEX = (
    *("format", "pattern", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems", "title", "examples"),
)
_HOLD_ONE = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_HOLD_MANY = ("properties", "$defs", "definitions")


def with_constraints_in_words(schema: Any) -> Any:
    """Any schema, with what Codex would strip from it repeated in its descriptions."""
    if isinstance(schema, list):
        return [with_constraints_in_words(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    said = schema | {word: with_constraints_in_words(schema[word]) for word in _HOLD_ONE if word in schema}
    for word in schema.keys() & _HOLD_MANY:
        said[word] = {name: with_constraints_in_words(part) for name, part in schema[word].items()}
    if constraints := {word: schema[word] for word in _STRIPPED_BY_CODEX if word in schema}:
        said["description"] = f"{schema.get('description', '')} {dump_json(constraints)}".strip()
    return said


def object_schema(fields: Mapping[str, Field]) -> Schema:
    schema: Schema = {"type": "object", "properties": {name: _field_schema(field) for name, field in fields.items()}}
    if required := [name for name, field in fields.items() if field.required]:
        schema["required"] = required
    return schema | {"additionalProperties": False}


def _field_schema(field: Field) -> Schema:
    schema = object_schema(field.fields) if field.fields is not None else dict(_SCHEMA_OF_TYPE.get(field.type, {}))
    if field.items:
        schema["items"] = _field_schema(field.items)
    keywords = {"enum": field.enum, "pattern": field.pattern, "default": field.default}
    if "format" not in schema:
        keywords |= zip(_BOUND_KEYWORDS.get(schema.get("type", ""), ()), (field.min, field.max), strict=False)
    schema |= {keyword: value for keyword, value in keywords.items() if value is not None}
    if description := " ".join(_sentences(field)):
        schema["description"] = description
    return schema


def _sentences(field: Field) -> Iterator[str]:
    """Codex strips formats, ranges and defaults from a schema, so the description repeats them."""
    added = list(_added_sentences(field))
    if own := (field.description or "").strip():
        yield f"{own}." if added and own[-1].isalnum() else own
    yield from added


def _added_sentences(field: Field) -> Iterator[str]:
    if field.type == "money":
        yield f"An amount in major units, with at most {plural(field.scale, 'decimal')}."
    elif field.type == "date":
        yield "A date as YYYY-MM-DD."
    elif field.type == "datetime":
        yield "A date and time in ISO 8601, UTC unless it has an offset."
    unit = MEASURED_BY_LENGTH.get(field.type)
    for bound, words in ((field.min, "At least"), (field.max, "At most")):
        if bound is not None:
            yield f"{words} {plural(bound, unit) if unit else bound}."
    if field.default is not None:
        yield f"Default: {dump_json(field.default)}."
    if field.pattern:
        yield f"Must match the regular expression {field.pattern}"
