"""Fields and entities: the types by which values are read, stored and compared."""

from functools import cached_property
from typing import Annotated, Any, Literal

import pydantic

from evalenv_common.model import Model, Names, Text

Row = dict[str, Any]
TypeName = Literal[
    "text", "integer", "number", "boolean", "date", "datetime", "json", "money", "id", "any", "list", "object"
]


def _long_form(value: Any) -> Any:
    """Expand `text?` to `{type: text, optional: true}`."""
    if isinstance(value, str):
        value = {"type": value}
    if isinstance(value, dict) and isinstance(name := value.get("type"), str) and name.endswith("?"):
        return {**value, "type": name[:-1], "optional": True}
    return value


class Field(Model):
    """A column of an entity, or an argument of a tool."""

    type: TypeName = "text"
    optional: bool = False
    default: Any = None
    enum: list[Any] | None = pydantic.Field(default=None, min_length=1)
    min: Any = None
    max: Any = None
    pattern: Text | None = None
    unique: bool = False
    index: bool = False
    references: Text | None = None
    description: Text | None = None
    scale: int = pydantic.Field(default=2, ge=0, le=12)
    items: "Field | None" = None
    fields: "dict[str, Field] | None" = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return _long_form(value)

    @property
    def required(self) -> bool:
        return not self.optional and self.default is None

    @property
    def constrained(self) -> bool:
        return not (self.enum is None and self.min is None and self.max is None and self.pattern is None)


class Entity(Model):
    """A table of an environment: its fields and its key."""

    description: Text | None = None
    fields: dict[str, Field] = pydantic.Field(default_factory=dict)
    key: Annotated[Names, pydantic.Field(min_length=1)] = pydantic.Field(default_factory=lambda: ["id"])
    ignore: Names = pydantic.Field(default_factory=list)

    @cached_property
    def generated_key(self) -> str | None:
        """The key's name if the database numbers the rows itself."""
        field = self.fields.get(self.key[0])
        return self.key[0] if len(self.key) == 1 and field and field.type == "id" else None

    @cached_property
    def keyless(self) -> bool:
        """Whether its rows go by SQLite's rowid, which a deleted row leaves to the next new one."""
        columns = {name.lower() for name in self.fields if name != self.generated_key}
        return self.generated_key == next((name for name in ("rowid", "oid") if name not in columns), "_rowid_")


UNTYPED = Field.model_construct(type="any")
