"""Starting and forking an attempt, on a small database and on one a hundred times its size."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import DESK, Figure, Rounds, timed

_ROW_BYTES = 3000
_REPEATS = 200


def _desk_of(megabytes: int, scratch: Path) -> mcp_evalenv.Environment:
    folder = Path(shutil.copytree(DESK, scratch / f"desk-{megabytes}"))
    with (folder / "orders.csv").open("a") as rows:
        # One such row fills a page.
        for number in range(megabytes * 256):
            rows.write(f"X-{number},{'x' * _ROW_BYTES}@example.com,1\n")
    return mcp_evalenv.load(folder)


def figures(scratch: Path) -> Iterator[Figure]:
    desks = {size: _desk_of(size, scratch) for size in (3, 300)}
    home, refund = scratch / "home", {"order_id": "O-2", "amount": 1}
    parents = {size: desk.start("refund", home=home) for size, desk in desks.items()}
    for parent in parents.values():
        parent.call("refund_order", refund)

    def used(attempt: mcp_evalenv.Attempt) -> None:
        """With a first write, so that no cost is merely put off."""
        with attempt:
            assert attempt.call("refund_order", refund).outcome == "ok"

    ways = {
        "Starting": lambda size: used(desks[size].start("refund", home=home)),
        "Forking": lambda size: used(parents[size].fork()),
    }
    for name, way in ways.items():
        rounds = Rounds({str(size): timed(lambda size=size, way=way: way(size), _REPEATS) for size in desks})
        ratio = rounds.ratio("300", "3")
        detail = (
            f"{rounds.median('300') * 1000:.2f} ms and {rounds.median('3') * 1000:.2f} ms, stored, with a first write"
        )
        yield Figure(f"{name} an attempt, at 300 MB and at 3 MB", max(ratio, 1 / ratio), "x", detail, at_most=1.5)
