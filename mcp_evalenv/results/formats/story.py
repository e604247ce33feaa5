"""One attempt as a page tells it: its checks, its calls and messages in order, and its changes. All are bounded."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evalenv_audit.report import AuditReport, Change, Check, Event, LoggedCall, Message, NetChange
from evalenv_audit.schema import UNTYPED, Entity
from evalenv_audit.wording import field_differences, show, show_key
from mcp_evalenv.results.causes import counts, failed_checks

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
    """The first step that did harm, or else the call in which a tool broke."""
    open_checks: Some
    passed_checks: list[str]
    earlier: int
    steps: Sequence[Step]
    later: int
    changes: Some


def story_of(report: AuditReport, entities: Mapping[str, Entity]) -> Story:
    unpassed = [check for check in report.checks if not check.passed]
    unpassed.sort(key=lambda check: (not counts(report, check), check.undecided, check.kind == "goal"))
    harms = [check for check in failed_checks(report) if blames_its_step(check)]
    steps = _steps(report, harms)
    faults = [n for n, step in enumerate(steps) if step.call and step.call.outcome == "fault"]
    at = next((n for n, step in enumerate(steps) if step.breaks), faults[0] if faults else None)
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


def blames_its_step(check: Check) -> bool:
    """Other limits name a call only to say how far the agent had come, and that call may be quite right."""
    return check.kind != "goal" and (check.kind != "limit" or check.id == "limit-calls")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _steps(report: AuditReport, harms: Sequence[Check]) -> list[Step]:
    by_call: dict[int | None, dict[str, None]] = {}
    by_message: dict[int | None, dict[str, None]] = {}
    for check in harms:
        for finding in check.findings:
            found, number = (by_call, finding.call) if finding.message is None else (by_message, finding.message)
            found.setdefault(number, {})[check.id] = None
    placed = [(call.n, 0, Step(call=call, breaks=list(by_call.get(call.n, ())))) for call in report.calls]
    placed += [(event.after_call, 1, Step(event=event)) for event in report.events]
    placed += [
        (message.after_call, 2, Step(message=message, breaks=list(by_message.get(number, ()))))
        for number, message in enumerate(report.messages, 1)
    ]
    return [step for *_, step in sorted(placed, key=lambda entry: entry[:2])]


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
