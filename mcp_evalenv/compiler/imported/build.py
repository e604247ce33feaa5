"""Builds the template of a spec that has a `database`, by copying its tables, rows and triggers."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from evalenv_common.fields import Entity, Field
from evalenv_common.text import plural, show
from evalenv_common.values import parse_moment, to_stored
from mcp_evalenv.compiler.imported.ddl import TableText, folded, trigger_on_stored_values
from mcp_evalenv.compiler.imported.inference import (
    STORAGE_CLASSES,
    Inference,
    RuledOut,
    affinity,
    row_name,
    scan,
    stored,
)
from mcp_evalenv.compiler.imported.schema import Column, Part, Schema, Table
from mcp_evalenv.compiler.imported.source import BadDatabase, connect, open_copy, unusable
from mcp_evalenv.compiler.template import add_entities, begin_template, column_list, create_index, sql_type
from mcp_evalenv.engine.call_scope import seeded_randomness
from mcp_evalenv.engine.conformance import RESPELLED_TYPES, Conformer, conforming_triggers
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import literal, quote
from mcp_evalenv.errors import SpecError
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import DEFAULT_CLOCK
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.values import BadValue

# A changeset tells keys apart by their bytes and then finds their rows with `=`. For these the two can disagree.
_INEXACT_KEY_TYPES = ("number", "money", "any")

_CONTENT_TABLE = re.compile(r"""\bcontent\s*=\s*['"`\[]?([^'"`\],)]+)""", re.IGNORECASE)
_CLASSES = {"text": str, "integer": int}


def respelled_fields(entity: Entity | None) -> dict[str, Field]:
    fields = entity.fields if entity else {}
    return {folded(name): field for name, field in fields.items() if field.type in RESPELLED_TYPES}


def is_retyped(column: Column, field: Field) -> bool:
    """Whether its affinity would bend the field's values, as DECIMAL stores 15.0 as 15 and then halves it to 7."""
    return field.type != "any" and affinity(column.declared) != ("int" if field.type == "id" else sql_type(field))


class RestatedTable:
    """An imported table, with the definition that it gets in the template."""

    def __init__(self, table: Table, entities: Mapping[str, Entity], schema: Schema, inference: Inference) -> None:
        self.table, self.entity = table, entities[table.name]
        self.has_rowid = table.has_rowid
        self.new_references: list[str] = []
        """The columns whose `references` only the spec declares."""
        self._text = TableText(table.sql)
        self._numbered = self.entity.generated_key if self.entity.generated_key in table.columns else None
        self._primary_key_stays = False
        self._text.name_referenced_columns({name: t.primary_key for name, t in schema.by_folded_name.items()})
        self._text.respell_in_checks(respelled_fields(self.entity))
        self._restate_key()
        for name, column in table.columns.items():
            field, target = self.entity.fields[name], inference.target(column)
            self._restate_column(column, field, "default" in inference.said(table, name))
            if field.references and field.references != (target and target.name):
                key = column_list(entities[field.references].key)
                self._text.add(f"foreign key ({quote(name)}) references {quote(field.references)} ({key})")
                self.new_references.append(name)
        self.sql = str(self._text)

    @property
    def copied_columns(self) -> list[str]:
        """With the rowid, by which a full-text index or a goal may know a row, unless a column stands for it."""
        is_column = self._numbered or (self.table.key_is_rowid and self._primary_key_stays)
        return [*([] if is_column or not self.table.has_rowid else ["_rowid_"]), *self.table.columns]

    def _restate_key(self) -> None:
        table, entity, text = self.table, self.entity, self._text
        by_rowid = entity.key == [table.rowid_name]
        types = [entity.fields[name].type for name in table.primary_key]
        inexact = table.key_is_collated or table.key_has_nulls or any(kind in _INEXACT_KEY_TYPES for kind in types)
        no_longer_a_rowid = table.key_is_rowid and types != ["integer"]
        conflict = ""
        if table.primary_key and (self._numbered or by_rowid or inexact or no_longer_a_rowid):
            # Without a primary key, changesets follow the rowid, which is never null and has no collation.
            (columns, own_conflict), self.has_rowid = text.take_primary_key(), True
            if table.primary_key == [self._numbered]:
                conflict = own_conflict
            else:
                text.add(f"unique ({columns}){own_conflict}")
        else:
            self._primary_key_stays = True
        if self._numbered:
            text.add(f"primary key ({quote(self._numbered)} autoincrement){conflict}")
        elif not by_rowid and set(entity.key) != set(table.primary_key):
            text.add(f"unique ({column_list(entity.key)})")

    def _restate_column(self, column: Column, field: Field, has_own_default: bool) -> None:
        text, at = self._text, column.position
        if field.type == "id":
            text.set_type(at, "integer")
            return
        if is_retyped(column, field):
            text.set_type(at, sql_type(field))
        in_primary_key = self._primary_key_stays and column.name in self.table.primary_key
        if not column.not_null and (in_primary_key or not field.optional):
            text.add_to_column(at, "not null")
        default = to_stored(field, field.default)
        if has_own_default or (default is not None and field.type != "any" and default != column.default):
            text.add_to_column(at, f"default {'null' if default is None else literal(default)}")
        if field.unique:
            text.add(f"unique ({quote(column.name)})")


class TypesTooStrict(Exception):
    """The stored form of an inferred type breaks one of the database's own constraints."""

    def __init__(self, ruled_out: RuledOut) -> None:
        self.ruled_out = ruled_out


class Copier:
    """Copies an imported database into the template. `node` is the spec's."""

    def __init__(
        self,
        schema: Schema,
        inference: Inference,
        entities: Mapping[str, Entity],
        target: apsw.Connection,
        node: SpecNode,
    ) -> None:
        self._schema, self._inference, self._entities = schema, inference, entities
        self._target, self._node = target, node
        self._tables = [RestatedTable(table, entities, schema, inference) for table in schema.tables.values()]

    def copy(self) -> None:
        """The triggers come last, so that none fires."""
        schema = self._schema
        for restated in self._tables:
            self._create(restated.table.name, restated.sql)
        for part in schema.of_kind("index", "view") + schema.of_kind("virtual"):
            self._create(part.name, part.sql)
        for restated in self._tables:
            self._copy_rows(restated)
        for part in schema.of_kind("shadow"):
            self._copy_shadow(part)
        for part in schema.of_kind("virtual"):
            self._refresh_index(part)
        self._copy_sequences()
        entities = {folded(name): entity for name, entity in self._entities.items()}
        for part in schema.of_kind("trigger"):
            fields = respelled_fields(entities.get(folded(part.table)))
            self._create(part.name, trigger_on_stored_values(part.sql, fields))
        # SQLite fires the newest trigger first, so the database's own find the row in its stored form.
        for restated in self._tables:
            name, entity = restated.table.name, restated.entity
            indexes = [create_index(name, column) for column, field in entity.fields.items() if field.index]
            for sql in (*indexes, *conforming_triggers(name, entity, strict=False, has_rowid=restated.has_rowid)):
                self._create(name, sql)

    def check_references(self) -> None:
        """SQLite enforces foreign keys only if asked, so a database's own rows may well break them."""
        for restated in self._tables:
            name, node = restated.table.name, self._node / "database"
            for column in restated.new_references:
                self._check_reference(restated, column)
            sql = "select parent, count(*) from pragma_foreign_key_check(?) group by parent"
            try:
                for parent, count in self._target.execute(sql, [name]).fetchall():
                    cause = f"{name} has {plural(int(str(count)), 'reference')} to a row that {parent} lacks"
                    node.warn(cause, "They may stay, but a call that writes such a reference is refused.")
            except apsw.SQLError as error:
                node.warn(f"no tool can write to {name}: {error}", "A foreign key must point at a unique key.")

    def _check_reference(self, restated: RestatedTable, column: str) -> None:
        table, target = restated.table, str(restated.entity.fields[column].references)
        sql = (
            f"select {quote(column)}, {column_list(table.identity)} from {quote(table.name)} where {quote(column)} "
            f"not in (select {column_list(self._entities[target].key)} from {quote(target)}) "
            f"and {quote(column)} is not null limit 1"
        )
        for value, *identity in self._target.execute(sql).fetchall():
            cause = f"{table.name}.{column}, in {row_name(table, identity)}: {target} has no row {show(value)}"
            self._node_of(table.name, column).error(cause, "Add that row, or leave `references` out.")

    def _create(self, name: str, sql: str) -> None:
        try:
            self._target.execute(sql, can_cache=False)
        except apsw.SQLError as error:
            raise unusable(error, name) from None

    def _node_of(self, table: str, column: str | None = None) -> SpecNode:
        node = self._node / "entities" / table
        if node.value is None:
            return self._node / "database"
        return node if column is None else node / "fields" / column

    def _copy_rows(self, restated: RestatedTable) -> None:
        table, names = restated.table, restated.copied_columns
        readers = [_reader(restated.entity.fields.get(name, Field(type="id"))) for name in names]
        identity, name = (), ""

        def rows() -> Iterator[list[Any]]:
            nonlocal identity, name
            for identity, values in scan(self._schema, table, names):  # noqa: B007
                row = []
                for name, read, value in zip(names, readers, values, strict=True):  # noqa: B007
                    row.append(read(value))
                yield row

        try:
            self._target.executemany(_insert(table.name, names), rows())
        except BadValue as error:
            mend = "Correct the data, or loosen what the spec says of this field."
            cause = f"{table.name}.{name}, in {row_name(table, identity)}: {str(error).rstrip('.')}"
            self._node_of(table.name, name).error(cause, mend)
        except (apsw.ConstraintError, apsw.SQLError) as error:
            self._loosen(restated, f"in {row_name(table, identity)}, its stored form breaks a constraint", str(error))
            cause = f"{table.name}, in {row_name(table, identity)}: {error}"
            self._node_of(table.name).error(cause, "Correct the data, or loosen the key, the type or the constraint.")

    def _loosen(self, restated: RestatedTable, cause: str, error: str) -> None:
        """Raises `TypesTooStrict` if a type that we chose may be to blame."""
        table, fields = restated.table, restated.entity.fields
        chosen = [name for name in table.columns if self._inference.is_inferred(table, name)]
        respelled = [name for name in chosen if fields[name].type in RESPELLED_TYPES]
        changed = [name for name in chosen if name in respelled or is_retyped(table.columns[name], fields[name])]
        named = [name for name in changed if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", error, re.IGNORECASE)]
        if suspects := [name for name in named if name in respelled] or named or respelled or changed:
            raise TypesTooStrict({(table.name, name, fields[name].type): cause for name in suspects})

    def _copy_shadow(self, part: Part) -> None:
        if not self._target.table_exists("main", part.name):
            self._create(part.name, part.sql)
        source = self._schema.connection
        names = [str(name) for (name,) in source.execute("select name from pragma_table_info(?)", [part.name])]
        self._target.execute(f"delete from {quote(part.name)}")
        self._target.executemany(_insert(part.name, names), source.execute(f"select * from {quote(part.name)}"))

    def _refresh_index(self, part: Part) -> None:
        """A full-text index over respelled values would no longer match its table."""
        content = _CONTENT_TABLE.search(part.sql)
        if table := self._schema.by_folded_name.get(folded(content[1].strip()) if content else ""):
            indexed = self._target.execute("select name from pragma_table_info(?)", [part.name]).fetchall()
            if any(folded(str(name)) in respelled_fields(self._entities[table.name]) for (name,) in indexed):
                self._create(part.name, f"insert into {quote(part.name)} ({quote(part.name)}) values ('rebuild')")

    def _copy_sequences(self) -> None:
        """A number that a deleted row had stays used."""
        with suppress(apsw.SQLError):
            for name, last in self._schema.connection.execute("select name, seq from sqlite_sequence").fetchall():
                self._target.execute("delete from sqlite_sequence where name = ? and seq <= ?", [name, last])
                absent = "not exists (select 1 from sqlite_sequence where name = ?1)"
                self._target.execute(f"insert into sqlite_sequence select ?1, ?2 where {absent}", [name, last])


def _insert(table: str, columns: list[str]) -> str:
    """With `or abort`, as a table's own `on conflict replace` would lose a row in silence."""
    return f"insert or abort into {quote(table)} ({column_list(columns)}) values ({', '.join('?' * len(columns))})"


def _reader(field: Field) -> Callable[[Any], Any]:
    read = partial(stored, field, lenient=True)
    if field.constrained or (kind := _CLASSES.get(STORAGE_CLASSES.get(field.type, ""))) is None:
        return read
    return lambda value: value if type(value) is kind else read(value)


def build_from_database(loaded: LoadedSpec, template: Path) -> tuple[dict[str, Entity], set[str]]:
    """The entities, and those whose rows all went in. Raises `SpecError` if the database cannot be taken whole."""
    problems, clock = loaded.node.problems, _clock(loaded.spec.clock)
    known_warnings = len(problems.warnings)
    ruled_out: RuledOut = {}
    try:
        with seeded_randomness("template"), _open(loaded, clock) as source:
            schema = Schema(source)
            while True:
                try:
                    return _build(loaded, schema, ruled_out, template, clock)
                except TypesTooStrict as found:
                    ruled_out |= found.ruled_out
                    del problems.warnings[known_warnings:]
                    template.unlink()
    except BadDatabase as error:
        (loaded.node / "database").error(f"{loaded.spec.database} {error.cause}", error.mend)
    except Fault as error:
        (loaded.node / "database").error(f"a trigger or a default of {loaded.spec.database} failed: {error}")
    except SpecError as error:
        problems.errors += [problem for problem in error.problems if problem not in problems.errors]
    raise problems.as_error()


def _open(loaded: LoadedSpec, clock: datetime) -> AbstractContextManager[apsw.Connection]:
    if not loaded.is_postgres:
        return open_copy(loaded.database, clock)
    from mcp_evalenv.postgres.loaded import loaded_dump

    try:
        return closing(loaded_dump(loaded.database[0]).as_sqlite())
    except apsw.Error as error:
        mend = "The audit reads it in SQLite, where names that differ only in letter case are the same. Rename one."
        raise BadDatabase(f"cannot be audited: {error}", mend) from None


def _build(
    loaded: LoadedSpec, schema: Schema, ruled_out: RuledOut, template: Path, clock: datetime
) -> tuple[dict[str, Entity], set[str]]:
    problems = loaded.node.problems
    new_errors = problems.watch()
    inference = Inference(schema, loaded.spec.entities, loaded.node, ruled_out)
    entities = inference.entities()
    with closing(connect(template, clock)) as connection:
        Conformer(connection, entities)
        begin_template(connection)
        copier = Copier(schema, inference, entities, connection, loaded.node)
        copier.copy()
        if new_errors():
            problems.raise_any()
        seeded = add_entities(connection, entities, loaded.seed_rows, problems, schema.tables)
        if seeded == set(entities):
            copier.check_references()
        connection.execute("commit")
    return entities, seeded


def _clock(text: str) -> datetime:
    """A wrong one is reported with the cases."""
    try:
        return parse_moment(text)
    except ValueError:
        return parse_moment(DEFAULT_CLOCK)
