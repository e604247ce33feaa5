"""Calls and row changes as a page shows them: field by field, and of a bounded size."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from evalenv_audit.diff import differences
from evalenv_audit.report import Change, LoggedCall
from evalenv_audit.wording import show_key
from evalenv_common.fields import UNTYPED, Entity, Field
from evalenv_common.text import near_difference, show
from evalenv_common.values import ABSENT, is_number
from mcp_evalenv.results.text.audit import changed_fields
from mcp_evalenv.viewer.views import Data

LONGEST_TEXT = 6000
_LONGEST_CELL = 600
_MOST_FIELDS = 40
_MOST_CHANGES = 10
_ONE_LINE = 100


def clipped(text: str, most: int | None = LONGEST_TEXT) -> str:
    if most is None or len(text) <= most:
        return text
    return f"{text[:most]}… ({len(text) - most:,} more characters)"


def value_text(value: Any, field: Field = UNTYPED, most: int | None = _LONGEST_CELL) -> str:
    """As JSON, so that the text "1" and the number 1 look different."""
    if value is ABSENT or (field.type == "money" and is_number(value)):
        return show(value, field)
    return clipped(json.dumps(value, ensure_ascii=False), most)


def pair_text(old: Any, new: Any, field: Field = UNTYPED, most: int | None = _LONGEST_CELL) -> tuple[str, str]:
    """Two values that differ, so that the difference is seen."""
    if most is not None:
        old, new = near_difference(old, new, _ONE_LINE * 2)
    return value_text(old, field, most), value_text(new, field, most)


def block_text(value: Any, most: int | None = LONGEST_TEXT) -> str:
    line = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_plain = isinstance(value, str) or len(line) <= _ONE_LINE
    return clipped(line if is_plain else json.dumps(value, ensure_ascii=False, indent=2), most)


def change_data(change: Change, entities: Mapping[str, Entity], *, whole: bool = False) -> Data:
    entity = entities[change.entity]
    found = changed_fields(change)
    most = None if whole else _LONGEST_CELL
    fields = []
    for path, old, new in islice(found, None if whole else _MOST_FIELDS):
        before, after = pair_text(old, new, entity.fields.get(path, UNTYPED), most)
        sides = {"before": None if old is ABSENT else before, "after": None if new is ABSENT else after}
        fields.append({"path": path, **sides, "ignored": path in entity.ignore})
    return {
        "entity": change.entity,
        "op": change.op,
        "key": change.key,
        "row": show_key(change.entity, change.key),
        "fields": fields,
        "more_fields": len(found) - len(fields),
    }


def changes_data(changes: Sequence[Change], entities: Mapping[str, Entity]) -> Data:
    shown = [change_data(change, entities) for change in changes[:_MOST_CHANGES]]
    return {"changes": shown, "more_changes": len(changes) - len(shown)}


def arguments_data(args: Any, *, whole: bool = False) -> list[Data]:
    """An invalid call's may be any value at all."""
    most = None if whole else _LONGEST_CELL
    if not isinstance(args, dict) or (len(args) > _MOST_FIELDS and not whole):
        return [] if args is None else [{"name": "(as sent)", "value": value_text(args, most=most)}]
    return [{"name": clipped(name, most), "value": value_text(value, most=most)} for name, value in args.items()]


def argument_differences(sent: Any, wanted: Any) -> list[Data]:
    if not (isinstance(sent, dict) and isinstance(wanted, dict)):
        return []
    found = (
        each for name in wanted | sent for each in differences(name, sent.get(name, ABSENT), wanted.get(name, ABSENT))
    )
    texts = ((path, *pair_text(own, right)) for path, own, right in islice(found, _MOST_FIELDS))
    return [{"path": clipped(path, _LONGEST_CELL), "agent": own, "reference": right} for path, own, right in texts]


def call_data(call: LoggedCall, entities: Mapping[str, Entity], *, whole: bool = False) -> Data:
    most = None if whole else LONGEST_TEXT
    return {
        "kind": "call",
        "n": call.n,
        "tool": call.tool,
        "args": arguments_data(call.args, whole=whole),
        "outcome": call.outcome,
        "result": block_text(call.result, most) if call.outcome == "ok" else None,
        "shown_result": call.shown_result and block_text(call.shown_result, most),
        "injections": call.injections,
        "error": call.error,
        "cause": call.cause,
        "shown": call.shown,
        **changes_data(call.changes, entities),
    }
