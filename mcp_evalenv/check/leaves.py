"""The single values inside a call's arguments or its result."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalenv_common.fields import UNTYPED, Field

Way = tuple[str | int, ...]


class Leaf(NamedTuple):
    """One single value inside a JSON value, with the path to it."""

    way: Way
    field: Field
    value: Any

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.way) if isinstance(part, str)), "")

    @property
    def path(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.way).lstrip(".")


def parts_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    """Every value, lists and objects too, the shallower ones first."""
    level = [Leaf((), Field.model_construct(type="object", fields=fields), args)]
    while level := [part for leaf in level for part in _inside(leaf)]:
        yield from level


def leaves_of(args: Any, fields: Mapping[str, Field]) -> Iterator[Leaf]:
    if not isinstance(args, dict | list):
        return iter([] if args is None else [Leaf((), UNTYPED, args)])
    return (leaf for leaf in parts_of(args, fields) if not isinstance(leaf.value, dict | list | None))


def _inside(leaf: Leaf) -> list[Leaf]:
    way, field, value = leaf
    if isinstance(value, dict):
        return [Leaf((*way, name), (field.fields or {}).get(name, UNTYPED), part) for name, part in value.items()]
    if isinstance(value, list):
        return [Leaf((*way, index), field.items or UNTYPED, item) for index, item in enumerate(value)]
    return []


def with_value(data: Any, way: Way, value: Any) -> Any:
    """A copy that has another value at the end of the way."""
    if not way:
        return value
    copy = data.copy()
    copy[way[0]] = with_value(data[way[0]], way[1:], value)
    return copy
