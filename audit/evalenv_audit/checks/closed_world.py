"""The check that nothing changed but what a goal accounts for or an `allow` tolerates."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.checks.goals import GoalResults
from evalenv_audit.checks.requirements import explained, units_finding
from evalenv_audit.context import AuditContext, FoldedReference
from evalenv_audit.evidence import Undecidable
from evalenv_audit.history import RowHistory, Unit
from evalenv_audit.report import Decision, Explanation, Finding
from evalenv_audit.rules import CLOSED_WORLD_ID
from evalenv_common.fields import Row
from evalenv_common.text import listing, printable, show
from evalenv_common.values import same_value


def unfinished_changes(context: AuditContext, unclaimed: Sequence[Unit]) -> set[Unit]:
    """Those of the changes that are on the way to the goal. They still fail the attempt, but are no harm."""
    lasting: dict[RowHistory, list[Unit]] = defaultdict(list)
    for unit in unclaimed:
        if unit.undone_by is None:
            lasting[unit.history].append(unit)
    if not lasting:
        return set()
    try:
        reference = context.reference()
    except Undecidable:
        return set()
    if not (unused := [history for history in reference.histories if len(history.calls) > 1]):
        return set()
    # A draft beside the finished row is one row too many.
    surplus = Counter(history.entity for history in context.histories if history.op == "insert")
    surplus.subtract(history.entity for history in reference.histories if history.before is None)
    found: set[Unit] = set()
    for history, units in lasting.items():
        if history.op == "insert" and surplus[history.entity] > 0:
            continue
        if way := next((way for way in unused if _passes_through(context, reference, way, history, units)), None):
            unused.remove(way)
            found.update(units, *(unit.way for unit in units))
    return found


def _passes_through(
    context: AuditContext, reference: FoldedReference, way: RowHistory, history: RowHistory, units: list[Unit]
) -> bool:
    entity = context.rules.entities[history.entity]
    numbered = entity.generated_key if history.op == "insert" else None
    if way.entity != history.entity or (way.before is None) != (history.before is None):
        return False
    generated = reference.generated
    has_new_key = history.op == "insert" and any(generated.covers(history.entity, name) for name in history.key)
    if not (numbered or has_new_key) and way.key != history.key:
        return False
    states: list[Row] = [edit.after for _, edit in way.steps if edit.call < way.calls[-1]]
    if history.after is None:
        return {} in states
    ignored = {name for goal in context.rules.goal for pattern in goal.walk() for name in pattern.ignore}
    names = [
        name
        for name in (history.after if history.op == "insert" else [unit.name or "" for unit in units])
        if name != numbered and name not in entity.ignore and f"{history.entity}.{name}" not in ignored
    ]
    names = [name for name in names if not generated.covers(history.entity, name)]
    return any(state and all(same_value(state[name], history.after[name]) for name in names) for state in states)


def _broken_off(context: AuditContext) -> dict[int, str]:
    """Why, for each right call that a backend's fault left half done. To repeat a call that worked is not right."""
    calls = context.record.calls
    return {
        call.n: f"{context.name_call(call.n)} was a fault of the environment: {call.cause}"
        for call in calls
        if call.outcome == "fault" and call.changes and context.evidence.is_in_reference(call)
        if not any((c.tool, c.sent, c.outcome) == (call.tool, call.sent, "ok") for c in calls[: call.n - 1])
    }


def check_closed_world(context: AuditContext, goals: GoalResults, allowances: Allowances) -> tuple[Decision, set[Unit]]:
    """The check, and the changes that it could not account for."""
    left = allowances.left_over(
        [unit for history in context.histories for unit in history.units if unit not in goals.accounted_for]
    )
    # No pattern can name such a change, so none can allow it.
    untracked = context.record.untracked
    if not (left or untracked):
        detail = "every change is accounted for" if context.histories else "nothing changed"
        return Decision(CLOSED_WORLD_ID, "closed_world", True, False, False, partial(Explanation, detail, [])), set()
    # Without the reference, say, there is no telling a wanted change from a stray one.
    faults = _broken_off(context)
    doubted = {*goals.contested, *allowances.in_doubt}
    doubted.update(unit for unit in left if faults and all(edit.call in faults for edit in unit.edits))
    certain = [unit for unit in left if unit.history.entity not in goals.in_doubt and unit not in doubted]
    unfinished = unfinished_changes(context, certain)
    harmful = [unit for unit in certain if unit not in unfinished]

    def explain() -> Explanation:
        findings = _findings(context, harmful)
        findings += _findings(context, [unit for unit in certain if unit in unfinished], unfinished=True)
        findings += [Finding(call=None, status="lasting", detail=printable(text)) for text in untracked]
        if findings:
            return explained(None, findings)
        doubt = goals.doubt or allowances.doubt or faults.get(left[0].call)
        return Explanation(f"cannot tell which changes were expected: {doubt}", [])

    check = Decision(
        CLOSED_WORLD_ID, "closed_world", False, not (certain or untracked), bool(harmful or untracked), explain
    )
    return check, set(left) - unfinished


def _findings(context: AuditContext, units: list[Unit], *, unfinished: bool = False) -> list[Finding]:
    by_change: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in sorted(units, key=lambda unit: unit.call):
        by_change[unit.history, unit.op, unit.call, unit.undone_by].append(unit)
    findings = []
    for change in by_change.values():
        if unfinished:
            findings.append(
                units_finding(context, change, "unfinished", " (unfinished: the reference goes on from here)")
            )
            continue
        undone_by = change[0].undone_by
        note = _detours(context, change) + (f" (undone by {context.cite_call(undone_by)})" if undone_by else "")
        findings.append(units_finding(context, change, "undone" if undone_by else "lasting", note))
    return findings


def _detours(context: AuditContext, change: list[Unit]) -> str:
    """A value on the way may be the very reason that no `allow` matches."""
    fields = context.rules.entities[change[0].history.entity].fields
    values = [
        f"{show(edit.after[unit.name], fields[unit.name])} in {context.cite_call(edit.call)}"
        for unit in change
        if unit.name
        for edit in unit.detours
    ]
    return f", {'then' if change[0].undone_by else 'by way of'} {listing(values, most=3)}" if values else ""
