"""The memory that a server needs for each open attempt that is waiting for its agent."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import DESK, Figure
from benchmarks.servers import BareClient, our_server

_ATTEMPTS = 10_000


def _resident_kilobytes(pid: int) -> int:
    return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True, check=True).stdout)


def figures(scratch: Path) -> Iterator[Figure]:
    desk = mcp_evalenv.load(DESK)
    with our_server(scratch) as (url, pid):
        client = BareClient(url)

        def open_one() -> None:
            token = desk.start("refund", home=scratch).token or ""
            client.call(token, "get_order", {"order_id": "O-2"})
            client.call(token, "refund_order", {"order_id": "O-2", "amount": 1})

        open_one()
        before = _resident_kilobytes(pid)
        for _ in range(_ATTEMPTS):
            open_one()
        after = _resident_kilobytes(pid)
    detail = f"the server grew from {before / 1024:.0f} MB to {after / 1024:.0f} MB; each had read and written"
    yield Figure(
        f"Memory for each of {_ATTEMPTS:,} idle attempts", (after - before) / _ATTEMPTS, " KB", detail, at_most=100
    )
