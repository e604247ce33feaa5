"""The rules and the evidence side by side, with the lookups that every check needs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from evalenv_audit.evidence import CallRecord, Evidence
from evalenv_audit.history import RowStory, fold
from evalenv_audit.patterns.matchers import Matcher, RowLookup, mismatches
from evalenv_audit.report import Finding, Status
from evalenv_audit.rules import Pattern, Rules
from evalenv_audit.wording import field_differences, paths_of, show_change, show_pattern
from evalenv_common.fields import Field, Row
from evalenv_common.text import printable


class AuditContext:
    """The rules and the evidence of one audit, with the lookups that checks share."""

    def __init__(self, rules: Rules, evidence: Evidence) -> None:
        self.rules = rules
        self.evidence = evidence
        self.record = evidence.record
        self.end = len(self.record.calls)

    @cached_property
    def stories(self) -> list[RowStory]:
        return fold(self.record.calls, self.rules.entities)

    @cached_property
    def stories_of(self) -> Mapping[str, list[RowStory]]:
        by_entity = defaultdict(list)
        for story in self.stories:
            by_entity[story.entity].append(story)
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

    def name_call(self, n: int) -> str:
        return f"call {n} {printable(self.record.calls[n - 1].tool)}"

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
