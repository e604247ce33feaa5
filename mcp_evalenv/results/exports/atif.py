"""An attempt as a trajectory in Harbor's Agent Trajectory Interchange Format."""

from typing import Any

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_common.llm.usage import Usage
from mcp_evalenv.results.causes import failed_checks
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.exports.timeline import ExportEntry, Thought, conversation, iso_time, user_acts
from mcp_evalenv.results.from_attempts import RUN_STOPPED
from mcp_evalenv.results.records import Experiment, Result
from mcp_evalenv.results.stored_judgments import combined_verdict
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.home import Home

_VERSION = "ATIF-v1.7"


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
        "schema_version": _VERSION,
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
