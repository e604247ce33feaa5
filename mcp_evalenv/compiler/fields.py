"""Checks a field's declaration, and settles its type and its literals."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from evalenv_common.fields import Entity, Field
from evalenv_common.values import compare, is_number
from mcp_evalenv.spec.models import MALFORMED_FIELD
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import MEASURED_BY_LENGTH, MOMENTS, NUMERIC, BadValue, read_typed, read_value

Use = Literal["column", "database's column", "argument", "part of a column", "step's column"]

_NO_EFFECT: dict[Use, tuple[str, ...]] = {
    "column": (),
    "database's column": (),
    "argument": ("unique", "index"),
    "part of a column": ("unique", "index", "references"),
    "step's column": ("unique", "index", "default", "enum", "min", "max", "pattern"),
}
_COLUMNS = ("column", "database's column")
_LENGTH = Field(type="integer", min=0)
_TYPES_THAT_TAKE = {
    "scale": ("money",),
    "items": ("list",),
    "fields": ("object",),
    "pattern": ("text",),
    **dict.fromkeys(("min", "max"), (*NUMERIC, *MOMENTS, *MEASURED_BY_LENGTH)),
}


def report(error: BadValue, node: SpecNode) -> None:
    for part in error.way:
        node /= part
    (node if error.unknown is None else node / error.unknown).error(error.cause, error.mend)


def check_regex(pattern: str, node: SpecNode) -> bool:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        node.error(f"not a valid regular expression: {error}", "Single quotes keep backslashes as they are.")
        return False
    return True


def compile_field(field: Field, node: SpecNode, entities: Mapping[str, Entity], use: Use = "argument") -> Field:
    """`MALFORMED_FIELD` once a problem with it is reported."""
    if field is MALFORMED_FIELD:
        return field
    new_errors = node.problems.watch()
    settled: dict[str, Any] = _referenced_type(field, node, entities)
    _check_keys(field, settled.get("type", field.type), node, use)
    if field.pattern is not None:
        check_regex(field.pattern, node / "pattern")
    inner: Use = "part of a column" if use in _COLUMNS else use
    if field.items:
        settled["items"] = compile_field(field.items, node / "items", entities, inner)
        if field.items.default is not None:
            (node / "items" / "default").error("default has no effect on a list's items", "Put it beside `items`.")
    if field.fields:
        settled["fields"] = {
            name: compile_field(part, node / "fields" / name, entities, inner) for name, part in field.fields.items()
        }
    if not new_errors():
        field = _with_literals(field.model_copy(update=settled), node)
    return field if not new_errors() else MALFORMED_FIELD


def _check_keys(field: Field, kind: str, node: SpecNode, use: Use) -> None:
    given = [key for key in Field.model_fields if key in field.model_fields_set and getattr(field, key) is not None]
    for key in given:
        if kind not in (kinds := _TYPES_THAT_TAKE.get(key, (kind,))):
            (node / key).error(f"{key} does not apply to the type {kind}", f"It is for: {', '.join(kinds)}")
        elif key in _NO_EFFECT[use] and getattr(field, key) is not False:
            mend = "Put it on an entity's own field, or test it in a `require` step."
            (node / key).error(f"{key} has no effect on {'an' if use == 'argument' else 'a'} {use}", mend)
        elif key == "default" and kind == "id" and use in _COLUMNS:
            (node / key).error("a generated id has no default", "Remove it.")
    if use == "column" and field.type == "any":
        node.error("an entity's field cannot be of the type any", "For values of any shape, use json.")
    if "type" not in given and "references" not in given:
        typed = [value for value in (field.default, *(field.enum or ())) if is_number(value) or isinstance(value, bool)]
        if typed or field.min is not None or field.max is not None:
            effect = "its values are too" if typed else "min and max count its characters"
            node.warn(f"with no type this is text, so {effect}", "Add `type:`.")


def _referenced_type(field: Field, node: SpecNode, entities: Mapping[str, Entity]) -> dict[str, Any]:
    if field.references is None:
        return {}
    target = entities.get(field.references)
    if target is None:
        (node / "references").unknown("entity", field.references, entities)
        return {"references": None}
    if len(target.key) > 1:
        cause = f"{field.references} has a key of several fields, so no one field can refer to it"
        (node / "references").error(cause, "Give it a key of one field, or leave `references` out.")
        return {"references": None}
    key = target.fields.get(target.key[0], MALFORMED_FIELD)
    # A key may itself be a reference, as in a one-to-one table. The bound ends a circle of those.
    for _ in entities:
        if "type" not in key.model_fields_set and (further := entities.get(key.references or "")):
            key = further.fields.get(further.key[0], MALFORMED_FIELD)
    kind = "integer" if key.type == "id" else key.type
    if "type" in field.model_fields_set and field.type not in (kind, "id") and kind != "any":
        cause = f"the type is {field.type}, but the key of {field.references} is {kind}"
        (node / "type").error(cause, "Leave the type out: it follows from `references`.")
    return {"type": kind, "scale": key.scale}


def _with_literals(field: Field, node: SpecNode) -> Field:
    def read(key: str, reader: Any) -> None:
        try:
            if (value := getattr(field, key)) is not None:
                setattr(field, key, reader(value))
        except BadValue as error:
            report(error, node / key)
            setattr(field, key, None)

    bound = _LENGTH if field.type in MEASURED_BY_LENGTH else Field(type=field.type, scale=field.scale)
    read("min", lambda value: read_value(bound, value, lenient=True))
    read("max", lambda value: read_value(bound, value, lenient=True))
    read("enum", lambda choices: [read_typed(field, choice, lenient=True) for choice in choices])
    read("default", lambda value: read_value(field, value, lenient=True))
    if compare(field, field.min, field.max) == 1:
        (node / "min").error("min is greater than max, so no value fits", "Swap them.")
    if "default" in field.model_fields_set and (node / "default").value is None:
        field.optional = True
    return field
