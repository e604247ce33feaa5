"""Runs one trial on a Ray worker, and brings its attempts home.

Only an answer to the one call that a trial is waiting on enters the home, and it does so in one transaction. So
whatever a worker dies in the middle of leaves nothing behind, and the trial can simply run again.
"""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from evalenv_common.tasks import unless_stopped
from evalenv_common.text import printable, show
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.records import Result, Retry
from mcp_evalenv.results.stored_runs import result_of
from mcp_evalenv.runner.fingerprints import variables_of
from mcp_evalenv.runner.hosts import stand_in
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial
from mcp_evalenv.runner.ray.agents import PackedAgent
from mcp_evalenv.runner.ray.pool import Pool, RayWorker, WorkerLost
from mcp_evalenv.runner.ray.relay import Files
from mcp_evalenv.runner.ray.worker import CancelRequest, Failure, TrialRequest, TrialResponse, Variables, WorkerConfig
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runtime.starting import AttemptOptions
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.transfer import write_parcel

_CONNECT_SECONDS = 10
# The second keeps a cluster of one machine on loopback.
_OWN_CLUSTER = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MEND = "Give RAY_ADDRESS the HOST:PORT of a running head, or unset it to start a cluster on this machine."

_MOST_TRIES = 3
# For each attempt, beyond its timeout: its audit, and the pause before a retry.
_GRACE_SECONDS = 150
_RECALL_SECONDS = 10


@contextmanager
def connected_ray() -> Iterator[Any]:
    """The module. A connection that the caller has made already is used, and left open."""
    address = os.environ.get("RAY_ADDRESS", "").strip() or "local"
    with _variables(_OWN_CLUSTER if address == "local" else {}):
        try:
            import ray
        except ImportError:
            mend = "Install it with: pip install 'mcp-evalenv[ray]'"
            raise EvalEnvError(f"the engine ray needs the extra `ray`\n  {mend}") from None
        if is_ours := not ray.is_initialized():
            _connect(ray, address)
    try:
        yield ray
    finally:
        if is_ours:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        if address not in ("local", "auto"):
            # Ray itself would go on trying for minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
    except SystemExit:
        # Ray's answer to a SIGTERM that comes while it starts.
        raise KeyboardInterrupt from None
    except Exception as error:
        cause = printable(getattr(error, "strerror", None) or " ".join(str(error).split()))
        if own:
            raise EvalEnvError(f"cannot start Ray on this machine: {cause}") from None
        raise EvalEnvError(f"cannot join the Ray cluster at {show(address)}: {cause}\n  {_MEND}") from None
    finally:
        # Ray's own would exit at once, with the run still open.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


class RayExecutor:
    """Runs trials on Ray workers."""

    def __init__(self, run_id: str, spec: RunSpec, home: Home, pool: Pool, notice: Callable[[str], None]) -> None:
        self._run_id, self._spec, self._home, self._pool, self._notice = run_id, spec, home, pool, notice

    async def play(self, planned: PlannedTrial) -> Result:
        losses: list[Retry] = []
        while True:
            is_last = len(losses) + 1 == _MOST_TRIES
            try:
                # Alone at the last, so that a trial which kills its workers takes no other with it.
                response = await self._try(planned, alone=is_last)
            except WorkerLost as lost:
                self._notice(f"warning: {lost}. Its trials run again, and what it had spent on them is not counted.")
                if is_last:
                    return self._stand_in(planned, f"{lost}, in the last of {_MOST_TRIES} tries", losses)
                losses.append(Retry(id=None, error=str(lost)))
            else:
                response.put_in(self._home)
                assert response.result, "only a cancelled trial has none"
                return response.result.model_copy(update={"retries": [*losses, *response.result.retries]})

    async def _try(self, planned: PlannedTrial, *, alone: bool) -> TrialResponse:
        seconds = (planned.most_seconds + _GRACE_SECONDS) * (self._spec.retries + 1)
        async with self._pool.worker(alone=alone) as worker:
            request = TrialRequest(*planned.key, planned.rerun_because)
            asking: asyncio.Task[TrialResponse | Failure] = asyncio.create_task(worker.ask(request))
            try:
                answer = await asyncio.wait_for(asyncio.shield(asking), seconds)
            except TimeoutError:
                raise worker.lose("stopped answering") from None
            except asyncio.CancelledError:
                await self._recall(worker, request, asking)
                raise
            finally:
                asking.cancel()
            if isinstance(answer, Failure):
                raise worker.lose(f"failed: {answer.text.splitlines()[0]}")
            return answer

    async def _recall(
        self, worker: RayWorker, request: TrialRequest, asking: asyncio.Task[TrialResponse | Failure]
    ) -> None:
        """Bring home what a trial in flight has done and spent."""
        with suppress(WorkerLost, TimeoutError):
            async with asyncio.timeout(_RECALL_SECONDS):
                await worker.ask(CancelRequest(request))
                if isinstance(answer := await asking, TrialResponse):
                    answer.put_in(self._home)

    def _stand_in(self, planned: PlannedTrial, error: str, losses: list[Retry]) -> Result:
        options = AttemptOptions(self._home, labels=planned.labels(self._run_id))
        report = stand_in(planned, options, error, strict=self._spec.strict)
        result = result_of(report, planned.experiment.record.id, planned.trial)
        return result.model_copy(update={"retries": losses, "rerun_because": planned.rerun_because})


async def open_ray_executor(
    run_id: str,
    spec: RunSpec,
    home: Home,
    experiments: Sequence[PlannedExperiment],
    notice: Callable[[str], None],
    stack: AsyncExitStack,
    stop: asyncio.Event,
) -> RayExecutor:
    """Whatever is wrong with the cluster is refused here, before any spending."""
    if spec.otlp.port:
        mend = "Drop `otlp.port`, or use --engine local."
        raise EvalEnvError(f"with the engine ray, each worker receives spans on a port of its own\n  {mend}")
    if spec.server.url or spec.server.listen or spec.server.public_url:
        raise EvalEnvError(
            "with the engine ray, each worker serves its own attempts on loopback\n"
            "  Drop --server, --listen and --public-url, or use --engine local."
        )
    config = _config(run_id, spec, home, experiments)
    variables = Variables(variables_of((each.ready_agent.settings for each in experiments), spec.user_model))
    environments = {experiment.record.compiled: experiment.loaded_env.compiled for experiment in experiments}.values()
    ray = stack.enter_context(connected_ray())
    pool = Pool(ray, [_files_of(compiled, home) for compiled in environments], variables, config, notice)
    stack.push_async_callback(pool.close)
    trials = spec.runs * sum(len(experiment.record.cases) for experiment in experiments)
    await unless_stopped(pool.start(min(spec.concurrency, trials)), stop)
    return RayExecutor(run_id, spec, home, pool, notice)


def _config(run_id: str, spec: RunSpec, home: Home, experiments: Sequence[PlannedExperiment]) -> WorkerConfig:
    agents = {agent: PackedAgent.of(agent) for agent in {experiment.ready_agent for experiment in experiments}}
    # The judge and the reporters stay in the driver, and so does the file that a copy would point into.
    settings: dict[str, Any] = {**dict(spec), "agents": {}, "judge": None, "reporters": []}
    shared = RunSpec.model_construct(**settings)
    parcel = BytesIO()
    if fork := experiments[0].fork:
        write_parcel(home, [fork.attempt.id], parcel, environments=False)
    packed = [(experiment.record, agents[experiment.ready_agent]) for experiment in experiments]
    return WorkerConfig(run_id, shared, packed, (parcel.getvalue(), fork.at) if fork else None)


def _files_of(compiled: Compiled, home: Home) -> Files:
    return {path.relative_to(home.path).as_posix(): path.read_bytes() for path in compiled.paths()}
