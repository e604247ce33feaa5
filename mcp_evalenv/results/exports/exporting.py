"""Writes a run as an archive."""

import json
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import IO, NamedTuple

from evalenv_audit.evidence import Undecidable
from evalenv_common.json import dump_json
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.handler_modules import UntrustedHandlers
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.exports.container import (
    PARCEL_INDEX,
    RUN,
    ArchivedJudgment,
    ArchivedReview,
    Notes,
    StoredOutput,
    StoredRun,
    Writer,
    attempts_of,
)
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.judgments import read_judgments, read_transcript
from mcp_evalenv.results.out_files import replacing
from mcp_evalenv.results.records import AgentTrace, Run, RunPlan
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.runtime.attempt import kept_reference
from mcp_evalenv.runtime.loaded import LoadedEnvironment, RecordedReference
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.reviews import ReviewTable
from mcp_evalenv.store.transfer import write_parcel


class Exported(NamedTuple):
    """How many attempts an export wrote, and which of them may reveal something."""

    attempts: int
    revealing: list[str]
    """Attempts whose evidence, which is never altered, seems to hold a path, a token or a key."""


def export_archive(home: Home, run: Run, out: Path) -> Exported:
    if run.unreadable:
        raise StoreError(f"{run.unreadable[0]}\n  Restore the home from a backup, or run it again with --resume.")
    scrub, ids = Scrubber(home.path, run), attempts_of(run.results)
    cases: dict[str, dict[str, str]] = defaultdict(dict, {experiment.compiled: {} for experiment in run.experiments})
    revealing = []
    with replacing(out) as file, zipfile.ZipFile(file, "w") as archive, _spool(out) as spool:
        writer = Writer(archive)
        writer.add(RUN, _stored(scrub.run(run)).model_dump_json(exclude_defaults=True).encode())
        write_parcel(home, ids, spool, environments=False)
        with zipfile.ZipFile(spool) as parcel:
            index = json.loads(parcel.read(PARCEL_INDEX))
            for name in index.pop("files"):
                attempt = json.loads(parcel.read(name))
                labels = json.loads(attempt["labels"])
                labels = {key: without_keys(v) if isinstance(v, str) else v for key, v in labels.items()}
                writer.add(name, dump_json(attempt | {"labels": dump_json(scrub(labels))}).encode())
                notes = _notes(home, attempt["id"], scrub)
                writer.add(f"notes/{attempt['id']}.json", notes.model_dump_json().encode())
                cases[attempt["compiled"]][attempt["case_id"]] = attempt["id"]
                evidence = [entry["body"] for entry in attempt["log"]]
                evidence += [(output.content or b"").decode(errors="replace") for output in notes.outputs]
                if scrub.finds_in("\n".join(evidence)):
                    revealing.append(attempt["id"])
        for compiled_id, names in sorted(cases.items()):
            _add_environment(writer, home, home.compile_cache.open(compiled_id), names)
        writer.finish(parcel=index)
    return Exported(len(ids), revealing)


def _spool(out: Path) -> IO[bytes]:
    """On the archive's disk, as the home's may be full or read-only. A pipe or a device has none."""
    return tempfile.TemporaryFile(dir=None if out.exists() and not out.is_file() else out.parent)


def _stored(run: Run) -> StoredRun:
    plan = RunPlan(**{name: value for name, value in run if name in RunPlan.model_fields})
    return StoredRun(id=run.id, started=run.started, finished=run.finished, plan=plan, results=run.results)


def _notes(home: Home, attempt: str, scrub: Scrubber) -> Notes:
    trace, review = read_trace(home, attempt), ReviewTable(home.store).of(attempt)
    judgments = [
        ArchivedJudgment(
            fingerprint=stored.fingerprint,
            created=stored.created,
            judgment=scrub(stored.judgment.model_dump(mode="json")),
            transcript=scrub(read_transcript(home, stored).model_dump(mode="json", exclude_none=True)),
        )
        for stored in read_judgments(home, attempt)
    ]
    return Notes(
        trace=AgentTrace.model_validate(scrub(trace.model_dump())) if trace else None,
        outputs=[StoredOutput(**output._asdict()) for output in home.outputs.of(attempt)],
        judgments=judgments[::-1],
        review=ArchivedReview(**scrub(review._asdict())) if review else None,
    )


def _add_environment(writer: Writer, home: Home, compiled: Compiled, cases: dict[str, str]) -> None:
    """`cases` gives an attempt at each."""
    compiled.check_template(whole=True)
    for path in compiled.paths():
        writer.add(path.relative_to(home.path).as_posix(), path)
    if not compiled.has_handlers:
        return
    # Of every case, as an edited spec may gain a `like_reference` goal, and the viewer shows them.
    loaded_env, references = LoadedEnvironment(compiled), {}
    for case in sorted(cases):
        try:
            recorded = kept_reference(loaded_env, case, cases[case], home)
        except Undecidable as error:
            recorded = RecordedReference(calls=[], failure=str(error))
        except UntrustedHandlers:
            continue
        references[case] = recorded.model_dump(mode="json")
    writer.add(f"references/{compiled.id}.json", dump_json(references).encode())
