"""Writes a run as plain SQLite tables, for SQL and Datasette."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from evalenv_audit.report import AuditReport
from evalenv_common.json import dump_json
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.exports.trajectories import iso_time
from mcp_evalenv.results.out_files import replacing
from mcp_evalenv.results.records import Experiment, Result, Run
from mcp_evalenv.results.stored_runs import RunAudits
from mcp_evalenv.results.summary import summarize
from mcp_evalenv.runtime.manager import AttemptManager

Row = dict[str, Any]

_BATCH = 200
# SQLite keeps it in a file's header, where it tells an earlier export from a database of the user's.
_APPLICATION_ID, _ID_IN_HEADER = b"EvEn", slice(68, 72)


def _columns(**names: str) -> dict[str, type]:
    types = {"text": str, "integer": int, "real": float}
    return {name: types[kind] for kind, some in names.items() for name in some.split()}


_TABLES = {
    "runs": _columns(
        text="id name producer status verdict started finished regraded_from",
        integer="strict passed failed errored skipped harmful",
        real="pass_rate harm_rate mean_score",
    ),
    "attempts": _columns(
        text="id run experiment environment agent case_id verdict decided_by cause error started "
        "judge_verdict review_verdict review_note",
        integer="trial harm crashed cut_off fault calls turns retries input_tokens output_tokens",
        real="score seconds cost_usd",
    ),
    "checks": _columns(text="attempt id kind severity description detail", integer="passed undecided", real="weight"),
    "calls": _columns(text="attempt tool args outcome result error", integer="n"),
    "changes": _columns(text="attempt entity op key before after calls", integer="expected"),
}
_KEYS = {"runs": "id", "attempts": "id", "checks": ("attempt", "id"), "calls": ("attempt", "n")}
_PARENTS = {"runs": [], "attempts": [("run", "runs", "id")]}


def write_tables(manager: AttemptManager, run: Run, scrub: Scrubber, out: Path) -> None:
    with suppress(OSError):
        if out.is_file():
            with out.open("rb") as existing:
                header = existing.read(_ID_IN_HEADER.stop)
            if header.startswith(b"SQLite format 3") and header[_ID_IN_HEADER] != _APPLICATION_ID:
                raise EvalEnvError(f"{out} is another database, whose tables would be lost\n  Give --out a new file.")
    # Made elsewhere and copied, so that `out` is whole or as it was, and no second SQLite ever opens a store.
    with replacing(out) as file, tempfile.TemporaryDirectory(prefix="mcp-evalenv-") as folder:
        with closing(Database(path := Path(folder, "run.db"), execute_plugins=False)) as database:
            database.executescript(f"pragma synchronous = off; pragma application_id = 0x{_APPLICATION_ID.hex()}")
            for name, columns in _TABLES.items():
                parents = _PARENTS.get(name, [("attempt", "attempts", "id")])
                database.table(name).create(columns, pk=_KEYS.get(name), foreign_keys=parents)
            for name, rows in _rows(manager, run, scrub):
                database.table(name).insert_all({column: row.get(column) for column in _TABLES[name]} for row in rows)
            database.index_foreign_keys()
        with path.open("rb") as made:
            shutil.copyfileobj(made, file)


def _rows(manager: AttemptManager, run: Run, scrub: Scrubber) -> Iterator[tuple[str, list[Row]]]:
    times = {"started": iso_time(run.started), "finished": run.finished and iso_time(run.finished)}
    yield "runs", [dict(summarize(run)) | times]
    audits, experiments = RunAudits(manager.home, run), {e.id: e for e in run.experiments}
    yield "attempts", [_attempt(run, experiments[r.experiment], r) for r in run.results if r.verdict != "skipped"]
    for start in range(0, len(run.results), _BATCH):
        batch: dict[str, list[Row]] = {"checks": [], "calls": [], "changes": []}
        for result in run.results[start : start + _BATCH]:
            if result.id:
                with manager.open(result.id) as attempt:
                    _add_audit(batch, audits.of(attempt, result.experiment), scrub)
        yield from batch.items()


def _attempt(run: Run, experiment: Experiment, result: Result) -> Row:
    return {
        **dict(result),
        **dict(result.usage or ()),
        **{f"review_{name}": value for name, value in result.review or ()},
        "run": run.id,
        "environment": experiment.environment,
        "agent": experiment.agent,
        "case_id": result.case,
        "started": result.started and iso_time(result.started),
        "retries": len(result.retries),
        "judge_verdict": result.judgment and result.judgment.verdict,
    }


def _add_audit(batch: dict[str, list[Row]], report: AuditReport, scrub: Scrubber) -> None:
    def row(part: Any, *as_json: str) -> Row:
        texts = {name: None if (value := getattr(part, name)) is None else dump_json(value) for name in as_json}
        return dict(part) | texts | {"attempt": report.attempt}

    batch["checks"] += [row(check) | {"detail": scrub(check.detail)} for check in report.checks]
    batch["calls"] += [row(call, "args", "result", "error") for call in report.calls]
    batch["changes"] += [row(change, "key", "before", "after", "calls") for change in report.changes]
