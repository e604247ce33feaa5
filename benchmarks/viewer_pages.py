"""Times the viewer's pages on synthetic homes of 100,000 results: PYTHONPATH=tests python benchmarks/viewer_pages.py"""

import random
import tempfile
import time
from itertools import product
from statistics import median

from mcp_evalenv.results.records import Experiment, Result, RunPlan
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from support.browser import running_viewer

TRIALS = 10


def store_run(home, agent, cases, chance):
    names = [f"case-{n}" for n in range(cases)]
    same = {"environment": "shop", "settings": {}, "agent_version": "", "spec_hash": "", "compiled": ""}
    experiment = Experiment(id=f"shop/{agent}", agent=agent, cases=names, cases_in_environment=cases, **same)
    number = home.runs.create(new_id(), RunPlan(producer="", runs=TRIALS, experiments=[experiment]).model_dump_json())
    for case, trial in product(names, range(1, TRIALS + 1)):
        attempt = home.attempts.create(AttemptRow(0, new_id(), "shop", case, "", 0, 0, 1), None)
        failure = {"verdict": "failed", "failed_checks": ["refunded"], "cause": "no new row in refunds"}
        outcome = {"verdict": "passed"} if chance.random() < 0.8 else failure
        write_result(home, number, Result(id=attempt.id, experiment=experiment.id, case=case, trial=trial, **outcome))
    home.runs.finish(number)


def seconds(viewer, path):
    """Of processor time, which other work on the machine disturbs less. The viewer runs in this process."""
    began = time.process_time()
    viewer.html(path)
    return time.process_time() - began


for runs, cases in ((100, 100), (1, 10_000)):
    with tempfile.TemporaryDirectory() as folder:
        home, chance = Home(folder), random.Random(1)
        with home.store.transaction():
            for run in range(runs):
                store_run(home, f"agent-{run % 5}", cases, chance)
        with running_viewer(folder) as viewer:
            print(f"{runs} runs of {cases:,} cases: the first page took {seconds(viewer, '/'):.2f} s")
            for path in ("/", "/runs/latest", "/runs/latest?show=flaky"):
                print(f"  {path} {median(seconds(viewer, path) for _ in range(5)) * 1000:.0f} ms")
