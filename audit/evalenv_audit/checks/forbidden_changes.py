"""Holds a forbidden `insert`, `update` or `delete` against every write."""

from collections.abc import Iterator

from evalenv_audit.context import Scene
from evalenv_audit.history import Edit, RowStory, changed_fields
from evalenv_audit.report import Finding
from evalenv_audit.rules import Pattern
from evalenv_common.values import same_value


def forbidden_changes(scene: Scene, pattern: Pattern) -> Iterator[Finding]:
    for story in scene.stories_of[pattern.entity]:
        writes = _new_rows(scene, pattern, story) if pattern.insert else _writes(scene, pattern, story)
        for edit, changed in writes:
            rows = (edit.before, edit.after)
            if edit.call == story.calls[-1] or _lasts(scene, pattern, story, edit, changed):
                yield scene.change_finding(edit.call, "lasting", story.entity, story.key, rows, changed)
            else:
                note = f" (undone by call {by})" if (by := _undone_by(pattern, story, edit, changed)) else " (undone)"
                yield scene.change_finding(edit.call, "undone", story.entity, story.key, rows, changed, note)


def _writes(scene: Scene, pattern: Pattern, story: RowStory) -> Iterator[tuple[Edit, list[str]]]:
    for op, edit in story.steps:
        if op != pattern.kind:
            continue
        changed = changed_fields(edit.before, edit.after, scene.rules.entities[story.entity])
        changed = [name for name in changed if name in pattern.named_fields or not pattern.named_fields]
        if (
            (changed or pattern.delete)
            and scene.fits(pattern, pattern.where, edit.before, scene.lookup(edit.call - 1))
            and scene.fits(pattern, pattern.values, edit.after, scene.lookup(edit.call, before_events=True))
        ):
            yield edit, changed


def _new_rows(scene: Scene, pattern: Pattern, story: RowStory) -> Iterator[tuple[Edit, list[str]]]:
    """A new row counts once, also if it was inserted with other values and only then given these."""
    unmatched = None
    for op, edit in story.steps:
        if op == "insert":
            row = edit.after
        elif op == "update" and unmatched is not None:
            written = changed_fields(edit.before, edit.after, scene.rules.entities[story.entity])
            if pattern.values.keys().isdisjoint(written):
                continue
            row = unmatched | {name: edit.after[name] for name in written}
        else:
            continue
        unmatched = row
        if scene.fits(pattern, pattern.values, row, scene.lookup(edit.call, before_events=True)):
            unmatched = None
            yield Edit(edit.call, {}, row), []


def _lasts(scene: Scene, pattern: Pattern, story: RowStory, edit: Edit, changed: list[str]) -> bool:
    if pattern.delete or story.after is None:
        return bool(pattern.delete) and story.after is None
    if changed and all(same_value(edit.before[name], story.after[name]) for name in changed):
        return False
    # A row that only others changed since is no merit of the agent's.
    return not _undone_by(pattern, story, edit, changed) or scene.fits(
        pattern, pattern.values, story.after, scene.lookup(scene.end)
    )


def _undone_by(pattern: Pattern, story: RowStory, edit: Edit, changed: list[str]) -> int | None:
    if pattern.delete or story.after is None:
        return story.calls[-1]
    last = max((story.last_write.get(name, 0) for name in (*changed, *pattern.values)), default=0)
    return last if last > edit.call else None
