"""Where the answers lie on this machine: in specs and their files, in homes and exports, and in their history."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import exists  # Unlike Path's, this answers no where it may not look.
from pathlib import Path

from mcp_evalenv.sandbox.paths import entries, real
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.store.home import DEFAULT_HOME, Home, home_path

_HISTORIES = (".git", ".hg", ".jj", ".svn")
# For a home that may also be the project's folder.
_IN_A_HOME = ("store.db*", "compiled", "templates", "briefings", "checks", "lost-calls", "exported", "debug.log*")
# What SQLite and editors leave beside a file.
_COMPANIONS = ("{}-wal", "{}-shm", "{}-journal", "{}~", "{}.bak", "{}.orig", ".{}.swp", "#{}#")


def answer_paths(home: Home) -> tuple[Path, ...]:
    """For every environment that was compiled into this home, as a fork or a judge has only the compiled copy."""
    used = home.compile_cache.origins()
    bundled = {spec.parents[1] for spec in bundled_environments().values()}
    is_shared = any(real(path).is_relative_to(real(home.path)) for path in (Path.cwd(), *used))
    stored = _stored_in(home.path) if is_shared else [home.path]
    found = {real(path) for path in (*stored, home.store.path, *bundled, *used, *home.exports())}
    # A link's own place may be in another repository than its target.
    above = {folder for path in (*found, *used) for folder in path.parents}
    nearby = {entry for folder in {*above, Path.cwd(), *Path.cwd().parents} for entry in entries(folder)}
    found |= {entry for entry in nearby if entry.name.endswith(".evalenv.zip")}
    for other in {home_path(), *nearby} - {home.path}:
        if exists(other / "store.db") and exists(other / "compiled"):  # noqa: PTH110
            found.update([other] if other.name == DEFAULT_HOME else _stored_in(other))
    found |= {copy for path in found for copy in _copies_beside(path)}
    found |= {path for folder in above for path in _histories_in(folder, found)}
    return tuple(sorted({real(path) for path in found if exists(path)}))  # noqa: PTH110


def _stored_in(home: Path) -> list[Path]:
    return [path for pattern in _IN_A_HOME for path in home.glob(pattern)]


def _copies_beside(path: Path) -> Iterator[Path]:
    yield from (path.parent / pattern.format(path.name) for pattern in _COMPANIONS)
    if path.suffix == ".py":
        yield from (copy for copy in entries(path.parent / "__pycache__") if copy.name.startswith(f"{path.stem}."))


def _histories_in(folder: Path, answers: Iterable[Path]) -> Iterator[Path]:
    """With what a git worktree or submodule points to, and the same files in the repository's other worktrees."""
    yield from (folder / name for name in _HISTORIES)
    if not exists(git := folder / ".git"):  # noqa: PTH110
        return
    own = _pointed_to(git, folder) or git
    common = _pointed_to(own / "commondir", own) or own
    yield from (own, common)
    linked = (_pointed_to(tree / "gitdir", tree) for tree in entries(common / "worktrees"))
    trees = {path.parent for path in (common, *linked) if path and path.name == ".git"} - {folder}
    yield from (tree / path.relative_to(folder) for path in answers if folder in path.parents for tree in trees)


def _pointed_to(file: Path, start: Path) -> Path | None:
    with suppress(OSError):
        return real(start / os.fsdecode(file.read_bytes()).removeprefix("gitdir:").strip())
    return None
