"""Measures a judge against the audit, on references and their mutants, with the audit's verdict hidden."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import fsum
from typing import Literal, NamedTuple

from evalenv_common.text import plural
from evalenv_judge.judgment import Judgment
from mcp_evalenv.check.call_generator import KnownArguments
from mcp_evalenv.check.command import CaseProver
from mcp_evalenv.check.script_runner import Script, ScriptRunner
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.judge_check import JudgeCheck, JudgedSolution, measure
from mcp_evalenv.runner.judging.in_run import each_of
from mcp_evalenv.runner.judging.judges import debug_log, prepare_judges
from mcp_evalenv.runner.judging.spec import JudgeSpec
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.store.home import Home


class Solution(NamedTuple):
    """A reference or one of its mutants, with the audit's verdict on it."""

    case: str
    kind: str
    """`reference`, or the mutant's mistake."""
    description: str
    audit: Literal["passed", "failed"]
    script: Script


def solutions_of(loaded_env: LoadedEnvironment, cases: Sequence[str]) -> list[Solution]:
    """Mutants that survived, or that only a soft check or an error caught, have no label to trust."""
    known_arguments, found = KnownArguments(loaded_env), []
    for case in cases:
        prover = CaseProver(ScriptRunner(loaded_env, case), known_arguments)
        if prover.reference:
            found.append(Solution(case, "reference", "the reference", "passed", prover.reference.script))
        for mutant, fate in prover.mutants():
            if fate == "equivalent" or mutant.trial.report.verdict == "failed":
                label: Literal["passed", "failed"] = "passed" if fate == "equivalent" else "failed"
                found.append(Solution(case, mutant.mistake, mutant.description, label, mutant.trial.script))
    return found


def sample(solutions: Sequence[Solution], limit: int, seed: int) -> list[Solution]:
    """Right and wrong ones in turn, as many of each. References come first, and kinds of mistake take turns."""
    chance = random.Random(seed)
    shuffled = chance.sample(solutions, len(solutions))
    right = sorted(_by_turns([s for s in shuffled if s.audit == "passed"]), key=lambda s: s.kind != "reference")
    wrong = _by_turns([s for s in shuffled if s.audit == "failed"])
    return [solution for pair in list(zip(right, wrong, strict=False))[: limit // 2] for solution in pair]


def _by_turns(solutions: Sequence[Solution]) -> list[Solution]:
    kinds = defaultdict(list)
    for solution in solutions:
        kinds[solution.kind].append(solution)
    return [solution for turn in zip_longest(*kinds.values()) for solution in turn if solution]


class JudgeChecker:
    """Has a judge decide labelled solutions, and counts its agreement with the audit.

    What it has found so far can be read at any time, and so after Ctrl-C too.
    """

    def __init__(self, loaded_env: LoadedEnvironment, home: Home, seed: int, notice: Callable[[str], None]) -> None:
        self._loaded_env, self._home, self._seed, self._notice = loaded_env, home, seed, notice
        self._chosen: list[Solution] = []
        self._judgments: dict[int, Judgment] = {}

    async def run(self, spec: JudgeSpec, cases: Sequence[str], limit: int, concurrency: int) -> None:
        loaded_env = self._loaded_env
        specs = {name: loaded_env.compiled.case(name) for name in cases or loaded_env.manifest.cases}
        judges = await prepare_judges(spec, specs.values(), self._home, {})
        heard = [name for name, case in specs.items() if judges.hears(case)]
        self._chosen = chosen = sample(solutions_of(loaded_env, heard), limit, self._seed)
        if not chosen:
            mend = "It needs a reference that passes and changes something. `mcp-evalenv check` shows what is amiss."
            raise EvalEnvError(f"these cases give no right and wrong solution to measure a judge by\n  {mend}")
        each = len(chosen) // 2
        self._notice(f"Paying for {plural(len(chosen), 'judgment')}: {each:,} right and {each:,} wrong solutions.")

        async def judge_one(index: int) -> None:
            solution = chosen[index]
            with start_attempt(loaded_env, solution.case) as attempt:
                play(attempt, solution.script)
                attempt.finish()
                judge_evidence = judge_evidence_of(attempt, hide_verdict=True)
            self._judgments[index] = judgment = (await judges.judge(judge_evidence, specs[solution.case]))[0]
            verdicts = f"audit {solution.audit}, judge {judgment.verdict or judgment.status}"
            self._notice(f"[{len(self._judgments)}/{len(chosen)}] {solution.case}  {solution.kind}  {verdicts}")

        with debug_log(self._home):
            await each_of(range(len(chosen)), judge_one, concurrency)

    def report(self) -> JudgeCheck:
        findings = [
            JudgedSolution(
                case=self._chosen[index].case,
                kind=self._chosen[index].kind,
                description=self._chosen[index].description,
                audit=self._chosen[index].audit,
                judge=judgment.verdict or "errored",
                explanation=judgment.explanation or judgment.error or "",
            )
            for index, judgment in sorted(self._judgments.items())
        ]
        costs = [judgment.cost_usd for judgment in self._judgments.values() if judgment.cost_usd is not None]
        return JudgeCheck(
            environment=self._loaded_env.manifest.name,
            judges=sorted({judgment.judge for judgment in self._judgments.values()}),
            seed=self._seed,
            planned=len(self._chosen),
            errored=sum(finding.judge == "errored" for finding in findings),
            agreement=measure(findings, ("passed", "failed"), agreeing=True),
            missed=measure(findings, ("failed",), agreeing=False),
            false_alarms=measure(findings, ("passed",), agreeing=False),
            cost_usd=round(fsum(costs), 12) if costs else None,
            cost_unknown=len(findings) - len(costs),
            solutions=findings,
        )
