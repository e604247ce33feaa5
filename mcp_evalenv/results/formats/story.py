"""One attempt as a page tells it: its checks, its calls and messages in order, and its changes. All are bounded."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evalenv_audit.report import AuditReport, Change, Event, LoggedCall, Message, NetChange
from evalenv_audit.wording import field_differences, show_key
from evalenv_common.fields import UNTYPED, Entity
from evalenv_common.text import show
from mcp_evalenv.results.causes import cause_first, cause_of, focus_of, is_harm
from mcp_evalenv.results.timeline import Position, position_of, timeline

MOST_STEPS = 60
MOST_CHECKS = 30
MOST_CHANGES = 20
_MOST_CHANGES_OF_STEP = 5
_MOST_FIELDS = 12


class Some(NamedTuple):
    shown: Sequence[Any]
    more: int


class RowChange(NamedTuple):
    op: str
    row: str
    fields: Some
    """Each a name, its old value and its new one. A row that came or went has only one of the two."""
    unexpected: bool


class Step(NamedTuple):
    call: LoggedCall | None = None
    message: Message | None = None
    event: Event | None = None
    changes: Some = Some((), 0)
    breaks: Sequence[str] = ()
    """The checks that find harm in it."""


class Story(NamedTuple):
    focus: Step | None
    """The step of the failure's cause, or else the call in which a tool broke."""
    open_checks: Some
    passed_checks: list[str]
    earlier: int
    steps: Sequence[Step]
    later: int
    changes: Some


def story_of(report: AuditReport, entities: Mapping[str, Entity]) -> Story:
    unpassed = cause_first(report, (check for check in report.checks if not check.passed))
    order, cause, focus = timeline(report), cause_of(report), focus_of(report)
    steps = _steps(report, order)
    # A limit names a call only to say how far the agent had come, and that call may be quite right.
    at = None if focus is None or (cause and cause.check.kind == "limit") else order.index(focus)
    # Without a step to blame, the end tells most.
    first = max(0, min(len(steps) if at is None else at - MOST_STEPS // 2, len(steps) - MOST_STEPS))
    shown = [_with_changes(step, entities) for step in steps[first : first + MOST_STEPS]]
    return Story(
        focus=None if at is None else shown[at - first],
        open_checks=_some(unpassed, MOST_CHECKS),
        passed_checks=[check.id for check in report.checks if check.passed],
        earlier=first,
        steps=shown,
        later=len(steps) - first - len(shown),
        changes=_changes(sorted(report.changes, key=lambda change: change.expected), entities, MOST_CHANGES),
    )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _steps(report: AuditReport, order: Sequence[Position]) -> list[Step]:
    breaks: dict[Position | None, dict[str, None]] = defaultdict(dict)
    for check in report.checks:
        for finding in check.findings:
            if is_harm(report, check, finding):
                breaks[position_of(finding)][check.id] = None

    def step(position: Position) -> Step:
        if position.kind == "call":
            return Step(call=report.calls[position.n - 1], breaks=list(breaks[position]))
        if position.kind == "message":
            return Step(message=report.messages[position.n - 1], breaks=list(breaks[position]))
        return Step(event=report.events[position.n - 1])

    return list(map(step, order))


def _with_changes(step: Step, entities: Mapping[str, Entity]) -> Step:
    maker = step.call or step.event
    return step._replace(changes=_changes(maker.changes, entities, _MOST_CHANGES_OF_STEP)) if maker else step


def _changes(changes: Sequence[Change], entities: Mapping[str, Entity], most: int) -> Some:
    shown, more = _some(changes, most)
    return Some([_change(change, entities.get(change.entity)) for change in shown], more)


def _change(change: Change, entity: Entity | None) -> RowChange:
    def shown(name: str, value: Any) -> str:
        return show(value, entity.fields.get(name, UNTYPED) if entity else UNTYPED)

    row = change.after or change.before or {}
    names = [name for name in row if not (entity and name in entity.ignore)]
    fields: list[tuple[str, str | None, str | None]]
    if change.before is not None and change.after is not None:
        differences = field_differences(change.before, change.after, names)
        fields = [(path, shown(path, old), shown(path, new)) for path, old, new in differences]
    else:
        values = [(name, shown(name, row[name])) for name in names if name not in change.key and row[name] is not None]
        fields = [(name, None, value) if change.before is None else (name, value, None) for name, value in values]
    unexpected = isinstance(change, NetChange) and not change.expected
    return RowChange(change.op, show_key(change.entity, change.key), _some(fields, _MOST_FIELDS), unexpected)


def _some(items: Sequence[Any], most: int) -> Some:
    return Some(items[:most], max(0, len(items) - most))
