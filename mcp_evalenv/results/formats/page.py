"""One HTML file that needs no script and asks for nothing."""

import base64
import hashlib
from collections import Counter, defaultdict
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from evalenv_common.text import listing, plural
from mcp_evalenv.results.formats import outline
from mcp_evalenv.results.formats.audits import Audits
from mcp_evalenv.results.formats.outline import TITLES, Trial, gone_wrong, kind_of, legible, planned_trials
from mcp_evalenv.results.formats.story import as_json, story_of
from mcp_evalenv.results.gate import DEFAULT_GATE, Gate
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.summary import ExperimentReport, RunReport, standings
from mcp_evalenv.results.text.phrases import cost_in_brief, duration, percent, span
from mcp_evalenv.results.text.run import headline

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


class _Row(NamedTuple):
    case: str
    kinds: Counter[str]
    trials: list[Trial]


class _Grid(NamedTuple):
    experiment: ExperimentReport
    verdict: str
    rows: list[_Row]
    """The worst first."""


def html_report(run: Run, report: RunReport, audits: Audits, gate: Gate = DEFAULT_GATE) -> str:
    templates, style = _templates(), (files(__package__) / "page.css").read_text(encoding="utf-8")
    wrong = gone_wrong(run.results)
    bodies = _bodies(templates, wrong, audits, strict=report.strict)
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


def _bodies(templates: jinja2.Environment, wrong: list[Result], audits: Audits, *, strict: bool) -> dict[int, Markup]:
    """By each result's identity, for as many as fit in the attempts' part of the page."""
    bodies, room = {}, MOST_BYTES * 3 // 5
    for result in wrong[:MOST_ATTEMPTS]:
        audited = audits(result)
        story = story_of(audited.report, audited.entities) if audited.report else None
        body = templates.get_template("attempt.html").render(result=result, audited=audited, story=story, strict=strict)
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
    trials: defaultdict[str, defaultdict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in planned_trials(run):
        trials[trial.experiment][trial.case].append(trial)
    grids, standing = [], standings(report)
    for e in report.experiments:
        rows = [_Row(case, Counter(kind_of(t.result) for t in its), its) for case, its in trials[e.id].items()]
        rows.sort(key=lambda row: [-row.kinds[kind] for kind in (*TITLES, "missing")])
        grids.append(_Grid(e, standing[e.id].verdict(gate), rows))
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
