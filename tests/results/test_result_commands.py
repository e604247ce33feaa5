import re
import shlex

import pytest

from support.paths import REPO


def test_run_and_report_print_one_document_and_compare_tells_its_agents_apart(cli):
    ran = cli("run", "refunds", "--agent", "reference", "--agent", "null", "--json", code=1)
    assert cli("report", "latest", "--format", "json").stdout == ran.stdout
    assert list(ran.json)[:3] == ["format", "version", "id"]
    assert sum(ran.json[count] for count in ("passed", "failed", "errored", "skipped")) == len(ran.json["attempts"])
    assert [e["pass_hat_k"] for e in ran.json["experiments"]] == [{"1": 1}, {"1": 0}]
    worse = cli("compare", "latest", code=1).stdout
    assert worse.startswith("WORSE")
    cli(*shlex.split(re.search(r"mcp-evalenv (audit .*)", worse)[1]), code=1)
    assert cli("compare", "latest:null", "latest:reference", "--json").json["verdict"] == "improved"


@pytest.mark.parametrize(("minimum", "code"), [("0.5", 0), ("0.6", 3), ("0.7", 1), ("nan", 2), ("90", 2)])
def test_report_gates_on_a_minimum(cli, store_run, minimum, code):
    done = cli("report", store_run("PP FE"), "--json", "--min-pass-rate", minimum, code=code)
    assert ("from 0 to 1" if code == 2 else "the minimum of") in done.stderr


def test_a_report_is_not_written_over_the_store(cli, store_run, home):
    run = store_run("P")
    assert "belongs to the home" in cli("report", run, "--out", home / "store.db", code=2).stderr
    assert cli("report", run).stdout.startswith("PASSED")


def test_runs_lists_the_newest_and_says_what_it_leaves_out(cli, store_run):
    store_run("P")
    newest = store_run("H?", status="unfinished")
    listed = cli("runs", "--limit", "1")
    assert re.fullmatch(rf"{newest} .* shop/a +0 +1 +1 +0 +unknown +unfinished, partial", listed.stdout.splitlines()[1])
    assert "1 older" in listed.stderr and len(cli("runs", "--json").json["runs"]) == 2
    assert "Its agents: a" in cli("compare", "latest:b", "latest", code=2).stderr


def test_the_pages_python_examples_run(store_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_run("PF")
    examples = re.findall(
        r"```python\n(.*?)```", (REPO / "docs/reference/results.md").read_text(encoding="utf-8"), re.DOTALL
    )
    names = {}
    for example in examples:
        exec(example, names)
    assert [result.verdict for result in names["run"].results] == ["passed", "failed"]
