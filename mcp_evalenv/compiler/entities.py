"""Checks the entities, and settles their fields."""

from collections.abc import Iterable, Mapping

from evalenv_audit.schema import Entity, Field
from evalenv_audit.values import JSON_TYPES
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.compiler.fields import compile_field
from mcp_evalenv.spec.sites import Site

_MOST_FIELDS = 1000
_RESERVED_PREFIXES = ("sqlite_", "evalenv")


def compile_entities(specs: Mapping[str, Entity], site: Site) -> dict[str, Entity]:
    _check_names(specs, site)
    return {name: _compile_entity(name, spec, site / name, specs) for name, spec in specs.items()}


def _compile_entity(name: str, spec: Entity, site: Site, entities: Mapping[str, Entity]) -> Entity:
    if name.lower().startswith(_RESERVED_PREFIXES) or "." in name:
        site.error(
            f"{show(name)} cannot be an entity's name", "Use no dot, and start with neither sqlite_ nor evalenv."
        )
    if not 0 < len(spec.fields) <= _MOST_FIELDS:
        (site / "fields").error(f"an entity has from 1 to {_MOST_FIELDS} fields", "For example: fields: {id: text}")
        return Entity()
    _check_names(spec.fields, site / "fields")
    fields = {key: compile_field(field, site / "fields" / key, entities) for key, field in spec.fields.items()}
    generated = [key for key, field in fields.items() if field.type == "id"]
    key = generated[:1] if generated and "key" not in spec.model_fields_set and "id" not in fields else spec.key
    for extra in generated:
        if key != [extra]:
            mend = "To point at another entity's id, write {references: ENTITY}."
            (site / "fields" / extra).error("the type id is only for a field that is the whole key", mend)
    _check_key(key, fields, site)
    for ignored in spec.ignore:
        if ignored not in fields:
            (site / "ignore").error(f"unknown field {show(ignored)}", suggestion(ignored, fields, "Fields"))
        elif ignored in key:
            (site / "ignore").error(f"{ignored} is part of the key, so it cannot be ignored")
    return Entity(description=spec.description, fields=fields, key=key, ignore=spec.ignore)


def _check_key(key: list[str], fields: Mapping[str, Field], site: Site) -> None:
    if len(set(key)) < len(key):
        (site / "key").error("the key names a field twice")
    for name in key:
        if name not in fields:
            mend = "Add a field `id: id`, or say which is the key with `key:`. " + suggestion(name, fields, "Fields")
            (site / "key").error(f"the key {show(name)} is not among the fields", mend)
        elif fields[name].optional or fields[name].type in JSON_TYPES:
            (site / "fields" / name).error("a key's field can be neither optional nor JSON")


def _check_names(names: Iterable[str], site: Site) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not name.strip() or not name.isprintable() or name.lower() == "_rowid_":
            (site / name).error(f"{show(name)} cannot be a name")
        elif seen.setdefault(name.lower(), name) != name:
            (site / name).error(f"SQL cannot tell {name} from {seen[name.lower()]}", "Rename one of them.")
