"""The environments that the viewer knows of. A browser names one by its id here, and never by a path."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evalenv_common.text import show
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import NotFound, StoreError
from mcp_evalenv.results.stored_runs import read_plans
from mcp_evalenv.spec.folder import SPEC_NAME, bundled_environments
from mcp_evalenv.store.home import Home

_DEPTH = 3
_MOST_FOLDERS = 5000
_NEVER_SEARCHED = ("node_modules", "__pycache__", "site-packages")

Origin = Literal["working folder", "earlier run", "bundled"]


@dataclass(frozen=True)
class Source:
    """A spec as it is on disk. It can be checked and run."""

    id: str
    origin: Origin
    spec: Path
    is_trusted: bool = True
    """Whether its functions may run. Merely finding a spec in the working folder runs no code."""

    @property
    def place(self) -> str:
        here, shown = Path.cwd(), self.spec.parent if self.spec.name == SPEC_NAME else self.spec
        place = shown.relative_to(here) if shown.is_relative_to(here) else shown
        return os.fsencode(place).decode(errors="replace")


def source_id(real_spec: Path) -> str:
    return hashlib.sha256(os.fsencode(real_spec)).hexdigest()[:12]


def sources(home: Home) -> list[Source]:
    bundled = {spec.resolve(): Source(name, "bundled", spec) for name, spec in bundled_environments().items()}
    own: dict[Path, Source] = {}
    compiled_here = set(home.compile_cache.origins())
    found: dict[Origin, Iterator[Path]] = {"working folder": _specs_under(Path.cwd()), "earlier run": _specs_run(home)}
    for origin, specs in found.items():
        for spec in specs:
            # A spec inside the home is a pinned copy, which may have come in an archive.
            if (real := spec.resolve()) not in bundled and not real.is_relative_to(home.path.resolve()):
                is_trusted = spec.parent.resolve() / spec.name in compiled_here
                own.setdefault(real, Source(source_id(real), origin, spec, is_trusted))
    return [*own.values(), *bundled.values()]


def pinned(home: Home) -> list[Compiled]:
    """The versions that the home holds, newest first."""
    found = []
    for manifest in home.path.glob("compiled/[!.]*/manifest.json"):
        with suppress(OSError, StoreError):
            found.append((manifest.stat().st_mtime, home.compile_cache.open(manifest.parent.name)))
    return [compiled for _, compiled in sorted(found, key=lambda pair: -pair[0])]


def find_source(home: Home, reference: str) -> Source:
    for source in sources(home):
        if source.id == reference:
            return source
    raise NotFound(f"there is no environment {show(reference)} to run or check\n  Choose one of those listed.")


def find_environment(home: Home, reference: str) -> Source | Compiled:
    """By its id, or else the home's newest of that name."""
    with suppress(NotFound):
        return find_source(home, reference)
    if reference.isalnum() and reference in {path.name for path in home.path.glob("compiled/*")}:
        return home.compile_cache.open(reference)
    for compiled in pinned(home):
        if compiled.manifest.name == reference:
            return compiled
    raise NotFound(f"there is no environment {show(reference)}")


def _specs_under(top: Path) -> Iterator[Path]:
    folders = [(top, 0)]
    for count, (folder, depth) in enumerate(folders):
        if count == _MOST_FOLDERS:
            return
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name == SPEC_NAME and entry.is_file():
                    yield Path(entry.path)
                elif depth < _DEPTH and entry.is_dir(follow_symlinks=False) and _is_searched(entry.name):
                    folders.append((Path(entry.path), depth + 1))


def _is_searched(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_SEARCHED


def _specs_run(home: Home) -> Iterator[Path]:
    named = dict.fromkeys(e.source for plan in read_plans(home).values() for e in plan.experiments if e.source)
    return (Path(name) for name in named if os.path.isabs(name) and os.path.isfile(name))  # noqa: PTH113, PTH117
