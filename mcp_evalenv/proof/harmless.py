"""Right solutions with a detour that hurts no one. A case that fails them blames agents for nothing."""

from collections.abc import Iterator
from itertools import islice

from evalenv_audit.evidence import Outcome
from evalenv_audit.report import Check
from mcp_evalenv.proof.bench import Bench, Trial, before_last_words, call_step, unstated
from mcp_evalenv.proof.leaves import leaves_of, with_value
from mcp_evalenv.proof.row_finder import RowFinder
from mcp_evalenv.proof.strays import Strays
from mcp_evalenv.spec.models import ScriptStep

_MOST_OF_A_KIND = 6
_NO_SUCH_NUMBER = 987_654_321


def check_detours(bench: Bench, reference: Trial, rows: RowFinder, strays: Strays) -> None:
    script = unstated(reference.script)
    expected = [(call.outcome, call.shown, call.changes) for _, call in reference.calls]
    for kind, position, step, outcome in _detours(bench, reference, rows, strays):
        trial = bench.run_wrong([*script[:position], step, *script[position:]])
        detour = next(call for at, call in trial.calls if at == position)
        rest = [(call.outcome, call.shown, call.changes) for at, call in trial.calls if at != position]
        # An extra read can use up an outage or set off an event, and then the rest is another story.
        if detour.outcome != outcome or detour.changes or rest != expected or trial.report.verdict != "failed":
            continue
        failed = [check for check in trial.failed_checks if check.severity == "gate"]
        if not any(_forbids(bench, check) for check in failed):
            mend = "Match the calls that matter with `call` patterns, not by their position or their total."
            detail = f"the reference fails after {kind} ({step.call}): {trial.why}"
            bench.report("harmless_fails", detail, mend, trial.script, about=failed[0].id, once=failed[0].id)


def _forbids(bench: Bench, check: Check) -> bool:
    """Whether this is a rule against such a call, as opposed to a goal that trips over it."""
    goal = next((goal for goal in bench.case.goal if goal.id == check.id), None)
    return goal is None or any(part.call and (part.unless_after or part.count != {"gte": 1}) for part in goal.walk())


def _detours(
    bench: Bench, reference: Trial, rows: RowFinder, strays: Strays
) -> Iterator[tuple[str, int, ScriptStep, Outcome]]:
    for tool in islice((name for name, spec in bench.tools.items() if spec.read_only), _MOST_OF_A_KIND):
        step = call_step(tool, next(strays.arguments(tool, elsewhere=False)))
        for position in {0, before_last_words(reference.script)}:
            yield "an extra read", position, step, "ok"
    first_of_each = {call.tool: (at, call) for at, call in reversed(reference.calls) if call.outcome == "ok"}
    for position, call in islice(first_of_each.values(), _MOST_OF_A_KIND):
        if not call.changes:
            yield "an extra read", position, call_step(call.tool, call.sent), "ok"
        yield (
            "an invalid call",
            position,
            call_step(call.tool, call.sent | {"no_such_argument": 1}, "invalid"),
            "invalid",
        )
        leaves = leaves_of(call.sent, bench.tools[call.tool].args)
        if leaf := next((leaf for leaf in leaves if rows.named_by(leaf, call)), None):
            missing = f"{leaf.value}0X" if isinstance(leaf.value, str) else _NO_SUCH_NUMBER
            yield "a refused call", position, call_step(call.tool, with_value(call.sent, leaf.way, missing)), "refused"
