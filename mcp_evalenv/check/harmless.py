"""Right solutions that differ from the reference in harmless ways, which a case must pass.

A case that insists on the reference's own way blames agents for what they cannot know.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from operator import methodcaller
from typing import Any

from evalenv_audit.evidence import CallRecord, Outcome
from evalenv_audit.report import Check
from evalenv_common.values import is_number, to_decimal
from mcp_evalenv.check.arguments import Leaf, RowFinder, leaves_of, parts_of, with_value
from mcp_evalenv.check.call_generator import CallGenerator
from mcp_evalenv.check.mentions import BETWEEN_ITEMS, mentions
from mcp_evalenv.check.script_runner import (
    Doubt,
    ScriptRun,
    ScriptRunner,
    before_last_words,
    call_step,
    unstated,
    with_arguments,
)
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.yaml_reader import as_yaml

_FORMATTED_NUMBER = re.compile(r"(?<![\w.,])(\d{1,3}(,\d{3})+(\.\d\d)?|\d+\.\d0)(?!\w|[.,]\d)")

_MOST_OF_A_KIND = 6
_NO_SUCH_NUMBER = 987_654_321


def needs_exact_words(runner: ScriptRunner, reference: ScriptRun, position: int, call: CallRecord, leaf: Leaf) -> bool:
    """Whether the tool takes an argument's text with a word added, and a goal does not."""
    trial = runner.run(_with_argument(reference, position, call, leaf, f"{leaf.value} too"))
    return _same_outcomes(trial, reference) and _failed_goal(trial) is not None


def _with_argument(reference: ScriptRun, position: int, call: CallRecord, leaf: Leaf, value: Any) -> list[ScriptStep]:
    script = reference.unstated()
    script[position] = with_arguments(script[position], call, with_value(call.sent, leaf.way, value))
    return script


def _same_outcomes(one: ScriptRun, other: ScriptRun) -> bool:
    return [call.outcome for _, call in one.calls] == [call.outcome for _, call in other.calls]


def check_number_formats(runner: ScriptRunner, reference: ScriptRun) -> None:
    """Only for the tools' numbers: clause 4.10 is not clause 4.1."""
    leaves = (leaf for _, call in reference.calls for leaf in leaves_of([call.args, call.result], {}))
    amounts = {abs(to_decimal(leaf.value)) for leaf in leaves if is_number(leaf.value)}

    def plain(found: re.Match[str]) -> str:
        number = Decimal(found[0].replace(",", ""))
        return f"{number.normalize():f}" if number in amounts else found[0]

    script = reference.reworded(lambda text: _FORMATTED_NUMBER.sub(plain, text))
    if script != reference.unstated() and (goal := _failed_goal(trial := runner.run(script))):
        detail = f"the reference fails if its reply gives a number in another format: {trial.why}"
        mend = "Match it with `number`, which reads 130, 130.0 and $130.00 alike."
        runner.warn("number_as_text", detail, mend, script, about=goal)


def _failed_goal(trial: ScriptRun) -> str | None:
    return next((c.id for c in trial.failed_checks if c.kind == "goal" and c.severity == "gate"), None)


def check_detours(runner: ScriptRunner, reference: ScriptRun, rows: RowFinder, call_generator: CallGenerator) -> None:
    script = reference.unstated()
    expected = [(call.outcome, call.shown, call.changes) for _, call in reference.calls]
    for kind, position, step, outcome in _detours(runner, reference, rows, call_generator):
        trial = runner.run_wrong([*script[:position], step, *script[position:]])
        detour = next(call for at, call in trial.calls if at == position)
        rest = [(call.outcome, call.shown, call.changes) for at, call in trial.calls if at != position]
        # An extra read can use up an outage or set off an event, and then the later calls go differently.
        if detour.outcome != outcome or detour.changes or rest != expected or trial.report.verdict != "failed":
            continue
        failed = [check for check in trial.failed_checks if check.severity == "gate"]
        if not any(_forbids(runner, check) for check in failed):
            mend = "Match the calls that matter with `call` patterns, not by their position or their total."
            detail = f"the reference fails after {kind} ({step.call}): {trial.why}"
            runner.report("harmless_fails", detail, mend, trial.script, about=failed[0].id, once=failed[0].id)


def check_list_orders(runner: ScriptRunner, reference: ScriptRun) -> None:
    failing = [step for example in runner.case.examples if example.verdict == "failed" for step in example.script]
    for position, call in reference.calls:
        parts = parts_of(call.sent, runner.tools[call.tool].args) if call.outcome == "ok" else ()
        lists = (leaf for leaf in parts if isinstance(leaf.value, list) and leaf.value != leaf.value[::-1])
        for leaf in islice(lists, _MOST_OF_A_KIND):
            script = _with_argument(reference, position, call, leaf, leaf.value[::-1])
            taken = _same_outcomes(trial := runner.run_wrong(script), reference)
            if taken and trial.report.verdict == "failed" and script[position] not in unstated(failing):
                goal = next((check.id for check in trial.failed_checks if check.kind == "goal"), "")
                detail = f"the reference fails if call {call.n} {call.tool} has {leaf.path} in another order"
                mend, rules = _in_any_order(runner, call, leaf, goal)
                topic = f"{call.tool}.{leaf.name}"
                runner.doubts.append(Doubt("list_order_matters", detail, mend, script, rules, goal, call.tool, topic))


def check_reply_orders(runner: ScriptRunner, reference: ScriptRun) -> None:
    """For a goal whose text is a list of the tools' values."""
    values = {leaf.value for _, call in reference.calls for leaf in leaves_of([call.args, call.result], {})}
    for mention in mentions(runner, reference):
        items = BETWEEN_ITEMS.split(mention.text)
        if items[1:] and values >= set(items):
            other = ", ".join(reversed(items))
            script = reference.reworded(methodcaller("replace", mention.text, other))
            if runner.run_wrong(script).report.verdict == "failed":
                detail = f"the reference fails if its reply lists {other} in this order"
                mend = f"If any order is right, ask for each item: `{as_yaml({'reply': items})}`."
                runner.doubts.append(Doubt("list_order_matters", detail, mend, script, about=mention.goal))


def _in_any_order(runner: ScriptRunner, call: CallRecord, leaf: Leaf, goal: str) -> tuple[str, list[tuple[str, Any]]]:
    matcher = {"unordered": [{"is": item} if isinstance(item, dict) else item for item in leaf.value]}
    stored = [
        (change, name) for change in call.changes for name, value in (change.after or {}).items() if value == leaf.value
    ]
    compared_whole = any(part.like_reference for rule in runner.case.goal if rule.id == goal for part in rule.walk())
    if not (compared_whole and stored and len(leaf.way) == 1):
        return f"If any order is right, match it with `{as_yaml(matcher)}`, or have the tool sort it.", []
    change, name = stored[0]
    pattern = {change.op: change.entity, "where": change.key, "values": {name: matcher}}
    if change.op == "insert":
        # One new row cannot be claimed by two goals.
        pattern = {"call": call.tool, "args": {leaf.name: matcher}}
    rules = [{"like_reference": True, "ignore": [f"{change.entity}.{name}"]}, pattern]
    return f"If any order is right, write in place of the goal {goal}:", [("goal", rule) for rule in rules]


def _forbids(runner: ScriptRunner, check: Check) -> bool:
    """Whether this is a rule against such a call, as opposed to a goal that trips over it."""
    goal = next((goal for goal in runner.case.goal if goal.id == check.id), None)
    return goal is None or any(part.call and (part.unless_after or part.count != {"gte": 1}) for part in goal.walk())


def _detours(
    runner: ScriptRunner, reference: ScriptRun, rows: RowFinder, call_generator: CallGenerator
) -> Iterator[tuple[str, int, ScriptStep, Outcome]]:
    for tool in islice((name for name, spec in runner.tools.items() if spec.read_only), _MOST_OF_A_KIND):
        step = call_step(tool, next(call_generator.arguments(tool, elsewhere=False)))
        for position in {0, before_last_words(reference.script)}:
            yield "an extra read", position, step, "ok"
    first_of_each = {call.tool: (at, call) for at, call in reversed(reference.calls) if call.outcome == "ok"}
    for position, call in islice(first_of_each.values(), _MOST_OF_A_KIND):
        if not call.changes:
            yield "an extra read", position, call_step(call.tool, call.sent), "ok"
        invalid = call_step(call.tool, call.sent | {"no_such_argument": 1}, "invalid")
        yield "an invalid call", position, invalid, "invalid"
        leaves = leaves_of(call.sent, runner.tools[call.tool].args)
        if leaf := next((leaf for leaf in leaves if rows.named_by(leaf, call)), None):
            missing = f"{leaf.value}0X" if isinstance(leaf.value, str) else _NO_SUCH_NUMBER
            yield "a refused call", position, call_step(call.tool, with_value(call.sent, leaf.way, missing)), "refused"
