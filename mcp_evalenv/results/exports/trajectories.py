"""An attempt in the order in which things happened, for other tools, and as a trajectory in Harbor's ATIF."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_common.llm.usage import Usage
from mcp_evalenv.results.causes import failed_checks, timed_entries
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.judgments import combined_verdict
from mcp_evalenv.results.records import AgentTrace, Experiment, Result
from mcp_evalenv.results.stored_runs import RUN_STOPPED, read_trace
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.home import Home

_ATIF_VERSION = "ATIF-v1.7"


class Thought(NamedTuple):
    """A piece of an agent's reasoning."""

    text: str


class ExportEntry(NamedTuple):
    """One step of an exported attempt, with its time."""

    at: float
    """In seconds since 1970."""
    what: CallRecord | MessageRecord | Thought


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def logged(attempt: Attempt) -> list[ExportEntry]:
    """Its calls and messages."""
    view = AttemptView(attempt)
    with view.current():
        entries = timed_entries(view)
    return [ExportEntry(view.row.began + entry.at, entry.record) for entry in entries if entry.record]


def conversation(attempt: Attempt, trace: AgentTrace | None, scrub: Scrubber) -> list[ExportEntry]:
    """From the task on. The agent's thinking has a clock of its own, and is fitted in by time."""
    row, moments = AttemptView(attempt).row, logged(attempt)
    first = moments[0].what if moments else None
    if not (isinstance(first, MessageRecord) and (first.role, first.text) == ("user", attempt.task)):
        moments.insert(0, ExportEntry(row.began, MessageRecord("user", attempt.task, 0, 0)))
    for event in trace.events if trace else ():
        if event.get("kind") == "thinking":
            moments.append(ExportEntry(row.created + event.get("at", 0), Thought(scrub(str(event.get("text", ""))))))
    return [moments[0], *sorted(moments[1:], key=lambda moment: moment.at)]


def user_acts(view: AttemptView) -> dict[int, list[dict[str, Any]]]:
    """The user's calls and waits, by the `id` of the next message. Other formats take any call for the agent's."""
    acts: dict[int, list[dict[str, Any]]] = {}
    waiting: list[dict[str, Any]] = []
    for kind, n in view.order:
        if kind == "event" and (call := view.events[n - 1].call):
            waiting.append({"tool": call.tool, "args": call.sent, "outcome": call.outcome, "result": call.result})
        elif kind == "event" and (seconds := view.events[n - 1].wait):
            waiting.append({"wait": seconds})
        elif kind == "message" and waiting:
            acts[id(view.messages[n - 1])], waiting = waiting, []
    return acts


def trajectory(
    home: Home, attempt: Attempt, scrub: Scrubber, trial: tuple[Experiment, Result] | None
) -> dict[str, Any]:
    """`trial` is None for an attempt of no run."""
    trace = read_trace(home, attempt.id)
    moments = conversation(attempt, trace, scrub)
    steps = [{"source": "system", "message": attempt.policy}] if attempt.policy else []
    steps += _steps(moments, AttemptView(attempt))
    agent: dict[str, Any] = {"name": "unknown", "version": "unknown"}
    metrics: dict[str, Any] = {"total_steps": len(steps)}
    if trial:
        experiment, result = trial
        agent = {"name": experiment.agent, "version": experiment.agent_version or "unknown"}
        metrics |= _totals(result.usage, result.cost_usd)
        graded = result.model_dump(include={"verdict", "score", "harm", "failed_checks", "experiment", "trial"})
    else:
        graded = _graded(home, attempt)
    graded |= scrub(_ending(attempt, graded["verdict"], interrupted=bool(trial and trial[1].interrupted)))
    if trace and len(trace.usage_by_model) == 1:
        agent["model_name"] = next(iter(trace.usage_by_model))
    spans = {"spans": scrub([span.model_dump() for span in trace.spans])} if trace and trace.spans else {}
    agent["tool_definitions"] = [
        {
            "type": "function",
            "function": {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]},
        }
        for tool in attempt.tools
    ]
    return {
        "schema_version": _ATIF_VERSION,
        "session_id": attempt.id,
        "agent": agent,
        "steps": [{"step_id": n, **step} for n, step in enumerate(steps, 1)],
        "final_metrics": metrics,
        "extra": {"environment": attempt.environment, "case": attempt.case, **graded, **spans},
    }


def _graded(home: Home, attempt: Attempt) -> dict[str, Any]:
    """As a run would have it: by the audit and the rubric's gates together."""
    report, rubric = attempt.audit(), AttemptView(attempt).case.rubric
    combined, score = combined_verdict(home, report, rubric)
    failed = [check.id for check in failed_checks(report)] if report.verdict == "failed" else []
    return {
        "verdict": combined.verdict,
        "score": score,
        "harm": report.harm,
        "failed_checks": [*failed, *combined.failed_checks],
    }


def _ending(attempt: Attempt, verdict: str, *, interrupted: bool) -> dict[str, str | None]:
    """What a replay cannot find out by itself. A judge's failure is no part of it."""
    error = (RUN_STOPPED if interrupted else attempt.audit().error) if verdict == "errored" else None
    return {"stopped": AttemptView(attempt).evidence().record.stopped, "error": error}


def _steps(moments: list[ExportEntry], view: AttemptView) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    thinking, acts = False, user_acts(view)
    for at, what in moments:
        step: dict[str, Any] = {"timestamp": iso_time(at), "source": "agent", "message": ""}
        if isinstance(what, MessageRecord):
            step |= {"source": "user" if what.role == "user" else "agent", "message": what.text}
            step |= {"extra": {"user_acts": acts[id(what)]}} if id(what) in acts else {}
        elif isinstance(what, CallRecord):
            step |= _call(what)
        # Thinking belongs to the step that it led to.
        thoughts = [steps.pop()["reasoning_content"]] if thinking and step["source"] == "agent" else []
        if thinking := isinstance(what, Thought):
            thoughts.append(what.text)
        steps.append(step | ({"reasoning_content": "\n\n".join(thoughts)} if thoughts else {}))
    return steps


def _call(record: CallRecord) -> dict[str, Any]:
    seen, call_id = Call(record), f"call_{record.n}"
    arguments = record.sent if isinstance(record.sent, dict) else {}
    extra = {"outcome": seen.outcome, "is_error": seen.outcome != "ok"}
    return {
        "tool_calls": [{"tool_call_id": call_id, "function_name": record.tool, "arguments": arguments}],
        "observation": {"results": [{"source_call_id": call_id, "content": seen.text, "extra": extra}]},
    }


def _totals(usage: Usage | None, cost: float | None) -> dict[str, Any]:
    totals: dict[str, Any] = {} if cost is None else {"total_cost_usd": cost}
    if usage:
        totals |= {
            "total_prompt_tokens": usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens,
            "total_completion_tokens": usage.output_tokens,
            "total_cached_tokens": usage.cache_read_tokens,
        }
    return totals
