"""All that a home holds for its user, apart from wording, which a release may change."""

import mcp_evalenv
from mcp_evalenv.store.home import Home

_OF_A_REPORT = {"case", "open", "spec_hash", "verdict", "score", "harm", "changes", "calls", "messages", "events"}


def contents(path):
    home, results = Home(path), mcp_evalenv.read_results(path)
    attempts = {}
    for row, _ in home.attempts.newest():
        report = mcp_evalenv.open_attempt(row.id, path).audit()
        trace, judgment = results.trace(row.id), results.judgment(row.id)
        attempts[row.id] = report.model_dump(mode="json", include=_OF_A_REPORT) | {
            "checks": {check.id: check.passed for check in report.checks},
            "outputs": {output.path: output.content.decode() for output in home.outputs.of(row.id)},
            "trace": trace and trace.model_dump(mode="json"),
            "judgment": judgment and judgment.model_dump(mode="json"),
        }
    runs = {run.id: [result.model_dump(mode="json") for result in results.run(run.id).results] for run in results.runs}
    return {"attempts": attempts, "runs": runs, "unreadable": results.unreadable}


def still_has(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and still_has(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(still_has, now, then))
    return now == then
