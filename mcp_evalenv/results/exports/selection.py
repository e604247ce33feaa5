"""The run or the attempt that `export` was given, with its trace and its trajectories."""

import re
from collections.abc import Iterator
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_common.json import dump_json
from evalenv_common.text import show
from mcp_evalenv.errors import NotFound
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.exports.trajectories import iso_time, logged, trajectory
from mcp_evalenv.results.records import Run
from mcp_evalenv.results.stored_runs import read_run
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home

_FIRST_RUN_WITH = "select runs.id from results join runs on run = number where attempt = ? order by created limit 1"


def _trace_rows(attempt: Attempt) -> Iterator[dict[str, Any]]:
    """`trace.jsonl`, as agent-octagon writes it: a row for each call."""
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


class Selection:
    """The run or the attempt that was chosen for export."""

    def __init__(self, manager: AttemptManager, reference: str) -> None:
        self._manager, home = manager, manager.home
        self.attempt: str | None = None
        """Set if the reference names an attempt."""
        if _names_a_run(home, reference):
            run: Run | None = read_run(home, home.runs.find(reference))
        else:
            self.attempt = home.attempts.find(reference).id
            found = home.store.rows(_FIRST_RUN_WITH, [self.attempt])
            run = read_run(home, home.runs.find(found[0][0])) if found else None
        self.scrub = Scrubber(home.path, run)
        self.run = self.scrub.run(run) if run else None
        experiments = {experiment.id: experiment for experiment in self.run.experiments} if self.run else {}
        self._trials = {r.id: (experiments[r.experiment], r) for r in (self.run.results if self.run else ()) if r.id}
        self.attempts = [self.attempt] if self.attempt else list(self._trials)

    def trace_lines(self) -> Iterator[str]:
        for attempt_id in self.attempts:
            with self._manager.open(attempt_id) as attempt:
                for row in _trace_rows(attempt):
                    # Some readers also break lines at these.
                    yield re.sub("[\x85\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", dump_json(row))

    def trajectory(self, attempt_id: str) -> dict[str, Any]:
        with self._manager.open(attempt_id) as attempt:
            return trajectory(self._manager.home, attempt, self.scrub, self._trials.get(attempt_id))


def _names_a_run(home: Home, reference: str) -> bool:
    def has(table: str) -> bool:
        sql = f"select 1 from {table} where ?1 = 'latest' or id >= ?1 and id < ?1 || '~' limit 1"
        return reference.isalnum() and bool(home.store.existing_rows(sql, [reference]))

    run, attempt = has("runs"), has("attempts")
    if run and attempt and reference != "latest":
        raise NotFound(f"{reference} is the start of both a run and an attempt\n  Give more of the id.")
    if not run and not attempt:
        raise NotFound(f"there is no run or attempt {show(reference)} in {home.path}\n  `mcp-evalenv runs` lists runs.")
    return run
