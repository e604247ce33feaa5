"""Regrading a stored run, against auditing each of its attempts. EVALENV_BENCH_ATTEMPTS makes the run smaller."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.figures import DESK, Figure, Rounds, timed
from mcp_evalenv.runner.recordings import Recording, record_run
from mcp_evalenv.runner.regrading import regrade_run
from mcp_evalenv.runtime.manager import AttemptManager

ATTEMPTS = int(os.environ.get("EVALENV_BENCH_ATTEMPTS", "10000"))


def figures(scratch: Path) -> Iterator[Figure]:
    home, spec = scratch / "home", shutil.copytree(DESK, scratch / "edited") / "env_spec.yaml"
    script = yaml.safe_load(spec.read_text())["cases"]["refund"]["reference"]
    run = record_run(DESK, "bot", (Recording("refund", n + 1, script) for n in range(ATTEMPTS)), home=home)
    # Another rule of the same cost, which the attempts meet too.
    spec.write_text(spec.read_text().replace("where: {id: O-2}", "where: {id: {in: [O-2]}}"))

    def audit_each() -> None:
        manager = AttemptManager(home)
        for result in run.results:
            with manager.open(result.id or "") as attempt:
                assert attempt.audit().checks

    rounds = Rounds(
        {"regrade": timed(lambda: regrade_run(AttemptManager(home), run.id, spec)), "audits": timed(audit_each)}, 5
    )
    yield Figure(
        f"Regrading {ATTEMPTS:,} attempts, against their audits with explanations",
        rounds.ratio("regrade", "audits"),
        "x",
        f"{rounds.median('regrade'):.2f} s against {rounds.median('audits'):.2f} s",
        at_most=1,
    )
