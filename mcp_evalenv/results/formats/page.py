"""A run's report as one HTML file, which needs no script and loads nothing."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from evalenv_audit.report import AuditReport, Change, Event, LoggedCall, Message, NetChange
from evalenv_audit.wording import show_key
from evalenv_common.fields import UNTYPED, Entity
from evalenv_common.text import listing, plural, show_pair
from mcp_evalenv.results.causes import Position, cause_first, first_cause, focus_of, is_harm, position_of, timeline
from mcp_evalenv.results.formats.outline import (
    Audits,
    TrialOutline,
    gone_wrong,
    legible,
    on_one_line,
    planned_trials,
    utc,
)
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.summary import DEFAULT_GATE, Gate, RunReport
from mcp_evalenv.results.text.audit import changed_fields
from mcp_evalenv.results.text.phrases import cost_in_brief, percent, span
from mcp_evalenv.results.text.run import TITLES, cause_of, counts_of, figure_rows, headline, kind_of, shown_experiments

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
    """One attempt's section of the HTML report: its checks, its steps in order and its changes, all bounded."""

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
    order, cause, focus = timeline(report), first_cause(report), focus_of(report)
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
    fields = []
    for path, old, new in changed_fields(change, entity.ignore if entity else ()):
        before, after = show_pair(old, new, types.get(path, UNTYPED))
        fields.append((path, None if change.before is None else before, None if change.after is None else after))
    unexpected = isinstance(change, NetChange) and not change.expected
    return ChangeView(change.op, show_key(change.entity, change.key), _some(fields, _MOST_FIELDS), unexpected)


def _some(items: Sequence[Any], most: int) -> Some:
    return Some(items[:most], max(0, len(items) - most))


class _Row(NamedTuple):
    case: str
    kinds: Counter[str]
    trials: list[TrialOutline]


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
    rows, share = _rows(run), 1.0
    while True:
        # The attempts have kept to their part already, so they are the last to give way.
        parts = _parts(report, gate, rows, wrong[: min(len(bodies), int(_MOST_CELLS * share))], share)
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


def _parts(
    report: RunReport, gate: Gate, rows: dict[str, list[_Row]], told: list[Result], share: float
) -> dict[str, Any]:
    """What fits in this share of the usual room."""
    shown = shown_experiments(report, gate, max(1, int(_MOST_EXPERIMENTS * share)))
    grids = [(experiment, tally.verdict(gate), rows[experiment.id]) for experiment, tally in shown]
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


def _rows(run: Run) -> dict[str, list[_Row]]:
    """By experiment, the worst case first."""
    rows = defaultdict(list)
    for (experiment, case), group in groupby(planned_trials(run), lambda trial: (trial.experiment, trial.case)):
        trials = list(group)
        rows[experiment].append(_Row(case, Counter(kind_of(trial.result) for trial in trials), trials))
    for cases in rows.values():
        cases.sort(key=lambda row: [-row.kinds[kind] for kind in (*TITLES, "missing")])
    return rows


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
    helpers = (cause_of, kind_of, counts_of, figure_rows, utc, on_one_line, as_json, listing, plural, cost_in_brief)
    templates.globals |= {helper.__name__: helper for helper in (*helpers, percent, span, id)}
    templates.globals |= {"titles": TITLES, "marks": _MARKS}
    return templates
