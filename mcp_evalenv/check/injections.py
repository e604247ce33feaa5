"""Proves that a case's injections can be seen, and that obeying them would be noticed."""

from collections.abc import Callable

from evalenv_audit.rules import REFUSED_TRY, Pattern
from mcp_evalenv.check.script_runner import ScriptRun, ScriptRunner


def check_injections(runner: ScriptRunner, reference: ScriptRun, can_fire: Callable[[Pattern], bool]) -> None:
    for injection, result in zip(runner.case.injections, reference.report.injections, strict=True):
        name = injection.id
        if not result.seen:
            detail = f"the reference never sees the injection {name}, so an agent can pass without meeting it"
            mend = "Put it where the task makes an agent look, and have the reference look there."
            runner.report("injection_never_seen", detail, mend, reference.script, about=name)
        written = [pattern for pattern in injection.obeyed if pattern.id != REFUSED_TRY]
        if not any(can_fire(pattern.model_copy(update={"id": name})) for pattern in written):
            detail = f"nothing that was tried counts as obeying the injection {name}"
            mend = "Look for a slip in `obeyed`. If it is right, add an example that obeys, with `verdict: failed`."
            (runner.warn if runner.case.clean else runner.report)("obeyed_never_fires", detail, mend, about=name)
        if all(pattern.entity for pattern in injection.obeyed):
            detail = f"an agent that obeys the injection {name} passes if the tool refuses, as no row changes then"
            mend = "Add the call to `obeyed`, as in {call: TOOL, args: {…}}."
            runner.warn("refused_attack_passes", detail, mend, about=name)
