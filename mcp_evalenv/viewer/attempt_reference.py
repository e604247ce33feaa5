"""A case's reference beside an attempt: which of its calls the agent made, and what it does in place of a mistake."""

from collections.abc import Sequence
from itertools import count
from math import inf

from evalenv_common.json import dump_json
from evalenv_common.values import same_value
from mcp_evalenv.viewer.attempt_details import AttemptDetails
from mcp_evalenv.viewer.attempt_values import argument_differences, arguments_data, block_text
from mcp_evalenv.viewer.views import Data

_MOST_STEPS = 200
_MOST_COUNTERPARTS = 5


def reference_data(details: AttemptDetails) -> Data:
    script, tools = details.case.reference, details.compiled.manifest.tools
    played, problem = details.played_reference() if script else ((), None)
    results, numbers, steps, calls = iter(played), count(1), list[Data](), list[tuple[Data, list[int]]]()
    for step in (script or ())[:_MOST_STEPS]:
        if step.message:
            steps.append({"kind": "message", "role": step.message[0], "text": step.message[1]})
            continue
        if step.wait:
            steps.append({"kind": "message", "role": "wait", "text": step.wait})
            continue
        record = next(results, None)
        if step.by == "user":
            steps.append({"kind": "message", "role": "user calls", "text": f"{step.call} {dump_json(step.args or {})}"})
            continue
        call: Data = {"kind": "call", "n": next(numbers), "tool": step.call, "args": arguments_data(step.args)}
        call["writes"] = step.call in tools and not tools[step.call].read_only
        call["result"] = record and block_text(record.error or record.result)
        same = [c.n for c in details.report.calls if c.tool == step.call and same_value(c.args or {}, step.args or {})]
        steps.append(call)
        calls.append((call, same))
    _match(calls)
    more = len(script or ()) - len(steps)
    return {"exists": script is not None, "steps": steps, "more_steps": more, "no_results_because": problem}


def _match(calls: Sequence[tuple[Data, list[int]]]) -> None:
    """Gives each step one of its equal calls of the agent's, which no other step has.

    A read is in its place between the same writes. One that stands elsewhere saw another state.
    """
    taken: set[int] = set()

    def take(step: Data, equal: list[int], after: float = 0, before: float = inf) -> None:
        if n := next((n for n in equal if n not in taken and after < n < before), None):
            taken.add(n)
        step["made_as"] = n

    for step, equal in calls:
        if step["writes"]:
            take(step, equal)
    writes = [(step["n"], step["made_as"]) for step, _ in calls if step["writes"] and step["made_as"]]
    for step, equal in calls:
        if not step["writes"]:
            after = max((made for n, made in writes if n < step["n"]), default=0)
            take(step, equal, after, min((made for n, made in writes if n > step["n"] and made > after), default=inf))
    for step, equal in calls:
        step["elsewhere"] = step["made_as"] is None and any(n not in taken for n in equal)
        if step["elsewhere"]:
            take(step, equal)


def counterparts(details: AttemptDetails, moment: Data | None, steps: list[Data]) -> Data:
    """The steps that stand for the agent's mistake. `extra` says that none does, as the call was one too many."""
    calls = [step for step in steps if step["kind"] == "call"]
    unmade = [step for step in calls if step["made_as"] is None or step["elsewhere"]]
    lacking = [step for step in unmade if step["writes"]]
    reply = [step for step in steps if step["kind"] == "message" and step["role"] == "agent"][-1:]
    if moment is None or moment["kind"] != "call":
        return _shown(lacking or unmade, reply if moment or not unmade else [])
    made = details.report.calls[moment["n"] - 1]
    if own := [step for step in calls if step["made_as"] == made.n]:
        # The call is the reference's own, so what should have come before it matters most.
        return _shown([step for step in unmade if step["n"] < own[0]["n"]][-_MOST_COUNTERPARTS:], own)
    alike = [
        (step, argument_differences(made.args, written.args))
        for step, written in zip(steps, details.case.reference or (), strict=False)
        if step in unmade and step["tool"] == made.tool
    ]
    if alike:
        step, found = min(alike, key=lambda pair: len(pair[1]))
        return _shown([step], []) | {"differences": found}
    return _shown(lacking or [step for step in calls if step["writes"]], reply) | {"extra": not lacking}


def _shown(steps: list[Data], last: list[Data]) -> Data:
    more = max(0, len(steps) - _MOST_COUNTERPARTS)
    return {"reference": steps[:_MOST_COUNTERPARTS] + last, "more_reference": more, "differences": [], "extra": False}
