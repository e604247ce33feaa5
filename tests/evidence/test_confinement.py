import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mcp_evalenv.runtime.judge_evidence import judge_evidence_of

ENDLESS_JQ = {"program": "last(repeat(1))"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and its /proc")


def workers_of(pid="self"):
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    return {child for child in children if b"evidence_tools.confined" in Path(f"/proc/{child}/cmdline").read_bytes()}


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("tool", "endless", "simple"),
    [
        ("jq", ENDLESS_JQ, {"program": "1"}),
        ("search", {"pattern": r"^(\w+\s?)*!$|(.*)*!"}, {"pattern": "touched"}),
        (
            "sql",
            {"query": "with c(i) as (select 1 union all select i from c) select max(i) from c"},
            {"query": "select 1"},
        ),
    ],
)
def test_an_endless_program_costs_one_answer(attempt, judge_of, tool, endless, simple):
    judge = judge_of(judge_evidence_of(attempt), seconds=1)
    assert judge.refused(tool, endless)["code"] == "too_slow"
    assert judge.ask(tool, **simple)["total"] == 1


@on_linux
@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("jq", {"program": '"x" * 1000000000 | length'}),
        ("jq", {"program": "reduce range(300000) as $n (0; [.])"}),
        (
            "sql",
            {"query": "with c(i) as (select 1 union all select i + 1 from c) select zeroblob(9e6) from c order by -i"},
        ),
    ],
)
def test_an_exploding_program_costs_one_answer(judge, tool, args):
    assert judge.refused(tool, args)["code"] == "too_large"
    assert (judge.jq("1"), judge.sql("select 1 n")) == ([1], [{"n": 1}])


def test_jq_reaches_no_variable_and_no_file(attempt, judge_of, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "planted-value")
    (tmp_path / "planted.json").write_text('"planted-value"')
    (tmp_path / "planted.jq").write_text('module {"m": "planted-value"}; def planted: "planted-value";')
    place = json.dumps({"search": str(tmp_path)})
    judge = judge_of(judge_evidence_of(attempt))
    assert judge.jq("$ENV, $__loc__.file") == [{}, "<top-level>"]
    for program in [
        *("env", "input", "inputs", "input_filename", "get_search_list", "halt", "halt_error(1)", "now"),
        ".) | env | (.",
        f'include "planted" {place}; planted',
        f'import "planted" as $data {place}; $data',
        f'.); import "planted" as $data {place}; ($data',
        f'"{tmp_path}/planted" | modulemeta',
    ]:
        error = judge.refused("jq", {"program": program})
        assert (error["code"], "planted-value" in error["message"]) == ("bad_program", False)


@on_linux
def test_a_worker_starts_with_none_of_our_variables_and_can_open_nothing(attempt, judge_of, monkeypatch):
    import resource

    monkeypatch.setenv("PLANTED", "planted-value")
    others, judge = workers_of(), judge_of(judge_evidence_of(attempt))
    judge.jq("1"), judge.sql("select 1")
    workers = workers_of() - others
    assert len(workers) == 2
    for worker in workers:
        assert b"PLANTED" not in Path(f"/proc/{worker}/environ").read_bytes()
        assert resource.prlimit(int(worker), resource.RLIMIT_NOFILE) == (0, 0)


def test_sql_changes_nothing_and_reaches_no_file(judge, tmp_path):
    for query in [
        "delete from refunds",
        "with x as (select 1) delete from refunds",
        "with x as (select 1) update orders set total = 0 returning id",
        "select 1; delete from refunds",
        "drop table refunds",
        "pragma query_only = off",
        "select * from pragma_database_list",
        f"attach '{tmp_path}/a.db' as a",
        f"vacuum into '{tmp_path}/b.db'",
        f"select load_extension('{tmp_path}/c')",
        f"select readfile('{tmp_path}/d')",
    ]:
        assert judge.refused("sql", {"query": query})["code"] == "bad_query"
    assert judge.sql("select count(*) n from refunds") == [{"n": 1}]
    assert not list(tmp_path.glob("*.db"))


@on_linux
def test_closing_cuts_a_call_short_and_ends_the_workers(attempt, judge_of):
    others, judge = workers_of(), judge_of(judge_evidence_of(attempt), seconds=600)
    judge.jq("1")
    (worker,) = workers_of() - others
    wait_until(lambda: state_of(worker) == "S")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(judge.tools.call, "jq", ENDLESS_JQ)
        wait_until(lambda: state_of(worker) == "R")
        judge.tools.close()
        answers = [running.result(30), judge.tools.call("jq", {"program": "1"})]
    assert [json.loads(text)["error"]["code"] for text, _ in answers] == ["closed", "closed"]
    assert workers_of() <= others


@on_linux
def test_a_busy_worker_dies_with_an_owner_that_is_killed():
    script = f"""
from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_audit.evidence_tools.tools import EvidenceTools
tools = EvidenceTools(JudgeEvidence({{}}), seconds=60)
print(tools.call("jq", {{"program": "1"}}), flush=True)
input()
tools.call("jq", {ENDLESS_JQ})
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            assert b"False" in owner.stdout.readline()
            (worker,) = workers_of(owner.pid)
            wait_until(lambda: state_of(worker) == "S")
            owner.stdin.write(b"\n")
            owner.stdin.flush()
            wait_until(lambda: state_of(worker) == "R")
        finally:
            owner.kill()
    wait_until(lambda: state_of(worker) == "Z")
