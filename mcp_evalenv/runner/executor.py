"""The protocol by which trials are run, and the executor that runs them in this process."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, Protocol

from evalenv_audit.report import AuditReport
from evalenv_common.tasks import backoff
from mcp_evalenv.agents.base import cost_of, total_usage
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.records import AgentTrace, Result, TraceSpan
from mcp_evalenv.results.stored_runs import after_retries, result_of
from mcp_evalenv.runner.hosts import AttemptHost
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial, ReadyAgent
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runner.trial import TrialRun
from mcp_evalenv.store.home import Home

if TYPE_CHECKING:
    from mcp_evalenv.runner.spans import SpanReceiver

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
# A token outlives its attempt's timeout by this much, and so ends by itself if the runner is killed.
_TOKEN_GRACE_SECONDS = 120
_SPENDING_SECONDS = 0.25


class Executor(Protocol):
    """Runs a planned trial and returns its result, locally or on a cluster."""

    async def play(self, planned: PlannedTrial) -> Result:
        """On return the result's attempts are in the run's home."""


class LocalExecutor:
    """Runs trials in this process."""

    def __init__(self, run_id: str, spec: RunSpec, attempt_host: AttemptHost, home: Home) -> None:
        self._run_id, self._spec, self._attempt_host, self._home = run_id, spec, attempt_host, home
        self._receiver: SpanReceiver | None = None

    async def prepare(self, experiments: Sequence[PlannedExperiment], stack: AsyncExitStack) -> None:
        """Listen for spans, and have Python agents make their imports. Raises `EvalEnvError`."""
        agents = {experiment.ready_agent.name: experiment.ready_agent for experiment in experiments}.values()
        if all(ready_agent.is_scripted for ready_agent in agents):
            return
        from mcp_evalenv.runner.spans import SpanReceiver

        await stack.enter_async_context((receiver := SpanReceiver(self._spec.otlp)).listening())
        self._receiver = receiver
        for agent in agents:
            if agent.sandbox:
                await stack.enter_async_context(agent.sandbox.preloaded(agent.name, receiver.variables(agent)))

    async def play(self, planned: PlannedTrial) -> Result:
        errored: list[Result] = []
        while True:
            result, worth_retrying = await self._try(planned)
            if not worth_retrying or len(errored) >= self._spec.retries:
                return after_retries(result, errored)
            await asyncio.sleep(backoff(len(errored), _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
            errored.append(result)

    async def _try(self, planned: PlannedTrial) -> tuple[Result, bool]:
        ready_agent = planned.experiment.ready_agent
        # Starting the server takes over a second, which must not count as the agent's time.
        url = "" if ready_agent.is_scripted else await self._attempt_host.url()
        started = time.time()
        labels = planned.labels(self._run_id)
        handle = await self._attempt_host.handle(planned, labels, planned.most_seconds + _TOKEN_GRACE_SECONDS)
        trial = TrialRun(planned, handle, url, self._spec)
        recording = asyncio.create_task(self._record_spending(trial, handle.id))
        try:
            report, ended = await self._with_spans(trial, ready_agent)
        finally:
            recording.cancel()
            # A remote attempt that could not be brought home has no row.
            if self._home.attempts.with_id(handle.id):
                if trial.outputs:
                    self._home.outputs.put(handle.id, trial.outputs)
                self._keep_trace(trial, handle.id, ready_agent.version)
        result = result_of(report, planned.experiment.record.id, planned.trial)
        how_it_ran = {
            "crashed": trial.ending.crashed,
            "cut_off": result.cut_off and not trial.ending.crashed,
            "started": started,
            "seconds": round(ended - started, 3),
            "usage": total_usage(trial.trace),
            "rerun_because": planned.rerun_because,
        }
        is_worth_retrying = report.verdict == "errored" and trial.ending.retry
        return result.model_copy(update=how_it_ran | self._spending(trial)), is_worth_retrying

    async def _with_spans(self, trial: TrialRun, ready_agent: ReadyAgent) -> tuple[AuditReport, float]:
        """The report, and when it was made."""
        if not self._receiver:
            return await trial.run(), time.time()
        with self._receiver.collecting(ready_agent, trial.trace, trial.redact) as spans:
            report, ended = await trial.run(), time.time()
            is_service = not (ready_agent.sandbox or ready_agent.is_scripted)
            if self._spec.otlp.port and is_service and ready_agent.settings.kind != "model":
                await spans.wait_for_late_ones(self._spec.otlp.wait)
            return report, ended

    def _spending(self, trial: TrialRun) -> dict[str, Any]:
        cost, source = cost_of(trial.trace, self._spec.prices)
        overhead = cost_of(trial.user_trace, self._spec.prices)[0] or 0
        return {"cost_usd": cost, "cost_source": source, "overhead_usd": overhead}

    async def _record_spending(self, trial: TrialRun, attempt: str) -> None:
        """So that a run which is killed can still say what it spent."""
        recorded = AgentTrace()
        while True:
            await asyncio.sleep(_SPENDING_SECONDS)
            kept = AgentTrace(usage_by_model=trial.trace.usage_by_model, **self._spending(trial))
            if kept != recorded and self._home.attempts.with_id(attempt):
                with suppress(StoreError):
                    self._home.runs.put_trace(attempt, kept.model_dump_json(exclude_defaults=True))
                    recorded = kept

    def _keep_trace(self, trial: TrialRun, attempt: str, version: str) -> None:
        trace = trial.trace
        if trial.latencies or trace.events or trace.spans or trace.usage_by_model or trace.details or trace.cost_usd:
            kept = AgentTrace(
                version=trace.version or version,
                tools_offered=trial.redact(trace.tools_offered),
                details=trial.redact(trace.details),
                usage_by_model=trace.usage_by_model,
                latencies=trial.latencies,
                events=trial.redact(trace.events),
                events_dropped=trace.events_dropped,
                spans=[TraceSpan(**span) for span in trace.spans],
                **self._spending(trial),
            )
            self._home.runs.put_trace(attempt, kept.model_dump_json(exclude_defaults=True, fallback=str))
