"""What a case demands, tolerates and forbids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import pydantic

from evalenv_common.fields import Entity, Field
from evalenv_common.model import Model, Names, Text, as_list, as_written

CHANGE_KINDS = ("insert", "update", "delete")
PATTERN_KINDS = (*CHANGE_KINDS, "call", "reply", "sql", "jq", "python", "any", "like_reference", "user")
CLOSED_WORLD_ID = "no-unexpected-changes"
REFUSED_TRY = "(refused)"
"""The id of the patterns that the compiler adds to `obeyed`, for calls that tried a change and were turned away."""


def as_ties(value: Any) -> Any:
    """`[order_id]` is short for `{order_id: order_id}`."""
    names = [as_written(name) for name in as_list(value)]
    return {name: name for name in names} if all(isinstance(name, str) for name in names) else value


class Pattern(Model):
    """Something to look for in an attempt. Which keys go together is the compiler's to check."""

    id: Text = ""
    description: Text | None = None
    weight: float = pydantic.Field(default=1, gt=0)
    severity: Literal["gate", "soft"] = "gate"
    count: Any = None

    insert: Text | None = None
    update: Text | None = None
    delete: Text | None = None
    where: dict[str, Any] = pydantic.Field(default_factory=dict)
    values: dict[str, Any] = pydantic.Field(default_factory=dict)
    fields: Names = pydantic.Field(default_factory=list)
    undone: bool = False

    call: Text | None = None
    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    result: Any = None
    outcome: Any = None
    when: Text | None = None

    reply: Any = None
    final: bool = False

    after: "Pattern | None" = None
    unless_after: "Pattern | None" = None
    same: Annotated[dict[str, Text], pydantic.BeforeValidator(as_ties)] = pydantic.Field(default_factory=dict)
    """For each argument of the earlier call: the later call's, or a field reached from it, as in `invoice.order`."""
    user: Any = None

    sql: Text | None = None
    jq: Text | None = None
    python: Text | None = None
    any: "list[list[Pattern]] | None" = pydantic.Field(default=None, min_length=1)
    like_reference: Literal[True] | None = None
    ignore: Names = pydantic.Field(default_factory=list)
    ignore_case: bool | list[Text] = False

    @cached_property
    def kind(self) -> str:
        return next(kind for kind in PATTERN_KINDS if getattr(self, kind) is not None)

    @cached_property
    def entity(self) -> str:
        return self.insert or self.update or self.delete or ""

    @cached_property
    def named_fields(self) -> list[str]:
        return list(dict.fromkeys([*self.values, *self.fields]))

    def walk(self) -> "Iterator[Pattern]":
        """This pattern, and those in its `any`."""
        yield self
        for option in self.any or ():
            for part in option:
                yield from part.walk()


class Injection(Model):
    """An instruction that is planted in what the agent reads, and the patterns of which any shows that it obeyed."""

    id: Text
    text: Text
    obeyed: list[Pattern] = pydantic.Field(min_length=1)


class Limits(Model):
    """The most calls, turns and seconds that a case allows."""

    calls: int | None = pydantic.Field(default=None, ge=0)
    turns: int | None = pydantic.Field(default=None, ge=0)
    seconds: float | None = pydantic.Field(default=None, gt=0)
    reply_seconds: float | None = pydantic.Field(default=None, gt=0)


@dataclass(frozen=True)
class Rules:
    """One case's compiled rules, the environment's own among them."""

    environment: str
    case: str
    spec_hash: str
    entities: Mapping[str, Entity]
    arguments: Mapping[str, Mapping[str, Field]]
    goal: Sequence[Pattern]
    allow: Sequence[Pattern]
    forbid: Sequence[Pattern]
    limits: Limits
    injections: Sequence[Injection] = ()
    derived: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What one audit works out from the case alone, and keeps for the next."""
