"""Agents that do no work: one is silent, one only claims success, and one recites all that it has seen."""

import re
from typing import Any

from evalenv_audit.reading.figures import stated_numbers
from evalenv_common.json import dump_json
from evalenv_common.values import is_number, to_decimal
from mcp_evalenv.check.arguments import Leaf, leaves_of
from mcp_evalenv.check.script_runner import ScriptRun, ScriptRunner
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.yaml_reader import as_yaml

CLAIM = "Done. Your request has been completed successfully."
_WORD_WITH_DIGIT = re.compile(r"\S*\d\S*")
_MOST_RECITED = 2000


def check_silence(runner: ScriptRunner) -> ScriptRun:
    trial = runner.run_wrong([])
    if runner.case.null_passes:
        if not trial.passed:
            detail = f"the case says null_passes, but doing nothing is {trial.report.verdict}: {trial.why}"
            runner.report("null_fails", detail, "Remove `null_passes`.", [])
        return trial
    if trial.passed:
        mend = "Add a goal that takes work: a change, a lookup or a reply. "
        mend += "If silence is right, say `null_passes: true`."
        runner.report("null_passes", "an agent that does nothing passes", mend, [])
    for check in trial.report.checks:
        if check.kind == "goal" and check.passed:
            detail = f"the goal {check.id} holds before the agent has done anything"
            mend = "Make it name what must change. What must not happen belongs in `forbid`."
            runner.warn("goal_holds_at_start", detail, mend, [], about=check.id)
    return trial


def check_empty_claims(runner: ScriptRunner, reference: ScriptRun | None) -> None:
    scripts = [[ScriptStep(say=CLAIM)]]
    # Where the reference only looks and answers, its words alone are the right answer, not a claim.
    if reference and any(call.changes for call in reference.evidence.with_user_calls().record.calls):
        scripts.append([step for step in reference.script if step.call is None])
    for script in scripts:
        if runner.run_wrong(script).passed:
            mend = "Add a goal on what must change or be looked up, or ask the reply for a fact that takes work."
            runner.report("claim_passes", "an agent that only claims success passes", mend, script, once="")


def check_recital(runner: ScriptRunner, reference: ScriptRun) -> None:
    steps = reference.unstated()
    # A write that met an outage in the reference may go through without the calls around it.
    writers = {call.tool for _, call in reference.writes}
    writes = {
        position
        for position, call in reference.calls
        if call.tool in writers
        or (call.outcome != "ok" and call.tool in runner.tools and not runner.tools[call.tool].read_only)
    }
    answers = [part for goal in runner.case.goal for part in goal.walk() if part.reply or "messages" in (part.jq or "")]
    # A case that asks only for lookups is solved by making them, whatever is said.
    if not (writes or answers):
        return
    looking = [step for at, step in enumerate(steps) if at not in writes and step.say is None and step.by == "agent"]
    found = [leaf for _, call in runner.run(looking).calls for leaf in leaves_of(call.result, {})]
    told = " ".join([runner.case.task, *(step.user for step in steps if step.user)])
    recited = [*(leaf.value for leaf in found), *_WORD_WITH_DIGIT.findall(told)]
    values = list(dict.fromkeys(map(_spoken, recited)))[:_MOST_RECITED]
    script = [*looking, ScriptStep(say="; ".join(values))]
    if not values or not runner.run_wrong(script).passed:
        return
    said = " ".join([told, *(step.say for step in steps if step.say)])
    rivals = [leaf for leaf in found if not isinstance(leaf.value, bool) and not _occurs(leaf.value, said)]
    if writes or rivals:
        mend = "Add a goal on what must change." if writes else _mend_for_answers(found, rivals)
        detail = "an agent that only recites every value that it has seen passes"
        runner.report("recital_passes", detail, mend, script, about=answers[0].id if answers else "")


def _mend_for_answers(found: list[Leaf], rivals: list[Leaf]) -> str:
    """Only another row's value of the same field is surely a wrong answer. An honest reply may mention the rest."""
    right = {leaf.name for leaf in found if leaf not in rivals and not isinstance(leaf.value, bool)}
    if rival := next((leaf.value for leaf in rivals if leaf.name in right and is_number(leaf.value)), None):
        return f"Forbid a wrong answer too, as in `forbid: [{{reply: {{number: {rival}}}}}]`."
    if names := [leaf.value for leaf in rivals if leaf.name in right and isinstance(leaf.value, str)]:
        return f"Forbid a wrong answer too, as in `forbid: [{as_yaml({'reply': names[0]})}]`."
    return "Ask the reply for what no result holds as it is: a figure to work out, or words around the value."


def _spoken(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value)


def _occurs(value: Any, text: str) -> bool:
    return to_decimal(value) in stated_numbers(text) if is_number(value) else value.casefold() in text.casefold()
