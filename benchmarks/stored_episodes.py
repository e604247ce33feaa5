"""Stored episodes on τ-bench's airline data, against reloading and hashing that data as τ-bench does."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import Figure, Rounds, Unavailable, timed
from mcp_evalenv.runtime.transcripts import transcript_steps

_REPO = Path(__file__).parents[1]


def figures(scratch: Path) -> Iterator[Figure]:
    clone = Path(os.environ.get("TAU_BENCH_DIR") or _REPO.parent / "shared" / "tau-bench")
    if not (recordings := clone / "historical_trajectories" / "gpt-4o-airline.json").is_file():
        raise Unavailable("set TAU_BENCH_DIR to a clone of τ-bench")
    prepare = [sys.executable, _REPO / "environments" / "tau_airline" / "prepare.py", clone, scratch / "airline"]
    subprocess.run(prepare, check=True, capture_output=True)
    environment = mcp_evalenv.load(scratch / "airline")
    runs = [
        (f"task-{run['task_id']}", [(step.call, step.args) for step in transcript_steps(run["traj"]) if step.call])
        for run in json.loads(recordings.read_bytes())
    ]
    data_files = sorted((clone / "tau_bench" / "envs" / "airline" / "data").glob("*.json"))

    def episodes() -> None:
        for case, calls in runs:
            with environment.start(case, home=scratch / "home") as attempt:
                for tool, args in calls:
                    attempt.call(tool, args)
                attempt.finish()
                attempt.audit()

    def reload_and_hash() -> None:
        for _ in range(2):
            data = {path.stem: json.loads(path.read_bytes()) for path in data_files}
            hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()

    rounds = Rounds({"ours": timed(episodes, 3), "baseline": timed(reload_and_hash, 3)})
    each, baseline = rounds.median("ours") / len(runs), rounds.median("baseline")
    yield Figure(
        "Stored airline episodes, against reloading and hashing",
        rounds.ratio("baseline", "ours") * len(runs),
        "x",
        f"{each * 1000:.2f} ms against {baseline * 1000:.0f} ms; {1 / each:,.0f} episodes a second",
        at_least=100,
    )
