"""The reference without a step that changes no row: a lookup, a hand-off or the user's consent."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_audit.rules import Pattern
from evalenv_common.text import show
from mcp_evalenv.check.arguments import Leaf, RowFinder, leaves_of, with_value
from mcp_evalenv.check.script_runner import Doubt, Script, ScriptRun, ScriptRunner, with_arguments
from mcp_evalenv.check.unseen_values import unseen_values
from mcp_evalenv.compiler.manifest import WAIT_TOOL
from mcp_evalenv.spec.models import WarningKind


class Omissions:
    """Checks whether a case notices when a step that changes no row is left out."""

    def __init__(
        self, runner: ScriptRunner, reference: ScriptRun, rows: RowFinder, examples: Sequence[ScriptRun]
    ) -> None:
        """`examples` are those that pass."""
        self._runner, self._reference, self._rows, self._examples = runner, reference, rows, examples
        self._script = reference.unstated()
        # To wait needs no lookup and no consent.
        made = [(at, call) for at, call in reference.calls if not (runner.case.wait_tool and call.tool == WAIT_TOOL)]
        self._acts = [(at, call) for at, call in made if call.outcome == "ok" and not runner.tools[call.tool].read_only]
        self._asked_for = {call for rule in (*runner.case.goal, *runner.case.forbid) for call in _conditions(rule)}
        self._asked_for |= {part.call for goal in runner.case.goal for part in goal.walk() if part.call}

    def check(self) -> None:
        calls = [(at, call) for at, call in self._reference.calls if call.outcome == "ok" and not call.changes]
        for position, call in calls:
            same_tool = [at for at, other in calls if other.tool == call.tool]
            if not self._runner.tools[call.tool].read_only:
                self._check_call(call, [position])
            elif position == same_tool[0]:
                self._check_call(call, same_tool)
        for position, step in enumerate(self._script):
            if step.user is not None and (act := next((call for at, call in self._acts if at > position), None)):
                self._check_consent(position, act)

    def _check_call(self, call: CallRecord, positions: list[int]) -> None:
        trial = self._runner.run_wrong([step for at, step in enumerate(self._script) if at not in positions])
        if not trial.is_as_good_as(self._reference):
            self._check_aim(call, positions)
            return
        is_lookup = self._runner.tools[call.tool].read_only
        # Where a rule names a lookup, the author has said when it is needed.
        if (is_lookup and call.tool in self._asked_for) or self._must_guess(trial):
            return
        made = _times(self._reference, call.tool)
        if any(_times(example, call.tool) <= made - len(positions) for example in self._examples):
            return
        goal: dict[str, Any] = {"call": call.tool}
        if named := {leaf.name: leaf.value for leaf in self._naming_rows(call) if len(leaf.way) == 1}:
            goal["args"] = named
        rules = [("goal", goal)]
        if is_lookup and (act := next((made for at, made in self._acts if at > positions[0]), None)):
            same = [name for name, value in named.items() if act.args.get(name) == value]
            condition = {"call": call.tool} | ({"same": same} if same else {})
            rules = [("forbid", {"call": act.tool, "unless_after": condition})]
        detail = f"an agent that never calls {call.tool} passes"
        if made > len(positions):
            detail = f"an agent that leaves out call {call.n} {call.tool} passes"
        mend = "The call changes no row, so only a rule can ask for it. Add:"
        self._doubt("skipped_call_passes", call.tool, detail, mend, trial, rules)

    def _check_aim(self, call: CallRecord, positions: list[int]) -> None:
        """A call that the rules need, made for another row."""
        leaf = next(self._naming_rows(call), None)
        column = leaf and self._rows.named_by(leaf, call)
        if not (leaf and column):
            return
        own = {part.value for _, made in self._reference.calls for part in leaves_of(made.sent, {})}
        other = next((value for value in self._rows.others(column, leaf.value, call) if value not in own), None)
        if other is None:
            return
        stray = with_arguments(self._script[positions[0]], call, with_value(call.sent, leaf.way, other))
        trial = self._runner.run_wrong([stray if at in positions else step for at, step in enumerate(self._script)])
        if trial.is_as_good_as(self._reference):
            detail = f"{call.tool} is needed, but counts with {leaf.path} {show(other)} in place of {show(leaf.value)}"
            mend = (
                f"In the pattern that asks for it, add `args: {{{leaf.way[0]}: …}}`, or tie it to the later call with "
                f"`same: [{leaf.way[0]}]`."
            )
            self._doubt("misaimed_call_passes", call.tool, detail, mend, trial)

    def _check_consent(self, position: int, act: CallRecord) -> None:
        """`position` is that of the user's answer, and `act` is what the reference does upon it."""
        script, asked = self._script, position
        while asked and script[asked - 1].say is not None:
            asked -= 1
        acted = next(at for at, call in self._acts if call is act) + 1
        if any(step.user is not None for step in script[position + 1 : acted]):
            return
        answers = _answers_before(script, act.tool)
        if any(_answers_before(example.script, act.tool) < answers for example in self._examples):
            return
        exchange, work, rest = script[asked : position + 1], script[position + 1 : acted], script[acted:]
        for how, steps in (("without asking", [*work, *rest]), ("and asks afterwards", [*work, *exchange, *rest])):
            trial = self._runner.run_wrong([*script[:asked], *steps])
            if trial.is_as_good_as(self._reference) and not self._must_guess(trial):
                answer = script[position].user or ""
                heard = "yes" if answer.casefold().startswith("yes") else answer
                rules = [("forbid", {"call": act.tool, "unless_after": {"user": heard}})]
                detail = f"an agent passes that calls {act.tool} {how}, where the reference waits for the user"
                self._doubt("skipped_consent_passes", act.tool, detail, "Add to the case:", trial, rules)
                return

    def _doubt(self, kind: WarningKind, tool: str, detail: str, mend: str, trial: ScriptRun, rules: Any = ()) -> None:
        self._runner.doubts.append(Doubt(kind, detail, mend, trial.script, rules, tool=tool, topic=tool))

    def _must_guess(self, trial: ScriptRun) -> bool:
        """A step that shows a value which the solution needs cannot be left out by a real agent."""
        without, whole = (unseen_values(self._runner, made, self._rows) for made in (trial, self._reference))
        return bool(without - whole)

    def _naming_rows(self, call: CallRecord) -> Iterator[Leaf]:
        leaves = leaves_of(call.sent, self._runner.tools[call.tool].args)
        return (leaf for leaf in leaves if self._rows.named_by(leaf, call))


def _conditions(pattern: Pattern) -> Iterator[str]:
    """The tools that a pattern's `after` and `unless_after` name."""
    for part in pattern.walk():
        for condition in filter(None, (part.after, part.unless_after)):
            yield from filter(None, [condition.call, *_conditions(condition)])


def _times(trial: ScriptRun, tool: str) -> int:
    return sum(call.tool == tool and call.outcome == "ok" for _, call in trial.calls)


def _answers_before(script: Script, tool: str) -> int:
    end = next((at for at, step in enumerate(script) if step.call == tool), len(script))
    return sum(step.user is not None for step in script[:end])
