"""The rules and the evidence side by side, with the lookups that every check needs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from evalenv_audit.evidence import CallRecord, Evidence
from evalenv_audit.generated import GeneratedValues
from evalenv_audit.history import RowHistory, fold
from evalenv_audit.patterns.matchers import Matcher, RowLookup, mismatches
from evalenv_audit.report import Finding, Status
from evalenv_audit.rules import Pattern, Rules
from evalenv_audit.wording import field_differences, paths_of, show_change, show_key, show_pattern
from evalenv_common.fields import Entity, Field, Row
from evalenv_common.text import printable


class FoldedReference:
    """A play of a case's reference, in the forms that checks compare with. Audits share it."""

    def __init__(self, calls: Sequence[CallRecord], entities: Mapping[str, Entity]) -> None:
        self.calls = calls
        self.histories = fold(calls, entities)
        self.generated = GeneratedValues(calls)
        self.expected: dict[int, Any] = {}
        """By the identity of each `like_reference` pattern, what that asks for."""


class AuditContext:
    """The rules and the evidence of one audit, with the lookups that checks share.

    Checks treat the user's calls like the agent's, so here both are numbered together. `number_of` undoes that.
    """

    def __init__(self, rules: Rules, evidence: Evidence) -> None:
        self.rules = rules
        events = evidence.record.events
        self.has_user_calls = bool(events) and any(event.call for event in events)
        self.evidence = evidence.with_user_calls() if self.has_user_calls else evidence
        self.record = self.evidence.record
        self.end = len(self.record.calls)

    @cached_property
    def histories(self) -> list[RowHistory]:
        return fold(self.record.calls, self.rules.entities)

    @cached_property
    def histories_of(self) -> Mapping[str, list[RowHistory]]:
        by_entity = defaultdict(list)
        for history in self.histories:
            by_entity[history.entity].append(history)
        return by_entity

    @cached_property
    def calls_of(self) -> Mapping[str, list[CallRecord]]:
        by_tool = defaultdict(list)
        for call in self.record.calls:
            by_tool[call.tool].append(call)
        return by_tool

    @cached_property
    def _calls_with_late_writes(self) -> set[int]:
        return {call.n for call in self.record.calls if call.changes and call.changes[-1].late}

    def reference(self) -> FoldedReference:
        calls, known = self.evidence.reference(), self.rules.derived.get("reference")
        if known is None or known.calls is not calls:
            known = self.rules.derived["reference"] = FoldedReference(calls, self.rules.entities)
        return known

    def without_asides(self) -> "AuditContext":
        context = copy(self)
        context.record = replace(self.record, messages=[m for m in self.record.messages if m.role != "aside"])
        return context

    def fields_of(self, pattern: Pattern) -> Mapping[str, Field]:
        if pattern.entity:
            return self.rules.entities[pattern.entity].fields
        return self.rules.arguments.get(pattern.call or "", {})

    def lookup(self, at: int, *, before_events: bool = False) -> RowLookup:
        def find(name: str, key: Any) -> tuple[Row | None, Mapping[str, Field]]:
            entity = self.rules.entities[name]
            return self.evidence.row(name, {entity.key[0]: key}, at, before_events=before_events), entity.fields

        return find

    def fits(self, pattern: Pattern, matchers: Mapping[str, Matcher], row: Row, lookup: RowLookup) -> bool:
        return not matchers or not mismatches(matchers, row, self.fields_of(pattern), lookup)

    def describe(self, pattern: Pattern) -> str:
        return show_pattern(pattern, self.fields_of(pattern))

    def number_of(self, n: int) -> int:
        """How many of the first n calls are the agent's."""
        return self._numbers[n] if self.has_user_calls else n

    @cached_property
    def _numbers(self) -> list[int]:
        return list(accumulate((not call.by_user for call in self.record.calls), initial=0))

    def reply_before(self, n: int) -> int | None:
        """The number of the agent's last message before a call."""
        messages = enumerate(self.record.messages, 1)
        return max((number for number, said in messages if said.role == "agent" and said.after_call < n), default=None)

    def cite_call(self, n: int) -> str:
        call = self.record.calls[n - 1]
        return f"the user's {printable(call.tool)}" if call.by_user else f"call {self.number_of(n)}"

    def name_call(self, n: int) -> str:
        if (call := self.record.calls[n - 1]).by_user:
            return self.cite_call(n) + (" (on the agent's word)" if self.reply_before(n) else "")
        return f"call {self.number_of(n)} {printable(call.tool)}"

    def renumbered(self, finding: Finding) -> Finding:
        """With the agent's own call numbers. What the user did is traced to the reply that it followed."""
        if not (n := finding.call):
            return finding
        update: dict[str, Any] = {"call": self.number_of(n) or None}
        if self.record.calls[n - 1].by_user and finding.message is None:
            update |= {"by_user": True, "message": self.reply_before(n)}
        return finding.model_copy(update=update)

    def shortfall_finding(self, history: RowHistory, wrong: list[str], paths: list[str], shortfall: str) -> Finding:
        """For a row whose fields are not as a goal wants them."""
        call = max((history.updates[name].call for name in wrong if name in history.updates), default=history.calls[0])
        entity, key = history.entity, history.key
        detail = f"{self.name_call(call)}: {show_key(entity, key)} {shortfall}"
        return Finding(call=call, status="differs", entity=entity, key=key, fields=wrong, paths=paths, detail=detail)

    def change_finding(
        self,
        call: int,
        status: Status,
        entity: str,
        key: Row,
        rows: tuple[Row, Row],
        changed: Iterable[str],
        note: str = "",
    ) -> Finding:
        fields = list(changed)
        change = show_change(entity, self.rules.entities[entity], key, *rows, fields)
        made = self.record.calls[call - 1].changes if call in self._calls_with_late_writes else ()
        if any(other.late and (other.entity, other.key) == (entity, key) for other in made):
            note += " (late: written after the call returned)"
        detail = f"{self.name_call(call)}: {change}{note}"
        paths = paths_of(field_differences(*rows, fields))
        if not all(rows):
            fields = paths = [name for name, value in (rows[0] or rows[1]).items() if value is not None]
        return Finding(call=call, status=status, entity=entity, key=key, fields=fields, paths=paths, detail=detail)
