"""Gets one slot its result, in this process."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Protocol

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
    async def play(self, slot: PlannedTrial) -> Result:
        """On return the result's attempts are in the run's home."""


class LocalExecutor:
    def __init__(self, run_id: str, spec: RunSpec, venue: AttemptHost, home: Home) -> None:
        self._run_id, self._spec, self._venue, self._home = run_id, spec, venue, home

    async def play(self, slot: PlannedTrial) -> Result:
        errored: list[Result] = []
        while True:
            result, worth_retrying = await self._try(slot)
            if not worth_retrying or len(errored) >= self._spec.retries:
                return after_retries(result, errored)
            await asyncio.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** len(errored), _LONGEST_PAUSE_SECONDS))
            errored.append(result)

    async def _try(self, slot: PlannedTrial) -> tuple[Result, bool]:
        entrant = slot.setup.entrant
        # Starting the server takes over a second, which must not count as the agent's time.
        url = "" if isinstance(entrant.agent, ScriptedAgent) else await self._venue.url()
        started = time.time()
        labels = {"run": self._run_id, "agent": entrant.name, "trial": slot.trial}
        seat = await self._venue.seat(slot, labels, slot.most_seconds + _TOKEN_GRACE_SECONDS)
        episode = TrialRun(slot, seat, url, self._spec)
        recording = asyncio.create_task(self._record_spending(episode, seat.id))
        try:
            report = await episode.run()
        finally:
            recording.cancel()
            # A remote attempt that could not be brought home has no row.
            if self._home.attempts.with_id(seat.id):
                if episode.outputs:
                    self._home.outputs.put(seat.id, episode.outputs)
                self._keep_trace(episode, seat.id, entrant.version)
        result = result_of(report, slot.setup.record.id, slot.trial)
        result = result.model_copy(
            update={
                "crashed": episode.ending.crashed,
                "cut_off": result.cut_off and not episode.ending.crashed,
                "started": started,
                "seconds": round(time.time() - started, 3),
                "usage": total_usage(episode.trace),
                **self._spending(episode),
                "rerun_because": slot.rerun_because,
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
