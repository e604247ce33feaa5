"""Restates a table so that it holds its entity, and so that no change to it escapes a changeset."""

from collections.abc import Mapping

from evalenv_common.fields import Entity, Field
from evalenv_common.values import to_stored
from mcp_evalenv.compiler.imported.ddl import TableText, column_list, folded
from mcp_evalenv.compiler.imported.inference import Inference
from mcp_evalenv.compiler.imported.schema import Column, Schema, Table
from mcp_evalenv.compiler.imported.values import affinity
from mcp_evalenv.compiler.template import sql_type
from mcp_evalenv.engine.conformance import RESPELLED_TYPES
from mcp_evalenv.engine.sql_text import literal, quote

# A changeset tells keys apart by their bytes and then finds their rows with `=`. For these the two can disagree.
_INEXACT_KEY_TYPES = ("number", "money", "any")


def respelled_fields(entity: Entity | None) -> dict[str, Field]:
    fields = entity.fields if entity else {}
    return {folded(name): field for name, field in fields.items() if field.type in RESPELLED_TYPES}


def is_retyped(column: Column, field: Field) -> bool:
    """Whether its affinity would bend the field's values, as DECIMAL stores 15.0 as 15 and then halves it to 7."""
    return field.type != "any" and affinity(column.declared) != ("int" if field.type == "id" else sql_type(field))


class RestatedTable:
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
