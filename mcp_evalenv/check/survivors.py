"""Decides whether a mutant that passed shows a hole in the case, and says how to close it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.context import AuditContext
from evalenv_audit.evidence import Undecidable
from evalenv_audit.generated import GeneratedValues
from evalenv_audit.history import RowHistory
from evalenv_audit.rules import Pattern
from evalenv_audit.verdict import audit
from evalenv_common.text import listing
from evalenv_common.values import freeze
from mcp_evalenv.check.mutants import Mutant
from mcp_evalenv.check.script_runner import ScriptRun, ScriptRunner
from mcp_evalenv.runtime.evidence import LogEvidence

Fate = Literal["caught", "survived", "equivalent"]

_IF_RIGHT = "If it is a right answer too, add it to `examples` with `verdict: passed`."


class Mark(NamedTuple):
    """An inserted row, a deleted row or an updated field. A new row has no key: its number is chance."""

    entity: str
    op: str
    key: frozenset[tuple[str, Hashable]]
    values: frozenset[tuple[str, Hashable]]


Footprint = Counter[Mark]


def footprint(evidence: LogEvidence, *, with_allowed: bool = False) -> Footprint:
    context = AuditContext(evidence.rules, evidence)
    allowances = Allowances(context)
    entities = context.rules.entities
    ignored = {name for goal in context.rules.goal for part in goal.walk() for name in part.ignore}
    new_rows = {
        (s.entity, *s.key.values()) for s in context.histories if s.op == "insert" and entities[s.entity].generated_key
    }

    try:
        generated = GeneratedValues(evidence.reference(), context.record)
    except Undecidable:
        generated = GeneratedValues(())
    caseless = [part.ignore_case for goal in context.rules.goal for part in goal.walk() if part.ignore_case]

    def is_caseless(history: RowHistory, name: str) -> bool:
        return any(fields is True or f"{history.entity}.{name}" in fields for fields in caseless)

    def values(history: RowHistory, names: list[str]) -> frozenset[tuple[str, Hashable]]:
        entity, row = entities[history.entity], history.after or history.key
        counted = (name for name in names if name not in entity.ignore and f"{history.entity}.{name}" not in ignored)
        return frozenset(
            (name, "new")
            if (entity.fields[name].references, freeze(row[name])) in new_rows
            else (name, generated.comparable(history.entity, name, row[name], ignore_case=is_caseless(history, name)))
            for name in counted
            if name != entity.generated_key or history.op != "insert"
        )

    marks: Footprint = Counter()
    for history in context.histories:
        for unit in [history.whole] if history.whole else history.updates.values():
            if not with_allowed and (unit in allowances.free or unit in allowances.quotas):
                continue
            if unit.op == "insert":
                marks[Mark(history.entity, "insert", frozenset(), values(history, list(history.after or ())))] += 1
            elif (changed := values(history, [unit.name] if unit.name else [])) or unit.op == "delete":
                marks[Mark(history.entity, unit.op, values(history, list(history.key)), changed)] += 1
    return marks


@dataclass(frozen=True)
class Contrast:
    """How a mutant's changes differ from the reference's."""

    fields: set[tuple[str, str]]
    """Entity and field, where both changed the same row and gave it different values."""
    missing: list[Mark]
    extra: list[Mark]


def contrast(expected: Footprint, actual: Footprint) -> Contrast:
    fields: set[tuple[str, str]] = set()
    missing, extra = [], list((actual - expected).elements())
    for mark in (expected - actual).elements():
        alike = [
            other for other in extra if other[:3] == mark[:3] and dict(other.values).keys() == dict(mark.values).keys()
        ]
        if not alike:
            missing.append(mark)
            continue
        closest = max(alike, key=lambda other: len(other.values & mark.values))
        extra.remove(closest)
        fields |= {(mark.entity, name) for name, _ in mark.values - closest.values}
    return Contrast(fields, missing, extra)


class _Standard:
    """The changes that the author has shown or declared to be right."""

    def __init__(
        self, runner: ScriptRunner, reference: ScriptRun, examples: Sequence[ScriptRun], *, with_allowed: bool
    ) -> None:
        self._entities = runner.entities
        self._footprint = partial(footprint, with_allowed=with_allowed)
        self._expected = self._footprint(reference.evidence)
        self._right = [self._expected, *(self._footprint(example.evidence) for example in examples)]
        self._varied = {field for right in self._right for field in contrast(self._expected, right).fields}
        listed = {pair for goal in runner.case.goal for pair in _alternatives(goal, inside_any=False)}
        # One that the reference uses is no alternative: `in: [1, 2]` with `count: 2` does not mean 1 twice.
        self._listed = listed - {pair for mark in self._expected for pair in mark.key | mark.values}

    def is_met_exactly_by(self, trial: ScriptRun) -> bool:
        return self._footprint(trial.evidence) == self._expected

    def flaw_in(self, mutant: Mutant) -> Contrast | None:
        marks = self._footprint(mutant.trial.evidence)
        found, value = contrast(self._expected, marks), freeze(mutant.new_value)
        listed = any(pair[1] == value and pair in self._listed for mark in marks for pair in mark.key | mark.values)
        return None if marks in self._right or listed or self._only_free_fields(mutant, found) else found

    def _only_free_fields(self, mutant: Mutant, found: Contrast) -> bool:
        def is_free(entity: str, name: str) -> bool:
            field = self._entities[entity].fields[name]
            free_text = field.type == "text" and not (field.enum or field.references)
            # What the mutant itself put into a text field is an id or a choice, whatever the field's type says.
            return (entity, name) in self._varied or (free_text and not isinstance(mutant.new_value, str))

        return not (found.missing or found.extra) and all(is_free(*field) for field in found.fields)


class SurvivorCheck:
    """Sorts mutants into those that the audit caught, those that passed wrongly and those that passed rightly."""

    def __init__(self, runner: ScriptRunner, reference: ScriptRun, passing_examples: Sequence[ScriptRun]) -> None:
        self._runner, self._reference = runner, reference
        self._standard = _Standard(runner, reference, passing_examples, with_allowed=False)
        self._standard_with_allowed = _Standard(runner, reference, passing_examples, with_allowed=True)
        self._needed: set[int | None] = set()

    def judge(self, mutant: Mutant) -> Fate:
        """A survivor is reported. Of a write's mutants, the one that drops it must come first."""
        trial = mutant.trial
        if not trial.is_as_good_as(self._reference):
            if mutant.mistake == "dropped":
                self._note_if_needed(mutant)
            return "caught"
        found = self._standard.flaw_in(mutant)
        if found is None or (mutant.mistake == "dropped" and self._takes_another_alternative(trial)):
            self._warn_if_hidden(mutant)
            return "equivalent"
        goal = self._goal_about(found, trial)
        detail = f"a wrong solution passes: {mutant.description}"
        mend = f"{_mend(mutant, found, goal)} {_IF_RIGHT}"
        once = f"{mutant.mistake} {mutant.where}"
        self._runner.report("mutant_survives", detail, mend, trial.script, about=goal, once=once)
        return "survived"

    def _note_if_needed(self, mutant: Mutant) -> None:
        """A write that only an `allow` covers, and that a `sql`, `call` or `jq` goal cannot do without."""
        trial = mutant.trial
        if any(c.kind == "goal" for c in trial.failed_checks) and self._standard.is_met_exactly_by(trial):
            self._needed.add(mutant.write)

    def _warn_if_hidden(self, mutant: Mutant) -> None:
        if mutant.write in self._needed and (found := self._standard_with_allowed.flaw_in(mutant)):
            entities = sorted({entity for entity, _ in found.fields} | {mark.entity for mark in found.extra})
            mend = f"Name the row and its values in that goal, or in the `allow` for {listing(entities) or 'it'}."
            detail = f"a goal needs this write, but an `allow` lets a wrong one pass: {mutant.description}"
            self._runner.warn(
                "allow_hides_mutant", detail, f"{mend} {_IF_RIGHT}", mutant.trial.script, once=mutant.where
            )

    def _takes_another_alternative(self, trial: ScriptRun) -> bool:
        rules = trial.evidence.rules
        for index, goal in enumerate(rules.goal):
            for option in goal.any or ():
                only = Pattern(id=goal.id, any=[option], count=goal.count, severity=goal.severity)
                narrowed = replace(rules, goal=[*rules.goal[:index], only, *rules.goal[index + 1 :]])
                verdicts = [audit(narrowed, t.evidence, producer="").verdict for t in (trial, self._reference)]
                if verdicts == ["passed", "failed"]:
                    return True
        return False

    def _goal_about(self, found: Contrast, trial: ScriptRun) -> str:
        """The goal that accepted the wrong change, if one did."""
        entities = {entity for entity, _ in found.fields} | {mark.entity for mark in found.extra}
        goals = (check for check in trial.report.checks if check.kind == "goal")
        return next((goal.id for goal in goals if entities & {finding.entity for finding in goal.findings}), "")


def _mend(mutant: Mutant, found: Contrast, goal: str) -> str:
    place = f"the goal {goal}" if goal else "a goal"
    if mutant.mistake == "dropped" or not (found.fields or found.extra):
        changes = sorted({f"`{mark.op}: {mark.entity}`" for mark in found.missing})
        return f"No goal needs all that the reference changes: add or tighten {listing(changes) or 'one'}."
    if mutant.mistake in ("repeated", "extra"):
        return f"Give {place} an exact `count`, and values that only the right change has."
    if found.fields:
        names = sorted(f"{entity}.{name}" for entity, name in found.fields)
        return f"Name {listing(names)} exactly in the `values` of {place}."
    return f"Make {place} name its row, in `where` or `values`."


def _alternatives(pattern: Pattern, *, inside_any: bool) -> Iterator[tuple[str, Hashable]]:
    """The fields' values that an author listed as equally right."""
    for name, matcher in (*pattern.where.items(), *pattern.values.items()):
        options: list[dict[str, Any]] = [*matcher.get("in", ()), *([matcher] if inside_any else [])]
        yield from ((name, freeze(option["is"])) for option in options if "is" in option)
    for option in pattern.any or ():
        for part in option:
            yield from _alternatives(part, inside_any=True)
