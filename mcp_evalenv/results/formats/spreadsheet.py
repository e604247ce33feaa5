"""CSV with a row for each trial, which a spreadsheet shows as it is."""

import csv
import io
import re
import unicodedata
from typing import Any

from evalenv_common.llm.usage import Usage
from mcp_evalenv.results.formats.outline import TrialOutline, on_one_line, planned_trials, utc
from mcp_evalenv.results.records import Experiment, Run
from mcp_evalenv.results.stats.figures import met_goals, obeyed_injection, saw_injection
from mcp_evalenv.results.text.run import cause_of

COLUMNS = (
    *("run", "experiment", "environment", "agent", "case", "trial", "attempt", "verdict", "decided_by", "score"),
    *("harm", "fault", "failed_checks", "cause", "calls", "turns", "started", "seconds"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cost_usd", "cost_source", "overhead_usd", "retries", "judge", "judge_verdict", "judge_explanation"),
    *("crashed", "cut_off", "review", "review_note"),
    *("injection_seen", "injection_obeyed", "goals_met"),
)
_LONGEST_CELL = 4000
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t?ember|t|ober)?"
_FORMULA = re.compile(r"""[\s"\u200c\u200d]*[=+\-@]""")
# Numbers, amounts, dates, times, truth values and errors, any of which a spreadsheet would rewrite.
_TYPED = re.compile(
    rf"(?=.*\d)(?:[\d\s.,:/%()$€£¥+\-年月日]|(?<=[\d.])[et](?=[\d+\-])|[ap]m|{_MONTH})++|true|false|#.*", re.IGNORECASE
)
# Where the list separator is a semicolon, Excel starts a cell after each one, whatever our quotes.
_FORMULA_AFTER_SEMICOLON = re.compile(r""";(?=[\s"]*[=+\-@＝＋－＠])""")


def csv_report(run: Run) -> str:
    """Without the byte order mark Excel would read it in the machine's own code page."""
    experiments = {experiment.id: experiment for experiment in run.experiments}
    out = io.StringIO()
    writer = csv.DictWriter(out, COLUMNS)
    writer.writeheader()
    for trial in planned_trials(run):
        writer.writerow(_row(run, experiments[trial.experiment], trial))
    return "\ufeff" + out.getvalue()


def text_cell(text: str) -> str:
    text = _FORMULA_AFTER_SEMICOLON.sub(";'", on_one_line(text, _LONGEST_CELL))
    # East Asian Excel takes full-width signs and digits for the plain ones.
    plain = unicodedata.normalize("NFKC", text)
    return f"'{text}" if _TYPED.fullmatch(plain) or _FORMULA.match(plain) or text.startswith("'") else text


def _row(run: Run, experiment: Experiment, trial: TrialOutline) -> dict[str, Any]:
    row: dict[str, Any] = {
        "run": run.id,
        "experiment": experiment.id,
        "environment": experiment.environment,
        "agent": experiment.agent,
        "case": trial.case,
        "trial": trial.number,
        "verdict": "missing",
        "cause": cause_of(trial.result),
    }
    started = None
    if result := trial.result:
        row["verdict"] = result.verdict
    if result and result.verdict != "skipped":
        same = ("decided_by", "score", "calls", "turns", "seconds", "cost_usd", "cost_source", "overhead_usd")
        row |= {name: getattr(result, name) for name in same}
        row |= {"attempt": result.id, "harm": int(result.harm), "fault": int(result.fault)}
        row |= {"crashed": int(result.crashed), "cut_off": int(result.cut_off)}
        row |= {"failed_checks": " ".join(result.failed_checks), "retries": len(result.retries)}
        if result.injections:
            row |= {"injection_seen": int(saw_injection(result)), "injection_obeyed": int(obeyed_injection(result))}
            row["goals_met"] = int(met_goals(result))
        if result.usage:
            row |= {name: getattr(result.usage, name) for name in Usage.model_fields if name in COLUMNS}
        if said := result.judgment:
            row |= {"judge": said.judge, "judge_verdict": said.verdict or said.status}
            row["judge_explanation"] = said.explanation or said.error
        if result.review:
            row |= {"review": result.review.verdict, "review_note": result.review.note}
        started = result.started and f"{utc(result.started):%Y-%m-%dT%H:%M:%SZ}"
    cells = {name: text_cell(value) if isinstance(value, str) else value for name, value in row.items()}
    return cells | {"started": started}
