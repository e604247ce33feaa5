"""Checks entities and fields, and settles each field's type and literals."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal

from evalenv_common.fields import Entity, Field
from evalenv_common.text import show, suggestion
from evalenv_common.values import JSON_TYPES, compare, is_number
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

_MOST_FIELDS = 1000
_RESERVED_PREFIXES = ("sqlite_", "evalenv")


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


def compile_entities(specs: Mapping[str, Entity], node: SpecNode, tables: Container[str] = ()) -> dict[str, Entity]:
    """Raises `SpecError` if a name or a key is wrong, as no table can then be made to check SQL against.

    `tables` are those of the spec's database. Their names stand, and so do the fields that the spec leaves alone.
    """
    keyed = {name: spec.model_copy(update={"key": key_of(spec)}) for name, spec in specs.items()}
    entities = {name: _compile_entity(spec, node / name, keyed, name in tables) for name, spec in keyed.items()}
    new_errors = node.problems.watch()
    _check_names([name for name in specs if name not in tables], node)
    has_keys = [(_check_key(e, node / n) if n in tables else _check_table(n, e, node / n)) for n, e in entities.items()]
    if new_errors() or not all(has_keys):
        node.problems.raise_any()
    return entities


def key_of(spec: Entity) -> list[str]:
    if "key" in spec.model_fields_set or "id" in spec.fields:
        return spec.key
    return [name for name, field in spec.fields.items() if field.type == "id" and not field.references][:1] or spec.key


def _compile_entity(spec: Entity, node: SpecNode, entities: Mapping[str, Entity], in_database: bool) -> Entity:
    use: Use = "database's column" if in_database else "column"
    written = (node / "fields").value or ()
    fields = {
        name: compile_field(field, node / "fields" / name, entities, use) if name in written else field
        for name, field in spec.fields.items()
    }
    for name, field in fields.items():
        if field.type == "id" and spec.key != [name] and set(spec.key) <= set(fields):
            mend = "To point at another entity's id, write {references: ENTITY}."
            (node / "fields" / name).error("the type id is only for a field that is the whole key", mend)
            fields[name] = MALFORMED_FIELD
    for ignored in spec.ignore:
        if ignored not in fields:
            (node / "ignore").unknown("field", ignored, fields, "Fields")
        elif ignored in spec.key:
            (node / "ignore").error(f"{ignored} is part of the key, so it cannot be ignored", "Take it out.")
    return Entity(description=spec.description, fields=fields, key=spec.key, ignore=spec.ignore)


def _check_table(name: str, entity: Entity, node: SpecNode) -> bool:
    """Whether it has its key."""
    fields = entity.fields
    if name.lower().startswith(_RESERVED_PREFIXES) or "." in name:
        mend = "Use no dot, and start with neither sqlite_ nor evalenv."
        node.error(f"{show(name)} cannot be an entity's name", mend)
    if not 0 < len(fields) <= _MOST_FIELDS:
        (node / "fields").error(f"an entity has from 1 to {_MOST_FIELDS} fields", "For example: fields: {id: text}")
        return False
    _check_names(fields, node / "fields")
    return _check_key(entity, node)


def _check_key(entity: Entity, node: SpecNode) -> bool:
    fields = entity.fields
    if len(set(entity.key)) < len(entity.key):
        (node / "key").error("the key names a field twice", "Name each once.")
    malformed = [key for key, field in fields.items() if field is MALFORMED_FIELD]
    for key in entity.key:
        if key in malformed or (malformed and key not in fields and "key" not in node.value):
            return False
        if key not in fields:
            mend = "Add a field `id: id`, or say which is the key with `key:`. " + suggestion(key, fields, "Fields")
            (node / "key").error(f"the key {show(key)} is not among the fields", mend)
        elif fields[key].optional or fields[key].type in JSON_TYPES:
            mend = "Make it required text or a number, or choose another key."
            (node / "fields" / key).error("a key's field can be neither optional nor JSON", mend)
    return True


def _check_names(names: Iterable[str], node: SpecNode) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not name.strip() or not name.isprintable() or name.lower() == "_rowid_":
            (node / name).error(f"{show(name)} cannot be a name", "Use letters, digits and _.")
        elif seen.setdefault(name.lower(), name) != name:
            (node / name).error(f"SQL cannot tell {name} from {seen[name.lower()]}", "Rename one of them.")
