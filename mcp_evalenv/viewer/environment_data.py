"""What the pages of environments show. A spec is read and never compiled here, as compiling imports its handlers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from evalenv_common.fields import Entity, Field
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, Problem, SpecError
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.spec.models import CaseSpec, ToolSpec
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.attempt_values import Data, clipped, paged
from mcp_evalenv.viewer.environment_list import Source, pinned, sources

CASES_A_PAGE = 100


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
