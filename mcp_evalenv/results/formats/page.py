"""One HTML file that needs no script and asks for nothing."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from evalenv_audit.report import AuditReport, Change, Event, LoggedCall, Message, NetChange
from evalenv_audit.wording import field_differences, show_key
from evalenv_common.fields import UNTYPED, Entity
from evalenv_common.text import listing, plural, show, show_pair
from mcp_evalenv.results.causes import cause_first, cause_of, focus_of, is_harm
from mcp_evalenv.results.formats import outline
from mcp_evalenv.results.formats.outline import (
    TITLES,
    Audits,
    TrialOutline,
    gone_wrong,
    kind_of,
    legible,
    planned_trials,
)
from mcp_evalenv.results.gate import DEFAULT_GATE, Gate
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.summary import ExperimentReport, RunReport, tallies
from mcp_evalenv.results.text.phrases import cost_in_brief, duration, percent, span
from mcp_evalenv.results.text.run import headline
from mcp_evalenv.results.timeline import Position, position_of, timeline

MOST_STEPS = 60
MOST_CHECKS = 30
MOST_CHANGES = 20
_MOST_CHANGES_OF_STEP = 5
_MOST_FIELDS = 12

MOST_BYTES = 5_000_000
MOST_ATTEMPTS = 200
_MOST_EXPERIMENTS = 48
_MOST_CELLS = 20_000
_MOST_ENTRIES = 32
_MOST_TRIALS = 100
_LONGEST_TEXT = 2000
_MARKS = {
    "passed": ("✓", "passed"),
    "harm": ("!", "did harm"),
    "crashed": ("C", "crashed"),
    "cut_off": ("L", "cut off"),
    "failed": ("✗", "failed"),
    "judge": ("J", "failed by the judge"),
    "fault": ("T", "tool fault"),
    "errored": ("?", "errored"),
    "skipped": ("–", "skipped"),
    "missing": ("·", "missing"),
}


# One attempt as a page tells it: its checks, its calls and messages in order, and its changes. All are bounded.


class Some(NamedTuple):
    """The first items of a list, and how many more there are."""

    shown: Sequence[Any]
    more: int


class ChangeView(NamedTuple):
    """A row change, as the HTML report shows it."""

    op: str
    row: str
    fields: Some
    """Each a name, its old value and its new one. A row that came or went has only one of the two."""
    unexpected: bool


class StepView(NamedTuple):
    """A call, message or event, as the HTML report shows it."""

    call: LoggedCall | None = None
    message: Message | None = None
    event: Event | None = None
    changes: Some = Some((), 0)
    breaks: Sequence[str] = ()
    """The checks that find harm in it."""


class AttemptSection(NamedTuple):
    """One attempt's section of the HTML report."""

    focus: StepView | None
    """The step of the failure's cause, or else the call in which a tool broke."""
    open_checks: Some
    passed_checks: list[str]
    earlier: int
    steps: Sequence[StepView]
    later: int
    changes: Some


def section_of(report: AuditReport, entities: Mapping[str, Entity]) -> AttemptSection:
    unpassed = cause_first(report, (check for check in report.checks if not check.passed))
    order, cause, focus = timeline(report), cause_of(report), focus_of(report)
    steps = _steps(report, order)
    # A limit names a call only to say how far the agent had come, and that call may be quite right.
    at = None if focus is None or (cause and cause.check.kind == "limit") else order.index(focus)
    # Without a step to blame, the end tells most.
    first = max(0, min(len(steps) if at is None else at - MOST_STEPS // 2, len(steps) - MOST_STEPS))
    shown = [_with_changes(step, entities) for step in steps[first : first + MOST_STEPS]]
    return AttemptSection(
        focus=None if at is None else shown[at - first],
        open_checks=_some(unpassed, MOST_CHECKS),
        passed_checks=[check.id for check in report.checks if check.passed],
        earlier=first,
        steps=shown,
        later=len(steps) - first - len(shown),
        changes=_changes(sorted(report.changes, key=lambda change: change.expected), entities, MOST_CHANGES),
    )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _steps(report: AuditReport, order: Sequence[Position]) -> list[StepView]:
    breaks: dict[Position | None, dict[str, None]] = defaultdict(dict)
    for check in report.checks:
        for finding in check.findings:
            if is_harm(report, check, finding):
                breaks[position_of(finding)][check.id] = None

    def step(position: Position) -> StepView:
        if position.kind == "call":
            return StepView(call=report.calls[position.n - 1], breaks=list(breaks[position]))
        if position.kind == "message":
            return StepView(message=report.messages[position.n - 1], breaks=list(breaks[position]))
        return StepView(event=report.events[position.n - 1])

    return list(map(step, order))


def _with_changes(step: StepView, entities: Mapping[str, Entity]) -> StepView:
    maker = step.call or step.event
    return step._replace(changes=_changes(maker.changes, entities, _MOST_CHANGES_OF_STEP)) if maker else step


def _changes(changes: Sequence[Change], entities: Mapping[str, Entity], most: int) -> Some:
    shown, more = _some(changes, most)
    return Some([_change(change, entities.get(change.entity)) for change in shown], more)


def _change(change: Change, entity: Entity | None) -> ChangeView:
    types = entity.fields if entity else {}
    row = change.after or change.before or {}
    names = [name for name in row if not (entity and name in entity.ignore)]
    fields: list[tuple[str, str | None, str | None]]
    if change.before is not None and change.after is not None:
        differences = field_differences(change.before, change.after, names)
        fields = [(path, *show_pair(old, new, types.get(path, UNTYPED))) for path, old, new in differences]
    else:
        given = [name for name in names if name not in change.key and row[name] is not None]
        values = [(name, show(row[name], types.get(name, UNTYPED))) for name in given]
        fields = [(name, None, value) if change.before is None else (name, value, None) for name, value in values]
    unexpected = isinstance(change, NetChange) and not change.expected
    return ChangeView(change.op, show_key(change.entity, change.key), _some(fields, _MOST_FIELDS), unexpected)


def _some(items: Sequence[Any], most: int) -> Some:
    return Some(items[:most], max(0, len(items) - most))


class _Row(NamedTuple):
    case: str
    kinds: Counter[str]
    trials: list[TrialOutline]


class _Grid(NamedTuple):
    experiment: ExperimentReport
    verdict: str
    rows: list[_Row]
    """The worst first."""


def html_report(run: Run, report: RunReport, audits: Audits, gate: Gate = DEFAULT_GATE) -> str:
    templates, style = _templates(), (files(__package__) / "page.css").read_text(encoding="utf-8")
    wrong = gone_wrong(run.results)
    bodies = _bodies(templates, wrong, audits, report.audit_options)
    answer, _, facts = headline(report, gate).partition(": ")
    fixed = {
        "report": report,
        "answer": answer,
        "facts": facts,
        "tone": "harm" if report.harmful else report.gate(*gate),
        "style": Markup(style),
        "style_hash": Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        "totals": Counter(map(kind_of, wrong)),
        "claims": [result for result in report.attempts if result.judgment and result.judgment.false_claims],
        "bodies": bodies,
    }
    grids, share = _grids(run, report, gate), 1.0
    while True:
        # The attempts have kept to their part already, so they are the last to give way.
        parts = _parts(report, grids, wrong[: min(len(bodies), int(_MOST_CELLS * share))], share)
        page = templates.get_template("page.html").render(fixed | parts)
        if len(page.encode()) <= MOST_BYTES:
            return page
        share /= 2


def _bodies(
    templates: jinja2.Environment, wrong: list[Result], audits: Audits, options: list[str]
) -> dict[int, Markup]:
    """By each result's identity, for as many as fit in the attempts' part of the page."""
    bodies, room = {}, MOST_BYTES * 3 // 5
    for result in wrong[:MOST_ATTEMPTS]:
        audited = audits(result)
        section = section_of(audited.report, audited.entities) if audited.report else None
        body = templates.get_template("attempt.html").render(
            result=result, audited=audited, section=section, options=options
        )
        if (room := room - len(body.encode())) < 0:
            break
        bodies[id(result)] = Markup(body)
    return bodies


def _parts(report: RunReport, grids: list[_Grid], told: list[Result], share: float) -> dict[str, Any]:
    """What fits in this share of the usual room."""
    if len(grids) > (most := max(1, int(_MOST_EXPERIMENTS * share))):
        grids = sorted(grids, key=lambda g: (not g.experiment.harmful, g.verdict != "failed", g.verdict == "passed"))
        grids = grids[:most]
    columns = min(report.runs, _MOST_TRIALS)
    sections = {kind: [result for result in told if kind_of(result) == kind] for kind in TITLES}
    in_order = (result for results in sections.values() for result in results)
    return {
        "grids": grids,
        "columns": columns,
        # A case's name takes the room of a few cells.
        "most_rows": int(_MOST_CELLS * share) // (max(1, len(grids)) * (columns + 3)),
        "most_entries": int(_MOST_ENTRIES * share),
        "sections": sections,
        "anchors": {id(result): f"attempt-{number}" for number, result in enumerate(in_order, 1)},
    }


def _grids(run: Run, report: RunReport, gate: Gate) -> list[_Grid]:
    trials: defaultdict[str, defaultdict[str, list[TrialOutline]]] = defaultdict(lambda: defaultdict(list))
    for trial in planned_trials(run):
        trials[trial.experiment][trial.case].append(trial)
    grids, tally = [], tallies(report)
    for e in report.experiments:
        rows = [_Row(case, Counter(kind_of(t.result) for t in its), its) for case, its in trials[e.id].items()]
        rows.sort(key=lambda row: [-row.kinds[kind] for kind in (*TITLES, "missing")])
        grids.append(_Grid(e, tally[e.id].verdict(gate), rows))
    return grids


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: legible(value, _LONGEST_TEXT) if type(value) is str else value,
    )
    helpers = (outline.cause_of, kind_of, outline.utc, outline.on_one_line, as_json, listing, plural, id)
    templates.globals |= {helper.__name__: helper for helper in (*helpers, cost_in_brief, duration, percent, span)}
    templates.globals |= {"counts_of": outline.counts_of, "figure_rows": outline.figure_rows}
    templates.globals |= {"titles": TITLES, "marks": _MARKS}
    return templates
