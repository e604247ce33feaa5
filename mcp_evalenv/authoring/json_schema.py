"""The spec's JSON Schema, for editors. The keys come from the models, and the short forms from their validators."""

from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from evalenv_audit.evidence import Outcome
from evalenv_audit.patterns.matchers import MESSAGE_OPERATORS
from evalenv_audit.rules import as_ties
from evalenv_common.fields import TypeName
from evalenv_common.model import as_list, as_written
from mcp_evalenv.authoring.key_help import KEY_HELP
from mcp_evalenv.spec.models import Spec
from mcp_evalenv.spec.rows import RowFile

Schema = dict[str, Any]

# The newest draft that YAML editors all read.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_REFERENCE = "#/definitions/{model}"
_TEXT = ("string", "number", "boolean")
_LITERAL = (*_TEXT, "null", "array")


def spec_schema() -> dict[str, Any]:
    """Checks a spec's shape. What its names refer to is the compiler's to check."""
    _, made = models_json_schema(
        [(Spec, "validation"), (RowFile, "validation")], ref_template=_REFERENCE, schema_generator=_WithShortForms
    )
    definitions: dict[str, Schema] = made["$defs"] | {"TextFile": _text_file(), "Operators": _operators()}
    for (model, key), schema in _read_outside_the_models().items():
        definitions[model]["properties"][key] = schema
    for model, definition in definitions.items():
        definition.pop("description", None)
        definition.pop("title", None)
        keys = definition["properties"]
        definition["properties"] = {key: _described(keys[key], KEY_HELP.get(model, {}).get(key)) for key in keys}
    definitions["Field"] = {"anyOf": [_type_names(), definitions["Field"]]}
    definitions["Matcher"] = {"anyOf": [{"type": [*_LITERAL]}, _ref("Operators")]}
    top = definitions.pop("Spec")
    top["properties"]["tools"]["propertyNames"] = {"pattern": "^[a-z][a-z0-9_]{0,47}$"}
    return {"$schema": _DRAFT, "title": "env_spec.yaml", **top, "definitions": definitions}


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full, widen = self.generate_inner(schema["schema"]), schema["function"]["function"]
        if widen is as_written:
            return full | {"type": [*_TEXT]}
        if widen is as_list:
            return {"anyOf": [full["items"], full]}
        if widen is as_ties:
            return {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}, full]}
        if _makes_mapping_of_text(widen):
            return {"anyOf": [{"type": [*_TEXT]}, full]}
        return full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def _makes_mapping_of_text(validator: Any) -> bool:
    """A model's own validators are left out: what they make of a bare word is not free text."""
    return not hasattr(validator, "__self__") and isinstance(validator("text"), dict)


def _read_outside_the_models() -> dict[tuple[str, str], Schema]:
    """Keys to which the loader or the compiler gives more of a shape than their models do."""
    text_or_file = {"anyOf": [{"type": [*_TEXT]}, _ref("TextFile")]}
    rows = {"anyOf": [{"type": ["array", "null"], "items": {"type": "object"}}, _ref("RowFile")]}
    outcome = {"enum": list(get_args(Outcome))}
    # No `type`, since YAML 1.1 reads a moment as a timestamp, for which JSON has none.
    moment = {"not": {"type": ["object", "array", "number", "boolean"]}}
    return {
        ("Spec", "version"): {"enum": [1, "1"]},
        ("Spec", "clock"): moment,
        ("Spec", "policy"): text_or_file,
        ("Spec", "database"): {"anyOf": [{"type": [*_TEXT]}, _closed({"postgres": {"type": "string"}})]},
        ("CaseSpec", "clock"): moment,
        ("EventSpec", "at"): moment,
        ("AnswerSpec", "asked"): _ref("Matcher"),
        ("CaseSpec", "task"): text_or_file,
        ("CaseJudge", "prompt"): text_or_file,
        ("CaseSpec", "rows"): _mapping(rows),
        ("EntitySpec", "rows"): rows,
        ("Field", "type"): _type_names(),
        ("Pattern", "outcome"): {"anyOf": [outcome, {"type": "array", "items": outcome}, _ref("Operators")]},
        **{("Pattern", key): _mapping(_ref("Matcher")) for key in ("where", "values", "args")},
        **{("Pattern", key): _ref("Matcher") for key in ("reply", "user", "count")},
    }


def _type_names() -> Schema:
    return {"enum": [name + mark for mark in ("", "?") for name in get_args(TypeName)]}


def _text_file() -> Schema:
    return _closed({"file": {"type": "string"}}) | {"required": ["file"]}


def _operators() -> Schema:
    matcher = _ref("Matcher")
    operands = {
        **dict.fromkeys(("not", "some"), matcher),
        **dict.fromkeys(("in", "unordered"), {"type": "array", "items": matcher}),  # noqa: RUF024 - never changed
        **dict.fromkeys(("row", "has"), _mapping(matcher)),
    }
    return _closed({name: operands.get(name, {}) for name in MESSAGE_OPERATORS}) | {"minProperties": 1}


def _described(schema: Schema, text: str | None) -> Schema:
    # This draft ignores whatever stands beside a `$ref`.
    shown = {"allOf": [schema]} if "$ref" in schema else dict(schema)
    if shown.get("default") in (None, ""):
        shown.pop("default", None)
    return shown | ({"description": text} if text else {})


def _ref(model: str) -> Schema:
    return {"$ref": _REFERENCE.format(model=model)}


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _closed(keys: dict[str, Schema]) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": keys}
