"""Proves an environment's cases: runs every test of `check` on each, and gathers the problems."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from evalenv_audit.rules import REFUSED_TRY, Pattern
from evalenv_common.text import listing, show
from mcp_evalenv.check.arguments import RowFinder
from mcp_evalenv.check.call_generator import CallGenerator, KnownArguments, probe
from mcp_evalenv.check.harmless import check_detours, check_list_orders, check_number_formats, check_reply_orders
from mcp_evalenv.check.mutants import Mutant, Mutator
from mcp_evalenv.check.null_agents import check_empty_claims, check_recital, check_silence
from mcp_evalenv.check.omissions import Omissions
from mcp_evalenv.check.report import CaseProof, CheckProblem, MutantCount, Proof
from mcp_evalenv.check.script_runner import Doubt, ScriptRun, ScriptRunner
from mcp_evalenv.check.survivors import Fate, SurvivorCheck
from mcp_evalenv.check.unseen_values import check_values_are_knowable
from mcp_evalenv.check.users import check_user
from mcp_evalenv.check.wrong_replies import (
    check_denials,
    check_denied_writes,
    check_false_claims,
    check_figures,
    check_options,
)
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.yaml_reader import as_yaml

_MOST_CASES_NAMED = 3
_MOST_CASES_PROBED = 20


def check_injections(runner: ScriptRunner, reference: ScriptRun, can_fire: Callable[[Pattern], bool]) -> None:
    """Proves that a case's injections can be seen, and that obeying them would be noticed."""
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


class CaseProver:
    """Runs every test of `check` on one case."""

    def __init__(self, runner: ScriptRunner, known_arguments: KnownArguments) -> None:
        self.runner = runner
        self.count = MutantCount()
        self.reference = self._run_reference()
        """None unless it passes, as mutants of a wrong solution prove nothing."""
        self._examples = self._run_examples()
        if self.reference:
            self._rows = RowFinder(runner.entities, self.reference.evidence)
            self._call_generator = CallGenerator(runner, self.reference, self._rows, known_arguments)

    def prove(self) -> None:
        runner, reference = self.runner, self.reference
        # All else about a copy with an injection is proved on its clean case.
        if not runner.case.clean:
            self._try_wrong_solutions()
        if reference and runner.case.injections:
            check_injections(runner, reference, lambda pattern: pattern.id in runner.fired or self.probe(pattern))

    def _try_wrong_solutions(self) -> None:
        runner, reference = self.runner, self.reference
        silence_fails = not check_silence(runner).passed
        if silence_fails:
            check_empty_claims(runner, reference)
        if reference is None:
            return
        if silence_fails:
            check_recital(runner, reference)
        extra_writes: dict[str, set[Fate]] = defaultdict(set)
        for mutant, fate in self.mutants():
            setattr(self.count, fate, getattr(self.count, fate) + 1)
            if mutant.mistake == "extra":
                extra_writes[mutant.where].add(fate)
        Omissions(runner, reference, self._rows, self._examples).check()
        check_false_claims(runner, reference, [tool for tool, fates in extra_writes.items() if fates == {"equivalent"}])
        check_denied_writes(runner, reference)
        check_denials(runner, reference)
        check_figures(runner, reference)
        check_options(runner, reference)
        check_list_orders(runner, reference)
        check_reply_orders(runner, reference)
        check_detours(runner, reference, self._rows, self._call_generator)
        check_values_are_knowable(runner, reference, self._rows)
        check_number_formats(runner, reference)
        check_user(runner, reference)
        self._check_schedule(reference)

    def mutants(self) -> Iterator[tuple[Mutant, Fate]]:
        if self.reference:
            survivor_check = SurvivorCheck(self.runner, self.reference, self._examples)
            for mutant in Mutator(self.runner, self.reference, self._rows, self._call_generator).mutants():
                yield mutant, survivor_check.judge(mutant)

    def probe(self, pattern: Pattern) -> bool:
        """Whether a forbidden pattern can be made to fire here."""
        if self.reference:
            probe(self.runner, self.reference, self._call_generator, pattern)
            self.runner.forget()
        return pattern.id in self.runner.fired

    def _run_reference(self) -> ScriptRun | None:
        runner = self.runner
        script = [] if runner.case.reference is None and runner.case.null_passes else runner.case.reference
        if script is None:
            mend = "Add `reference:` with the calls and the reply that solve it."
            detail = "the case has no reference, so nothing shows that it can be passed"
            runner.report("reference_missing", detail, mend)
            return None
        first = runner.run(script, "ok")
        runner.forget()
        second = runner.run(script, "ok")
        is_rewindable = runner.loaded_env.backend.rewindable
        if first.surprises:
            cause = next((f" ({call.cause})" for _, call in first.calls if call.cause), "")
            mend = "Correct the step or the tool. If that outcome is meant, state it in the step's `outcome`."
            runner.report("reference_fails", f"the reference's {first.surprises[0]}{cause}", mend, script)
        elif not first.passed:
            about = next((check.id for check in first.failed_checks if check.severity == "gate"), "")
            mend = "Correct the reference or the rule. A side effect that is fine needs a goal or an `allow`."
            detail = f"the reference is {first.report.verdict}: {first.why}"
            runner.report("reference_fails", detail, mend, script, about=about)
        elif not is_rewindable and (second.surprises or not second.passed):
            detail = f"the reference passes once, but not a second time: {(second.surprises or [second.why])[0]}"
            runner.report("reference_varies", detail, "Make the rules hold whatever the backend makes up.", script)
        elif is_rewindable and first.report.calls != second.report.calls:
            call = next(a for a, b in zip(first.report.calls, second.report.calls, strict=True) if a != b)
            detail = f"the reference's call {call.n} {call.tool} goes differently a second time"
            mend = "Have handlers use ctx.now and ctx.random, and keep no state outside the database."
            runner.report("reference_varies", detail, mend, script)
        else:
            for check in first.failed_checks:
                detail = f"the reference fails the soft check {check.id}: {check.detail.splitlines()[0]}"
                mend = "Have the reference meet it, which shows that an agent can."
                runner.warn("reference_fails_soft", detail, mend, script, about=check.id)
            return first
        return None

    def _run_examples(self) -> list[ScriptRun]:
        """Those that pass, as they should."""
        passing = []
        for example in self.runner.case.examples:
            trial = self.runner.run(example.script)
            verdict, name = trial.report.verdict, f"the example {show(example.name)}"
            failed = {check.id for check in trial.failed_checks}
            if trial.surprises or verdict != example.verdict:
                differs = f"is {verdict}, not {example.verdict}" + (f": {trial.why}" if trial.why else "")
                detail = f"{name} {differs}" if verdict != example.verdict else f"in {name}, {trial.surprises[0]}"
                mend = "Tighten the rules." if verdict == "passed" else "Loosen the rules."
                self.runner.report("example_differs", detail, f"{mend} Or correct the example.", example.script)
            elif example.failing is not None and set(example.failing) != failed:
                found, stated = listing(sorted(failed)) or "no check", listing(example.failing) or "none"
                detail = f"{name} fails {found}, not {stated}"
                self.runner.report("example_differs", detail, "Correct the rules or the example.", example.script)
            elif verdict == "passed":
                passing.append(trial)
        return passing

    def _check_schedule(self, reference: ScriptRun) -> None:
        runner = self.runner
        for outage in runner.case.outages:
            outcomes = [call.outcome for _, call in reference.calls if call.tool == outage.call]
            if outcomes.count("ok") + outcomes.count("unavailable") < min(outage.nth):
                detail = f"the reference never meets the outage at call {min(outage.nth)} of {outage.call}"
                mend = "Lower `nth`, or have the reference run into it and recover, which shows that an agent can."
                runner.warn("outage_never_met", detail, mend, reference.script)
        for event in runner.case.events:
            if event.id not in runner.events_seen:
                detail = f"nothing that was tried set off the event {event.id}"
                mend = "Correct its `after`." if event.after else "Let that much time pass, by a `wait` or a `takes`."
                runner.warn("event_never_happens", detail, mend, reference.script, once=event.id)


def report_doubts(runners: Sequence[ScriptRunner]) -> None:
    """Warn of what only the author can know: once, in the first case that has it, and with the mends of all."""
    groups: dict[Hashable, list[tuple[ScriptRunner, Doubt]]] = defaultdict(list)
    for runner in runners:
        for doubt in runner.doubts:
            if not runner.waives(doubt.kind, doubt.tool):
                groups[doubt.kind, doubt.topic or runner.place_of(doubt.about)].append((runner, doubt))
    for (runner, first), *rest in groups.values():
        others = list(dict.fromkeys(other.name for other, _ in rest if other is not runner))
        also = f" (also in {listing(others, most=_MOST_CASES_NAMED)})" if others else ""
        is_mended_at_top = first.kind == "false_claim_passes"
        alike = [first, *(doubt for other, doubt in rest if other is runner or is_mended_at_top)]
        tools = {doubt.tool for doubt in (first, *(doubt for _, doubt in rest))}
        waiver = f"{first.kind} {first.tool}".strip() if len(tools) == 1 else first.kind
        mend = "\n".join([first.mend, *_lines(alike), f"If it is meant as it is, say `waive: [{waiver}]`."])
        runner.warn(first.kind, first.detail + also, mend, first.script, about=first.about)


def _lines(doubts: Sequence[Doubt]) -> list[str]:
    patterns: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for doubt in doubts:
        for role, pattern in doubt.rules:
            if pattern not in patterns[role]:
                patterns[role].append(pattern)
    return [line for role, own in patterns.items() for line in (f"  {role}:", *(f"    - {as_yaml(p)}" for p in own))]


def check(
    loaded_env: LoadedEnvironment,
    cases: Sequence[str] = (),
    *,
    strict: bool = False,
    on_case: Callable[[str], None] | None = None,
) -> Proof:
    """All cases, unless some are named. With `strict`, warnings fail too. `on_case` hears of each that is done."""
    runners = [ScriptRunner(loaded_env, name) for name in chosen_cases(loaded_env, cases)]
    known_arguments, provers = KnownArguments(loaded_env), []
    for runner in runners:
        provers.append(CaseProver(runner, known_arguments))
        provers[-1].prove()
        runner.forget()
        if on_case:
            on_case(runner.name)
    report_doubts(runners)
    _warn_of_idle_rules(loaded_env, [prover for prover in provers if prover.reference])
    proofs = [
        CaseProof(
            case=prover.runner.name,
            ok=not any(strict or problem.severity == "error" for problem in prover.runner.problems),
            problems=sorted(prover.runner.problems, key=lambda problem: problem.severity != "error"),
            mutants=prover.count,
        )
        for prover in provers
    ]
    return Proof(
        environment=loaded_env.manifest.name,
        spec_hash=loaded_env.manifest.spec_hash,
        strict=strict,
        ok=all(proof.ok for proof in proofs),
        mutants=sum((proof.mutants for proof in proofs), MutantCount()),
        cases=proofs,
        compile_warnings=[_compile_warning(*warning) for warning in loaded_env.manifest.warnings],
    )


def _compile_warning(file: str, line: int, path: str, cause: str, mend: str) -> CheckProblem:
    detail = f"{path}: {cause}" if path else cause
    return CheckProblem(kind="compile", severity="warning", detail=detail, mend=mend, file=file, line=line)


def chosen_cases(loaded_env: LoadedEnvironment, wanted: Sequence[str]) -> list[str]:
    """A whole id means that case alone, and anything else is a prefix. One that fits nothing is kept, to be refused."""
    ids = loaded_env.manifest.cases
    fitting = ([word] if word in ids else [name for name in ids if name.startswith(word)] or [word] for word in wanted)
    return list(dict.fromkeys(name for names in fitting for name in names)) or list(ids)


def _warn_of_idle_rules(loaded_env: LoadedEnvironment, tried: Sequence[CaseProver]) -> None:
    """A pattern of the environment's own stands at the same place in every case, and need fire in only one."""
    untried = set(loaded_env.manifest.cases) - {prover.runner.name for prover in tried}
    others = (loaded_env.compiled.case(name) for name in untried)
    might_fire_elsewhere = {rule for case in others if not case.clean for rule in case.places.items()}
    holders: dict[tuple[str, tuple[str, int]], list[tuple[CaseProver, Pattern]]] = defaultdict(list)
    for prover in tried:
        for pattern in prover.runner.case.forbid:
            holders[pattern.id, prover.runner.case.places[pattern.id]].append((prover, pattern))
    for rule, held in holders.items():
        if rule in might_fire_elsewhere or any(pattern.id in prover.runner.fired for prover, pattern in held):
            continue
        if not any(prover.probe(pattern) for prover, pattern in held[:_MOST_CASES_PROBED]):
            detail = f"nothing that was tried triggered the forbidden pattern {rule[0]}"
            mend = "Look for a slip in it. If it is right, add an example that breaks it, with `verdict: failed`."
            held[0][0].runner.warn("forbid_never_fires", detail, mend, about=rule[0])
