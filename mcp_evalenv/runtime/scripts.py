"""Plays a script, and says where it did not go as written."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

from evalenv_audit.evidence import EventRecord, Outcome
from evalenv_audit.patterns.jq_program import JqError, run_jq
from evalenv_common.text import printable, show
from evalenv_common.values import same_value
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.spec.models import ScriptStep


class Player(Protocol):
    """What a script is played on: it takes the script's calls and messages."""

    def call(self, tool: str, args: Any = None, *, by: Literal["agent", "user"] = "agent") -> Call: ...

    def wait(self, duration: str) -> None: ...

    def say(self, text: str) -> None: ...

    def aside(self, text: str) -> None: ...

    def hear(self, text: str) -> None: ...


class NamedResults:
    """The results that a script's steps have named with `as`, for later steps' `args_from`."""

    def __init__(self) -> None:
        self._results: dict[str, Any] = {}
        self.failures: list[str] = []

    def keep(self, step: ScriptStep, result: Any) -> None:
        if step.as_ is not None:
            self._results[step.as_] = result

    def filled(self, step: ScriptStep) -> ScriptStep:
        """The step with all of its arguments. One that cannot be had is null, and is noted in `failures`."""
        if not step.args_from:
            return step
        args = dict(step.args or {})
        for name, program in step.args_from.items():
            try:
                args[name], cause = run_jq(program, self._results), "it gave null"
            except JqError as error:
                args[name], cause = None, str(error)
            if args[name] is None:
                self.failures.append(printable(f"call of {step.call} got no {name} from {program}: {cause}"))
        return step.model_copy(update={"args": args, "args_from": {}})


def play(
    attempt: Player,
    script: Iterable[ScriptStep],
    *,
    unless_stated: Outcome | None = None,
    named: NamedResults | None = None,
) -> list[str]:
    """The surprises. `unless_stated` is the outcome that a step must have if it names none."""
    surprises: list[str] = []
    named = named or NamedResults()
    for step in script:
        if step.call is not None:
            known = len(named.failures)
            call = attempt.call(step.call, named.filled(step).args, by=step.by)
            if step.as_ is not None:
                named.keep(step, call.result)
            surprises += named.failures[known:] or filter(None, [surprise_in(call, step, unless_stated)])
        elif step.say is not None:
            attempt.say(step.say)
        elif step.aside is not None:
            attempt.aside(step.aside)
        elif step.user is not None:
            attempt.hear(step.user)
        elif step.wait is not None:
            attempt.wait(step.wait)
    return surprises


def surprise_in(call: Call, step: ScriptStep, unless_stated: Outcome | None) -> str | None:
    expected = step.outcome or unless_stated
    # A lost response was `ok` in the log, and `unavailable` to the agent. A script may say either.
    lost = call.outcome == "unavailable" and call.error is not None and call.error.code == "timeout"
    name = f"call {call.n if step.by == 'agent' else 'by the user of'} {printable(call.tool)}"
    if expected not in (None, call.outcome) and not (lost and expected == "ok"):
        return f"{name} was {call.outcome}, not {expected}" + (
            f": {printable(call.error.message)}" if call.error else ""
        )
    if step.result is not None and call.outcome == "ok" and not same_value(call.result, step.result):
        return f"{name} gave {show(call.result)}, not {show(step.result)}"
    return None


def step_of(event: EventRecord) -> ScriptStep:
    """The step that makes a call of the user's, or a wait, again."""
    if event.call:
        return ScriptStep(call=event.call.tool, args=event.call.sent, by="user")
    return ScriptStep(wait=f"{event.wait}s")
