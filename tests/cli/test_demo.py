import shlex

from mcp_evalenv.cli import demo


def test_demo_gets_both_verdicts_and_its_next_steps_work(cli, run, tmp_path):
    # A folder of the same name must not stand in for the bundled environment.
    (tmp_path / "refunds").write_text("not a spec")
    done = cli("demo")
    text = done.stdout
    assert done.stderr == ""
    (tmp_path / "refunds").unlink()
    assert text.index("PASSED") < text.index("FAILED") < text.index("(undone by call 6)")
    first, *others = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("    mcp-evalenv ")]
    assert run(*first, code=1).json["harm"]
    assert len(others) > 5
    for words in others:
        run(*words)


def test_demo_shows_what_its_server_said_if_that_fails(run, monkeypatch, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho 'no room to serve' >&2\n")
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    assert "no room to serve" in run("demo", code=3).stderr


def test_demo_fails_on_a_verdict_that_it_did_not_expect(run, monkeypatch):
    monkeypatch.setattr(demo, "_AGENTS", [demo._AGENTS[1]._replace(expected="passed")])
    done = run("demo", "--json", code=1)
    assert done.json["ok"] is False
    assert "should be passed" in done.stderr
