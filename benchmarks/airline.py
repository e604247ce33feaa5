"""τ-bench's airline environment, and its recorded runs as episodes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import Unavailable
from benchmarks.rivals.episodes import Call
from mcp_evalenv.runtime.transcripts import transcript_steps

_REPO = Path(__file__).parents[1]
CLONE = Path(os.environ.get("EVALENV_TEST_DATA", _REPO.parent / "shared"), "tau-bench")


class Airline:
    def __init__(self, scratch: Path) -> None:
        if not (recordings := CLONE / "historical_trajectories" / "gpt-4o-airline.json").is_file():
            raise Unavailable("clone τ-bench as tau-bench, in the folder that EVALENV_TEST_DATA names")
        prepare = [sys.executable, _REPO / "environments" / "tau_airline" / "prepare.py", CLONE, scratch / "airline"]
        subprocess.run(prepare, check=True, capture_output=True)
        self._environment = mcp_evalenv.load(scratch / "airline")
        self.runs = [
            (f"task-{run['task_id']}", [(step.call, step.args) for step in transcript_steps(run["traj"]) if step.call])
            for run in json.loads(recordings.read_bytes())
        ]

    def play(self, run: tuple[str, list[Call]], home: Path | None, *, explained: bool = False) -> None:
        case, calls = run
        with self._environment.start(case, home=home) as attempt:
            for tool, args in calls:
                attempt.call(tool, args)
            attempt.finish()
            report = attempt.audit()
            assert report.verdict != "errored" and (not explained or report.checks)

    def play_all(self, home: Path | None, *, explained: bool = False) -> None:
        for run in self.runs:
            self.play(run, home, explained=explained)
