"""Checks the goals against the final state, and finds which changes they account for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice, product

from evalenv_audit.checks.allowances import Allowances
from evalenv_audit.checks.assignment import Assignment, Candidate, Demand, assign, uncontested, unsettled
from evalenv_audit.checks.facts import FactRequirement
from evalenv_audit.checks.like_reference import ReferenceRequirement
from evalenv_audit.checks.requirements import ChangeRequirement, Requirement
from evalenv_audit.context import AuditContext
from evalenv_audit.history import Unit
from evalenv_audit.patterns.bipartite import Groups
from evalenv_audit.report import Decision, Explanation
from evalenv_audit.rules import CHANGE_KINDS, Pattern

MOST_COMBINATIONS = 4096

Option = tuple[Requirement, ...]
"""One way to meet a goal. Only `any` offers more than one."""


@dataclass(eq=False, slots=True)
class _Goal:
    pattern: Pattern
    gate: bool
    options: list[Option]
    doubt: str | None = None


@dataclass
class GoalResults:
    """The checks of a case's goals, and the changes that the goals account for."""

    checks: list[Decision]
    accounted_for: set[Unit]
    doubt: str | None = None
    """Why it is unknown which changes the goals claim."""
    in_doubt: set[str] = field(default_factory=set)
    """The entities of which that is so."""
    contested: set[Unit] = field(default_factory=set)
    """The single changes of which that is so."""


def check_goals(context: AuditContext, allowances: Allowances, strict: bool) -> GoalResults:
    goals: list[_Goal] = []
    demands: list[Demand] = []
    is_simple = True
    for pattern in context.rules.goal:
        gate = strict or pattern.severity == "gate"
        options = _options(context, pattern, pattern, gate)
        goals.append(_Goal(pattern, gate, _promising(options) if pattern.any else options))
        is_simple &= len(goals[-1].options) == 1
        for part in goals[-1].options[0]:
            demands += part.demands
            is_simple &= part.doubt is None
    contest = _Contest(context, goals, allowances)
    if not (is_simple and uncontested(demands)):
        return contest.results
    # With nothing to choose, only an explanation needs to know which goals are rivals.
    assignment = {demand: demand.candidates for demand in demands}
    checks = [_check(goal, goal.options[0], assignment, partial(contest.explain, n)) for n, goal in enumerate(goals)]
    return GoalResults(checks, _covered(assignment))


@dataclass
class _Contest:
    """Chooses each goal's option and changes."""

    context: AuditContext
    goals: list[_Goal]
    allowances: Allowances

    def explain(self, index: int) -> Explanation:
        return self.results.checks[index].explain()

    @cached_property
    def results(self) -> GoalResults:
        checks: dict[_Goal, Decision] = {}
        results, allowances = GoalResults([], set()), self.allowances
        for rivals, units in _rival_groups(self.context, self.goals, allowances):
            combinations = list(islice(product(*(goal.options for goal in rivals)), MOST_COMBINATIONS + 1))
            chosen, assignment = _best(rivals, combinations, units, allowances)
            results.accounted_for |= _covered(assignment)
            for goal, option in zip(rivals, chosen, strict=True):
                checks[goal] = _check(goal, option, assignment, partial(_explain, goal, option, assignment))
            if len(combinations) > MOST_COMBINATIONS:
                results.doubt = f"`any` goals compete for the same changes in more than {MOST_COMBINATIONS} ways"
                results.in_doubt.update(unit.history.entity for unit in units)
                for goal in rivals:
                    _excuse(goal, checks[goal], results.doubt)
            elif not all(checks[goal].passed for goal in rivals) or _unexpected(assignment, units, allowances):
                for demand in unsettled(_demands(chosen), partial(_need, allowances), len(units)):
                    results.doubt = "update goals compete for the same changes in too many ways"
                    results.contested.update(unit for candidate in demand.candidates for unit in candidate.covers)
                    for goal, option in zip(rivals, chosen, strict=True):
                        if demand in _demands([option]):
                            _excuse(goal, checks[goal], results.doubt)
        for goal in self.goals:
            results.checks.append(checks[goal])
            for part in (part for option in goal.options for part in option):
                if part.doubt and part.entities:
                    results.doubt = f"{goal.pattern.id}: {part.doubt}"
                    results.in_doubt.update(part.entities)
        return results


def _excuse(goal: _Goal, check: Decision, doubt: str) -> None:
    """A better way may have been missed, so an unmet goal is undecided."""
    if not check.passed:
        check.undecided, goal.doubt = True, doubt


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


def _check(goal: _Goal, option: Option, assignment: Assignment, explain: Callable[[], Explanation]) -> Decision:
    pattern, met, sure = goal.pattern, True, True
    for part in option:
        met &= part.holds(assignment)
        sure &= not part.doubt
    passed, undecided = met and sure, met and not sure
    return Decision(
        pattern.id, "goal", passed, undecided, False, explain, pattern.severity, pattern.weight, pattern.description
    )


def _explain(goal: _Goal, option: Option, assignment: Assignment) -> Explanation:
    unmet = [part for part in option if not part.holds(assignment)]
    explanations = [part.explain(assignment) for part in unmet or [part for part in option if part.doubt] or option]
    detail = "\n".join(explanation.detail for explanation in explanations)
    if goal.pattern.any and unmet:
        detail = f"no alternative holds; the closest lacks this:\n{detail}"
    return Explanation(goal.doubt or detail, [finding for part in explanations for finding in part.findings])
