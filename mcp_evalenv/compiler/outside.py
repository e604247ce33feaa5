"""Compiles what an outside backend says of itself: its tools, under names that clients accept, and its files."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from evalenv_common.fields import Entity
from evalenv_common.files import file_hash
from evalenv_common.text import show, suggestion
from mcp_evalenv.compiler.input_schemas import check_input_schema, schema_fields
from mcp_evalenv.compiler.manifest import Case, CompiledBackend, CompiledTool, ListedServer
from mcp_evalenv.compiler.tools import warn_of_clients
from mcp_evalenv.engine.database import Catalog
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import ToolSpec
from mcp_evalenv.spec.nodes import SpecNode

_REFINABLE = ("description", "read_only", "timeout", "max_result_chars", "takes")
_LONGEST_NAME = 48


@dataclass
class BackendDescription:
    """What a backend tells the compiler, once it has written the template."""

    entities: dict[str, Entity]
    seeded: set[str]
    """The entities whose rows all went in."""
    tools: dict[str, ToolSpec]
    """By the backend's own names, each with its `input_schema`."""
    files: Collection[Path] = ()
    """Its code and data. They are used in place, hidden from agents, and watched for changes."""
    settle_cases: Callable[[dict[str, Case], Catalog], None] | None = None
    """Gives each compiled case what is particular to it, such as its start. It may add to `files`."""
    user_tools: Collection[str] = ()
    """Those of `tools` that are the user's."""
    globs: Collection[str] = ()
    """Those that found some of `files`."""
    server: ListedServer | None = None


def compile_outside_tools(loaded: LoadedSpec, described: Mapping[str, ToolSpec]) -> dict[str, CompiledTool]:
    """The spec's own `tools` only refine them."""
    node, refinements = loaded.node / "tools", loaded.spec.tools
    assert loaded.spec.backend
    if not described:
        (loaded.node / "backend").error("the backend offers no tools")
    for name in refinements:
        if name not in described:
            (node / name).error(f"the backend has no tool {show(name)}", suggestion(name, described, "Tools"))
        for key in [key for key in (node / name).value if key not in _REFINABLE]:
            (node / name / key).error(f"the backend settles a tool's {key}", f"Keys here: {', '.join(_REFINABLE)}")
    tools, names = {}, client_names(described)
    for name, spec in described.items():
        refined = {key: getattr(refinements[name], key) for key in (node / name).value} if name in refinements else {}
        spec = spec.model_copy(update={"timeout": loaded.spec.backend.timeout} | refined)
        schema = {"type": "object", "properties": {}} | (spec.input_schema or {})
        at = SpecNode(schema, (loaded.node / "backend").place, f"the backend's tool {show(name)}", node.problems)
        if check_input_schema(schema, at):
            args = schema_fields(schema)
            warn_of_clients(spec, args, schema, at)
            settled = {"args": args, "input_schema": schema, "offered_schema": schema, "client_name": names.get(name)}
            tools[name] = CompiledTool.model_validate(dict(spec) | settled | {"read_only": bool(spec.read_only)})
    # From here on they count as declared, like those that a spec writes out.
    node.value.update(dict.fromkeys(described))
    return tools


def client_names(names: Collection[str]) -> dict[str, str]:
    """A name that every client accepts, for each tool whose own is none."""
    plain = {name: re.sub(r"^(?![A-Za-z])", "tool_", re.sub(r"\W", "_", name, flags=re.ASCII)) for name in names}
    taken, renamed = list(plain.values()), {}
    for name, simple in plain.items():
        if len(simple) > _LONGEST_NAME or (simple != name and taken.count(simple) > 1):
            renamed[name] = f"{simple[: _LONGEST_NAME - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        elif simple != name:
            renamed[name] = simple
    return renamed


def compile_backend(loaded: LoadedSpec, described: BackendDescription) -> CompiledBackend:
    assert loaded.spec.backend
    hashes = {str(path): digest for path in sorted(described.files) if (digest := _file_hash(path))}
    folder = str(loaded.folder.path.resolve())
    globs = {pattern: len(files_matching(pattern, Path(folder))) for pattern in sorted(described.globs)}
    return CompiledBackend(
        **dict(loaded.spec.backend), folder=folder, files=hashes, globs=globs, server=described.server
    )


def files_matching(pattern: str, folder: Path) -> list[Path]:
    """A last `*` takes in subfolders, as a computed name may have a slash."""
    found = glob(re.sub(r"/\*$", "/**", pattern), root_dir=folder, recursive=True)  # noqa: PTH207
    paths = (Path(os.path.normpath(folder / name)) for name in found)
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


def is_as_compiled(backend: CompiledBackend) -> bool:
    counts = {pattern: len(files_matching(pattern, Path(backend.folder))) for pattern in backend.globs}
    return counts == backend.globs and not changed_file(backend)


def changed_file(backend: CompiledBackend) -> str | None:
    """One of its files that is gone or differs from what was compiled."""
    return next((path for path, digest in backend.files.items() if _file_hash(Path(path)) != digest), None)


def _file_hash(path: Path) -> str | None:
    try:
        return file_hash(path)
    except OSError:
        return None
