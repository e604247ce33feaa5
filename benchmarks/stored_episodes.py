"""Stored episodes on τ-bench's airline data, against reloading and hashing that data as τ-bench does."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.airline import CLONE, Airline
from benchmarks.figures import Figure, Rounds, timed


def figures(scratch: Path) -> Iterator[Figure]:
    airline = Airline(scratch)
    data_files = sorted((CLONE / "tau_bench" / "envs" / "airline" / "data").glob("*.json"))

    def reload_and_hash() -> None:
        for _ in range(2):
            data = {path.stem: json.loads(path.read_bytes()) for path in data_files}
            hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()

    # Three passes, so that every round pays for the store's checkpoints.
    ours = {
        "to the verdict": timed(lambda: airline.play_all(scratch / "home"), 3),
        "with explanations": timed(lambda: airline.play_all(scratch / "home", explained=True), 3),
    }
    rounds = Rounds({**ours, "baseline": timed(reload_and_hash, 3)})
    for name, target in zip(ours, (100, None), strict=True):
        each, baseline = rounds.median(name) / len(airline.runs), rounds.median("baseline")
        yield Figure(
            f"Stored airline episodes {name}, against reloading and hashing",
            rounds.ratio("baseline", name) * len(airline.runs),
            "x",
            f"{each * 1000:.2f} ms against {baseline * 1000:.0f} ms; {1 / each:,.0f} episodes a second",
            at_least=target,
        )
