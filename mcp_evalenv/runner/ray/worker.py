"""A worker's process: the local executor on a scratch home, for as long as its relay stays connected."""

import asyncio
import os
import pickle
import shutil
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.records import Experiment, Result
from mcp_evalenv.runner.executor import LocalExecutor
from mcp_evalenv.runner.forks import ForkPoint
from mcp_evalenv.runner.hosts import LocalHost
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial
from mcp_evalenv.runner.ray.agents import PackedAgent
from mcp_evalenv.runner.ray.relay import receive, send
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from mcp_evalenv.store.transfer import read_parcel, write_parcel


@dataclass(frozen=True)
class Variables:
    """The environment variables that are sent to a worker.

    A message of their own, so small that Ray never puts it in the object store, which may spill to disk.
    """

    values: dict[str, str | None] = field(repr=False)


class WorkerConfig(NamedTuple):
    """What a worker is told once, when it starts: the run and its experiments."""

    run: str
    spec: RunSpec
    experiments: list[tuple[Experiment, PackedAgent]]
    fork: tuple[bytes, int] | None
    """A parcel of the attempt, and where its forks start."""


class TrialRequest(NamedTuple):
    """The driver's request that a worker run one trial."""

    experiment: str
    case: str
    trial: int
    rerun_because: str | None


class CancelRequest(NamedTuple):
    """The driver's request to end a trial early. The trial is then answered with what its attempts had done."""

    request: TrialRequest


class TrialResponse(NamedTuple):
    """A worker's reply to a `TrialRequest`: all that the trial left behind."""

    result: Result | None
    """None if it was recalled."""
    parcel: bytes
    traces: dict[str, str]
    outputs: dict[str, list[Output]]

    @classmethod
    def taken_from(cls, home: Home, attempts: list[str], result: Result | None) -> "TrialResponse":
        """The home keeps none of it, so that it does not grow with the run."""
        write_parcel(home, attempts, parcel := BytesIO(), environments=False)
        traces = {attempt: trace for attempt in attempts if (trace := home.runs.trace(attempt))}
        outputs = {attempt: files for attempt in attempts if (files := home.outputs.of(attempt))}
        for attempt in attempts:
            home.store.rows("delete from attempts where id = ?", [attempt])
        return cls(result, parcel.getvalue(), traces, outputs)

    def put_in(self, home: Home) -> None:
        home.prepare()  # The first time, this opens the store anew, which would end a transaction.
        with home.store.transaction():
            read_parcel(home, BytesIO(self.parcel))
            for attempt, trace in self.traces.items():
                home.runs.put_trace(attempt, trace)
            for attempt, files in self.outputs.items():
                home.outputs.put(attempt, files)


class Failure(NamedTuple):
    """A worker's reply when it could not do what was asked."""

    text: str


class _Worker:
    def __init__(self, home: str, agents_files: str, stack: AsyncExitStack) -> None:
        self._attempt_host, self._agents_files = LocalHost(home, stack), Path(agents_files)
        self._stack = stack
        self._playing: dict[TrialRequest, asyncio.Task[Result]] = {}

    async def answer(
        self, question: Variables | WorkerConfig | TrialRequest | CancelRequest
    ) -> TrialResponse | Failure | bool:
        try:
            if isinstance(question, TrialRequest):
                return await self._play(question)
            if isinstance(question, CancelRequest):
                if playing := self._playing.get(question.request):
                    playing.cancel()
            elif isinstance(question, WorkerConfig):
                await self._prepare(question)
            else:
                _set(question)
        except Exception as error:
            kind = "" if isinstance(error, EvalEnvError) else f"{type(error).__name__}: "
            return Failure(without_keys(f"{kind}{error}"))
        return True

    async def _play(self, request: TrialRequest) -> TrialResponse:
        home, experiment = self._attempt_host.home, self._experiments[request.experiment]
        planned = PlannedTrial(experiment, *request[1:])
        self._playing[request] = asyncio.create_task(self._executor.play(planned))
        try:
            result = await self._playing[request]
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            labels = planned.labels(self._run)
            rows = home.attempts.page([experiment.record.environment], labels, is_open=None, before=None, limit=-1)
            begun = [row.id for row, _ in rows[::-1] if row.case_id == request.case]
            return TrialResponse.taken_from(home, begun, None)
        finally:
            del self._playing[request]
        attempts = [attempt for attempt in (*(retry.id for retry in result.retries), result.id) if attempt]
        return TrialResponse.taken_from(home, attempts, result)

    async def _prepare(self, config: WorkerConfig) -> None:
        home, fork = self._attempt_host.home, None
        home.prepare()
        if config.fork:
            (attempt,) = read_parcel(home, BytesIO(config.fork[0]))
            fork = ForkPoint(self._attempt_host.open(attempt), config.fork[1])
        compiled = {record.compiled for record, _ in config.experiments}
        loaded_envs = {name: LoadedEnvironment(home.compile_cache.open(name)) for name in compiled}
        for loaded_env in loaded_envs.values():
            loaded_env.compiled.check_template(whole=True)
        agents = {agent for _, agent in config.experiments}
        ready_agents = {agent: await agent.unpacked(self._agents_files, home) for agent in agents}
        self._experiments = {
            record.id: PlannedExperiment(record, loaded_envs[record.compiled], ready_agents[agent], fork)
            for record, agent in config.experiments
        }
        self._run = config.run
        self._executor = LocalExecutor(config.run, config.spec, self._attempt_host, home)
        await self._executor.prepare(list(self._experiments.values()), self._stack)


def _set(variables: Variables) -> None:
    for name, value in variables.values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


async def _serve(line: socket.socket, home: str, agents_files: str) -> None:
    reader, writer = await asyncio.open_connection(sock=line)
    running: set[asyncio.Task[None]] = set()

    async def reply(number: int, question: bytes) -> None:
        send(writer, number, pickle.dumps(await worker.answer(pickle.loads(question))))

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        worker = _Worker(home, agents_files, stack)
        while message := await receive(reader):
            running.add(task := tasks.create_task(reply(*message)))
            task.add_done_callback(running.discard)
        for task in running:
            task.cancel()


def main(descriptor: int, home: str, agents_files: str) -> None:
    line = socket.socket(fileno=descriptor)
    line.set_inheritable(False)
    try:
        asyncio.run(_serve(line, home, agents_files))
    finally:
        # The relay may be dead.
        for folder in (home, agents_files):
            shutil.rmtree(folder, ignore_errors=True)
