"""Between a tool's arguments and JSON Schema, in both directions."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalenv_audit.model import as_list
from evalenv_audit.schema import Field
from evalenv_audit.values import dump_json
from evalenv_audit.wording import plural
from mcp_evalenv.spec.sites import Site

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
    "list": {"type": "array"},
    "object": {"type": "object"},
}
_TYPE_OF_SCHEMA = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "array": "list",
    "object": "json",
}
_BOUND_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
}
_DEEPEST_REFERENCE = 8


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
    if field.description:
        yield field.description.strip()
    if field.type == "money":
        yield f"An amount in major units, with at most {plural(field.scale, 'decimal')}."
    elif field.type == "date":
        yield "A date as YYYY-MM-DD."
    elif field.type == "datetime":
        yield "A date and time in ISO 8601, UTC unless it has an offset."
    unit = {"text": " characters", "list": " items"}.get(field.type, "")
    for bound, words in ((field.min, "At least"), (field.max, "At most")):
        if bound is not None:
            yield f"{words} {bound}{unit}."
    if field.pattern:
        yield f"Must match the regular expression {field.pattern}"
    if field.default is not None:
        yield f"Default: {dump_json(field.default)}."


def check_input_schema(schema: Schema, site: Site) -> bool:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator).check_schema(schema)
    except jsonschema.SchemaError as error:
        for part in error.absolute_path:
            site /= part
        site.error(f"not a valid JSON Schema: {error.message[:200]}")
        return False
    if schema.get("type", "object") != "object":
        (site / "type").error("a tool's input_schema must be of type object")
        return False
    broken = [reference for reference in _references(schema) if _pointed_at(schema, reference) is None]
    for reference in broken:
        site.error(f"$ref {reference} points at nothing in this schema", "Only references such as #/$defs/leg work.")
    return not broken


def schema_fields(schema: Schema) -> dict[str, Field]:
    """The arguments that a schema declares, typed as far as patterns and SQL need."""
    fields = {}
    required = {name for part in _parts(schema, schema, ("allOf",)) for name in part.get("required", ())}
    for part in _parts(schema, schema, ("allOf", "anyOf", "oneOf")):
        for name, declared in part.get("properties", {}).items():
            merged = {key: value for piece in _parts(schema, declared, ("allOf",)) for key, value in piece.items()}
            kinds = [str(kind) for kind in as_list(merged.get("type")) if kind not in (None, "null")]
            fields[name] = Field.model_validate(
                {
                    "type": _TYPE_OF_SCHEMA.get(kinds[0], "any") if len(kinds) == 1 else "any",
                    "optional": name not in required or merged.get("type") != kinds[0] if kinds else True,
                    "default": merged.get("default"),
                    "enum": merged.get("enum") or None,
                }
            )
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


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(part)


def _pointed_at(root: Schema, reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError):
        return None
