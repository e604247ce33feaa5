"""The check that nothing changed but what a goal claims or an `allow` tolerates."""

from collections import defaultdict
from collections.abc import Hashable

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.checks.goals import GoalResults
from evalenv_audit.checks.requirements import units_finding
from evalenv_audit.checks.unfinished import unfinished_changes
from evalenv_audit.context import Scene
from evalenv_audit.history import Unit
from evalenv_audit.report import Check, Finding
from evalenv_audit.rules import CLOSED_WORLD_ID
from evalenv_common.text import listing, show


def check_closed_world(scene: Scene, goals: GoalResults, allowances: Allowances) -> tuple[Check, set[Unit]]:
    """The check, and the changes that it could not account for."""
    left = allowances.left_over(unit for story in scene.stories for unit in story.units if unit not in goals.claimed)
    # Without the reference, say, there is no telling a wanted change from a stray one.
    doubted = {*goals.contested, *allowances.in_doubt}
    certain = [unit for unit in left if unit.story.entity not in goals.in_doubt and unit not in doubted]
    unfinished = unfinished_changes(scene, certain)
    findings = _findings(scene, [unit for unit in certain if unit not in unfinished])
    findings += _findings(scene, [unit for unit in certain if unit in unfinished], unfinished=True)
    if findings:
        detail = listing([finding.detail for finding in findings], "\n")
    elif left:
        detail = f"cannot tell which changes were expected: {goals.doubt or allowances.doubt}"
    else:
        detail = "every change is accounted for" if scene.stories else "nothing changed"
    check = Check(
        id=CLOSED_WORLD_ID,
        kind="closed_world",
        passed=not left,
        undecided=bool(left) and not certain,
        detail=detail,
        findings=findings,
    )
    return check, set(left) - unfinished


def _findings(scene: Scene, units: list[Unit], *, unfinished: bool = False) -> list[Finding]:
    by_change: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in sorted(units, key=lambda unit: unit.call):
        by_change[unit.story, unit.op, unit.call, unit.undone_by].append(unit)
    findings = []
    for change in by_change.values():
        if unfinished:
            findings.append(
                units_finding(scene, change, "unfinished", " (unfinished: the reference goes on from here)")
            )
            continue
        undone_by = change[0].undone_by
        note = _detours(scene, change) + (f" (undone by call {undone_by})" if undone_by else "")
        findings.append(units_finding(scene, change, "undone" if undone_by else "lasting", note))
    return findings


def _detours(scene: Scene, change: list[Unit]) -> str:
    """A value on the way may be the very reason that no `allow` matches."""
    fields = scene.rules.entities[change[0].story.entity].fields
    values = [
        f"{show(edit.after[unit.name], fields[unit.name])} in call {edit.call}"
        for unit in change
        if unit.name
        for edit in unit.detours
    ]
    return f", {'then' if change[0].undone_by else 'by way of'} {listing(values, most=3)}" if values else ""
