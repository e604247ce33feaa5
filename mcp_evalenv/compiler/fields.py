"""Checks a field's declaration, and settles its type and its literals."""

import re
from collections.abc import Mapping
from typing import Any

from evalenv_audit.schema import Entity, Field
from evalenv_audit.values import compare
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.spec.sites import Site
from mcp_evalenv.spec.values import MEASURED_BY_LENGTH, BadValue, read_typed, read_value

ORDERED_TYPES = ("integer", "id", "number", "money", "date", "datetime")

_LENGTH = Field(type="integer", min=0)
_TYPES_THAT_TAKE = {
    "scale": ("money",),
    "items": ("list",),
    "fields": ("object",),
    "pattern": ("text",),
    "min": (*ORDERED_TYPES, *MEASURED_BY_LENGTH),
    "max": (*ORDERED_TYPES, *MEASURED_BY_LENGTH),
}


def report(error: BadValue, site: Site) -> None:
    for part in error.way:
        site /= part
    site.error(error.cause, error.mend)


def check_regex(pattern: str, site: Site) -> bool:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        site.error(f"not a valid regular expression: {error}", "Single quotes keep backslashes as they are.")
        return False
    return True


def compile_field(field: Field, site: Site, entities: Mapping[str, Entity]) -> Field:
    settled: dict[str, Any] = _referenced_type(field, site, entities)
    kind = settled.get("type", field.type)
    for key, kinds in _TYPES_THAT_TAKE.items():
        if key in field.model_fields_set and kind not in kinds:
            (site / key).error(f"{key} does not apply to the type {kind}", f"It is for: {', '.join(kinds)}")
            return Field(type=kind, optional=field.optional)
    if field.pattern is not None and not check_regex(field.pattern, site / "pattern"):
        settled["pattern"] = None
    if field.items:
        settled["items"] = compile_field(field.items, site / "items", entities)
    if field.fields:
        settled["fields"] = {
            name: compile_field(part, site / "fields" / name, entities) for name, part in field.fields.items()
        }
    return _with_literals(field.model_copy(update=settled), site)


def _referenced_type(field: Field, site: Site, entities: Mapping[str, Entity]) -> dict[str, Any]:
    if field.references is None:
        return {}
    target = entities.get(field.references)
    if target is None:
        (site / "references").error(f"unknown entity {show(field.references)}", suggestion(field.references, entities))
        return {"references": None}
    if len(target.key) > 1:
        (site / "references").error(f"{field.references} has a key of several fields, so no one field can refer to it")
        return {"references": None}
    key = target.fields.get(target.key[0], Field())
    # A key may itself be a reference, as in a one-to-one table. The bound ends a circle of those.
    for _ in entities:
        if "type" not in key.model_fields_set and (further := entities.get(key.references or "")):
            key = further.fields.get(further.key[0], Field())
    kind = "integer" if key.type == "id" else key.type
    if "type" in field.model_fields_set and field.type not in (kind, "id"):
        cause = f"the type is {field.type}, but the key of {field.references} is {kind}"
        (site / "type").error(cause, "Leave the type out: it follows from `references`.")
    return {"type": kind, "scale": key.scale}


def _with_literals(field: Field, site: Site) -> Field:
    def read(key: str, reader: Any) -> None:
        try:
            if (value := getattr(field, key)) is not None:
                setattr(field, key, reader(value))
        except BadValue as error:
            report(error, site / key)
            setattr(field, key, None)

    bound = _LENGTH if field.type in MEASURED_BY_LENGTH else Field(type=field.type, scale=field.scale)
    read("min", lambda value: read_value(bound, value, lenient=True))
    read("max", lambda value: read_value(bound, value, lenient=True))
    read("enum", lambda choices: [read_typed(field, choice, lenient=True) for choice in choices])
    read("default", lambda value: read_value(field, value, lenient=True))
    if compare(field, field.min, field.max) == 1:
        (site / "min").error("min is greater than max, so no value fits")
    if "default" in field.model_fields_set and (site / "default").value is None:
        field.optional = True
    return field
