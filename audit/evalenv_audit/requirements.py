"""One pattern of a goal: what it demands of the changes, and whether it holds once they are assigned."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from evalenv_audit.assignment import Assignment, Claim, Demand
from evalenv_audit.evidence import Undecidable, UnseenMessages
from evalenv_audit.history import RowStory, Unit
from evalenv_audit.jq_patterns import jq_holds
from evalenv_audit.matchers import matches, mismatches
from evalenv_audit.occurrences import call_finding, call_shortfall, matching_calls, matching_replies, reply_finding
from evalenv_audit.report import Finding, Status
from evalenv_audit.rules import Pattern
from evalenv_audit.scene import Scene
from evalenv_audit.schema import UNTYPED
from evalenv_audit.wording import listing, show, show_key, show_matcher, show_row


class Explanation(NamedTuple):
    detail: str
    findings: list[Finding]


class Requirement(Protocol):
    demands: Sequence[Demand]
    doubt: str | None
    """Why it cannot be decided. It then counts as holding, so that the doubt never turns into blame."""

    def holds(self, assignment: Assignment) -> bool: ...

    def explain(self, assignment: Assignment) -> Explanation: ...


def claim_of(takes: Sequence[Unit], also: Iterable[Unit] = ()) -> Claim:
    units = [*takes, *also]
    return Claim(takes, units + [step for unit in units for step in unit.way])


def units_finding(scene: Scene, units: Sequence[Unit], status: Status, note: str = "") -> Finding:
    """For changes of one kind to one row."""
    first = units[0]
    before = first.before | {unit.name: unit.before[unit.name] for unit in units if unit.name}
    changed = [unit.name for unit in units if unit.name]
    call = max(unit.call for unit in units)
    return scene.change_finding(call, status, first.story.entity, first.story.key, (before, first.after), changed, note)


def explained(headline: str | None, findings: list[Finding]) -> Explanation:
    lines = listing([finding.detail for finding in findings], "\n")
    return Explanation("\n".join(filter(None, [headline, lines])), findings)


class ChangeRequirement:
    """An `insert`, `update` or `delete` goal."""

    doubt: str | None = None

    def __init__(self, scene: Scene, pattern: Pattern, goal: Pattern, gate: bool) -> None:
        self._scene, self._pattern = scene, pattern
        claims = [claim for story in scene.stories_of[pattern.entity] if (claim := self._claim(story))]
        counts = [count for count in range(len(claims) + 1) if matches(pattern.count, count)]
        self._demand = Demand(claims, counts, gate, goal.weight)
        self.demands: Sequence[Demand] = [self._demand]

    def holds(self, assignment: Assignment) -> bool:
        return len(assignment[self._demand]) in self._demand.counts and not self._unwanted(assignment)

    def explain(self, assignment: Assignment) -> Explanation:
        scene, pattern, claimed = self._scene, self._pattern, assignment[self._demand]
        wanted = scene.describe(pattern)
        found = [units_finding(scene, claim.takes, "met") for claim in claimed]
        if self.holds(assignment):
            return explained(None if found else f"no {wanted}", found)
        if unwanted := self._unwanted(assignment):
            return explained(f"expected no {wanted}", [units_finding(scene, c.takes, "differs") for c in unwanted])
        if pattern.count != {"is": 1}:
            headline = f"found {len(claimed)}, expected {show_matcher(pattern.count)}: {wanted}"
        else:
            headline = f"no {wanted}"
        if len(self._demand.claims) > len(claimed):
            headline += " (other goals claim the changes that match)"
        if near := self._nearest_miss(assignment):
            return explained(headline, [*found, near])
        missing = Finding(
            call=None, status="missing", entity=pattern.entity, fields=pattern.named_fields, detail=headline
        )
        return Explanation(explained(headline, found).detail, [*found, missing])

    def _unwanted(self, assignment: Assignment) -> list[Claim]:
        """With `count: 0` the goal is that there be none, or it could never fail."""
        if self._demand.counts != [0]:
            return []
        taken = {unit for claims in assignment.values() for claim in claims for unit in claim.takes}
        return [claim for claim in self._demand.claims if not taken.issuperset(claim.takes)]

    def _candidate(self, story: RowStory) -> list[Unit]:
        """The story's lasting changes of the pattern's kind, if `where` selects the row."""
        pattern = self._pattern
        if pattern.kind == "update":
            units = [story.updates[name] for name in pattern.named_fields or story.updates if name in story.updates]
        else:
            units = [story.whole] if story.whole and story.whole.op == pattern.kind else []
        if not units or not pattern.where:
            return units
        first = min(units, key=lambda unit: unit.edits[0].call)
        selected = self._scene.fits(pattern, pattern.where, first.before, self._scene.lookup(first.edits[0].call - 1))
        return units if selected else []

    def _wrong_fields(self, story: RowStory) -> list[str]:
        scene = self._scene
        return mismatches(
            self._pattern.values, story.after or {}, scene.fields_of(self._pattern), scene.lookup(scene.end)
        )

    def _claim(self, story: RowStory) -> Claim | None:
        units = self._candidate(story)
        if not units or self._wrong_fields(story):
            return None
        if self._pattern.kind == "insert":
            return claim_of(units, [unit for unit in story.units if unit.name in self._pattern.values])
        return claim_of(units)

    def _nearest_miss(self, assignment: Assignment) -> Finding | None:
        scene, pattern = self._scene, self._pattern
        taken = {unit for claims in assignment.values() for claim in claims for unit in claim.takes}
        misses = [
            (wrong, story)
            for story in scene.stories_of[pattern.entity]
            if (units := self._candidate(story)) and taken.isdisjoint(units) and (wrong := self._wrong_fields(story))
        ]
        if not misses:
            return None
        wrong, story = min(misses, key=lambda miss: len(miss[0]))
        call = max((story.updates[name].call for name in wrong if name in story.updates), default=story.calls[0])
        fields, row = scene.fields_of(pattern), story.after or {}
        parts = [
            f"{name} is {show(row.get(name), fields[name])}, "
            f"expected {show_matcher(pattern.values[name], fields[name])}"
            for name in wrong
        ]
        detail = f"{scene.name_call(call)}: {show_key(story.entity, story.key)} {listing(parts, '; ')}"
        return Finding(call=call, status="differs", entity=story.entity, key=story.key, fields=wrong, detail=detail)


class FactRequirement:
    """A `call`, `reply`, `sql` or `jq` goal. It claims no change."""

    demands: Sequence[Demand] = ()

    def __init__(self, scene: Scene, pattern: Pattern) -> None:
        self._scene, self._pattern = scene, pattern
        self.doubt: str | None = None
        self._found: list[Finding] = []
        try:
            self._found = self._find()
        except Undecidable as error:
            self.doubt = str(error)

    def holds(self, assignment: Assignment) -> bool:
        return self.doubt is not None or matches(self._pattern.count, len(self._found))

    def explain(self, assignment: Assignment) -> Explanation:
        wanted = self._scene.describe(self._pattern)
        if self.doubt:
            return Explanation(self.doubt, [])
        if self.holds(assignment):
            return explained(None if self._found else f"no {wanted}", self._found)
        if self._found:
            headline = f"found {len(self._found)}, expected {show_matcher(self._pattern.count)}: {wanted}"
            return explained(headline, [finding.model_copy(update={"status": "differs"}) for finding in self._found])
        headline = "its jq is false" if self._pattern.jq else f"no {wanted}"
        if near := self._nearest_miss():
            return explained(headline, [near])
        return Explanation(headline, [Finding(call=None, status="missing", detail=headline)])

    def _find(self) -> list[Finding]:
        scene, pattern = self._scene, self._pattern
        if pattern.sql:
            rows = scene.evidence.query(pattern.sql, {}, scene.end)
            return [Finding(call=None, status="met", detail=f"the query returns {show_row(row, {})}") for row in rows]
        if pattern.jq:
            return [Finding(call=None, status="met", detail="its jq is true")] if jq_holds(scene, pattern.jq) else []
        if pattern.call:
            return [call_finding(scene, call, "met") for call in matching_calls(scene, pattern)]
        if not scene.record.messages_seen:
            raise UnseenMessages(scene.record.attempt)
        return [reply_finding(scene, index, "met") for index in matching_replies(scene, pattern)]

    def _nearest_miss(self) -> Finding | None:
        scene, pattern = self._scene, self._pattern
        if pattern.reply:
            replies = [index for index, message in enumerate(scene.record.messages) if message.role == "agent"]
            return reply_finding(scene, replies[-1], "differs") if replies else None
        misses = [(call_shortfall(scene, pattern, call), call) for call in scene.calls_of[pattern.call or ""]]
        if not misses:
            return None
        wrong, call = min(misses, key=lambda miss: len(miss[0]))
        note = f": wrong {', '.join(wrong)}" if wrong else ": out of order"
        if wrong == ["result"]:
            note += f" {show(call.result, UNTYPED)}"
        return call_finding(scene, call, "differs", note).model_copy(update={"fields": wrong})
