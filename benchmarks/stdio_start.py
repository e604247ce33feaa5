"""The start of the stdio server that `connect` prints, against a server on the same SDK that does nothing."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, stdio_client

from benchmarks.figures import DESK, Figure, Rounds


async def _until_the_first_call(server: dict[str, Any]) -> float:
    with Path(os.devnull).open("w") as nowhere:
        began = time.perf_counter()
        async with Client(stdio_client(StdioServerParameters(**server), errlog=nowhere)) as client:
            await client.list_tools()
            assert not (await client.call_tool("refund_order", {"order_id": "O-20", "amount": 0.01})).is_error
            return time.perf_counter() - began


def figures(scratch: Path) -> Iterator[Figure]:
    connect = [sys.executable, "-m", "mcp_evalenv", "connect", str(DESK), "--case", "refund", "--home", str(scratch)]
    (ours,) = json.loads(subprocess.check_output(connect, stderr=subprocess.DEVNULL))["mcpServers"].values()
    noop = {"command": sys.executable, "args": [str(Path(__file__).with_name("noop_server.py")), "stdio"]}
    rounds = Rounds(
        {
            "ours": lambda: asyncio.run(_until_the_first_call(ours)),
            "noop": lambda: asyncio.run(_until_the_first_call(noop)),
        }
    )
    detail = f"{rounds.median('ours') * 1000:.0f} against {rounds.median('noop') * 1000:.0f} ms"
    measure = "A stdio server's start, to its tool list and a first call, against a no-op server's"
    yield Figure(measure, rounds.ratio("ours", "noop"), "x", detail, at_most=1.1)
