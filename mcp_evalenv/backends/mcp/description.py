"""Starts an MCP server for the compiler, to learn its tools."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from evalenv_common.text import listing, printable
from evalenv_common.values import parse_moment
from mcp_evalenv.backends.mcp.client import Message
from mcp_evalenv.backends.mcp.seeds import open_seed
from mcp_evalenv.backends.mcp.server import PLACEHOLDER, RunningServer
from mcp_evalenv.compiler.imported.build import build_from_database
from mcp_evalenv.compiler.manifest import ListedServer
from mcp_evalenv.compiler.outside import BackendDescription
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.limits import MEGABYTE, SERVER_DATABASE_BYTES
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import ToolSpec

_LOOPBACK_URL = re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\]):\{port\}(/.*)?")
_IMPORT_LINE = re.compile(r"^.*\b(?:import|from|require)\b.*$", re.MULTILINE)
_CODE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh")


def describe(loaded: LoadedSpec, template: Path) -> BackendDescription:
    """Raises `SpecError`."""
    spec, node, folder = loaded.spec.backend, loaded.node / "backend" / "command", loaded.folder.path.resolve()
    assert spec
    _check_spec(loaded)
    entities, seeded = build_from_database(loaded, template)
    try:
        parse_moment(loaded.spec.clock)
    except ValueError as error:
        (loaded.node / "clock").error(str(error))
        node.problems.raise_any()
    database = [str(path.resolve()) for path in loaded.database]
    listed = ListedServer(database=database, is_postgres=loaded.is_postgres, clock=loaded.spec.clock)
    try:
        with closing(open_seed(listed, entities)) as seed, closing(RunningServer(spec, folder, seed)) as server:
            server.stop(gently=False)
            server.database.changes()
            if untracked := server.database.untracked():
                mend = "Start it once on the seed yourself, so that it finds the schema that it needs."
                node.error(f"as the server started, {listing(untracked)}", mend)
    except Fault as fault:
        cause, _, stderr = str(fault).partition("\n")
        node.error(cause, "\n  ".join(map(printable, stderr.splitlines())) or "It is run in the spec's folder.")
    node.problems.raise_any()
    listed.tools, listed.about, listed.instructions = server.tools, server.about, server.instructions
    tools = {name: _tool(tool) for name, tool in server.tools.items()}
    return BackendDescription(
        entities, seeded, tools, [*map(Path, database), *_code(spec.command, folder)], server=listed
    )


def _tool(listed: Message) -> ToolSpec:
    return ToolSpec.model_construct(
        description=listed.get("description") or "",
        input_schema=listed.get("inputSchema"),
        read_only=(listed.get("annotations") or {}).get("readOnlyHint") is True,
    )


def _check_spec(loaded: LoadedSpec) -> None:
    spec, node = loaded.spec, loaded.node
    assert spec.backend
    used = {
        found[1] for text in [*spec.backend.command, *spec.backend.env.values()] for found in PLACEHOLDER.finditer(text)
    }
    if spec.database is None:
        (node / "backend").error("an MCP server needs a `database` to copy", "For example: database: seed.db")
    elif loaded.is_postgres and "database_path" in used:
        (node / "backend").error("a PostgreSQL database has no {database_path}", "Use {database_url}.")
    elif not loaded.is_postgres and not used & {"database_path", "database_url"}:
        cause = "the server is not told where an attempt's database is, so it would write to its own"
        (node / "backend").error(cause, 'Put "{database_path}" or "{database_url}" in its `command` or `env`.')
    if not loaded.is_postgres and sum(path.stat().st_size for path in loaded.database) > SERVER_DATABASE_BYTES:
        cause = f"a server's SQLite database may have {SERVER_DATABASE_BYTES // MEGABYTE} MB"
        (node / "database").error(cause, "Each attempt copies it, and each write reads it. Give a sample of it.")
    if spec.backend.url and not (_LOOPBACK_URL.fullmatch(spec.backend.url) and "port" in used):
        mend = 'Write http://127.0.0.1:{port}/mcp, and put "{port}" in its `command` or `env`.'
        (node / "backend" / "url").error("each attempt has its own server, on a port of this machine", mend)
    if any(found[2] for word in spec.backend.command for found in PLACEHOLDER.finditer(word)):
        (node / "backend" / "command").error("any user can read a command line, so only `env` takes ${NAME}")
    if "port" in used and not spec.backend.url:
        (node / "backend").error("{port} is for a server with a `url`", "Add url: http://127.0.0.1:{port}/mcp")
    for name in [name for name, entity in spec.entities.items() if entity.rows is not None]:
        (node / "entities" / name / "rows").error("an MCP server's rows come from its `database` alone")
    for name, case in spec.cases.items():
        if case.rows:
            mend = "Put them in the database, from which every case starts."
            (node / "cases" / name / "rows").error("a case on an MCP server cannot have rows of its own", mend)
        if any(event.do for event in case.events):
            cause = "a case on an MCP server cannot have events with `do`, as only the server writes to its database"
            (node / "cases" / name / "events").error(cause)
    node.problems.raise_any()


def _code(command: list[str], folder: Path) -> set[Path]:
    """The source files that the command names, and those beside them that they import."""
    named = [word.rpartition("=")[2] for word in command if len(word) < 256]
    waiting = [*(folder / name for name in named), *(path for name in named[1:] for path in _modules(name, folder))]
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop().resolve()) not in found and path.suffix in _CODE_SUFFIXES and path.is_file():
            found.add(path)
            for line in _IMPORT_LINE.findall(path.read_text("utf-8", "replace")):
                waiting += [module for word in re.findall(r"[\w-]+", line) for module in _modules(word, path.parent)]
    return found


def _modules(name: str, folder: Path) -> Iterator[Path]:
    if re.fullmatch(r"\w[\w.-]{0,100}", name):
        stem = folder / name.partition(".")[0]
        yield from (stem.with_suffix(suffix) for suffix in _CODE_SUFFIXES)
        if (stem / "__init__.py").is_file():
            yield from stem.rglob("*.py")
