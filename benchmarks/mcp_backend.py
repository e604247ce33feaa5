"""What it costs to stand in front of mcp-server-sqlite, how fast a run on it is, and what that leaves behind."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from benchmarks.figures import Figure, Rounds, Unavailable, timed

_REPO = Path(__file__).parents[1]
_EXAMPLE, _PROGRAMS = _REPO / "environments/servers/sqlite", _REPO / ".tools/mcp-server-sqlite/bin"
_ATTEMPTS, _CALLS = 100, 10


def figures(scratch: Path) -> Iterator[Figure]:
    if not _PROGRAMS.is_dir():
        raise Unavailable("needs mcp-server-sqlite: run `make tools`")
    (temporary := scratch / "tmp").mkdir()
    os.environ |= {"PATH": f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(temporary)}
    tempfile.tempdir = None
    yield from _calls(scratch)
    began = time.perf_counter()
    _run(scratch / "runs")
    seconds = time.perf_counter() - began
    detail = "each with a new server, a read, a write, a reply and the audit, in a run of 8 at a time"
    yield Figure("Stored episodes on an MCP server", _ATTEMPTS / seconds, " a second", detail)
    left = len([*temporary.iterdir(), *_processes_that_name(temporary)])
    yield Figure(f"Processes and files left by {_ATTEMPTS} attempts on a server", left, "", "all passed", at_most=0)


def _calls(scratch: Path) -> Iterator[Figure]:
    with closing(sqlite3.connect(scratch / "direct.db")) as database:
        database.executescript((_EXAMPLE / "seed.sql").read_text())
    serve = ["-m", "mcp_evalenv", "serve", str(_EXAMPLE), "--case", "new-price", "--home", str(scratch / "home")]
    commands = {
        "direct": ["mcp-server-sqlite", "--db-path", str(scratch / "direct.db")],
        "ours": [sys.executable, *serve],
    }
    stock = count()
    queries: dict[str, Callable[[], str]] = {
        "read_query": lambda: "select * from products",
        "write_query": lambda: f"update products set stock = {next(stock)} where sku = 'LAMP-1'",
    }
    with start_blocking_portal() as portal, ExitStack() as stack:
        clients = {
            name: stack.enter_context(
                portal.wrap_async_context_manager(
                    Client(StdioServerParameters(command=program, args=args, env=dict(os.environ)), mode="legacy")
                )
            )
            for name, (program, *args) in commands.items()
        }
        for tool, query in queries.items():

            async def calls(client: Client, tool: str = tool, query: Callable[[], str] = query) -> None:
                for _ in range(_CALLS):
                    assert not (await client.call_tool(tool, {"query": query()})).is_error

            rounds = Rounds({name: timed(lambda c=client: portal.call(calls, c)) for name, client in clients.items()})
            ours, direct = (rounds.median(name) / _CALLS * 1000 for name in ("ours", "direct"))
            measure = f"A server's {tool} through us, over the direct call"
            yield Figure(
                measure, rounds.ratio("ours", "direct"), "×", f"{ours:.2f} ms and {direct:.2f} ms", at_most=1.25
            )


def _run(home: Path) -> None:
    """In a process of its own, whose end is the run's. It exits with 0 only if every attempt passed."""
    options = ["--case", "new-price", "--agent", "reference", "--runs", _ATTEMPTS, "--concurrency", 8, "--home", home]
    command = [sys.executable, "-m", "mcp_evalenv", "run", _EXAMPLE, *options, "--min-pass-rate", 1]
    subprocess.run(list(map(str, command)), capture_output=True, check=True)


def _processes_that_name(folder: Path) -> Iterator[Path]:
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if bytes(folder) in path.read_bytes():
                yield path
