"""Lays a case's rows over the seed, and keeps the pages that this changes."""

from collections.abc import Mapping
from functools import partial

import apsw

from evalenv_common.fields import Entity
from evalenv_common.text import show
from evalenv_common.values import to_stored
from mcp_evalenv.compiler.template import RowWriter, check_references, key_test, take_rows
from mcp_evalenv.engine.call_scope import seeded_randomness
from mcp_evalenv.engine.database import Database, InitialState
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.rows import RowSource
from mcp_evalenv.spec.values import BadValue, read_typed


def start_pages(
    initial_state: InitialState, rows: Mapping[str, RowSource | None], node: SpecNode, seeded: set[str]
) -> Pages:
    """`seeded` has the entities whose seed is whole. Rows laid over another would look wrong for what it lacks."""
    if not rows:
        return {}
    entities = initial_state.catalog.entities
    whole = seeded == set(entities)
    database = Database(initial_state, {}, writable=True)
    connection = database.connection
    try:
        connection.execute("begin; pragma defer_foreign_keys = on")
        for name, source in rows.items():
            if name not in entities:
                (node / name).unknown("entity", name, entities, "Entities")
            if name not in seeded:
                whole = False
                continue
            writer = RowWriter(connection, name, entities[name])
            lay_over = partial(_lay_over, connection, writer, name, entities[name], set())
            with seeded_randomness(f"{node.path}/{name}"):
                whole &= take_rows(source, entities[name], lay_over, node.problems)
        if whole:
            _commit(connection, entities, rows, node)
        return database.overlay.dirty.copy()
    except (Fault, apsw.Error) as error:
        node.error(str(error), "Keep bulk data in the entity's own rows.")
        return {}
    finally:
        database.close()


def _commit(
    connection: apsw.Connection, entities: Mapping[str, Entity], rows: Mapping[str, RowSource | None], node: SpecNode
) -> None:
    try:
        connection.execute("commit")
    except apsw.ConstraintError:
        new_errors = node.problems.watch()
        for name, source in rows.items():
            check_references(connection, name, entities, source, set(entities))
        if not new_errors():
            node.error("a row refers to one that does not exist", "Add that row, or correct the reference.")


def _lay_over(
    connection: apsw.Connection,
    writer: RowWriter,
    name: str,
    entity: Entity,
    seen: set[tuple[object, ...]],
    node: SpecNode,
) -> None:
    where, key = key_test(entity.key), stored_key(entity, node)
    shown = "/".join(map(show, key))
    if key in seen:
        node.error(f"duplicate key {shown}: an earlier row of this case has it", "Join the two rows.")
    elif key and connection.execute(f"select 1 from {quote(name)} where {where}", key).fetchall():
        if (unknown := next((column for column in node.value if column not in entity.fields), None)) is not None:
            (node / unknown).unknown("field", unknown, entity.fields)
        elif row := writer.read(node, {column: entity.fields[column] for column in node.value}):
            assignments = ", ".join(f"{quote(column)} = ?" for column in row)
            writer.write(node, f"update {quote(name)} set {assignments} where {where}", row, *key)
    else:
        reason = f"The seed has no {name} {shown}" if key else "It does not give the key of a seed row"
        writer.insert(node, f"{reason}, so this is a new row and needs all its required fields.")
    if key:
        seen.add(key)


def stored_key(entity: Entity, node: SpecNode) -> tuple[object, ...]:
    """Empty if the row does not give its whole key."""
    given = node.value if isinstance(node.value, dict) else {}
    try:
        fields = {name: entity.fields[name] for name in entity.key}
        return tuple(to_stored(f, read_typed(f, given.get(name), lenient=True)) for name, f in fields.items())
    except BadValue:
        return ()
