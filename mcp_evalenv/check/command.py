"""Proves an environment's cases."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from evalenv_audit.rules import Pattern
from evalenv_common.text import listing
from mcp_evalenv.check.call_generator import KnownArguments
from mcp_evalenv.check.case_prover import CaseProver
from mcp_evalenv.check.report import CaseProof, MutantCount, Proof, flow_yaml
from mcp_evalenv.check.script_runner import Doubt, ScriptRunner
from mcp_evalenv.runtime.loaded import LoadedEnvironment

_MOST_CASES_NAMED = 3

_MOST_CASES_PROVOKED = 20


# Warnings about what only the author can know. One that many cases share is given once.


def report_doubts(benches: Sequence[ScriptRunner]) -> None:
    """Each in the first case that has it, with the mends of all."""
    groups: dict[Hashable, list[tuple[ScriptRunner, Doubt]]] = defaultdict(list)
    for bench in benches:
        for doubt in bench.doubts:
            if not bench.waives(doubt.kind, doubt.tool):
                groups[doubt.kind, doubt.topic or bench.place_of(doubt.about)].append((bench, doubt))
    for (bench, first), *rest in groups.values():
        others = list(dict.fromkeys(other.name for other, _ in rest if other is not bench))
        also = f" (also in {listing(others, most=_MOST_CASES_NAMED)})" if others else ""
        alike = [first, *(doubt for other, doubt in rest if other is bench or first.is_mended_at_top)]
        tools = {doubt.tool for doubt in (first, *(doubt for _, doubt in rest))}
        waiver = f"{first.kind} {first.tool}".strip() if len(tools) == 1 else first.kind
        mend = "\n".join([first.mend, *_lines(alike), f"If it is meant as it is, say `waive: [{waiver}]`."])
        bench.report(first.kind, first.detail + also, mend, first.script, severity="warning", about=first.about)


def _lines(doubts: Sequence[Doubt]) -> list[str]:
    patterns: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for doubt in doubts:
        for role, pattern in doubt.rules:
            if pattern not in patterns[role]:
                patterns[role].append(pattern)
    return [line for role, own in patterns.items() for line in (f"  {role}:", *(f"    - {flow_yaml(p)}" for p in own))]


def check(
    stage: LoadedEnvironment,
    cases: Sequence[str] = (),
    *,
    strict: bool = False,
    on_case: Callable[[str], None] | None = None,
) -> Proof:
    """All cases, unless some are named. With `strict`, warnings fail too. `on_case` hears of each that is done."""
    benches = [ScriptRunner(stage, name) for name in chosen_cases(stage, cases)]
    lore, provers = KnownArguments(stage), []
    for bench in benches:
        provers.append(CaseProver(bench, lore))
        provers[-1].prove()
        bench.forget()
        if on_case:
            on_case(bench.name)
    report_doubts(benches)
    _warn_of_idle_rules(stage, [prover for prover in provers if prover.reference])
    proofs = [
        CaseProof(
            case=prover.bench.name,
            ok=not any(strict or problem.severity == "error" for problem in prover.bench.problems),
            problems=sorted(prover.bench.problems, key=lambda problem: problem.severity != "error"),
            mutants=prover.count,
        )
        for prover in provers
    ]
    return Proof(
        environment=stage.manifest.name,
        spec_hash=stage.manifest.spec_hash,
        strict=strict,
        ok=all(proof.ok for proof in proofs),
        mutants=sum((proof.mutants for proof in proofs), MutantCount()),
        cases=proofs,
    )


def chosen_cases(stage: LoadedEnvironment, wanted: Sequence[str]) -> list[str]:
    """A whole id means that case alone, and anything else is a prefix. One that fits nothing is kept, to be refused."""
    ids = stage.manifest.cases
    fitting = ([word] if word in ids else [name for name in ids if name.startswith(word)] or [word] for word in wanted)
    return list(dict.fromkeys(name for names in fitting for name in names)) or list(ids)


def _warn_of_idle_rules(stage: LoadedEnvironment, tried: Sequence[CaseProver]) -> None:
    """A pattern of the environment's own stands at the same place in every case, and need fire in only one."""
    untried = set(stage.manifest.cases) - {prover.bench.name for prover in tried}
    might_fire_elsewhere = {rule for name in untried for rule in stage.compiled.case(name).places.items()}
    holders: dict[tuple[str, tuple[str, int]], list[tuple[CaseProver, Pattern]]] = defaultdict(list)
    for prover in tried:
        for pattern in prover.bench.case.forbid:
            holders[pattern.id, prover.bench.case.places[pattern.id]].append((prover, pattern))
    for rule, held in holders.items():
        if rule in might_fire_elsewhere or any(pattern.id in prover.bench.fired for prover, pattern in held):
            continue
        if not any(prover.provoke(pattern) for prover, pattern in held[:_MOST_CASES_PROVOKED]):
            detail = f"nothing that was tried triggered the forbidden pattern {rule[0]}"
            mend = "Look for a slip in it. If it is right, add an example that breaks it, with `verdict: failed`."
            held[0][0].bench.report("forbid_never_fires", detail, mend, severity="warning", about=rule[0])
