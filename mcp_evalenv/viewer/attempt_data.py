"""What the pages of an attempt show."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_audit.report import Check, Finding, LoggedCall
from mcp_evalenv.errors import EvalEnvError, NotFound, StoreError
from mcp_evalenv.results.causes import TimedEntry, cause_first, counts, is_harm
from mcp_evalenv.results.judgments import answers, brief_of, combined_verdict, read_judgments, read_transcript
from mcp_evalenv.results.records import AgentTrace, TraceSpan
from mcp_evalenv.results.stats.agreement import disagree
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.spec.durations import show_duration
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.viewer.attempt_details import AttemptDetails, counterparts, reference_data, rubric_of, trials_of
from mcp_evalenv.viewer.attempt_values import LONGEST_TEXT, call_data, change_data, changes_data, clipped
from mcp_evalenv.viewer.views import Data, paged, window

_MOST_LINES = 24
_LONGEST_LINE = 400
_MOST_FINDINGS_OF_A_CHECK = 20
MOMENTS_A_PAGE = 100
CHANGES_A_PAGE = 50
_MOST_FINDINGS = 8
_MOST_NOTES = 100


def checks_data(details: AttemptDetails) -> list[Data]:
    """Those that failed come first, and the cause before all."""
    return [_check_data(details, check) for check in cause_first(details.report, details.report.checks)]


def finding_data(details: AttemptDetails, check: Check, finding: Finding) -> Data:
    harm = is_harm(details.report, check, finding)
    return finding.model_dump() | {"check": check.id, "harm": harm, "soft": not counts(details.report, check)}


def _check_data(details: AttemptDetails, check: Check) -> Data:
    return check.model_dump(exclude={"findings"}) | {
        "state": "passed" if check.passed else "undecided" if check.undecided else "failed",
        "findings": [finding_data(details, check, finding) for finding in check.findings[:_MOST_FINDINGS_OF_A_CHECK]],
        "more_findings": max(0, len(check.findings) - _MOST_FINDINGS_OF_A_CHECK),
        "spec": _excerpt(details, check.id),
    }


def _excerpt(details: AttemptDetails, check: str) -> Data | None:
    """None for a built-in check."""
    if check not in details.case.places:
        return None
    file, first = details.case.places[check]
    sources = details.graded_by.sources.resolve()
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


def placed_notes(moments: Sequence[TimedEntry], events: Sequence[Data], inherited: int) -> dict[int, list[Data]]:
    """A trace's events by the position of the moment that they precede.

    A trace has a clock of its own, so the calls that both have bound an event's place, and time decides within that.
    """
    offset = moments[inherited - 1].at if inherited else 0
    acts = [p for p in range(inherited, len(moments)) if _is_act(moments[p])]
    times = [moments[position].at for position in acts]
    placed: dict[int, list[Data]] = defaultdict(list)
    tools = [call.tool if isinstance(call := moments[position].record, CallRecord) else None for position in acts]
    for notes, low, high in _between_calls(tools, events):
        for note in notes:
            index = bisect_left(times, note.get("at", 0) + offset, low, high)
            placed[acts[index] if index < len(acts) else len(moments)].append(note)
    return dict(placed)


def _span_note(span: TraceSpan) -> Data:
    facts = [f"{span.seconds:g} s", span.model]
    if span.usage:
        facts.append(f"{sum(dict(span.usage).values()) - span.usage.output_tokens:,} tokens in")
        facts.append(f"{span.usage.output_tokens:,} out")
    if span.error is not None:
        facts.append(f"failed {span.error[:500]}")
    return {"at": span.at, "kind": "span", "name": span.name, "text": ", ".join(filter(None, facts))}


def _is_act(entry: TimedEntry) -> bool:
    by_user = isinstance(entry.record, MessageRecord) and entry.record.role == "user"
    return not by_user and entry.position.kind != "event"


def _between_calls(tools: Sequence[str | None], events: Sequence[Data]) -> Iterator[tuple[list[Data], int, int]]:
    """Runs of events, each with the first and the last act that it can precede."""
    calls = [index for index, tool in enumerate(tools) if tool is not None]
    notes: list[Data] = []
    low = matched = 0
    for event in events:
        is_logged = event["kind"] == "tool_call" and matched < len(calls)
        # Clients put their name for the server before a tool's.
        if is_logged and str(event.get("name")).endswith(tools[calls[matched]] or ""):
            yield notes, low, calls[matched]
            notes, low, matched = [], calls[matched] + 1, matched + 1
        elif event["kind"] != "tool_result":
            notes.append(event)
    yield notes, low, len(tools)


def heading_data(details: AttemptDetails) -> Data:
    row = details.row
    return {"id": row.id, "environment": row.environment, "case": row.case_id, "calls": len(details.report.calls)}


def attempt_data(details: AttemptDetails, wanted: Mapping[str, int]) -> Data:
    """`wanted` may have the number of a `call`, `message`, `event`, `change` or `page` that must be on the page."""
    report, row = details.report, details.row
    judgment = next((stored.judgment for stored in read_judgments(details.home, row.id)), None)
    trials = trials_of(details.home, row.id, details.asked_run)
    run, result = trials[0] if trials else (details.run and details.run.id, None)
    if not trials or (rubric := rubric_of(details.home, trials[0])) is None:
        rubric = details.case.rubric
    combined, score = combined_verdict(details.home, report, rubric)
    reference, checks = reference_data(details), checks_data(details)
    events = {event.id: n for n, event in enumerate(report.events, 1)}
    citations = judgment.citations if judgment else []
    return heading_data(details) | {
        "verdict": combined.verdict,
        "decided_by": combined.decided_by,
        "audit_verdict": report.verdict,
        "score": score,
        "regraded": report.regraded and report.regraded.model_dump(),
        **report.model_dump(include={"open", "strict", "harm", "spec_hash"}),
        "error": report.error or combined.reason,
        "compiled": details.graded_by.id,
        "by_other_rules": details.graded_by.id != row.compiled,
        "is_play": "play" in details.labels,
        "created": row.created,
        "seconds": details.moments[-1].at if details.moments else 0,
        "parent": row.parent,
        "run": run,
        "agent": details.labels.get("agent"),
        "trial": details.labels.get("trial"),
        "result": result and result.model_dump(mode="json"),
        "other_verdicts": [
            {"run": other.run, "verdict": other.result.verdict, "why": other.result.error or other.result.cause}
            for other in trials
            if other.result.verdict != combined.verdict
        ],
        "description": details.case.description,
        "task": details.case.task,
        "cause": _cause(details, checks, reference),
        "timeline": _timeline(details, wanted),
        "checks": checks,
        "reference": reference,
        "net_changes": _net_changes(details, wanted.get("change", 1)),
        "outputs": [
            {"path": output.path, "size": output.size, "kept": output.content is not None}
            for output in details.home.outputs.of(row.id)
        ],
        "judgment": judgment and judgment.model_dump(mode="json"),
        "disagrees": judgment is not None and disagree(report.verdict, judgment.verdict),
        "other_rubric": judgment is not None and not (judgment.error or answers(brief_of(judgment), rubric)),
        "cited_events": {str(cited.id): events.get(str(cited.id)) for cited in citations if cited.kind == "event"},
    }


def whole_call_data(details: AttemptDetails, n: int, page: int) -> Data:
    _position(details, "call", n)
    call = details.report.calls[n - 1]
    changes, paging = paged(call.changes, CHANGES_A_PAGE, page)
    shown = {"changes": [change_data(change, details.entities, whole=True) for change in changes], "more_changes": 0}
    return heading_data(details) | {"call": _moment(details, "call", n, whole=True) | shown, "paging": paging}


def transcript_data(details: AttemptDetails) -> Data:
    stored = next(read_judgments(details.home, details.row.id), None)
    if stored is None:
        raise NotFound(f"attempt {details.row.id} has no judgment\n  `mcp-evalenv judge` makes one.")
    steps = read_transcript(details.home, stored).model_dump(mode="json")["steps"]
    return heading_data(details) | {"judge": stored.judgment.judge, "steps": steps}


def _cause(details: AttemptDetails, checks: list[Data], reference: Data) -> Data | None:
    cause, moment = details.cause, _moment(details, *details.focus) if details.focus else None
    if not (cause or moment):
        return None
    finding = cause.finding if cause else None
    at_a_limit = cause is not None and cause.check.kind == "limit"
    if moment and moment["kind"] == "call" and finding and finding.entity:
        changes = details.report.calls[moment["n"] - 1].changes
        # The other rows are in the timeline. Here they would push the cause off the screen.
        if own := [change for change in changes if (change.entity, change.key) == (finding.entity, finding.key)]:
            moment |= changes_data(own, details.entities) | {"more_changes": len(changes) - len(own)}
    replies = [n for n, message in enumerate(details.report.messages, 1) if message.role == "agent"]
    return {
        "check": checks[0] if cause else None,
        "finding": finding_data(details, cause.check, finding) if cause and finding else None,
        "moment": moment,
        "last_reply": _moment(details, "message", replies[-1]) if replies and not moment else None,
        **counterparts(details, None if at_a_limit else moment, reference["steps"]),
    }


def _timeline(details: AttemptDetails, wanted: Mapping[str, int]) -> Data:
    target = next(((kind, wanted[kind]) for kind in ("call", "message", "event") if kind in wanted), None)
    place = target or (None if "page" in wanted else details.focus)
    page = _position(details, *place) // MOMENTS_A_PAGE + 1 if place else wanted.get("page", 1)
    part, paging = window(len(details.moments), MOMENTS_A_PAGE, page)
    trace, items = AgentTrace(), []
    try:
        trace = read_trace(details.home, details.row.id) or trace
    except StoreError as error:
        items.append(_notes([{"kind": "log", "text": str(error)}]))
    events = sorted([*trace.events, *map(_span_note, trace.spans)], key=lambda note: note.get("at", 0))
    notes = placed_notes(details.moments, events, details.view.inherited)
    for position, moment in enumerate(details.moments[part], part.start):
        items += [_notes(notes[position])] if position in notes else []
        items.append(
            _moment(details, *moment.position, whole=target == ("message", moment.position.n) == moment.position)
        )
    if part.stop == len(details.moments) and part.stop in notes:
        items.append(_notes(notes[part.stop]))
    return paging | {"moments": items, "notes_dropped": trace.events_dropped}


def _position(details: AttemptDetails, kind: str, n: int) -> int:
    if (kind, n) not in details.positions:
        raise NotFound(f"attempt {details.row.id} has no {kind} {n}")
    return details.positions[kind, n]


def _notes(notes: list[Data]) -> Data:
    return {"kind": "notes", "notes": notes[:_MOST_NOTES], "more_notes": max(0, len(notes) - _MOST_NOTES)}


def _moment(details: AttemptDetails, kind: str, n: int, *, whole: bool = False) -> Data:
    report, position = details.report, details.positions[kind, n]
    own: Data
    if kind == "call":
        own = call_data(report.calls[n - 1], details.entities, whole=whole)
        own["clock"] = None if report.calls[n - 1].at == details.case.clock else report.calls[n - 1].at
    elif kind == "message":
        role, text = report.messages[n - 1].role, report.messages[n - 1].text
        cut = not whole and len(text) > LONGEST_TEXT
        own = {"role": role, "text": clipped(text) if cut else text, "cut": cut}
    elif kind == "event":
        event = report.events[n - 1]
        description = next((declared.description for declared in details.case.events if declared.id == event.id), None)
        own = event.model_dump(exclude={"changes"}) | changes_data(event.changes, details.entities)
        own |= {"description": description, "clock": event.at, "wait": event.wait and show_duration(event.wait)}
        if event.user_call:
            call = LoggedCall(**dict(event.user_call), n=event.after_call, changes=[], cause=None, shown=None)
            own["user_call"] = call_data(call, details.entities, whole=whole)
    else:
        own = details.ending._asdict() if details.ending else {}
    found = sorted(details.findings.get((kind, n), ()), key=lambda pair: pair[0].passed)
    return own | {
        "kind": kind,
        "n": n,
        "at": details.moments[position].at,
        "inherited": position < details.view.inherited,
        "focus": (kind, n) == details.focus,
        "findings": [finding_data(details, *pair) for pair in found[:_MOST_FINDINGS]],
    }


def _net_changes(details: AttemptDetails, wanted: int) -> Data:
    changes, paging = paged(details.report.changes, CHANGES_A_PAGE, (wanted - 1) // CHANGES_A_PAGE + 1)
    shown = [
        change_data(change, details.entities) | {"n": n} | change.model_dump(include={"calls", "expected", "by_user"})
        for n, change in enumerate(changes, paging["first"])
    ]
    return paging | {"changes": shown}
