"""Takes an archive into a home: all of it, or nothing."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from evalenv_common.files import replacing
from evalenv_common.json import dump_json
from evalenv_common.text import show
from evalenv_judge.judgment import Judgment, Transcript
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.exports.container import (
    PARCEL_FOLDERS,
    PARCEL_INDEX,
    RUN,
    BadArchive,
    Notes,
    Reader,
    StoredRun,
    attempts_of,
    opened,
)
from mcp_evalenv.results.stored_runs import read_plan, read_run, write_result
from mcp_evalenv.runtime.loaded import RecordedReference
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.judgments import JudgmentTable
from mcp_evalenv.store.outputs import Output
from mcp_evalenv.store.reviews import ReviewRow, ReviewTable
from mcp_evalenv.store.runs import RunRow
from mcp_evalenv.store.transfer import BadParcel, read_parcel

_OTHER_HOME = "Import it into another home, with --home."
# An imported run has no host, which tells it from the home's own.
_NEW_RUN = "insert into runs (id, created, heartbeat, host, pid, body) values (?, ?, 0, '', 0, ?)"
_NEW_JUDGMENT = "insert into judgments (attempt, fingerprint, created, body, transcript) values (?, ?, ?, ?, ?)"

# One that was reused since the last import comes again, with a later time.
_REUSED_JUDGMENT = "delete from judgments where attempt = ? and fingerprint = ? and body = ?"


class Imported(NamedTuple):
    """What an import added to the home."""

    id: str
    new: bool
    attempts: int
    new_attempts: int
    untrusted: list[str]
    """The folders of handlers that may not run."""


def import_archive(home: Home, path: Path, *, trust_handlers: bool = False) -> Imported:
    with opened(path) as archive:
        incoming = _Import(home, archive, trust_handlers)
        home.prepare()
        with home.compile_cache.receiving(), ExitStack() as undo:
            with home.store.transaction():
                incoming.take(undo)
            undo.pop_all()
        if trust_handlers:
            incoming.trust()
        return incoming.outcome()


class _Import:
    def __init__(self, home: Home, archive: Reader, trusting: bool) -> None:
        self._home, self._archive, self._trusting = home, archive, trusting
        with self._checking(RUN):
            self._run = StoredRun.model_validate_json(archive.read(RUN))
        for experiment in self._run.plan.experiments:
            # A report would go and read that file.
            experiment.source = None
        self._attempts = attempts_of(self._run.results)
        self._environments: list[Compiled] = []
        self._new_attempts: set[str] = set()
        self._is_new = False

    def take(self, undo: ExitStack) -> None:
        self._take_attempts()
        for compiled in self._environments:
            if not compiled.handlers.trusted and not self._trusting:
                self._take_references(compiled, undo)
        row = self._row()
        for attempt in self._attempts:
            self._take_review(attempt)
        if not row.host:
            self._take_results(row, judged={attempt for attempt in self._attempts if self._take_notes(attempt)})

    def trust(self) -> None:
        for compiled in self._environments:
            with tempfile.TemporaryDirectory(prefix=".parcel-", dir=self._home.path) as folder:
                prefix = f"compiled/{compiled.id}/sources/"
                for name in (name for name in self._archive.hashes if name.startswith(prefix)):
                    path = Path(folder, name.removeprefix(prefix))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(self._archive.read(name))
                self._home.compile_cache.trust(compiled, Path(folder))

    def outcome(self) -> Imported:
        untrusted = [str(compiled.sources) for compiled in self._environments if not compiled.handlers.trusted]
        return Imported(self._run.id, self._is_new, len(self._attempts), len(self._new_attempts), untrusted)

    def _take_attempts(self) -> None:
        home, archive = self._home, self._archive
        files = {name: digest for name, digest in archive.hashes.items() if name.startswith(PARCEL_FOLDERS)}
        if {name for name in files if name.startswith("attempts/")} != {f"attempts/{a}.json" for a in self._attempts}:
            raise BadArchive(archive.path, "its attempts are not those of its run")
        held = {attempt: self._entries(attempt) for attempt in self._attempts if home.attempts.with_id(attempt)}
        with tempfile.TemporaryFile(dir=home.path) as spool:
            with self._checking("its index"), zipfile.ZipFile(spool, "w") as parcel:
                parcel.writestr(PARCEL_INDEX, dump_json(archive.index["parcel"] | {"files": files}))
                for name in files:
                    with parcel.open(name, "w", force_zip64=True) as member:
                        archive.copy(name, member)
            try:
                read_parcel(home, spool)
            except BadParcel as error:
                cause, _, mend = str(error).replace("parcel", "archive").partition("\n  ")
                raise BadArchive(archive.path, cause, *filter(None, [mend])) from None
        if grown := [attempt for attempt, entries in held.items() if self._entries(attempt) != entries]:
            raise BadArchive(archive.path, f"the home has an attempt {grown[0]} with another history", _OTHER_HOME)
        self._new_attempts = set(self._attempts) - set(held)
        brought = {name.split("/")[1] for name in files if name.startswith("compiled/")}
        self._environments = [home.compile_cache.open(compiled_id) for compiled_id in sorted(brought)]
        with self._checking("an environment"):
            if any(experiment.compiled not in brought for experiment in self._run.plan.experiments):
                raise ValueError("it is missing")
            for compiled in self._environments:
                for case in map(compiled.case, compiled.manifest.cases):
                    _check_relative(*case.files, *case.file_hashes)

    def _entries(self, attempt: str) -> int:
        sql = "select count(*) from log join attempts on attempt = number where id = ?"
        return int(self._home.store.rows(sql, [attempt])[0][0])

    def _take_references(self, compiled: Compiled, undo: ExitStack) -> None:
        with self._checking(name := f"references/{compiled.id}.json"):
            references = TypeAdapter(dict[str, RecordedReference]).validate_json(self._archive.read(name))
            new = [row for row in map(self._home.attempts.with_id, self._new_attempts) if row]
            for case, recorded in references.items():
                paths, text = [compiled.recorded_reference(case)], recorded.model_dump_json()
                if paths[0].exists():
                    if RecordedReference.model_validate_json(paths.pop().read_bytes()).model_dump_json() == text:
                        continue
                    # One archive must not decide another's verdicts. A backend's ids and times differ in each play.
                    if not compiled.manifest.backend:
                        cause = f"an earlier archive recorded other calls for the reference of {show(case)}"
                        raise BadArchive(self._archive.path, cause, _OTHER_HOME)
                    own = (row.id for row in new if (row.compiled, row.case_id) == (compiled.id, case))
                    paths = [compiled.recorded_reference(case, attempt) for attempt in own]
                for path in paths:
                    undo.callback(path.unlink, missing_ok=True)
                    with replacing(path) as file:
                        file.write(text.encode())

    def _row(self) -> RunRow:
        home, run = self._home, self._run
        if not home.store.rows("select 1 from runs where id = ?", [run.id]):
            self._is_new = True
            home.store.rows(_NEW_RUN, [run.id, run.started, run.plan.model_dump_json(exclude_defaults=True)])
        row = next(row for row in home.runs.newest() if row.id == run.id)
        pinned = [[experiment.compiled for experiment in plan.experiments] for plan in (read_plan(row), run.plan)]
        if row.created != run.started or pinned[0] != pinned[1]:
            raise BadArchive(self._archive.path, f"the home has another run with the id {run.id}", _OTHER_HOME)
        if row.host and self._new_attempts:
            raise BadArchive(self._archive.path, f"the home made run {run.id}, with other attempts", _OTHER_HOME)
        return row

    def _take_review(self, attempt: str) -> None:
        """Also for a run of the home's own, which a colleague may send back reviewed. The later review counts."""
        reviews = ReviewTable(self._home.store)
        with self._checking(name := f"notes/{attempt}.json"):
            brought, held = Notes.model_validate_json(self._archive.read(name)).review, reviews.of(attempt)
            if brought and (held is None or brought.created > held.created):
                reviews.put(attempt, ReviewRow(**dict(brought)))

    def _take_notes(self, attempt: str) -> bool:
        """Whether it has a judgment, and the home no later one."""
        home = self._home
        with self._checking(name := f"notes/{attempt}.json"):
            notes = Notes.model_validate_json(self._archive.read(name))
            _check_relative(*(output.path for output in notes.outputs))
            latest = max((row.created for row in JudgmentTable(home.store).of(attempt)), default=0)
            later = [stored for stored in notes.judgments if stored.created > latest]
            for stored in later:
                body, transcript = dump_json(stored.judgment), dump_json(stored.transcript)
                Judgment.model_validate_json(body)
                Transcript.model_validate_json(transcript)
                home.store.rows(_REUSED_JUDGMENT, [attempt, stored.fingerprint, body])
                home.store.rows(_NEW_JUDGMENT, [attempt, stored.fingerprint, stored.created, body, transcript])
        if attempt in self._new_attempts:
            home.outputs.put(attempt, (Output(**dict(output)) for output in notes.outputs))
            if notes.trace:
                home.runs.put_trace(attempt, notes.trace.model_dump_json(exclude_defaults=True))
        # Also if it is no later: another run that has the attempt may have brought it already.
        return any(stored.created >= latest for stored in notes.judgments)

    def _take_results(self, row: RunRow, judged: set[str]) -> None:
        home, run = self._home, self._run
        held = {(r.experiment, r.case, r.trial): r for r in read_run(home, row, stored_only=True).results}
        with self._checking(RUN):
            for result in run.results:
                attempt = home.attempts.with_id(result.id) if result.id else None
                if attempt.case_id != result.case if attempt else result.verdict in ("passed", "failed"):
                    raise ValueError(f"a result of {show(result.case)} has no attempt at that case")
                key = result.experiment, result.case, result.trial
                if held.get(key, result).id != result.id:
                    raise BadArchive(self._archive.path, f"the home has run {run.id} with other attempts", _OTHER_HOME)
                if key not in held or (result.id in judged and result != held[key]):
                    write_result(home, row.number, result)
            if unreadable := read_run(home, row, stored_only=True).unreadable:
                raise ValueError(unreadable[0])
        if run.finished is not None and row.finished is None:
            home.runs.finish(row.number, run.finished)

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{what} is damaged: {show('.'.join(map(str, first['loc'])))}: {first['msg']}"
            raise BadArchive(self._archive.path, cause) from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise BadArchive(self._archive.path, f"{what} is damaged: {error}") from None
        except OSError as error:
            mend = "Check its free space and permissions."
            raise StoreError(f"cannot write to {self._home.path}: {error.strerror}\n  {mend}") from None


def _check_relative(*names: str) -> None:
    """Other commands write files under these names."""
    for name in names:
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))):
            raise ValueError(f"the path {show(name)} leads out of its folder")
