"""Checks the entities, and settles their fields."""

from collections.abc import Container, Iterable, Mapping

from evalenv_common.fields import Entity
from evalenv_common.text import show, suggestion
from evalenv_common.values import JSON_TYPES
from mcp_evalenv.compiler.fields import Use, compile_field
from mcp_evalenv.spec.models import MALFORMED_FIELD
from mcp_evalenv.spec.nodes import SpecNode

_MOST_FIELDS = 1000
_RESERVED_PREFIXES = ("sqlite_", "evalenv")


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
