"""Carries out a RunSpec: plans it, has each trial run and judged, and stores the results."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from evalenv_common.tasks import unless_stopped, until_one_ends
from evalenv_common.text import listing, plural
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.judgments import gates_of, with_judgment
from mcp_evalenv.results.records import GRADING, Result, Run, RunPlan
from mcp_evalenv.results.stored_runs import read_run, write_result
from mcp_evalenv.runner.budget import Budget
from mcp_evalenv.runner.executor import Executor, LocalExecutor
from mcp_evalenv.runner.forks import ForkPoint
from mcp_evalenv.runner.hosts import AttemptHost, LocalHost
from mcp_evalenv.runner.judging.in_run import UNKNOWN_COST, RunJudging, Source, TrialToJudge
from mcp_evalenv.runner.judging.judges import Judges, debug_log, prepare_judges
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial, plan
from mcp_evalenv.runner.reporters import Reporter, Reporters, load_reporter
from mcp_evalenv.runner.resume import Earlier, with_gates_of
from mcp_evalenv.runner.runspec import RunSpec, ServerSettings, read_runspec
from mcp_evalenv.runner.scheduler import Scheduler
from mcp_evalenv.runtime.environment import PathLike
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import CannotListen, host_and_port, public_base, server_base
from mcp_evalenv.store.references import new_id
from mcp_evalenv.store.runs import HEARTBEAT_SECONDS
from mcp_evalenv.version import PRODUCER


@dataclass(frozen=True)
class RunOptions:
    """How to carry out a RunSpec: the home, the reporters, and what to resume or fork."""

    home: PathLike | None = None
    resume: bool = False
    reporters: Sequence[object] = ()
    fork_from: str | None = None
    fork_at: int | None = None
    exact_cases: bool = False


def run(
    spec: PathLike | Mapping[str, Any],
    *,
    home: PathLike | None = None,
    resume: bool = False,
    reporters: Iterable[Reporter] = (),
) -> Run:
    """Run a RunSpec, given as a file or as a mapping with the same keys."""
    return asyncio.run(run_async(read_runspec(spec), RunOptions(home, resume, list(reporters))))


async def run_async(spec: RunSpec, options: RunOptions, stop: asyncio.Event | None = None) -> Run:
    """Once `stop` is set, the attempts in flight are ended, and the run comes back unfinished."""
    async with AsyncExitStack() as stack:
        manager = AttemptManager(options.home)
        if options.fork_from is None and options.fork_at is not None:
            raise EvalEnvError("--at goes only with --from")
        fork = None if options.fork_from is None else ForkPoint.of(manager.open(options.fork_from), options.fork_at)
        reporters = Reporters([*options.reporters, *(load_reporter(target, spec.folder) for target in spec.reporters)])
        experiments = await plan(spec, manager, fork, options.exact_cases)
        judges = await _judges(spec, manager, experiments)
        if judges:
            stack.enter_context(debug_log(manager.home))
        running = _Running(spec, manager, reporters, experiments, judges, options.resume)
        stop = stop or asyncio.Event()
        executor: Executor
        if spec.engine == "ray":
            from mcp_evalenv.runner.ray.executor import open_ray_executor

            executor = await open_ray_executor(running.id, spec, manager.home, experiments, running.notice, stack, stop)
        else:
            attempt_host = await _open_host(spec.server, manager, experiments, stack)
            executor = LocalExecutor(running.id, spec, attempt_host, manager.home)
            await unless_stopped(executor.prepare(experiments, stack), stop)
        return await running.through(executor, stop)


async def _open_host(
    settings: ServerSettings, manager: AttemptManager, experiments: Sequence[PlannedExperiment], stack: AsyncExitStack
) -> AttemptHost:
    """Whatever is wrong with the server is refused here, before any spending."""
    home = manager.home.path
    public_url = None if settings.public_url is None else public_base(settings.public_url, "--public-url")
    if settings.url is not None:
        if settings.listen is not None:
            raise EvalEnvError("--listen is for the run's own server, and --server names another\n  Drop one of them.")
        from mcp_evalenv.runner.remote_host import open_remote_host

        url = server_base(settings.url, "--server")
        return await open_remote_host(url, public_url, settings.owner or None, home, experiments, stack)
    if settings.listen is None:
        if public_url:
            mend = "Add --listen HOST:PORT, with the port to which that URL leads."
            raise EvalEnvError(f"--public-url needs --listen or --server\n  {mend}")
        return LocalHost(home, stack)
    attempt_host = LocalHost(home, stack, host_and_port(settings.listen, "--listen"), public_url)
    try:
        await attempt_host.url()
    except CannotListen as error:
        raise EvalEnvError(f"{error.headline}\n  Give --listen an address of this machine, and a free port.") from None
    return attempt_host


async def _judges(spec: RunSpec, manager: AttemptManager, experiments: Sequence[PlannedExperiment]) -> Judges | None:
    if spec.judge is None:
        return None
    cases = (case for experiment in experiments for case in experiment.cases().values())
    try:
        return await prepare_judges(spec.judge, cases, manager.home, spec.prices, spec.sandbox)
    except EvalEnvError as error:
        raise EvalEnvError(f"{spec.place_of('judge')}{error}") from None


class _Running:
    def __init__(
        self,
        spec: RunSpec,
        manager: AttemptManager,
        reporters: Reporters,
        experiments: Sequence[PlannedExperiment],
        judges: Judges | None,
        resume: bool,
    ) -> None:
        self.id, home = new_id(), manager.home
        self._judges = judges
        self._judging = RunJudging(self.id, spec.strict, judges, manager, self.notice) if judges else None
        self._budget = Budget(spec.budget_usd)
        self._carried: list[TrialToJudge] = []
        self._spec, self._home, self._reporters, self._experiments = spec, home, reporters, experiments
        self._earlier = Earlier(home, experiments) if resume else None
        self._scheduler = Scheduler(spec.concurrency, self._budget, early_exit=spec.early_exit, on_result=self._keep)
        self._number = 0
        self._noticed: set[str] = set()

    async def through(self, executor: Executor, stop: asyncio.Event) -> Run:
        async def everything(planned_trials: list[PlannedTrial]) -> None:
            await self._settle_carried()
            await self._scheduler.run(planned_trials, partial(self._play, executor))

        work = asyncio.create_task(everything(self._begin()))
        watch = asyncio.create_task(self._until_stopped(stop))
        try:
            await until_one_ends(work, watch)
        finally:
            work.cancel()
            watch.cancel()
            await asyncio.wait([work, watch])
            is_whole = not work.cancelled() and work.exception() is None
            (self._home.runs.finish if is_whole else self._home.runs.abandon)(self._number)
            result = self._read()
            for interrupted in (made for made in result.results if made.interrupted and not made.carried_from):
                self._keep(interrupted)
            self._reporters.tell("run_finished", result)
        for task in (work, watch):
            if not task.cancelled():
                task.result()
        return result

    async def _play(self, executor: Executor, planned: PlannedTrial) -> Result:
        """Judging is done here, whichever executor made the result. An open gate never reruns the agent."""
        self._reporters.tell("attempt_started", *planned.key)
        case = planned.compiled_case
        trial = TrialToJudge(with_judgment(await executor.play(planned), case.rubric, None, self.id), case)
        if self._judging is None or not self._judging.wants(trial):
            return trial.result
        # If the run ends while the judge is at work, the agent's part is not lost.
        self._store(trial.result)
        return (await self._judging.judged(trial))[0]

    def _begin(self) -> list[PlannedTrial]:
        """Store the run with what it carries over, and give the trials that are left."""
        spec, earlier, fork = self._spec, self._earlier, self._experiments[0].fork
        record = RunPlan(
            grading=GRADING,
            name=spec.name,
            producer=PRODUCER,
            runs=spec.runs,
            early_exit=spec.early_exit,
            strict=spec.strict,
            budget_usd=spec.budget_usd,
            forked_from=(fork.attempt.id, fork.at) if fork else None,
            prices=spec.prices,
            experiments=[with_gates_of(each.loaded_env.compiled, each.record) for each in self._experiments],
        )
        every = [
            PlannedTrial(experiment, case, trial)
            for trial in range(1, spec.runs + 1)
            for experiment in self._experiments
            for case in experiment.record.cases
        ]
        left = []
        with self._home.store.transaction():
            self._number = self._home.runs.create(self.id, record.model_dump_json())
            for planned in every:
                if earlier and (carried := earlier.carried(planned, self.id)):
                    self._store(carried)
                    self._carried.append(TrialToJudge(carried, planned.compiled_case))
                else:
                    left.append(planned._replace(rerun_because=earlier.why_rerun(planned)) if earlier else planned)
        self._reporters.tell("run_started", self._read())
        if fork and (spec.environments or spec.cases or spec.tags):
            self.notice(
                f"warning: --from runs only the case {fork.case}, on the spec that attempt {fork.attempt.id} pinned. "
                "The environments, cases and tags that were given are not used."
            )
        if earlier:
            self.notice(f"Carried over {plural(len(every) - len(left), 'result')}.")
            for reason, count in Counter(planned.rerun_because for planned in left).items():
                self.notice(f"Running {plural(count, 'trial')}, each because {reason}.")
            for problem in earlier.unreadable:
                self.notice(f"warning: {problem}")
        self._warn_of_open_gates()
        return left

    def _warn_of_open_gates(self) -> None:
        judges, cases = self._judges, (pair for experiment in self._experiments for pair in experiment.cases().items())
        gated = (name for name, case in cases if gates_of(case.rubric) and not (judges and judges.hears(case)))
        if unheard := list(dict.fromkeys(gated)):
            self.notice(
                f"warning: no judge is named for the rubric gates of {listing(unheard)}, so what the audit passes "
                "there is errored until it is judged. --judge PROVIDER:NAME names one."
            )

    async def _settle_carried(self) -> None:
        """Before any agent starts, as early exit goes by what the judge makes of them."""
        judging, wanted = self._judging, []
        for trial in self._carried:
            if judging and judging.wants(trial):
                wanted.append(trial)
            else:
                self._scheduler.note_carried(trial.result)

        def keep(result: Result, _: Source) -> None:
            self._store(result)
            self._scheduler.note_carried(result)

        if judging and wanted:
            self.notice(f"Judging {plural(len(wanted), 'carried result')}.")
            sources = await judging.judge_all(wanted, self._spec.concurrency, self._budget, keep)
            self.notice(f"Made {plural(sources['paid'], 'judgment')}, and reused {sources['cached']:,}.")
            if left := sources["unaffordable"]:
                self.notice(f"The budget does not cover {plural(left, 'more judgment')}.")

    async def _until_stopped(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            try:
                await asyncio.wait_for(stop.wait(), HEARTBEAT_SECONDS)
            except TimeoutError:
                if self._home.runs.beat(self._number):
                    return

    def _store(self, result: Result) -> None:
        write_result(self._home, self._number, result)

    def _keep(self, result: Result) -> None:
        self._store(result)
        self._reporters.tell("attempt_finished", result)
        if result.skipped_for == "budget":
            self.notice(f"The budget of ${self._spec.budget_usd:g} does not cover more, so trials are skipped.")
        elif self._spec.budget_usd is not None and result.cost_usd is None and result.verdict in ("passed", "failed"):
            self.notice(f"warning: the cost of {result.experiment} is unknown, so the budget cannot count it.")
        if (said := result.judgment) and said.status == "errored":
            self.notice(f"warning: a judgment errored: {said.error}")
        elif said and said.cost_usd is None and self._spec.budget_usd is not None:
            self.notice(UNKNOWN_COST)

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self._reporters.tell("notice", text)

    def _read(self) -> Run:
        return read_run(self._home, self._home.runs.find(self.id))
