"""Removes old runs, and what only they needed."""

import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcp_evalenv.compiler.compiled import quarantine_of, references_of
from mcp_evalenv.compiler.folder_locks import lock_folder
from mcp_evalenv.errors import StoreError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.relocation import store_with_room
from mcp_evalenv.store.runs import RunRow

# Writers wait while the store is rewritten, and give up after 30 seconds.
_LARGEST_COMPACTED_IN_USE = 256 * MEGABYTE
_BATCH = 500
_AMONG = "in (select value from json_each(?1))"
_ATTEMPTS = "select id, compiled, finished, iif(json_valid(labels), labels ->> 'run', null) from attempts"
_USES = """
    select run, attempt from results union
    select run, value ->> 'id' from results, json_each(iif(json_valid(body), body, '{}'), '$.retries') as retry
    where retry.type = 'object'
"""
_ATTEMPT_BYTES = f"""
    select total(octet_length(body)) + total(length(pages)) from log join attempts on attempt = number where id {_AMONG}
    union all select total(octet_length(body)) from traces where attempt {_AMONG}
    union all select total(length(content)) from outputs where attempt {_AMONG}
    union all select total(octet_length(body) + octet_length(transcript)) from judgments where attempt {_AMONG}
    union all select total(octet_length(note)) from reviews where attempt {_AMONG}
"""
_RUN_BYTES = f"""
    select total(octet_length(body)) from runs where id {_AMONG}
    union all select total(octet_length(results.body)) from results join runs on run = number where id {_AMONG}
"""


@dataclass(frozen=True)
class Criteria:
    """Which runs to prune. A run goes only if each criterion that is given lets it."""

    before: float | None = None
    keep: int | None = None
    loose: bool = False
    """Whether finished attempts of no run go too."""


@dataclass
class Pruning:
    """What pruning removes, and how many bytes that frees."""

    runs: list[RunRow] = field(default_factory=list)
    attempts: list[str] = field(default_factory=list)
    reviews: int = 0
    """How many of those attempts a person has reviewed."""
    environments: list[str] = field(default_factory=list)
    templates: list[str] = field(default_factory=list)
    size: int = 0
    """In bytes, without the store's own overhead."""

    def __bool__(self) -> bool:
        return bool(self.runs or self.attempts or self.environments or self.templates)


def plan_pruning(home: Home, criteria: Criteria) -> Pruning:
    if not home.store.exists():
        return Pruning()
    plan = _records(home, criteria)
    with home.compile_cache.locked(), ExitStack() as locks:
        plan.environments = list(_unused_environments(home, plan, _cache_cutoff(home, criteria), locks))
        plan.templates = _unused_templates(home, plan.environments)
    stored = [(_ATTEMPT_BYTES, plan.attempts), (_RUN_BYTES, [run.id for run in plan.runs])]
    plan.size = sum(int(size) for sql, ids in stored for (size,) in home.store.rows(sql, [json.dumps(ids)]))
    plan.size += sum(_size_of(home.path / "compiled" / name) for name in plan.environments)
    plan.size += sum(_size_of(home.path / "templates" / f"{name}.db") for name in plan.templates)
    return plan


def prune(home: Home, criteria: Criteria, agreed: Pruning) -> Pruning:
    """Removes no more than was agreed, and less if something has come into use since. Its size is what was freed."""
    size = _footprint(home)
    with home.compile_cache.locked():
        with store_with_room(home) as roomy:
            done = _delete_records(roomy, criteria, agreed)
            if roomy is not home:
                _compact(roomy)
        try:
            _clear_compile_cache(home, agreed, done)
        except OSError as error:
            raise StoreError(f"cannot remove {error.filename}: {error.strerror}\n  Check its permissions.") from None
    if roomy is home:
        _compact(home)
    done.size = max(0, size - _footprint(home))
    return done


def _delete_records(home: Home, criteria: Criteria, agreed: Pruning) -> Pruning:
    try:
        with home.store.transaction():
            done = _records(home, criteria, {run.id for run in agreed.runs})
            done.attempts = sorted(set(done.attempts) & set(agreed.attempts))
            home.store.rows(f"delete from runs where id {_AMONG}", [json.dumps([run.id for run in done.runs])])
        # In batches, so that a live server's calls get their turn.
        for start in range(0, len(done.attempts), _BATCH):
            home.store.rows(f"delete from attempts where id {_AMONG}", [json.dumps(done.attempts[start:][:_BATCH])])
    except StoreError as error:
        if shutil.disk_usage(home.path).free > MEGABYTE or not os.access(home.store.path, os.W_OK):
            raise
        mend = "End the other processes that use this home, and set TMPDIR to a disk with three times the store's size."
        raise StoreError(f"{str(error).splitlines()[0]}\n  {mend}") from None
    return done


def _records(home: Home, criteria: Criteria, among: Collection[str] | None = None) -> Pruning:
    runs = home.runs.newest()
    # A running run may be about to carry results from any run of the same experiment.
    resuming = {e.get("id") for run in runs if run.is_running for e in _experiments(run)}
    old = [
        run
        for run in (runs[criteria.keep :] if (criteria.keep, criteria.before) != (None, None) else ())
        if (criteria.before is None or (run.finished or run.created) < criteria.before)
        and (among is None or run.id in among)
        and not run.is_running
        and not resuming & {experiment.get("id") for experiment in _experiments(run)}
    ]
    going, numbers = {run.id for run in old}, {run.number for run in old}
    kept = {run.id: run for run in runs if run.id not in going}
    uses = home.store.rows(_USES)
    released = {attempt for number, attempt in uses if number in numbers}
    needed = {attempt for number, attempt in uses if number not in numbers}
    needed |= {(_plan(run).get("forked_from") or [None])[0] for run in kept.values()}
    attempts = [
        attempt
        for attempt, _, finished, maker in home.store.rows(_ATTEMPTS)
        if finished is not None and attempt not in needed and maker not in kept
        if attempt in released or maker in going or (criteria.loose and finished < (criteria.before or time.time()))
    ]
    ((reviews,),) = home.store.rows(f"select count(*) from reviews where attempt {_AMONG}", [json.dumps(attempts)])
    return Pruning(old, attempts, reviews)


def _plan(run: RunRow) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(plan := json.loads(run.body), dict):
            return plan
    return {}


def _experiments(run: RunRow) -> list[dict[str, Any]]:
    return [experiment for experiment in _plan(run).get("experiments") or () if isinstance(experiment, dict)]


def _cache_cutoff(home: Home, criteria: Criteria) -> float:
    """An environment that nothing ever pinned is only a cache, and goes once it is as old as the runs that go."""
    cutoffs = [] if criteria.before is None else [criteria.before]
    if criteria.keep is not None:
        starts = [time.time(), *(run.created for run in home.runs.newest())]
        cutoffs.append(starts[criteria.keep] if criteria.keep < len(starts) else 0)
    return min(cutoffs, default=0)


def _unused_environments(home: Home, going: Pruning, before: float, locks: ExitStack) -> Iterator[str]:
    """Each stays locked, so that no process takes it up."""
    runs, attempts = {run.id for run in going.runs}, set(going.attempts)
    pins = [(attempt in attempts, compiled) for attempt, compiled, *_ in home.store.rows(_ATTEMPTS)]
    pins += [(run.id in runs, e.get("compiled")) for run in home.runs.newest() for e in _experiments(run)]
    released, needed = ({compiled for goes, compiled in pins if goes == which} for which in (True, False))
    for folder in _cached(home):
        if folder.name not in needed and (folder.name in released or folder.stat().st_mtime < before):
            # A process that compiled it, such as a server that starts attempts on request, holds its lock.
            with suppress(BlockingIOError):
                if (lock := lock_folder(folder, wait=False)) is not None:
                    locks.callback(os.close, lock)
                yield folder.name


def _cached(home: Home) -> list[Path]:
    return sorted(path for path in home.path.glob("compiled/*") if re.fullmatch(r"[0-9a-f]{32}", path.name))


def _unused_templates(home: Home, going: Iterable[str]) -> list[str]:
    try:
        kept = {folder.name for folder in _cached(home)} - set(going)
        needed = {home.compile_cache.open(name).manifest.template for name in kept}
    except StoreError:
        # A damaged environment can be restored, and may need any of them.
        return []
    names = (path.stem for path in home.path.glob("templates/*.db"))
    return sorted(name for name in names if re.fullmatch(r"[0-9a-f]{64}", name) and name not in needed)


def _clear_compile_cache(home: Home, agreed: Pruning, done: Pruning) -> None:
    compile_cache = home.path / "compiled"
    with ExitStack() as locks:
        unused = _unused_environments(home, Pruning(), float("inf"), locks)
        done.environments = [name for name in unused if name in agreed.environments]
        for name in done.environments:
            # At once, so that none is ever half there, nor there without its quarantine.
            shutil.rmtree(compile_cache / f".old-{name}", ignore_errors=True)
            shutil.rmtree((compile_cache / name).rename(compile_cache / f".old-{name}"))
            shutil.rmtree(quarantine_of(compile_cache / name), ignore_errors=True)
            shutil.rmtree(references_of(compile_cache / name), ignore_errors=True)
    for pointer in compile_cache.glob("by-source/*"):
        if pointer.read_text(errors="replace") in done.environments:
            pointer.unlink()
    done.templates = [name for name in _unused_templates(home, ()) if name in agreed.templates]
    for name in done.templates:
        (home.path / "templates" / f"{name}.db").unlink()


def _compact(home: Home) -> None:
    ((used, free),) = home.store.rows(
        "select (page_count - freelist_count) * page_size, freelist_count "
        "from pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    in_use = any(run.is_running for run in home.runs.newest()) or home.store.rows(
        "select 1 from attempts where token_hash is not null and (expires is null or expires > ?) limit 1",
        [time.time()],
    )
    if free and not (in_use and used > _LARGEST_COMPACTED_IN_USE) and shutil.disk_usage(home.path).free > 2 * used:
        home.store.rows("vacuum")
    home.store.rows("pragma wal_checkpoint(truncate)")


def _footprint(home: Home) -> int:
    return sum(_size_of(home.path / name) for name in ("store.db", "store.db-wal", "compiled", "templates"))


def _size_of(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total
