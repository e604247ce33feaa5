"""A Python backend: the diff after a call, an attempt's start, episodes a second, and what they leave behind."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic

import mcp_evalenv
from benchmarks.figures import Figure, Rounds, timed
from mcp_evalenv.backends.python.state import StateWatcher
from mcp_evalenv.runtime.environment import loaded_env_of

_SHOP = """
import pandas
class Shop:
    def __init__(self, case): self.notes = [{"id": 1, "body": "first"}]
    def add(self, body: str): self.notes.append({"id": len(self.notes) + 1, "body": body})
    def read(self): return self.notes
    def tools(self): return [self.add, self.read]
    def state(self): return {"notes": self.notes}
"""
_SPEC = (
    "{version: 1, name: shop, backend: {python: 'shop.py:Shop'}, cases: {add: {task: Add., goal: [{insert: notes}]}}}"
)


@dataclass
class Order:
    id: str
    email: str
    status: str
    total: float
    items: list[dict[str, Any]]


class Item(pydantic.BaseModel):
    sku: str
    name: str
    price: float


OrderModel = pydantic.create_model("OrderModel", id=str, email=str, status=str, total=float, items=list[Item])


def _orders() -> list[dict[str, Any]]:
    """5 MB as JSON."""
    return [
        {
            "id": f"O-{n}",
            "email": f"customer{n}@example.com",
            "status": "paid",
            "total": n / 4,
            "items": [{"sku": f"S-{n}-{i}", "name": f"Product number {n + i}", "price": i + 0.5} for i in range(2)],
        }
        for n in range(21_500)
    ]


def _diff_figure(name: str, rows: Any, write: Callable[[Any, str], object]) -> Figure:
    watcher, plain, serial = StateWatcher(), _orders(), count()
    watcher.changes({"orders": rows})

    def diff() -> None:
        write(rows, f"status {next(serial)}")
        assert len(watcher.changes({"orders": rows})["orders"]) == 1

    rounds = Rounds({"diff": timed(diff), "dumps": timed(lambda: json.dumps(plain))})
    size, times = len(json.dumps(plain)) / 1e6, [rounds.median(part) * 1000 for part in ("diff", "dumps")]
    detail = f"{times[0]:.1f} ms and {times[1]:.1f} ms, on {size:.1f} MB with one row changed"
    return Figure(f"The diff of {name}, to one json.dumps", rounds.ratio("diff", "dumps"), "x", detail, at_most=0.5)


def _held(parent: int) -> int:
    """The processes under `parent`, and our own open files."""
    parents = subprocess.run(["ps", "-A", "-o", "ppid="], capture_output=True, text=True, check=True).stdout.split()
    return parents.count(str(parent)) + len(os.listdir("/dev/fd"))  # noqa: PTH208


def figures(scratch: Path) -> Iterator[Figure]:
    yield _diff_figure("dicts", _orders(), lambda rows, text: rows[9].update(status=text))
    by_id = {row["id"]: Order(**row) for row in _orders()}
    yield _diff_figure("dataclasses by key", by_id, lambda rows, text: setattr(rows["O-9"], "status", text))
    models = [OrderModel(**row) for row in _orders()]
    yield _diff_figure("nested pydantic models", models, lambda rows, text: setattr(rows[9], "status", text))
    frame = pd.DataFrame(_orders())
    yield _diff_figure("a DataFrame", frame, lambda rows, text: rows.loc.__setitem__((9, "status"), text))

    (scratch / "shop.py").write_text(_SHOP)
    (scratch / "env_spec.yaml").write_text(_SPEC)
    shop = mcp_evalenv.load(scratch)

    def attempt(_: object = None) -> None:
        made = shop.start("add")
        assert made.call("add", {"body": "new"}).outcome == "ok"
        made.finish()

    seconds = Rounds({"attempt": timed(attempt)}).median("attempt")
    detail = "with its first call and its end, and pandas imported"
    yield Figure("Starting an attempt's Python process", seconds * 1000, " ms", detail, at_most=50)
    parent = loaded_env_of(shop).backend._imports._process.pid
    before = _held(parent)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(100)))
    yield Figure(
        "Left by 100 Python attempts, 8 at a time", _held(parent) - before, "", "processes and files", at_most=0
    )

    def episode(_: int) -> None:
        made = shop.start("add", home=scratch / "home")
        for tool, args in (("read", {}), ("add", {"body": "new"}), ("read", {})):
            made.call(tool, args)
        made.finish("Added.")
        assert made.audit().verdict == "passed"

    with ThreadPoolExecutor(8) as pool:
        seconds = Rounds({"episodes": timed(lambda: list(pool.map(episode, range(40))))}, 9).median("episodes")
    detail = "each with a new process, three calls, a reply and the audit, 8 at a time"
    yield Figure("Stored episodes on a Python backend", 40 / seconds, " a second", detail)
