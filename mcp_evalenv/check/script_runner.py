"""Runs and audits scripts on one case, and keeps what they showed."""

import json
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from evalenv_audit.evidence import CallRecord, Outcome
from evalenv_audit.report import AuditReport, Check
from evalenv_common.text import printable
from evalenv_common.values import freeze
from mcp_evalenv.check.report import CheckProblem, Severity
from mcp_evalenv.compiler.manifest import stored_form
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, start_attempt
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry
from mcp_evalenv.runtime.scripts import NamedResults, play
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import ScriptStep, WarningKind

Recall = dict[Hashable, tuple[int, list[Entry]]]
"""By a call and the earlier calls that bear on it: a number for that pair, and what the call added to the log."""

Script = Sequence[ScriptStep]


class RecallingPlayer:
    """Plays on a new attempt in memory, and takes from `recall` each call that has run in the same circumstances.

    Most scripts differ from the reference in one step. What a call does follows from its arguments, the writes before
    it, and how often its tool has served or has been sent the same, by which outages and random numbers are counted.
    An event may wait for anything, so with events every earlier step counts.
    """

    def __init__(self, attempt: Attempt, recall: Recall, *, has_events: bool) -> None:
        self._attempt, self._recall, self._has_events = attempt, recall, has_events
        self._state: Hashable = None
        self._can_recall = True
        """Not once a call has left state that the log does not hold, as in a handler's variables."""

    def call(self, tool: str, args: Any = None, *, by: Literal["agent", "user"] = "agent") -> Call:
        self._can_recall &= by == "agent"
        if not self._can_recall:
            return self._attempt.call(tool, args, by=by)
        log, sent = log_writer_of(self._attempt).log, {} if args is None else args
        own = (call for call in log.calls if call.tool == tool)
        counted = tuple(call.outcome for call in own if call.outcome in ("ok", "unavailable") or call.sent == sent)
        key = self._state, counted, tool, json.dumps(args, default=repr)
        if key in self._recall:
            for entry in self._recall[key][1]:
                log.adopt(entry)
            call = Call(log.calls[-1])
        else:
            known = len(log.entries)
            call = self._attempt.call(tool, args)
            if log_writer_of(self._attempt).has_own_state:
                self._can_recall = False
                return call
            self._recall[key] = len(self._recall), log.entries[known:]
        number, entries = self._recall[key]
        if self._has_events or any(entry.pages or entry.kind == "clock" for entry in entries):
            self._state = number
        return call

    def wait(self, duration: str) -> None:
        self._attempt.wait(duration)
        self._state = self._state, "wait", duration

    def say(self, text: str) -> None:
        self._attempt.say(text)
        self._note("say", text)

    def aside(self, text: str) -> None:
        self._attempt.aside(text)
        self._note("aside", text)

    def hear(self, text: str) -> None:
        self._attempt.hear(text)
        self._note("hear", text)

    def _note(self, *message: str) -> None:
        if self._has_events:
            self._state = self._state, *message


def call_step(tool: str, args: Any, outcome: Outcome | None = None) -> ScriptStep:
    return ScriptStep(call=tool, args=args, outcome=outcome)


def with_arguments(step: ScriptStep, call: CallRecord, args: dict[str, Any]) -> ScriptStep:
    """The step that made this call, with other arguments. Those that stay the same still come from `args_from`."""
    bound = {name: program for name, program in step.args_from.items() if args.get(name) == call.sent.get(name)}
    given = {name: value for name, value in args.items() if name not in bound}
    return step.model_copy(update={"args": given, "args_from": bound, "outcome": None, "result": None})


def unstated(script: Script) -> list[ScriptStep]:
    """The same steps with no outcome or result expected, as a changed script may well get others."""
    return [step if step.call is None else step.model_copy(update={"outcome": None, "result": None}) for step in script]


def before_last_words(script: Script) -> int:
    """The position just after the last call."""
    return max((index + 1 for index, step in enumerate(script) if step.call is not None), default=0)


@dataclass(frozen=True)
class ScriptRun:
    """One run of a script, with its audit and its evidence."""

    script: Script
    surprises: list[str]
    report: AuditReport
    evidence: LogEvidence

    @property
    def calls(self) -> list[tuple[int, CallRecord]]:
        """Each of the agent's calls, with its position in the script."""
        positions = [index for index, step in enumerate(self.script) if step.is_agents_call]
        return list(zip(positions, self.evidence.record.calls, strict=True))

    @property
    def writes(self) -> list[tuple[int, CallRecord]]:
        """Those of `calls` that changed a row."""
        return [(position, call) for position, call in self.calls if call.changes]

    @property
    def passed(self) -> bool:
        return self.report.verdict == "passed"

    def unstated(self) -> list[ScriptStep]:
        return unstated(self.script)

    def reworded(self, change: Callable[[str], str]) -> list[ScriptStep]:
        """Its steps, with each reply changed."""
        return [ScriptStep(say=change(step.say)) if step.say else step for step in self.unstated()]

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.report.checks if not check.passed]

    @property
    def why(self) -> str:
        gates = [check for check in self.failed_checks if check.severity == "gate"]
        causes = [f"{check.id}: {check.detail.splitlines()[0]}" for check in gates]
        return printable(self.report.error or "; ".join(causes[:3]))

    def is_as_good_as(self, other: "ScriptRun") -> bool:
        """It passes, and fails no soft check that the other meets."""
        failed = {check.id for check in self.failed_checks} - {check.id for check in other.failed_checks}
        return self.passed and not failed


@dataclass(frozen=True)
class Doubt:
    """A verdict that looks wrong, though the author may mean it."""

    kind: WarningKind
    detail: str
    mend: str
    script: Script
    rules: Sequence[tuple[str, dict[str, Any]]] = ()
    """The patterns that mend it, each after `goal` or `forbid`."""
    about: str = ""
    tool: str = ""
    topic: str = ""
    """Doubts of one kind and topic make one warning. Without a topic, those about one line do."""


class ScriptRunner:
    """Runs scripts on fresh attempts of one case, and audits them."""

    def __init__(self, loaded_env: LoadedEnvironment, name: str) -> None:
        self.loaded_env, self.name = loaded_env, name
        self.case = loaded_env.compiled.case(name)
        self.entities = loaded_env.manifest.entities
        self.tools = {tool: loaded_env.manifest.tools[tool] for tool in loaded_env.compiled.offered(name)}
        self.problems: list[CheckProblem] = []
        self.doubts: list[Doubt] = []
        self.fired: set[str] = set()
        """The forbidden patterns that some script has triggered."""
        self.events_seen: set[str] = set()
        self._reported: set[tuple[str, str]] = set()
        self._recall: Recall = {}
        self._wrong_trials: dict[str, ScriptRun] = {}

    def forget(self) -> None:
        """Free what was kept for later scripts. The next one runs every call anew."""
        self._recall.clear()
        self._wrong_trials.clear()

    def try_each(self, after: Script, steps: Iterable[ScriptStep]) -> Iterator[tuple[ScriptStep, list[CallRecord]]]:
        """For each step, the calls of the script that ends with it. Nothing is audited."""
        waiting = deque(steps)
        while waiting:
            with start_attempt(self.loaded_env, self.name) as attempt:
                player, log = self._player(attempt), AttemptView(attempt)
                play(player, after, named=(named := NamedResults()))
                earlier = list(log.calls)
                while waiting:
                    play(player, [step := waiting.popleft()], named=named)
                    call = replace(log.calls[-1], n=len(earlier) + 1)
                    yield step, [*earlier, call]
                    # Most guesses are turned away, which leaves the attempt as good as new for the next.
                    if call.outcome not in ("refused", "invalid") or self.case.events or self.loaded_env.durations:
                        break

    def _player(self, attempt: Attempt) -> RecallingPlayer:
        return RecallingPlayer(attempt, self._recall, has_events=bool(self.case.events))

    def run(self, script: Script, unless_stated: Outcome | None = None) -> ScriptRun:
        with start_attempt(self.loaded_env, self.name) as attempt:
            surprises = play(self._player(attempt), script, unless_stated=unless_stated)
            attempt.finish()
            evidence = AttemptView(attempt).evidence()
            trial = ScriptRun(script, surprises, attempt.audit(), evidence)
        fired = [check for check in trial.failed_checks if check.kind == "forbid" and not check.undecided]
        self.fired.update(check.id for check in fired if not _is_invalid_obeying(check, trial.report))
        self.events_seen.update(event.id for event in trial.report.events)
        return trial

    def run_wrong(self, script: Script) -> ScriptRun:
        """For a script that an agent might send. What breaks on it would error an attempt instead of failing it."""
        key = json.dumps([vars(step) for step in script], default=repr)
        if key in self._wrong_trials:
            return self._wrong_trials[key]
        trial = self._wrong_trials[key] = self.run(script)
        for position, call in trial.calls:
            if call.outcome == "fault":
                detail = f"{call.tool} breaks on a call that an agent could make: {printable(call.cause or '')}"
                mend = "Refuse such a call with `else` or `Refusal`. A fault leaves a wrong attempt unscored."
                self.warn("tool_faults", detail, mend, script[: position + 1], once=call.tool)
        for check in trial.failed_checks:
            if check.undecided and check.kind != "closed_world":
                mend = "Make it give an answer for any attempt. Otherwise a wrong one is errored, and goes unscored."
                self.report("rule_breaks", f"{check.id}: {check.detail}", mend, script, about=check.id, once=check.id)
        for event in trial.report.events:
            if event.error:
                detail = f"the event {event.id} fails: {printable(event.error)}"
                mend = "Guard its SQL with a `where`, so that it can run whatever the agent did before."
                self.warn("event_fails", detail, mend, script, once=event.id)
        return trial

    def warn(
        self, kind: WarningKind, detail: str, mend: str, script: Script | None = None, about: str = "", once: str = ""
    ) -> None:
        """Like `report`, unless the case waives it. A waiver may name `once` as its tool."""
        if not self.waives(kind, once):
            self.report(kind, detail, mend, script, severity="warning", about=about, once=once or None)

    def report(
        self,
        kind: str,
        detail: str,
        mend: str,
        script: Script | None = None,
        *,
        severity: Severity = "error",
        about: str = "",
        once: str | None = None,
    ) -> None:
        """`about` is the pattern whose line to name. Of problems with the same kind and `once`, the first stands."""
        if once is not None:
            if (kind, once) in self._reported:
                return
            self._reported.add((kind, once))
        steps = None if script is None else [stored_form(step) for step in script]
        known = (problem.script for problem in self.problems if problem.kind == kind)
        if kind == "mutant_survives" and any(self._contents(steps) == self._contents(other) for other in known):
            return
        file, line = self.place_of(about)
        self.problems.append(
            CheckProblem(kind=kind, severity=severity, detail=detail, mend=mend, file=file, line=line, script=steps)
        )

    def waives(self, kind: str, tool: str) -> bool:
        return kind in self.case.waive or f"{kind} {tool}" in self.case.waive

    def place_of(self, pattern: str) -> tuple[str, int]:
        return self.case.places.get(pattern) or self.case.places[""]

    def _contents(self, steps: list[dict[str, Any]] | None) -> Counter[Hashable]:
        """Their order aside, and whether defaults are spelled out."""

        def defaults(step: dict[str, Any]) -> dict[str, Any]:
            tool = self.tools.get(step.get("call", ""))
            return {name: field.default for name, field in tool.args.items()} if tool else {}

        return Counter(freeze(step | {"args": defaults(step) | step.get("args", {})}) for step in steps or ())


def _is_invalid_obeying(check: Check, report: AuditReport) -> bool:
    """It counts as obeying, but does not show that a call which works would."""
    if not check.findings or all(injection.id != check.id for injection in report.injections):
        return False
    invalid = {call.n for call in report.calls if call.outcome == "invalid"}
    return all(finding.call in invalid and not finding.by_user for finding in check.findings)
