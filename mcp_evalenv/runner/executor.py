"""The protocol by which trials are run, and the executor that runs them in this process."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Protocol

from evalenv_common.tasks import backoff
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.trace import cost_of, total_usage
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.from_attempts import after_retries, result_of
from mcp_evalenv.results.records import AgentTrace, Result
from mcp_evalenv.runner.hosts.base import AttemptHost
from mcp_evalenv.runner.plan import PlannedTrial
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runner.trial import TrialRun
from mcp_evalenv.store.home import Home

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
        url = "" if isinstance(ready_agent.agent, ScriptedAgent) else await self._attempt_host.url()
        started = time.time()
        labels = {"run": self._run_id, "agent": ready_agent.name, "trial": planned.trial}
        handle = await self._attempt_host.handle(planned, labels, planned.most_seconds + _TOKEN_GRACE_SECONDS)
        episode = TrialRun(planned, handle, url, self._spec)
        recording = asyncio.create_task(self._record_spending(episode, handle.id))
        try:
            report = await episode.run()
        finally:
            recording.cancel()
            # A remote attempt that could not be brought home has no row.
            if self._home.attempts.with_id(handle.id):
                if episode.outputs:
                    self._home.outputs.put(handle.id, episode.outputs)
                self._keep_trace(episode, handle.id, ready_agent.version)
        result = result_of(report, planned.experiment.record.id, planned.trial)
        result = result.model_copy(
            update={
                "crashed": episode.ending.crashed,
                "cut_off": result.cut_off and not episode.ending.crashed,
                "started": started,
                "seconds": round(time.time() - started, 3),
                "usage": total_usage(episode.trace),
                **self._spending(episode),
                "rerun_because": planned.rerun_because,
            }
        )
        return result, report.verdict == "errored" and episode.ending.retry

    def _spending(self, episode: TrialRun) -> dict[str, Any]:
        cost, source = cost_of(episode.trace, self._spec.prices)
        overhead = cost_of(episode.user_trace, self._spec.prices)[0] or 0
        return {"cost_usd": cost, "cost_source": source, "overhead_usd": overhead}

    async def _record_spending(self, episode: TrialRun, attempt: str) -> None:
        """So that a run which is killed can still say what it spent."""
        recorded = AgentTrace()
        while True:
            await asyncio.sleep(_SPENDING_SECONDS)
            kept = AgentTrace(usage_by_model=episode.trace.usage_by_model, **self._spending(episode))
            if kept != recorded and self._home.attempts.with_id(attempt):
                with suppress(StoreError):
                    self._home.runs.put_trace(attempt, kept.model_dump_json(exclude_defaults=True))
                    recorded = kept

    def _keep_trace(self, episode: TrialRun, attempt: str, version: str) -> None:
        trace = episode.trace
        if episode.latencies or trace.events or trace.usage_by_model or trace.details or trace.cost_usd:
            kept = AgentTrace(
                version=trace.version or version,
                tools_offered=episode.redact(trace.tools_offered),
                details=episode.redact(trace.details),
                usage_by_model=trace.usage_by_model,
                latencies=episode.latencies,
                events=episode.redact(trace.events),
                events_dropped=trace.events_dropped,
                **self._spending(episode),
            )
            self._home.runs.put_trace(attempt, kept.model_dump_json(exclude_defaults=True, fallback=str))
