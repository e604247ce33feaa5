"""Times the viewer's pages on synthetic homes and a large table: PYTHONPATH=tests python benchmarks/viewer_pages.py"""

import random
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

import mcp_evalenv
from mcp_evalenv.results.records import Experiment, Result, RunPlan
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from support.browser import running_viewer

TRIALS = 10
ROWS = 100_000
SPEC = """
version: 1
name: ledger
entities:
  orders: {fields: {id: integer, customer: text, status: text, total: money}, rows: {file: orders.csv}}
tools:
  close: {description: Closes., args: {id: integer}, steps: [{do: "update orders set status = 'shut' where id = :id"}]}
cases:
  one:
    task: Close order 7.
    goal: [{update: orders, where: {id: 7}, values: {status: shut}}]
    reference: [{call: close, args: {id: 7}}]
"""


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


def failed_attempt(folder):
    """On a table of `ROWS` rows."""
    rows = "".join(f"{n},customer-{n}@example.com,open,{n % 500}.25\n" for n in range(1, ROWS + 1))
    (folder / "orders.csv").write_text(f"id,customer,status,total\n{rows}")
    (folder / "env_spec.yaml").write_text(SPEC)
    with mcp_evalenv.load(folder).start("one", folder / "home") as attempt:
        for n in range(ROWS - 20, ROWS):
            attempt.call("close", {"id": n})
        attempt.finish("Done.")
        return f"/attempts/{attempt.id}"


def measure(runs, cases, *, with_table=False):
    """Gives the slowest first view. Each page has a viewer of its own, so no other has filled its caches."""
    with tempfile.TemporaryDirectory() as name:
        home, chance, firsts = Home(Path(name) / "home"), random.Random(1), []
        home.prepare()
        with home.store.transaction():
            for run in range(runs):
                store_run(home, f"agent-{run % 5}", cases, chance)
        paths = ["/", "/runs/latest", "/runs/latest?show=flaky"]
        if with_table:
            attempt, before = failed_attempt(Path(name)), home.runs.newest()[-1].id
            queries = ("", "?rows=all&page=2000", "?at=10&find=customer-77777")
            paths += ["/runs", f"/compare?before={before}&after=latest", "/environments/ledger", attempt]
            paths += [f"{attempt}/state{query}" for query in queries]
        print(f"{runs} runs of {cases * TRIALS:,} attempts{f', and a table of {ROWS:,} rows' * with_table}")
        for path in paths:
            with running_viewer(home.path) as viewer:
                firsts.append(seconds(viewer, path))
                later = median(seconds(viewer, path) for _ in range(5))
            print(f"  first {firsts[-1] * 1000:5.0f} ms, later {later * 1000:4.0f} ms  {path}")
        return max(firsts)


slowest = measure(10, 100, with_table=True)
if "--large" in sys.argv:
    measure(100, 100)
    measure(1, 10_000)
sys.exit("a page took more than a second" if slowest >= 1 else 0)
