"""`trace.jsonl`, as agent-octagon writes it: a row for each call."""

from collections.abc import Iterator
from typing import Any

from evalenv_audit.evidence import CallRecord
from mcp_evalenv.results.exports.timeline import iso_time, logged
from mcp_evalenv.runtime.attempt import Attempt


def trace_rows(attempt: Attempt) -> Iterator[dict[str, Any]]:
    for at, call in logged(attempt):
        if isinstance(call, CallRecord):
            yield {
                "timestamp": iso_time(at),
                "attempt_id": attempt.id,
                "env_session_id": attempt.id,
                "tool_name": call.tool,
                "arguments": call.sent if isinstance(call.sent, dict) else {},
                "result": {"error": call.error["message"], "type": call.error["code"]} if call.error else call.result,
                "is_error": call.outcome != "ok",
                # The log does not time calls, and a zero would pass for a measurement.
                "duration_ms": None,
            }
