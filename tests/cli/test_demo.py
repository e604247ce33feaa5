import shlex

from mcp_evalenv.cli import demo


def test_demo_gets_both_verdicts_and_its_next_steps_work(cli, run, tmp_path):
    # A folder of the same name must not stand in for the bundled environment.
    (tmp_path / "refunds").write_text("not a spec")
    text = cli("demo").stdout
    (tmp_path / "refunds").unlink()
    assert text.index("PASSED") < text.index("FAILED") < text.index("(undone by call 6)")
    first, *others = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("    mcp-evalenv ")]
    assert run(*first, code=1).json["harm"]
    assert len(others) > 5
    for words in others:
        run(*words)


def test_demo_fails_on_a_verdict_that_it_did_not_expect(run, monkeypatch):
    monkeypatch.setattr(demo, "_AGENTS", [demo._AGENTS[1]._replace(expected="passed")])
    done = run("demo", "--json", code=1)
    assert done.json["ok"] is False
    assert "should be passed" in done.stderr
