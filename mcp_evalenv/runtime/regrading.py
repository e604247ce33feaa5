"""An edited spec's rules, fitted to the world that an attempt pinned."""

from dataclasses import replace

from evalenv_audit.rules import Rules
from evalenv_audit.schema import Field
from evalenv_audit.values import dump_json
from mcp_evalenv.compiler.manifest import stored_form
from mcp_evalenv.errors import EvalEnvError


def fitted_rules(edited: Rules, pinned: Rules) -> Rules:
    """Raises if a rule speaks of something that the attempt did not have, as it could then never match."""
    patterns = dump_json([stored_form(pattern) for pattern in (*edited.goal, *edited.allow, *edited.forbid)])
    for noun, new, old in (
        (
            "entity",
            {name: e.fields for name, e in edited.entities.items()},
            {n: e.fields for n, e in pinned.entities.items()},
        ),
        ("tool", edited.arguments, pinned.arguments),
    ):
        for owner, fields in new.items():
            if owner not in old and dump_json(owner) in patterns and noun == "entity":
                raise _misfit(f"the entity {owner}")
            for name, field in fields.items() if owner in old else ():
                if _type(field) != _type(old[owner].get(name)) and dump_json(name) in patterns:
                    raise _misfit(f"{owner}.{name} as {field.type}")
    entities = {
        name: entity.model_copy(update={"ignore": edited.entities.get(name, entity).ignore})
        for name, entity in pinned.entities.items()
    }
    return replace(edited, entities=entities, arguments={**edited.arguments, **pinned.arguments})


def _type(field: Field | None) -> str | None:
    return field.type if field else None


def _misfit(what: str) -> EvalEnvError:
    return EvalEnvError(
        f"the edited spec's patterns name {what}, which the attempt's own spec did not have\n"
        "  Regrading changes the rules, not the world. Replay the attempt's calls on the edited spec instead."
    )
