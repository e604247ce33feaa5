"""Where two values differ, down into JSON."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

from evalenv_common.values import ABSENT, freeze, same_value

_LONGEST_ALIGNED_LIST = 200


class Difference(NamedTuple):
    """One place where two values differ, with both values."""

    path: str
    old: Any
    new: Any


def differences(path: str, old: Any, new: Any) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            if type(part := old.get(key)) is str and part == new.get(key):
                continue
            step = f".{key}" if key.isidentifier() else f"[{key!r}]"
            yield from differences(path + step, old.get(key, ABSENT), new.get(key, ABSENT))
    elif isinstance(old, list) and isinstance(new, list):
        for old_span, new_span in _unequal_spans(old, new):
            for old_index, new_index in zip_longest(old_span, new_span):
                yield from differences(
                    f"{path}[{old_index if new_index is None else new_index}]",
                    ABSENT if old_index is None else old[old_index],
                    ABSENT if new_index is None else new[new_index],
                )
    elif not same_value(old, new):
        yield Difference(path, old, new)


def _unequal_spans(old: list[Any], new: list[Any]) -> list[tuple[range, range]]:
    """Line the lists up, so that one removed item does not read as a change to all after it."""
    if len(old) == len(new) or max(len(old), len(new)) > _LONGEST_ALIGNED_LIST:
        return [(range(len(old)), range(len(new)))]
    aligned = SequenceMatcher(None, list(map(freeze, old)), list(map(freeze, new)), autojunk=False)
    return [(range(a, b), range(c, d)) for tag, a, b, c, d in aligned.get_opcodes() if tag != "equal"]
