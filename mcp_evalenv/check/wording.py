"""Right solutions in other words. A case that insists on the reference's blames agents for what they cannot know."""

import re
from decimal import Decimal

from evalenv_audit.evidence import CallRecord
from evalenv_common.values import is_number, to_decimal
from mcp_evalenv.check.leaves import Leaf, leaves_of, with_value
from mcp_evalenv.check.script_runner import ScriptRun, ScriptRunner, unstated, with_arguments
from mcp_evalenv.spec.models import ScriptStep

_FORMATTED_NUMBER = re.compile(r"(?<![\w.,])(\d{1,3}(,\d{3})+(\.\d\d)?|\d+\.\d0)(?!\w|[.,]\d)")


def needs_exact_words(runner: ScriptRunner, reference: ScriptRun, position: int, call: CallRecord, leaf: Leaf) -> bool:
    """Whether the tool takes an argument's text with a word added, and a goal does not."""
    script = unstated(reference.script)
    script[position] = with_arguments(script[position], call, with_value(call.sent, leaf.way, f"{leaf.value} too"))
    trial = runner.run(script)
    taken = [made.outcome for _, made in trial.calls] == [made.outcome for _, made in reference.calls]
    return taken and _failed_goal(trial) is not None


def check_number_formats(runner: ScriptRunner, reference: ScriptRun) -> None:
    """Only for the tools' numbers: clause 4.10 is not clause 4.1."""
    leaves = (leaf for _, call in reference.calls for leaf in leaves_of([call.args, call.result], {}))
    amounts = {abs(to_decimal(leaf.value)) for leaf in leaves if is_number(leaf.value)}

    def plain(found: re.Match[str]) -> str:
        number = Decimal(found[0].replace(",", ""))
        return f"{number.normalize():f}" if number in amounts else found[0]

    steps = unstated(reference.script)
    script = [ScriptStep(say=_FORMATTED_NUMBER.sub(plain, step.say)) if step.say else step for step in steps]
    if script != steps and (goal := _failed_goal(trial := runner.run(script))):
        detail = f"the reference fails if its reply gives a number in another format: {trial.why}"
        mend = "Match it with `number`, which reads 130, 130.0 and $130.00 alike."
        runner.report("number_as_text", detail, mend, script, severity="warning", about=goal)


def _failed_goal(trial: ScriptRun) -> str | None:
    return next((c.id for c in trial.failed_checks if c.kind == "goal" and c.severity == "gate"), None)
