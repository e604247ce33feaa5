"""The environments that the viewer knows of, and what their pages show.

A browser names one by its id, and never by a path. A spec is read and never compiled here, as compiling imports its
handlers.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from evalenv_common.fields import Entity, Field
from evalenv_common.text import show
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, NotFound, Problem, SpecError, StoreError
from mcp_evalenv.results.stored_runs import read_plans
from mcp_evalenv.spec.folder import SPEC_NAME, Folder, bundled_environments
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.spec.models import CaseSpec, ToolSpec
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.attempt_values import clipped
from mcp_evalenv.viewer.views import Data, paged

_DEPTH = 3
_MOST_FOLDERS = 5000
_NEVER_SEARCHED = ("node_modules", "__pycache__", "site-packages")

Origin = Literal["working folder", "earlier run", "bundled"]

CASES_A_PAGE = 100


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


@dataclass(frozen=True)
class Outline:
    """What a spec says of an environment, read without compiling it."""

    name: str
    files: Mapping[str, Path]
    """Those that it uses, by relative path."""
    description: str = ""
    policy: str = ""
    spec_hash: str | None = None
    entities: Mapping[str, Entity] = field(default_factory=dict)
    tools: Mapping[str, ToolSpec] = field(default_factory=dict)
    cases: Mapping[str, CaseSpec] = field(default_factory=dict)
    errors: Sequence[Problem] = ()


def outline_of(environment: Source | Compiled) -> Outline:
    return _read(environment) if isinstance(environment, Source) else _pinned(environment)


def environments_data(home: Home) -> Data:
    listed = [(source, _read(source)) for source in sources(home)]
    hashes = {outline.spec_hash for _, outline in listed}
    versions = [compiled for compiled in pinned(home) if compiled.manifest.spec_hash not in hashes]
    return {
        "environments": [_summary(source, outline) for source, outline in listed],
        "pinned": [
            {"id": c.id, "cases": len(c.manifest.cases), **c.manifest.model_dump(include={"name", "spec_hash"})}
            for c in versions
        ],
    }


def environment_data(home: Home, environment: Source | Compiled, outline: Outline, page: int) -> Data:
    # Only compiling finds a `database`'s tables, an `input_schema`'s arguments, and the cases that injections add.
    same = next((compiled for compiled in pinned(home) if compiled.manifest.spec_hash == outline.spec_hash), None)
    parts = same.manifest if same else outline
    names, paging = paged(list(parts.cases), CASES_A_PAGE, page)
    cases = [(name, same.case(name) if same else outline.cases[name]) for name in names]
    user_tools = {tool for case in outline.cases.values() if case.user for tool in case.user.tools or ()}
    return _summary(environment, outline) | {
        "counts": {"tools": len(parts.tools), "cases": len(parts.cases)},
        "current": None if isinstance(environment, Source) else _current(home, outline),
        "policy": outline.policy,
        "compiled": parts is not outline,
        "entities": [
            {"name": name, "description": entity.description, "key": entity.key, "fields": _fields(entity.fields)}
            for name, entity in parts.entities.items()
        ],
        "tools": [
            {
                "name": name,
                **tool.model_dump(include={"description", "handler", "read_only"}),
                "args": _fields(tool.args),
                "by_user": name in user_tools,
            }
            for name, tool in parts.tools.items()
        ],
        "cases": [
            {"id": name, "task": clipped(case.task), "description": case.description, "tags": case.tags}
            for name, case in cases
        ],
        "paging": paging,
    }


def _summary(environment: Source | Compiled, outline: Outline) -> Data:
    source = environment if isinstance(environment, Source) else None
    return {
        "id": environment.id,
        "name": outline.name,
        "origin": source.origin if source else "home",
        "place": source.place if source and source.origin != "bundled" else None,
        "description": outline.description,
        "spec_hash": outline.spec_hash,
        "problem": "\n".join(map(str, outline.errors)) or None,
        "counts": {"tools": len(outline.tools), "cases": len(outline.cases)},
    }


def _current(home: Home, pinned: Outline) -> str | None:
    """The listed spec that still reads as this pinned version does."""
    return next((source.id for source in sources(home) if _read(source).spec_hash == pinned.spec_hash), None)


def _fields(fields: Mapping[str, Field]) -> list[Data]:
    told = {"type", "optional", "enum", "references", "description"}
    return [{"name": name, **each.model_dump(mode="json", include=told)} for name, each in fields.items()]


def _read(source: Source) -> Outline:
    spec = source.spec
    try:
        loaded = load_spec(spec, run_functions=source.is_trusted)
        folder, model = loaded.folder, loaded.spec
        spec_hash = _digest(spec, tuple((name, stamp_of(folder.path / name)) for name in folder.used), *folder.computed)
    except EvalEnvError as error:
        own = {spec.name: spec} if Folder(spec).holds(spec.name) else {}
        errors = error.problems if isinstance(error, SpecError) else [Problem(str(spec), 1, "", str(error))]
        return Outline(spec.parent.name.encode(errors="replace").decode(), own, errors=errors)
    files = {name: folder.path / name for name in folder.used if folder.holds(name)}
    parts = (model.entities, model.tools, model.cases)
    return Outline(model.name, files, model.description, model.policy, spec_hash, *parts, loaded.node.problems.errors)


@lru_cache(256)
def _digest(spec: Path, stamps: tuple[tuple[str, object], ...], *computed: bytes) -> str:
    """A spec may name a large database, which is hashed again only when a file has changed."""
    folder = Folder(spec)
    folder.computed += computed
    for name, _ in stamps:
        folder.use(name, pinned=False)
    return folder.digest()


def stamp_of(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _pinned(compiled: Compiled) -> Outline:
    manifest, top = compiled.manifest, compiled.folder.resolve()
    cases = {name: compiled.case(name) for name in manifest.cases}
    files = {path.relative_to(compiled.sources).as_posix(): path for path in sorted(compiled.sources.rglob("*"))}
    files |= {name: top / "files" / digest for case in cases.values() for name, digest in case.file_hashes.items()}
    inside = {
        name: path
        for name, path in files.items()
        if path.is_file() and path.resolve().is_relative_to(top) and "__pycache__" not in name
    }
    parts = (manifest.entities, manifest.tools, cases)
    return Outline(manifest.name, inside, manifest.description, manifest.policy, manifest.spec_hash, *parts)
