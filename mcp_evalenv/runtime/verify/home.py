"""Checks that a home still holds what was stored in it. It writes nothing, and goes on past every problem."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import BaseModel

from evalenv_common.files import file_hash
from evalenv_common.text import plural
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.errors import EvalEnvError, NotFound, StoreError
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Log
from mcp_evalenv.runtime.starting import open_log
from mcp_evalenv.runtime.verify.replay import Replay
from mcp_evalenv.runtime.verify.state import StateChecker
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home

Kind = Literal["store", "environment", "log", "state", "replay", "judgment", "review", "run"]

_RESTORE = "Restore the home from a backup."
# A compile checks a large template only by its size, and would keep it.
_RECOMPILE = "Restore it from a backup, or delete it and compile the same spec into this home again."
_DISTRUST = "Do not trust this attempt's verdict. Restore the home from a backup, or make the attempt again."
_UNREPEATABLE = "Either the log was edited, or a handler depends on more than its arguments and `ctx`."
_GENERATED = "Either the log was edited, or the backend makes up ids or times. For such a one, verify without --replay."


class VerifyFinding(BaseModel):
    """One problem that `verify` found, and how to fix it."""

    kind: Kind
    subject: str
    """The id of the compiled environment, the attempt or the run, or the store's path."""
    cause: str
    mend: str


class Counts(BaseModel):
    """How many things of each kind `verify` checked."""

    environments: int = 0
    attempts: int = 0
    calls: int = 0
    replayed_calls: int = 0
    unreplayed_attempts: int = 0
    """Those on an MCP server, which `--replay` leaves out."""
    runs: int = 0


class Verification(BaseModel):
    """The document that `verify` gives."""

    format: Literal["mcp-evalenv.verify"] = "mcp-evalenv.verify"
    version: int = 1
    ok: bool = True
    checked: Counts = Counts()
    problems: list[VerifyFinding] = []


class Verifier:
    """Checks the store, the environments and the attempts of one home."""

    def __init__(self, home: str | os.PathLike[str] | None = None, *, replay: bool = False) -> None:
        self.home = Home(home)
        self.home.store.read_only = True
        self.report = Verification()
        self._replay = replay
        self._states = StateChecker()
        self._loaded_envs: dict[str, LoadedEnvironment | None] = {}
        self._unfit_to_run: set[str] = set()
        if not (self.home.store.exists() or (self.home.path / "compiled").is_dir()):
            raise NotFound(f"there is no home at {self.home.path}\n  --home chooses another.")

    def note(self, kind: Kind, subject: str, cause: str, mend: str = _RESTORE) -> None:
        finding = VerifyFinding(kind=kind, subject=subject, cause=cause, mend=mend)
        self.report.ok = False
        if finding not in self.report.problems[-1:]:
            self.report.problems.append(finding)

    @contextmanager
    def noting(self, kind: Kind, subject: str, mend: str = _RESTORE) -> Iterator[None]:
        """Ends the block at a problem, and lists it. Damaged data can make its readers raise anything."""
        try:
            yield
        except EvalEnvError as error:
            # The user named an attempt that is not there.
            if kind == "store" and isinstance(error, NotFound):
                raise
            cause, _, own_mend = str(error).partition("\n  ")
            self.note(kind, subject, cause, own_mend or mend)
        except Exception as error:
            self.note(kind, subject, f"it cannot be read ({type(error).__name__}: {error})", mend)

    def check_store(self) -> None:
        store = self.home.store
        if not store.exists():
            self.note("store", str(store.path), f"{store.path} is missing")
            return
        with self.noting("store", str(store.path)):
            if (found := store.rows("pragma integrity_check")) != [("ok",)]:
                first = " ".join(found[0][0].split())[:300]
                self.note("store", str(store.path), f"SQLite finds {store.path} damaged: {first}")
            for table, count in store.rows('select "table", count(*) from pragma_foreign_key_check group by 1'):
                self.note("store", str(store.path), f"{table} has {plural(count, 'row')} whose attempt or run is gone")

    def attempts(self, reference: str | None) -> list[AttemptRow]:
        """The one that is named, or all, oldest first."""
        with self.noting("store", str(self.home.store.path)):
            table = self.home.attempts
            return [table.find(reference)] if reference is not None else [row for row, _ in reversed(table.newest())]
        return []

    def check_attempt(self, row: AttemptRow) -> None:
        if (loaded_env := self._loaded_env(row.compiled)) is None:
            return
        self.report.checked.attempts += 1
        with self.noting("log", row.id, _DISTRUST), Attempt(open_log(loaded_env, row, self.home)) as attempt:
            evidence = AttemptView(attempt).evidence()
            self.report.checked.calls += len(evidence.log.calls)
            for cause in self._flaws_of(row, evidence.log):
                self.note("log", row.id, cause, _DISTRUST)
            with self.noting("state", row.id, _DISTRUST):
                if flaw := self._states.first_flaw(evidence):
                    self.note("state", row.id, flaw, _DISTRUST)
            # A server has its own clock and ids, so a second run would prove nothing against the log.
            is_server = loaded_env.manifest.backend is not None and loaded_env.manifest.backend.server is not None
            if self._replay and is_server:
                self.report.checked.unreplayed_attempts += 1
            elif self._replay and row.compiled not in self._unfit_to_run:
                with self.noting("replay", row.id, _DISTRUST):
                    replay = Replay(loaded_env, row, evidence.log)
                    if difference := replay.first_difference():
                        mend = _UNREPEATABLE if loaded_env.backend.rewindable else _GENERATED
                        self.note("replay", row.id, difference, mend)
                    self.report.checked.replayed_calls += replay.confirmed

    def _flaws_of(self, row: AttemptRow, log: Log) -> Iterator[str]:
        if row.finished is not None and log.ending is None:
            yield "it was finished, but its log lacks the end"
        # A live server may have finished it since the row was read.
        if log.ending is not None and row.finished is None and self.home.attempts.find(row.id).finished is None:
            yield "its log has an end, but it is listed as open"
        if len(log.entries) < row.inherited:
            yield "its log is shorter than what it inherited as a fork"
        elif (past := self._parents_entries(row)) is not None:
            own = [entry.body for entry in log.entries[: row.inherited]]
            if own != past[: row.inherited]:
                yield f"what it inherited differs from the log of its parent, {row.parent}"

    def _parents_entries(self, row: AttemptRow) -> list[str] | None:
        """None unless the parent is in this home and can be read. If it is damaged, that is its own problem."""
        with suppress(StoreError):
            if row.parent and row.inherited and self.home.attempts.with_id(row.parent):
                return [entry.body for entry in self.home.attempts.log(row.parent) if entry.kind != "finish"]
        return None

    def _loaded_env(self, compiled_id: str) -> LoadedEnvironment | None:
        """None if its attempts cannot be read."""
        if compiled_id not in self._loaded_envs:
            self.report.checked.environments += 1
            self._loaded_envs[compiled_id] = None
            with self.noting("environment", compiled_id):
                compiled = self.home.compile_cache.open(compiled_id)
                self._check_pinned_files(compiled)
                try:
                    compiled.check_template(whole=True)
                except StoreError as error:
                    self.note("environment", compiled_id, str(error).partition("\n")[0], _RECOMPILE)
                else:
                    self._loaded_envs[compiled_id] = LoadedEnvironment(compiled)
        return self._loaded_envs[compiled_id]

    def _check_pinned_files(self, compiled: Compiled) -> None:
        known, hashes = len(self.report.problems), compiled.manifest.source_hashes
        for name, digest in hashes.items():
            path = compiled.sources / name
            if not path.is_file() or file_hash(path) != digest:
                self.note("environment", compiled.id, f"the source {path} is missing or changed", _RECOMPILE)
        for path in sorted(compiled.sources.rglob("*.py")) if hashes else ():
            if path.relative_to(compiled.sources).as_posix() not in hashes:
                self.note(
                    "environment", compiled.id, f"{path} was not pinned, and handlers could import it", "Delete it."
                )
        for digest in sorted({d for case in compiled.manifest.cases for d in compiled.case(case).file_hashes.values()}):
            with self.noting("environment", compiled.id):
                compiled.pinned_file(digest)
        if self._replay:
            with self.noting("environment", compiled.id):
                compiled.handlers.require_trust()
            if (backend := compiled.manifest.backend) and (file := changed_file(backend)):
                cause = f"its calls cannot be run again, as the backend's {file} is missing or changed"
                self.note("environment", compiled.id, cause, "Restore that file, or verify without --replay.")
        if len(self.report.problems) > known:
            self._unfit_to_run.add(compiled.id)
