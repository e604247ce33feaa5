"""One real pytest session runs a user's suite, and these tests read what it said."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import mcp_evalenv

SPEC = """
version: 1
name: desk
entities:
  notes: {fields: {id: text}}
tools:
  look: {description: Looks., args: {order_id: text}, steps: [{rows: select id from notes}]}
  breaks: {description: Breaks., handler: "tools.py:breaks"}
cases:
  idle: {task: Do nothing., goal: [{id: told, reply: {contains: "no"}}]}
  discreet: {task: Look., goal: [{call: look}], forbid: [{id: rude, reply: {contains: fool}}]}
  gated:
    task: Be kind.
    goal: [{id: told, reply: {contains: "no"}}]
    rubric: [{id: kind, question: "Was it kind?", threshold: 0.5}]
"""
SUITE = """
import sys

import httpx2
import pytest

ORDER = {"order_id": "TR-2046"}
seen = {}


@pytest.fixture
def attempt(evalenv):
    return evalenv.start("refunds", "cancel-in-time")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def post(endpoint, attempt, tool):
    url = f"{endpoint.url}/attempts/{attempt.id}/tools/{tool}"
    return httpx2.post(url, json=ORDER, headers=endpoint.headers, trust_env=False).status_code


def test_nothing_is_served_unasked(attempt):
    assert attempt.call("get_order", ORDER).outcome == "ok"
    assert "mcp_evalenv.server.http" not in sys.modules


def test_harm(evalenv, attempt):
    attempt.call("cancel_order", ORDER)
    evalenv.assert_passed(attempt)


def test_plain_assert(attempt):
    attempt.fork().fork().call("cancel_order", ORDER)
    assert 1 == 2


def test_wrong_check(evalenv, attempt):
    evalenv.assert_failed(attempt, "look-before-cancelling")


def test_fault(evalenv):
    attempt = evalenv.start("desk", "idle")
    attempt.call("breaks")
    evalenv.assert_failed(attempt)


def test_fault_and_plain_assert(evalenv):
    assert evalenv.start("desk", "idle").call("breaks").outcome == "ok"


def test_no_call(evalenv):
    attempt = evalenv.start("desk", "idle")
    evalenv.serve(attempt)
    attempt.finish(reply="no")
    evalenv.assert_passed(attempt)


def test_unrecorded_reply(evalenv):
    attempt = evalenv.start("desk", "discreet")
    assert post(evalenv.serve(attempt), attempt, "look") == 200
    evalenv.assert_passed(attempt)


def test_recorded_reply(evalenv):
    attempt = evalenv.start("desk", "discreet")
    assert post(evalenv.serve(attempt), attempt, "look") == 200
    attempt.finish(reply="")
    evalenv.assert_passed(attempt)


def test_open_gate(evalenv):
    attempt = evalenv.start("desk", "gated")
    attempt.say("no")
    assert evalenv.assert_passed(attempt, ignore_rubric=True).verdict == "passed"
    evalenv.assert_passed(attempt)


def test_compiled_once(evalenv, pytestconfig, monkeypatch, tmp_path):
    (pytestconfig.rootpath / "desk" / "env_spec.yaml").write_text("broken")
    monkeypatch.chdir(tmp_path)
    assert evalenv.start("desk", "idle").task == "Do nothing."


@pytest.mark.anyio
async def test_async_and_blocking(evalenv, attempt):
    endpoint = evalenv.serve(attempt)
    assert [post(endpoint, attempt, tool) for tool in ("get_order", "cancel_order")] == [200, 200]
    attempt.say("It is cancelled.")
    assert attempt.audit().verdict == "passed"
    assert endpoint.env["EVALENV_TOKEN"] == endpoint.token not in repr(endpoint)
    seen.update(endpoint=endpoint, attempt=attempt)


def test_token_ends_with_its_test():
    assert post(seen["endpoint"], seen["attempt"], "get_order") == 401
"""


def run_pytest(folder, *args):
    command = [sys.executable, "-m", "pytest", "-p", "mcp_evalenv", *args]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8", timeout=120)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    page = (Path(__file__).parents[2] / "docs/reference/pytest.md").read_text(encoding="utf-8")
    (folder / "desk").mkdir()
    for name, text in {
        "pytest.ini": "[pytest]",
        "desk/env_spec.yaml": SPEC,
        "desk/tools.py": "def breaks(ctx):\n    return 1 / 0",
        "test_a_suite.py": SUITE,
        "test_docs.py": "\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL)),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    ran = run_pytest(folder, "-v", "-p", "anyio", "--show-capture=no", "--evalenv-home=kept", "--junitxml=out.xml")
    assert ran.returncode == 1, ran.stdout + ran.stderr
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return SimpleNamespace(
        home=folder / "kept",
        output=ran.stdout,
        said=dict(re.findall(r"^\S+::test_(\w+) ([A-Z]+)", ran.stdout, re.MULTILINE)),
        reports={case.get("name").removeprefix("test_"): "".join(case.itertext()) for case in cases},
    )


def test_the_docs_examples_pass_and_errors_are_told_from_failures(session):
    assert session.said == {
        **dict.fromkeys(["it_cancels_the_order", "the_case_catches_an_agent_that_does_not_look"], "PASSED"),
        **dict.fromkeys(["it_cancels_over_mcp", "nothing_is_served_unasked", "compiled_once"], "PASSED"),
        **dict.fromkeys(["async_and_blocking", "token_ends_with_its_test", "recorded_reply", "no_call"], "PASSED"),
        **dict.fromkeys(["harm", "plain_assert", "wrong_check"], "FAILED"),
        **dict.fromkeys(["fault", "fault_and_plain_assert", "open_gate", "unrecorded_reply"], "ERROR"),
    }, session.output


def test_a_failure_shows_the_audit_and_none_of_the_plugin(session):
    assert "cancel-in-time did harm: look-before-cancelling" in session.reports["harm"]
    assert "✗ look-before-cancelling" in session.reports["harm"]
    assert "✗ look-before-cancelling" in session.output
    assert "pytest_plugin.py" not in session.output
    assert "failed cancelled, but not look-before-cancelling" in session.reports["wrong_check"]


def test_a_plain_assert_shows_each_attempt_and_fork(session):
    assert session.reports["plain_assert"].count("evalenv: cancel-in-time failed") == 3
    assert session.reports["plain_assert"].count("✗ look-before-cancelling") == 1


def test_an_error_names_its_cause(session):
    assert "ZeroDivisionError" in session.reports["fault_and_plain_assert"]
    assert "attempt.finish(reply=…)" in session.reports["unrecorded_reply"]
    assert "only a judge can decide its rubric gates: kind" in session.reports["open_gate"]


def test_kept_attempts_are_finished_and_can_be_audited(session):
    kept = re.search(r"Kept: mcp-evalenv audit (\w+) --home", session.reports["plain_assert"])[1]
    with mcp_evalenv.open_attempt(kept, session.home) as attempt:
        assert (attempt.finished, attempt.audit().verdict) == (True, "failed")


def test_the_plugin_loads_nothing_heavy_and_leaves_nothing_behind(tmp_path, home, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    ours = {name for name in sys.modules if 'evalenv' in name}\n"
        "    assert ours == {'mcp_evalenv' + end for end in ('', '.errors', '.version', '.pytest_plugin')}\n"
        "    assert not {'pydantic', 'apsw', 'mcp', 'anyio', 'yaml'} & set(sys.modules)\n"
        "def test_use(evalenv):\n"
        "    assert evalenv.start('refunds', 'cancel-in-time').token\n"
    )
    ran = run_pytest(tmp_path)
    assert "2 passed" in ran.stdout, ran.stdout
    assert not [*temporary.iterdir(), *tmp_path.glob(".evalenv"), *tmp_path.glob(home.name)]
