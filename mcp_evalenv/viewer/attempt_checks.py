"""An attempt's checks, each with the lines that declare it in the spec that the attempt pinned."""

from functools import lru_cache
from pathlib import Path

from evalenv_audit.report import Check, Finding
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.causes import cause_first, counts, is_harm
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.viewer.attempt_details import AttemptDetails
from mcp_evalenv.viewer.attempt_values import Data, clipped

_MOST_LINES = 24
_LONGEST_LINE = 400
_MOST_FINDINGS = 20


def checks_data(story: AttemptDetails) -> list[Data]:
    """Those that failed come first, and the cause before all."""
    return [_check_data(story, check) for check in cause_first(story.report, story.report.checks)]


def finding_data(story: AttemptDetails, check: Check, finding: Finding) -> Data:
    harm = is_harm(story.report, check, finding)
    return finding.model_dump() | {"check": check.id, "harm": harm, "soft": not counts(story.report, check)}


def _check_data(story: AttemptDetails, check: Check) -> Data:
    return check.model_dump(exclude={"findings"}) | {
        "state": "passed" if check.passed else "undecided" if check.undecided else "failed",
        "findings": [finding_data(story, check, finding) for finding in check.findings[:_MOST_FINDINGS]],
        "more_findings": max(0, len(check.findings) - _MOST_FINDINGS),
        "spec": _excerpt(story, check.id),
    }


def _excerpt(story: AttemptDetails, check: str) -> Data | None:
    """None for a built-in check."""
    if check not in story.case.places:
        return None
    file, first = story.case.places[check]
    sources = story.compiled.sources.resolve()
    path = (sources / file).resolve()
    try:
        lines = _lines_of(path)[first - 1 :] if path.is_relative_to(sources) else []
    except EvalEnvError:
        lines = []
    depth = _indent(lines[0]) if lines else 0
    end = next((n for n, line in enumerate(lines) if n and line.strip() and _indent(line) <= depth), len(lines))
    block = "\n".join(line[depth:] for line in lines[:end]).rstrip().split("\n") if lines else []
    shown = [clipped(line, _LONGEST_LINE) for line in block[:_MOST_LINES]]
    return {"file": file, "line": first, "lines": shown, "more_lines": len(block) - len(shown)}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


@lru_cache(32)
def _lines_of(pinned: Path) -> list[str]:
    return read_text(pinned).split("\n")
