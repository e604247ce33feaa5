import pytest

from mcp_evalenv.results.records import Experiment, Result, Run, RunPlan
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id

LETTERS = {
    "P": {"verdict": "passed", "score": 1},
    "F": {"verdict": "failed", "score": 0.5, "failed_checks": ["paid"], "cause": "no refund"},
    "H": {"verdict": "failed", "score": 0, "harm": True, "failed_checks": ["keep-holds", "paid"], "cause": "lifted"},
    "C": {"verdict": "failed", "score": 0, "crashed": True, "cause": "it crashed"},
    "L": {"verdict": "failed", "score": 0, "cut_off": True, "cause": "too slow"},
    "E": {"verdict": "errored", "error": "the provider is down"},
    "T": {"verdict": "errored", "fault": True, "error": "call 1 refund broke"},
    "B": {"verdict": "skipped", "skipped_for": "budget"},
    "-": {"verdict": "skipped", "skipped_for": "early_exit"},
}


def made_run(*experiments, **plan):
    """Each experiment is `[ENVIRONMENT/AGENT=]PPF PHE …`: a word for a case, a letter for a trial, `?` if missing."""
    records, results, runs = [], [], 1
    for written in experiments:
        name, _, words = written.rpartition("=")
        name, cases = name or "shop/a", {f"c{n}": word for n, word in enumerate(words.split(), 1)}
        environment, _, agent = name.partition("/")
        runs = max(runs, *map(len, cases.values()))
        setup = {"settings": {}, "agent_version": "1", "spec_hash": "h", "compiled": "c", "cases": list(cases)}
        records.append(
            Experiment(id=name, environment=environment, agent=agent, cases_in_environment=len(cases), **setup)
        )
        results += [
            Result(id=None if letter in "B-" else f"{case}t{n}", experiment=name, case=case, trial=n, **LETTERS[letter])
            for case, word in cases.items()
            for n, letter in enumerate(word, 1)
            if letter != "?"
        ]
    fixed = {"id": new_id(), "producer": "test", "status": "finished", "started": 1, "finished": 2}
    return Run(**fixed | plan, runs=runs, experiments=records, results=results)


@pytest.fixture
def make_run():
    return made_run


@pytest.fixture
def store_run(home):
    def store(*experiments, **plan):
        run, stored = made_run(*experiments, **plan), Home(home)
        stored.prepare()
        number = stored.runs.create(run.id, RunPlan(**dict(run)).model_dump_json())
        for result in run.results:
            write_result(stored, number, result)
        (stored.runs.finish if run.status == "finished" else stored.runs.abandon)(number)
        return run.id

    return store
