import json
import os
import pty
import subprocess
import sys

import pytest

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from mcp_evalenv.store.pruning import Criteria, plan_pruning, prune


def stored():
    home = Home()
    return [run.id for run in home.runs.newest()], {row.id for row, _ in home.attempts.newest()}


def test_it_says_what_would_go_and_gives_the_space_back_only_when_told(make_run, do, home):
    run = make_run()
    Home().outputs.put(run.results[0].id, [Output("big", 2**21, os.urandom(2**21))])
    said = do("prune", "--keep", 0).out
    assert "1 run, 1 attempt, 1 environment, 1 template, and free about 2.0 MB" in said
    assert run.id in said
    assert stored() == ([run.id], {run.results[0].id})
    assert do("prune", "--keep", 0, "--yes", "--json").json["bytes"] > 2**21
    assert stored() == ([], set())
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) < 2**18
    assert make_run().results[0].verdict == "passed"


def test_on_a_terminal_it_asks(make_run):
    make_run()
    for answer, left in ((b"\n", 1), (b"y\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [sys.executable, "-m", "mcp_evalenv", "prune", "--keep", "0"]
        subprocess.run(command, stdin=terminal, stdout=terminal, check=True, timeout=60)
        os.close(keyboard)
        os.close(terminal)
        assert len(stored()[0]) == left


def test_carried_attempts_stay_until_their_last_run_goes(make_run, do):
    first, resumed = make_run("reference", "null"), make_run(resume=True)
    done = do("prune", "--keep", 1, "--yes", "--json").json
    assert (done["runs"], done["attempts"], done["environments"]) == ([first.id], [first.results[1].id], [])
    assert do("audit", resumed.results[0].id).code == 0
    do("prune", "--keep", 0, "--yes")
    assert stored() == ([], set())


def test_a_run_goes_only_if_both_its_age_and_its_rank_let_it(make_run, do):
    old, _ = make_run(), make_run()
    Home().store.rows("update runs set created = 1000, finished = 2000 where id = ?", [old.id])
    assert do("prune", "--older-than", "30d", "--json").json["runs"] == [old.id]
    assert do("prune", "--older-than", "30d", "--keep", 2, "--json").json["runs"] == []
    for words in ([], ["--older-than", "30"]):
        with pytest.raises(EvalEnvError, match="30d"):
            do("prune", *words)


def test_a_running_run_stays_and_so_do_those_that_it_may_resume(make_run, do):
    same, other, running = make_run(), make_run("null"), make_run()
    Home().store.rows("update runs set finished = null where id = ?", [running.id])
    assert do("prune", "--keep", 0, "--loose-attempts", "--yes", "--json").json["runs"] == [other.id]
    assert stored() == ([running.id, same.id], {running.results[0].id, same.results[0].id})


def test_attempts_of_no_run_go_only_when_asked_for_and_never_while_open(make_run, do, env):
    make_run()
    finished, still_open = (do("attempt", "new", env, "--case", "it", "--json").json["id"] for _ in range(2))
    do("attempt", "finish", finished)
    do("prune", "--keep", 0, "--yes")
    assert stored() == ([], {finished, still_open})
    do("prune", "--loose-attempts", "--yes")
    assert stored() == ([], {still_open})
    assert json.loads(do("call", still_open, "pay", '{"order_id": "A-1"}').out)["outcome"] == "ok"


def test_a_process_that_has_loaded_an_environment_can_go_on_using_it(make_run, cli, env):
    make_run()
    manager = AttemptManager()
    loaded_env = manager.load(env)
    assert cli("prune", "--keep", 0, "--yes", "--json").json["environments"] == []
    attempt = manager.start_by_hand(loaded_env, "it")
    assert attempt.call("pay", {"order_id": "A-1"}).outcome == "ok"
    assert stored() == ([], {attempt.id})


def test_what_came_into_use_while_the_question_stood_is_kept(make_run, do):
    first = make_run()
    plan = plan_pruning(Home(), Criteria(keep=0))
    resumed = make_run(resume=True)
    assert prune(Home(), Criteria(keep=0), plan).attempts == []
    assert stored() == ([resumed.id], {first.results[0].id})
    assert do("audit", first.results[0].id).code == 0


def test_pruning_an_imported_run_takes_its_quarantine_too(exported, do, tmp_path):
    do("import", exported.file, "--home", "away")
    do("prune", "--keep", 0, "--yes", "--home", "away")
    assert [path.name for path in (tmp_path / "away/compiled").rglob("*")] == ["untrusted"]
