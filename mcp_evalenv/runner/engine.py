"""Gets one slot its result, in this process."""

import asyncio
import time
from typing import Protocol

from evalenv_audit.report import AuditReport
from evalenv_audit.wording import printable
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.trace import cost_of, total_usage
from mcp_evalenv.results.causes import cause_first, cause_line, failed_checks
from mcp_evalenv.results.records import AgentTrace, Result, Retry
from mcp_evalenv.runner.episode import Episode
from mcp_evalenv.runner.plan import Slot
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runner.venue import Venue
from mcp_evalenv.store.home import Home

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
# A token outlives its attempt's timeout by this much, and so ends by itself if the runner is killed.
_TOKEN_GRACE_SECONDS = 120
_LONGEST_CAUSE = 500


class Engine(Protocol):
    async def play(self, slot: Slot) -> Result:
        """On return the result's attempts are in the run's home."""


class LocalEngine:
    def __init__(self, run_id: str, spec: RunSpec, venue: Venue, home: Home) -> None:
        self._run_id, self._spec, self._venue, self._home = run_id, spec, venue, home

    async def play(self, slot: Slot) -> Result:
        retries: list[Retry] = []
        wasted = 0.0
        while True:
            result, worth_retrying = await self._try(slot)
            if not worth_retrying or len(retries) >= self._spec.retries:
                return result.model_copy(update={"retries": retries, "overhead_usd": result.overhead_usd + wasted})
            await asyncio.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** len(retries), _LONGEST_PAUSE_SECONDS))
            retries.append(Retry(id=result.id, error=result.error or ""))
            wasted += (result.cost_usd or 0) + result.overhead_usd

    async def _try(self, slot: Slot) -> tuple[Result, bool]:
        entrant = slot.setup.entrant
        # Starting the server takes over a second, which must not count as the agent's time.
        url = "" if isinstance(entrant.agent, ScriptedAgent) else await self._venue.url()
        started = time.time()
        labels = {"run": self._run_id, "agent": entrant.name, "trial": slot.trial}
        seat = await self._venue.seat(slot, labels, slot.most_seconds + _TOKEN_GRACE_SECONDS)
        episode = Episode(slot, seat, url, self._spec)
        report = await episode.run()
        if episode.outputs:
            self._home.outputs.put(seat.id, episode.outputs)
        self._keep_trace(episode, seat.id, entrant.version)
        cost, source = cost_of(episode.trace, self._spec.prices)
        result = result_of(report, slot.setup.record.id, slot.trial)
        result = result.model_copy(
            update={
                "crashed": episode.ending.crashed,
                "cut_off": result.cut_off and not episode.ending.crashed,
                "started": started,
                "seconds": round(time.time() - started, 3),
                "usage": total_usage(episode.trace),
                "cost_usd": cost,
                "cost_source": source,
                "overhead_usd": cost_of(episode.user_trace, self._spec.prices)[0] or 0,
                "rerun_because": slot.rerun_because,
            }
        )
        return result, report.verdict == "errored" and episode.ending.retry

    def _keep_trace(self, episode: Episode, attempt: str, version: str) -> None:
        trace = episode.trace
        if episode.latencies or trace.events or trace.usage_by_model or trace.details:
            kept = AgentTrace(
                version=trace.version or version,
                tools_offered=episode.redact(trace.tools_offered),
                details=episode.redact(trace.details),
                usage_by_model=trace.usage_by_model,
                latencies=episode.latencies,
                events=episode.redact(trace.events),
                events_dropped=trace.events_dropped,
            )
            self._home.runs.put_trace(attempt, kept.model_dump_json(exclude_defaults=True, fallback=str))


def result_of(report: AuditReport, experiment: str, trial: int) -> Result:
    """All that the audit alone tells."""
    faults = [f"call {call.n} {call.tool} " for call in report.calls if call.outcome == "fault"]
    failed = cause_first(report, failed_checks(report)) if report.verdict == "failed" else []
    return Result(
        id=report.attempt,
        experiment=experiment,
        case=report.case,
        trial=trial,
        verdict=report.verdict,
        score=report.score,
        harm=report.harm,
        cut_off=report.cut_off,
        fault=(report.error or "").startswith(tuple(faults)),
        error=report.error,
        failed_checks=[check.id for check in failed],
        cause=printable(cause_line(report)[:_LONGEST_CAUSE]) if failed else None,
        calls=len(report.calls),
        turns=sum(message.role == "agent" for message in report.messages),
    )
