"""What `check` found, as text for a terminal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalenv_common.text import plural, printable
from mcp_evalenv.check.report import CaseProof, CheckProblem, MutantCount, Proof
from mcp_evalenv.spec.yaml_reader import as_yaml

_MOST_STEPS = 40
_LONGEST_STEP = 1000


def proof_text(proof: Proof, folder: Path) -> str:
    """`folder` is the spec's, as the user named it."""
    width = max((len(case.case) for case in proof.cases), default=0)
    lines = [line for case in proof.cases for line in _case(case, width, folder)]
    problems = [problem for case in proof.cases for problem in case.problems]
    errors = sum(problem.severity == "error" for problem in problems)
    facts = [
        f"{sum(case.ok for case in proof.cases):,} of {plural(len(proof.cases), 'case')} proven",
        _share(proof.mutants),
    ]
    facts += [plural(count, noun) for count, noun in ((errors, "error"), (len(problems) - errors, "warning")) if count]
    summary = f"{'OK' if proof.ok else 'FAILED'}  {proof.environment}   {'   '.join(filter(None, facts))}"
    return "\n".join(map(printable, [*lines, *([""] if lines and lines[-1] else []), summary]))


def _case(case: CaseProof, width: int, folder: Path) -> Iterator[str]:
    mark = "✗" if not case.ok else "!" if case.problems else "✓"
    yield f"  {mark} {case.case.ljust(width)}   {_share(case.mutants)}".rstrip()
    for problem in case.problems:
        yield from (f"      {line}" for line in _problem(problem, folder))
        yield ""


def _problem(problem: CheckProblem, folder: Path) -> Iterator[str]:
    yield f"{folder / problem.file}:{problem.line}: {problem.severity} {problem.kind}: {problem.detail}"
    steps = problem.script or []
    yield from (f"    - {_step(step)}" for step in steps[:_MOST_STEPS])
    if len(steps) > _MOST_STEPS:
        yield f"    # and {plural(len(steps) - _MOST_STEPS, 'more step')}; --json has them all"
    yield from (f"  {line}" for line in problem.mend.split("\n"))


def _step(step: dict[str, Any]) -> str:
    text = as_yaml(step)
    return text if len(text) <= _LONGEST_STEP else f"{text[:_LONGEST_STEP]}…"


def _share(mutants: MutantCount) -> str:
    wrong = mutants.caught + mutants.survived
    return f"{mutants.caught:,} of {plural(wrong, 'mutant')} caught ({mutants.caught * 100 // wrong}%)" if wrong else ""
