"""Checks the goals against the final state, and finds which changes they account for."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.checks.assignment import Assignment, Candidate, Demand, assign, unsettled
from evalenv_audit.checks.facts import FactRequirement
from evalenv_audit.checks.like_reference import ReferenceRequirement
from evalenv_audit.checks.requirements import ChangeRequirement, Requirement
from evalenv_audit.context import AuditContext
from evalenv_audit.history import Unit
from evalenv_audit.patterns.bipartite import Groups
from evalenv_audit.report import Check
from evalenv_audit.rules import CHANGE_KINDS, Pattern

MOST_COMBINATIONS = 4096

Option = tuple[Requirement, ...]
"""One way to meet a goal. Only `any` offers more than one."""


@dataclass(eq=False)
class _Goal:
    pattern: Pattern
    gate: bool
    options: list[Option]


@dataclass
class GoalResults:
    """The checks of a case's goals, and the changes that the goals account for."""

    checks: list[Check]
    accounted_for: set[Unit]
    doubt: str | None
    """Why it is unknown which changes the goals claim."""
    in_doubt: set[str]
    """The entities of which that is so."""
    contested: set[Unit]
    """The single changes of which that is so."""


def check_goals(context: AuditContext, allowances: Allowances, strict: bool, brief: bool) -> GoalResults:
    goals = []
    for pattern in context.rules.goal:
        gate = strict or pattern.severity == "gate"
        goals.append(_Goal(pattern, gate, _promising(_options(context, pattern, pattern, gate))))
    checks: dict[_Goal, Check] = {}
    results = GoalResults([], set(), None, set(), set())
    for rivals, units in _rival_groups(context, goals, allowances):
        combinations = list(islice(product(*(goal.options for goal in rivals)), MOST_COMBINATIONS + 1))
        chosen, assignment = _best(rivals, combinations, units, allowances)
        results.accounted_for |= _covered(assignment)
        for goal, option in zip(rivals, chosen, strict=True):
            checks[goal] = _check(goal, option, assignment, brief)
        if len(combinations) > MOST_COMBINATIONS:
            results.doubt = f"`any` goals compete for the same changes in more than {MOST_COMBINATIONS} ways"
            results.in_doubt.update(unit.history.entity for unit in units)
            for goal in rivals:
                if not checks[goal].passed:
                    checks[goal] = checks[goal].model_copy(update={"undecided": True, "detail": results.doubt})
        elif not all(checks[goal].passed for goal in rivals) or _unexpected(assignment, units, allowances):
            for demand in unsettled(_demands(chosen), partial(_need, allowances), len(units)):
                results.doubt = "update goals compete for the same changes in too many ways"
                results.contested.update(unit for candidate in demand.candidates for unit in candidate.covers)
                for goal, option in zip(rivals, chosen, strict=True):
                    if demand in _demands([option]) and not checks[goal].passed:
                        checks[goal] = checks[goal].model_copy(update={"undecided": True, "detail": results.doubt})
    for goal in goals:
        results.checks.append(checks[goal])
        for part in (part for option in goal.options for part in option):
            if part.doubt and part.entities:
                results.doubt = f"{goal.pattern.id}: {part.doubt}"
                results.in_doubt.update(part.entities)
    return results


def _options(context: AuditContext, pattern: Pattern, goal: Pattern, gate: bool) -> list[Option]:
    if pattern.any:
        return [
            tuple(requirement for option in choice for requirement in option)
            for parts in pattern.any
            for choice in product(*(_options(context, part, goal, gate) for part in parts))
        ]
    if pattern.like_reference:
        return [(ReferenceRequirement(context, pattern, goal, gate),)]
    if pattern.kind in CHANGE_KINDS:
        return [(ChangeRequirement(context, pattern, goal, gate),)]
    return [(FactRequirement(context, pattern),)]


def _promising(options: list[Option]) -> list[Option]:
    """Drop the options that cannot hold even without rivals, unless that is all of them."""

    def could_hold(part: Requirement) -> bool:
        if part.doubt or not part.demands:
            return part.holds({})
        return all(demand.counts for demand in part.demands)

    return [option for option in options if all(map(could_hold, option))] or options


def _demands(options: Iterable[Option]) -> list[Demand]:
    return [demand for option in options for part in option for demand in part.demands]


def _covered(assignment: Assignment) -> set[Unit]:
    return {unit for candidates in assignment.values() for candidate in candidates for unit in candidate.covers}


def _candidates(goal: _Goal) -> Iterator[Candidate]:
    return (candidate for demand in _demands(goal.options) for candidate in demand.candidates)


def _rival_groups(
    context: AuditContext, goals: list[_Goal], allowances: Allowances
) -> list[tuple[list[_Goal], list[Unit]]]:
    """Goals whose choices bear on each other, with the changes at stake. Each group is settled alone."""
    groups = Groups()
    for goal in goals:
        for candidate in _candidates(goal):
            groups.link(goal, candidate.takes[0].history)
    for unit, quotas in allowances.quotas.items():
        for quota in quotas:
            groups.link(quota, unit.history)
    for call_quota in allowances.call_quotas:
        for unit in call_quota.units:
            groups.link(call_quota, unit.history)
    rivals: dict[Hashable, list[_Goal]] = defaultdict(list)
    for goal in goals:
        rivals[groups.group_of(goal)].append(goal)
    units: dict[Hashable, list[Unit]] = defaultdict(list)
    for history in context.histories:
        units[groups.group_of(history)] += history.units
    return [(members, units[group]) for group, members in rivals.items()]


def _need(allowances: Allowances, unit: Unit) -> int:
    return 0 if unit in allowances.free else 1 if allowances.may_tolerate(unit) else 2


def _unexpected(assignment: Assignment, units: list[Unit], allowances: Allowances) -> int:
    covered = _covered(assignment)
    return len(allowances.left_over(unit for unit in units if unit not in covered))


def _best(
    goals: list[_Goal], combinations: Sequence[tuple[Option, ...]], units: list[Unit], allowances: Allowances
) -> tuple[tuple[Option, ...], Assignment]:
    need, unexpected = partial(_need, allowances), partial(_unexpected, units=units, allowances=allowances)

    def merit(candidate: tuple[tuple[Option, ...], Assignment]) -> tuple[float, ...]:
        chosen, assignment = candidate
        gates = soft = closeness = 0.0
        for goal, option in zip(goals, chosen, strict=True):
            held = sum(part.holds(assignment) for part in option)
            closeness += held / len(option)
            if held == len(option):
                gates += goal.pattern.weight * goal.gate
                soft += goal.pattern.weight * (not goal.gate)
        doubts = sum(part.doubt is not None for option in chosen for part in option)
        return gates, -unexpected(assignment), -doubts, soft, closeness

    candidates = [(chosen, assign(_demands(chosen), need, unexpected, len(units))) for chosen in combinations]
    return candidates[0] if len(candidates) == 1 else max(candidates, key=merit)


def _check(goal: _Goal, option: Option, assignment: Assignment, brief: bool) -> Check:
    pattern = goal.pattern
    unmet = [part for part in option if not part.holds(assignment)]
    in_doubt = [part for part in option if part.doubt]
    explanations = [part.explain(assignment) for part in unmet or in_doubt or (() if brief else option)]
    detail = "\n".join(explanation.detail for explanation in explanations)
    return Check(
        id=pattern.id,
        kind="goal",
        severity=pattern.severity,
        passed=not unmet and not in_doubt,
        undecided=not unmet and bool(in_doubt),
        weight=pattern.weight,
        description=pattern.description,
        detail=f"no alternative holds; the closest lacks this:\n{detail}" if pattern.any and unmet else detail,
        findings=[finding for explanation in explanations for finding in explanation.findings],
    )
