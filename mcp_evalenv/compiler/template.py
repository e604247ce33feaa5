"""Builds the template database from the entities and their seed rows, and lays a case's rows over it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw

from evalenv_common.fields import Entity, Field, Row
from evalenv_common.text import listing, show
from evalenv_common.values import freeze, to_shown, to_stored
from mcp_evalenv.compiler.entities import report
from mcp_evalenv.engine.call_scope import seeded_randomness
from mcp_evalenv.engine.conformance import conforming_triggers
from mcp_evalenv.engine.database import Database, InitialState
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.overlay import PAGE_SIZE, Pages
from mcp_evalenv.engine.sql_text import literal, quote
from mcp_evalenv.errors import Refusal, SpecError
from mcp_evalenv.limits import BAD_ROWS_SHOWN
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.rows import RowSource
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue, read_fields, read_typed

# INT rather than INTEGER: as a key that would be the rowid, and sort the rows and number them unasked.
_SQL_TYPES = {"integer": "int", "boolean": "int", "number": "real", "money": "real", "any": "any"}
_SETTINGS = f"""
    pragma page_size = {PAGE_SIZE}; pragma auto_vacuum = none; pragma journal_mode = off; pragma synchronous = off;
    pragma foreign_keys = off; pragma recursive_triggers = off; pragma user_version = 1
"""
_FILLED_BY_SQLITE = """
    select name from pragma_table_info(?1)
    where dflt_value is not null or (pk and not exists (select 1 from pragma_index_list(?1) where origin = 'pk'))
"""


def build_template(
    path: Path, entities: Mapping[str, Entity], rows: Mapping[str, RowSource | None], problems: Problems
) -> set[str]:
    """The entities whose rows all went in."""
    with closing(apsw.Connection(str(path))) as connection:
        begin_template(connection)
        clean = add_entities(connection, entities, rows, problems)
        connection.execute("commit")
    return clean


def begin_template(connection: apsw.Connection) -> None:
    connection.execute(_SETTINGS).fetchall()
    connection.execute("begin")


def add_entities(
    connection: apsw.Connection,
    entities: Mapping[str, Entity],
    rows: Mapping[str, RowSource | None],
    problems: Problems,
    existing: Container[str] = (),
) -> set[str]:
    """Those that are `existing` have their tables already, and only gain rows."""
    new = {name: entity for name, entity in entities.items() if name not in existing}
    for name, entity in new.items():
        connection.execute(_create_table(name, entity, entities))
    clean = set(entities) - set(rows)
    for name, source in rows.items():
        if take_rows(source, entities[name], RowWriter(connection, name, entities[name]).insert, problems):
            clean.add(name)
    for name, entity in new.items():
        for sql in (*_create_indexes(name, entity), *conforming_triggers(name, entity)):
            connection.execute(sql)
    for name in [name for name in rows if name in clean]:
        check_references(connection, name, entities, rows[name], clean)
    return clean


def sql_type(field: Field) -> str:
    return _SQL_TYPES.get(field.type, "text")


def column_list(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def key_test(names: Iterable[str]) -> str:
    return " and ".join(f"{quote(name)} = ?" for name in names)


def create_index(name: str, column: str) -> str:
    return f"create index {quote(f'evalenv {name}.{column}')} on {quote(name)} ({quote(column)})"


def take_rows(source: RowSource | None, entity: Entity, take: Callable[[SpecNode], None], problems: Problems) -> bool:
    """Whether all were taken. Each cause is reported once."""
    errors, known_problems = problems.errors, len(problems.errors)
    try:
        for node in source(entity) if source else ():
            before = len(errors)
            take(node)
            if len(errors) > before:
                if errors[-1].cause in [earlier.cause for earlier in errors[known_problems:before]]:
                    errors.pop()
                if len(errors) - known_problems >= BAD_ROWS_SHOWN:
                    break
    except SpecError as error:
        problems.absorb(error)
    return source is not None and len(errors) == known_problems


class RowWriter:
    """Checks an author's rows and inserts them."""

    def __init__(self, connection: apsw.Connection, name: str, entity: Entity) -> None:
        self._connection, self._name = connection, name
        self._fields = dict(entity.fields)
        if generated := entity.generated_key:
            self._fields[generated] = Field(type="integer", optional=True)
        self._insert = self._insert_of(entity.fields)
        self._computed = [
            column
            for (column,) in connection.execute(_FILLED_BY_SQLITE, [name])
            if column in entity.fields and column != generated and entity.fields[column].default is None
        ]
        """Columns of a database's own that it fills when a row leaves them out, as with the current time."""

    def insert(self, node: SpecNode, if_missing: str = "Give each a value, or make the field optional.") -> None:
        fields, sql = self._fields, self._insert
        if self._computed and isinstance(node.value, dict):
            fields = {name: f for name, f in fields.items() if name in node.value or name not in self._computed}
            sql = self._insert_of(fields)
        if (row := self.read(node, fields, if_missing)) is not None:
            self.write(node, sql, row)

    def _insert_of(self, columns: Iterable[str]) -> str:
        names = list(map(quote, columns))
        values = f"({', '.join(names)}) values ({', '.join('?' * len(names))})" if names else "default values"
        return f"insert into {quote(self._name)} {values}"

    def read(self, node: SpecNode, fields: Mapping[str, Field], if_missing: str = "") -> Row | None:
        if not isinstance(node.value, dict):
            cause = f"a row is a mapping of fields to values, and this is {describe(node.value)}"
            node.error(cause, f"Fields: {listing(list(fields))}")
            return None
        try:
            return read_fields(fields, node.value, lenient=True)
        except RecursionError:
            node.error("a value is too deeply nested")
        except BadValue as error:
            error.mend = error.mend or (if_missing if error.cause.startswith("missing") else "")
            report(error, node)
        return None

    def write(self, node: SpecNode, sql: str, row: Row, *more: object) -> None:
        try:
            values = [to_stored(self._fields[name], value) for name, value in row.items()]
            self._connection.execute(sql, [*values, *more])
        except apsw.ConstraintError as error:
            kind, _, columns = str(error).partition(": ")
            names = [column.removeprefix(f"{self._name}.") for column in columns.split(", ")]
            if kind.startswith("UNIQUE") and all(name in row for name in names):
                shared = " and ".join(f"{name} {show(row[name])}" for name in names)
                (node / names[0]).error(f"duplicate {shared}: another row of {self._name} has it", "Keep one of them.")
            else:
                node.error(str(error))
        except (apsw.TooBigError, apsw.SQLError, Refusal, ValueError, RecursionError) as error:
            node.error(f"the row cannot be stored: {error}")


def check_references(
    connection: apsw.Connection, name: str, entities: Mapping[str, Entity], rows: RowSource | None, targets: set[str]
) -> None:
    """Name the rows that refer to a missing row of one of the targets."""
    for column, field in entities[name].fields.items():
        if field.references not in targets:
            continue
        key = f"select 1 from {quote(field.references)} as target where {quote(entities[field.references].key[0])}"
        own = f"own.{quote(column)}"
        sql = f"select distinct {own} from {quote(name)} as own where {own} is not null and not exists ({key} = {own})"
        # Not only the first few: a database's own rows may dangle too, and have no place to be named at.
        dangling = {freeze(to_shown(field, value)) for (value,) in connection.execute(sql)}
        unnamed = BAD_ROWS_SHOWN
        for node in rows(entities[name]) if dangling and rows else ():
            if freeze(value := _value_of(node, column, field)) in dangling:
                dangling.remove(freeze(value))
                (node / column).error(f"{field.references} has no row {show(value)}", "Add that row, or correct this.")
                if not (unnamed := unnamed - 1):
                    break


def _value_of(node: SpecNode, column: str, field: Field) -> object:
    try:
        value = node.value.get(column)
        return field.default if value is None else read_typed(field, value, lenient=True)
    except BadValue:
        return None


def _create_table(name: str, entity: Entity, entities: Mapping[str, Entity]) -> str:
    parts = [_column(column, field, entities) for column, field in entity.fields.items()]
    if not entity.generated_key:
        parts.append(f"primary key ({column_list(entity.key)})")
    return f"create table {quote(name)} ({', '.join(parts)}) strict"


def _column(name: str, field: Field, entities: Mapping[str, Entity]) -> str:
    if field.type == "id":
        return f"{quote(name)} integer primary key autoincrement"
    words = [quote(name), sql_type(field)]
    if not field.optional:
        words.append("not null")
    if field.default is not None:
        words.append(f"default {literal(to_stored(field, field.default))}")
    if field.unique:
        words.append("unique")
    if field.references:
        words.append(f"references {quote(field.references)} ({quote(entities[field.references].key[0])})")
    return " ".join(words)


def _create_indexes(name: str, entity: Entity) -> Iterator[str]:
    for column, field in entity.fields.items():
        if (field.index or field.references) and not field.unique and column != entity.key[0]:
            yield create_index(name, column)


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
