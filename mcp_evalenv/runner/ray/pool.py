"""A run's workers on a Ray cluster: starts them, shares them out, and replaces those that die."""

import asyncio
import pickle
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from evalenv_common.text import printable
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.ray import relay
from mcp_evalenv.runner.ray.worker import CancelRequest, Failure, TrialRequest, Variables, WorkerConfig
from mcp_evalenv.version import __version__

_WAIT_SECONDS = 300
_LATECOMER_SECONDS = 15
_CLOSING_SECONDS = 20
_MOST_FALSE_STARTS = 3
_MOST_CALLS = 20_000


class WorkerLost(Exception):
    """A Ray worker has died or cannot be reached. The message says what became of it."""


class RayWorker:
    """The driver's connection to one worker on the cluster."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self.node = "a node"
        self.load = 0
        self.is_reserved = False
        self.lost = asyncio.Event()
        self.actor, self._ray = actor, ray

    async def wait_for(self, call: Any) -> Any:
        try:
            return await call
        except self._ray.exceptions.RayTaskError as error:
            raise self.lose(f"failed: {error.cause}") from None
        except self._ray.exceptions.RayError:
            raise self.lose("died") from None

    async def ask(self, question: bytes | TrialRequest | CancelRequest) -> Any:
        """Also takes a reference to bytes in the object store."""
        body = pickle.dumps(question) if isinstance(question, TrialRequest | CancelRequest) else question
        if (answer := await self.wait_for(self.actor.ask.remote(body))) is None:
            raise self.lose("died")
        return pickle.loads(answer)

    async def watch(self) -> None:
        """Or one that died while idle would cost the next trial a try."""
        with suppress(WorkerLost):
            await self.wait_for(self.actor.until_ended.remote())
        self.lost.set()

    def lose(self, fate: str) -> WorkerLost:
        self.lost.set()
        return WorkerLost(f"the Ray worker on {self.node} {fate}")

    async def close(self) -> None:
        try:
            with suppress(WorkerLost, TimeoutError):
                await asyncio.wait_for(self.wait_for(self.actor.close.remote()), _CLOSING_SECONDS)
        finally:
            self._ray.kill(self.actor)


class Pool:
    """The Ray workers of one run."""

    def __init__(
        self,
        ray: Any,
        environments: Sequence[relay.Files],
        variables: Variables,
        config: WorkerConfig,
        notice: Callable[[str], None],
    ) -> None:
        ray.cloudpickle.register_pickle_by_value(relay)
        # Ray must repeat nothing by itself: only the driver knows whether a trial has its result.
        options = {"max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
        self._relay = ray.remote(num_cpus=1, scheduling_strategy="SPREAD", max_concurrency=_MOST_CALLS, **options)(
            relay.RelayActor
        )
        self._environments = [ray.put(files) for files in environments]
        self._variables, self._config = pickle.dumps(variables), ray.put(pickle.dumps(config))
        self._ray, self._notice = ray, notice
        self._ready: list[RayWorker] = []
        self._places: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._last_had_one = time.monotonic()
        self._refusal: Exception | None = None
        self._unplaced: set[RayWorker] = set()

    async def start(self, most: int) -> None:
        """One worker for each of the cluster's CPUs. Any that is unfit is refused here, unless it comes late."""
        size = max(1, min(most, int(self._ray.cluster_resources().get("CPU", 0))))
        self._places = [asyncio.create_task(self._fill_place()) for _ in range(size)]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: len(self._ready) == size), _LATECOMER_SECONDS)
        if len(self._unplaced) == size:
            self._notice("Waiting for a free CPU in the Ray cluster.")
        await self._until(lambda: bool(self._ready))

    async def close(self) -> None:
        for place in self._places:
            place.cancel()
        await asyncio.gather(*self._places, return_exceptions=True)

    @asynccontextmanager
    async def worker(self, *, alone: bool) -> AsyncIterator[RayWorker]:
        """The least busy one. Raises `EvalEnvError` if the cluster has none to give."""
        await self._until(lambda: bool(self._open()))
        worker = min(self._open(), key=lambda candidate: candidate.load)
        worker.load += 1
        worker.is_reserved = alone
        try:
            if alone:
                await self._until(lambda: worker.load == 1)
            # Those that were running there may have been its end, which is not this trial's doing.
            if not worker.lost.is_set():
                yield worker
                return
        finally:
            worker.load -= 1
            worker.is_reserved &= not alone
            self._changed.set()
        async with self.worker(alone=alone) as another:
            yield another

    def _open(self) -> list[RayWorker]:
        return [worker for worker in self._ready if not (worker.is_reserved or worker.lost.is_set())]

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not (self._refusal or holds()):
            left = None if self._ready else self._last_had_one + _WAIT_SECONDS - time.monotonic()
            if left is not None and left <= 0:
                mend = "`ray status` shows whether it has a free CPU. Add --resume to go on with a run."
                raise EvalEnvError(f"the Ray cluster has given no worker for {_WAIT_SECONDS} s\n  {mend}")
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._changed.wait()
        if self._refusal:
            raise self._refusal

    async def _fill_place(self) -> None:
        false_starts = 0
        while self._refusal is None:
            worker = RayWorker(self._ray, self._relay.remote())
            try:
                await self._prepare(worker)
                false_starts = 0
                await self._offer(worker)
            except WorkerLost as lost:
                false_starts += 1
                if false_starts == _MOST_FALSE_STARTS:
                    self._refusal = EvalEnvError(f"{lost} as it started\n  Ray's logs on that node may say why.")
            except Exception as error:
                self._refusal = error
            finally:
                self._changed.set()
                if worker in self._unplaced:
                    self._unplaced.remove(worker)
                    self._ray.kill(worker.actor)
                else:
                    await _to_its_end(asyncio.create_task(worker.close()))

    async def _offer(self, worker: RayWorker) -> None:
        self._ready.append(worker)
        self._changed.set()
        watching = asyncio.create_task(worker.watch())
        try:
            await worker.lost.wait()
        finally:
            watching.cancel()
            self._ready.remove(worker)
            self._last_had_one = time.monotonic()

    async def _prepare(self, worker: RayWorker) -> None:
        self._unplaced.add(worker)
        node, version = await worker.wait_for(worker.actor.start.remote(__version__))
        self._unplaced.remove(worker)
        worker.node = printable(node)
        if version != __version__:
            found = f"mcp-evalenv {printable(version)}" if version else "no mcp-evalenv"
            raise EvalEnvError(
                f"the Ray worker on {worker.node} has {found}, and the driver has {__version__}\n"
                "  Install the driver's version on every node, with its extra `ray`."
            )
        for files in self._environments:
            await worker.wait_for(worker.actor.store_files.remote(files))
        for question in (self._variables, self._config):
            if isinstance(answer := await worker.ask(question), Failure):
                raise EvalEnvError(f"the Ray worker on {worker.node} cannot take part: {answer.text}")


async def _to_its_end(task: asyncio.Task[None]) -> None:
    try:
        await asyncio.shield(task)
    finally:
        await task
