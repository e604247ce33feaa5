import json
import re
import subprocess
from pathlib import Path

import pytest

from evalenv_common.llm.usage import Usage
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.exports.niceeval import folders, locator
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.home import Home
from support.paths import TOOLS, skip_for_want_of
from support.shop import SHOP

SCRIPT = """
- {call: get_order, args: {order_id: 无}}
- {call: nothing}
- {call: get_order, args: {order_id: A-1}}
- {say: 好了}
"""
CASES = "".join(f"\n  {name}: {{task: Refund., goal: [{{insert: refunds}}]}}" for name in ("退款", "换货"))
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"


@pytest.fixture
def run(make_run, write_env, tmp_path):
    (tmp_path / "s.yaml").write_text(SCRIPT, encoding="utf-8")
    run, home = make_run("script:s.yaml", of=write_env(f"{SHOP}cases:{CASES}")), Home()
    first = run.results[0]
    first.usage = Usage(input_tokens=100, output_tokens=7, cache_read_tokens=20, cache_write_tokens=3)
    first.cost_usd = first.cost_source = None
    write_result(home, home.runs.find(run.id).number, first)
    home.runs.put_trace(first.id, '{"events": [{"at": 0, "kind": "thinking", "text": "Look first."}]}')
    return run


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_a_trace_has_a_row_for_each_call(run, do):
    do("export", run.id, "--format", "trace", "--out", "trace.jsonl")
    rows = [json.loads(line) for line in Path("trace.jsonl").read_bytes().splitlines()]
    assert [row["is_error"] for row in rows] == [True, True, False] * 2
    attempt = run.results[0].id
    assert rows[:3] == [json.loads(line) for line in do("export", attempt, "--format", "trace").out.splitlines()]
    assert re.fullmatch(TIME, rows[0].pop("timestamp"))
    assert rows[0] == {
        "attempt_id": attempt,
        "env_session_id": attempt,
        "tool_name": "get_order",
        "arguments": {"order_id": "无"},
        "result": {"error": "No such order.", "type": rows[0]["result"]["type"]},
        "is_error": True,
        "duration_ms": None,
    }
    assert rows[2]["result"]["total"] == 20


def test_a_trajectory_counts_cached_tokens_in_the_prompt(run, do):
    trajectory = do("export", run.results[0].id, "--format", "atif", "--json").json
    assert [step["source"] for step in trajectory["steps"]] == ["system", "user", *["agent"] * 4]
    assert trajectory["steps"][2]["reasoning_content"] == "Look first."
    metrics = trajectory["final_metrics"]
    assert [metrics[f"total_{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [123, 20, 7]
    assert trajectory["extra"]["verdict"] == "failed"


def test_harbor_accepts_the_trajectories(run, do, env):
    if not (python := TOOLS / "python312/bin/python").exists():
        skip_for_want_of("Harbor's validator: run `make tools`")
    do("export", run.id, "--format", "atif", "--out", "atif")
    idle = do("attempt", "new", env, "--case", "it", "--json").json["id"]
    do("export", idle, "--format", "atif", "--out", "atif/idle.json")
    Path("wrong.json").write_text(json.dumps(read("atif/idle.json") | {"unknown": 1}))
    command = [python, "-m", "harbor.utils.trajectory_validator"]
    done = [subprocess.run([*command, f], capture_output=True) for f in ("wrong.json", *Path("atif").iterdir())]
    assert [d.returncode for d in done] == [1, 0, 0, 0], [d.stdout + d.stderr for d in done]


@pytest.mark.parametrize(("case", "expected"), [("refund/easy", "@1j4szb1w"), ("退款", "@1azh1a2z")])
def test_locators_are_those_of_niceeval(case, expected):
    assert locator("demo/claude", "2026-07-13T10:00:00.000Z", case, 0) == expected


def test_folders_neither_collide_nor_lead_out():
    assert folders(["demo/claude:x"], nested=False) == {"demo/claude:x": "demo_claude_x"}
    made = folders(["refund/easy", "退款", "换货", "__", "Up", "up", "../x", "/x", "refund/easy/a0"], nested=True)
    assert made["refund/easy"] == "refund/easy"
    assert len({folder.lower() for folder in made.values()}) == 9
    assert not {part for folder in made.values() for part in folder.split("/")} & {"", "..", "a0"}


def test_a_run_is_laid_out_as_niceeval_reads_it(run, do):
    for _ in range(2):
        do("export", run.id, "--format", "niceeval")
    (file,) = Path(".niceeval").glob("shop_script_s.yaml/*/snapshot.json")
    snapshot = read(file)
    assert (snapshot["format"], snapshot["schemaVersion"]) == ("niceeval.results", 5)
    assert re.fullmatch(TIME, snapshot["startedAt"])
    assert re.fullmatch(re.sub("[:.]", "-", snapshot["startedAt"]) + "-[a-z0-9]{4}", file.parent.name)
    paths = {read(path)["id"]: path for path in file.parent.glob("*/a0/result.json")}
    assert set(paths) == set(snapshot["knownEvalIds"]) == {"退款", "换货"}
    result = read(paths["退款"])
    assert result["locator"] == locator(snapshot["experimentId"], snapshot["startedAt"], "退款", 0)
    assert result["usage"] == {"inputTokens": 100, "outputTokens": 7, "cacheReadTokens": 20, "cacheWriteTokens": 3}
    assert (result["verdict"], result["attempt"], result["hasEvents"]) == ("failed", 0, True)
    assert [(a["group"], a["severity"]) for a in result["assertions"] if not a["passed"]] == [("goal", "gate")]
    events = read(paths["退款"].with_name("events.json"))
    assert [e["status"] for e in events if e["type"] == "action.result"] == ["rejected", "failed", "completed"]
    assert events[-1] == {"type": "message", "role": "assistant", "text": "好了"}


def test_what_cannot_be_exported_is_explained(run, do, home):
    for cause, words in {
        "is an attempt": [run.results[0].id],
        "no run or attempt": ["nothing"],
        "it is a folder": [run.id, "--out", "."],
        "a file stands where": [run.id, "--out", "s.yaml/x"],
        "belongs to the home": [run.id, "--out", home / "store.db"],
    }.items():
        with pytest.raises(EvalEnvError, match=cause):
            do("export", *words)
