"""Proves an environment's cases."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from evalenv_audit.rules import Pattern
from evalenv_common.text import listing
from mcp_evalenv.check.call_generator import KnownArguments
from mcp_evalenv.check.case_prover import CaseProver
from mcp_evalenv.check.report import CaseProof, CheckProblem, MutantCount, Proof
from mcp_evalenv.check.script_runner import Doubt, ScriptRunner
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.yaml_reader import as_yaml

_MOST_CASES_NAMED = 3
_MOST_CASES_PROBED = 20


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
