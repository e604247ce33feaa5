"""Cases that a function returns, `python` patterns, and case ids of any text."""

import csv
import json

import pytest

import mcp_evalenv
from mcp_evalenv import SpecError
from mcp_evalenv.compiler import python_checks
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.environments import outline_of, sources

SPEC = """
version: 1
name: desk
entities:
  notes: {fields: {id: id, body: text}, rows: [{body: first}]}
tools:
  add: {description: Add., args: {body: text}, steps: [{do: "insert into notes (body) values (:body)"}]}
allow: [{insert: notes}]
forbid: [{id: rude, python: checks.py:rude}]
include: [cases.py:cases]
"""
CASES = """
import json
def cases():
    with open("answers.json") as file:
        return {name: case(body) for name, body in json.load(file).items()}
def case(body):
    reference = [{"call": "add", "args": {"body": body}}]
    goal = [{"id": "noted", "python": "checks.py:noted"}]
    return {"task": f"Note {body}.", "metadata": {"body": body}, "goal": goal, "reference": reference}
"""
CHECKS = """
def noted(before, after, calls, case):
    new = [note["body"] for note in after["notes"] if note not in before["notes"]]
    return new == [case.metadata["body"]], f"{len(calls)} calls added {new}"
def rude(messages):
    return any("fool" in message["text"] for message in messages)
"""
FILES = {"cases.py": CASES, "checks.py": CHECKS, "answers.json": '{"one": "milk"}'}


def audited(environment, body="milk", reply="Done."):
    with environment.start("one") as attempt:
        attempt.call("add", {"body": body})
        attempt.finish(reply)
        return attempt.audit()


def test_checks_see_the_state_the_calls_the_messages_and_the_case(load_env):
    desk = load_env(SPEC, FILES)
    assert audited(desk).verdict == "passed"
    wrong = audited(desk, "tea")
    assert (wrong.verdict, wrong.harm, wrong.checks[0].detail) == ("failed", False, "1 calls added ['tea']")
    assert audited(desk, reply="Done, fool.").harm


@pytest.mark.parametrize("name", ["noted", "rude"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "ZeroDivisionError at checks.py:7"),
        ("return None", "must give a boolean"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_check_that_breaks_errors_the_attempt(load_env, name, body, cause):
    report = audited(load_env(SPEC, FILES | {"checks.py": f"{CHECKS}def {name}(): {body}"}))
    assert report.verdict == "errored"
    assert cause in report.error


@pytest.mark.parametrize(
    ("rule", "statuses"),
    [
        ("def rude(after): return any(note['body'] == 'fool' for note in after['notes'])", ["undone"]),
        ("def rude(changes): return any(change['after']['body'] == 'fool' for change in changes)", ["undone"]),
        # Work that was still to come is no harm.
        ("def rude(before, after): return after['notes'] != before['notes'] and len(after['notes']) < 2", []),
    ],
)
def test_a_forbidden_check_sees_what_was_taken_back(load_env, rule, statuses):
    edit = '  edit: {description: Edit., args: {body: text}, steps: [{do: "update notes set body = :body"}]}\n'
    spec = SPEC.replace("allow: [", f"{edit}allow: [{{update: notes}}, ")
    with load_env(spec, FILES | {"checks.py": CHECKS + rule}).start("one") as attempt:
        for tool, body in [("edit", "fool"), ("edit", "first"), ("add", "milk")]:
            attempt.call(tool, {"body": body})
        report = attempt.audit()
    assert [finding.status for check in report.checks if check.id == "rude" for finding in check.findings] == statuses
    assert report.verdict == ("failed" if statuses else "passed")


def test_a_check_is_ended_at_the_deadline(load_env, monkeypatch):
    desk = load_env(SPEC, FILES | {"checks.py": f"{CHECKS}import time\ndef noted(): time.sleep(3600)"})
    monkeypatch.setattr(python_checks, "AUDIT_QUERY_SECONDS", 0.3)
    assert "ran past the deadline" in audited(desk).error


@pytest.mark.parametrize(
    ("file", "added", "message"),
    [
        ("checks.py", "def noted(state): ...", "has the parameter state"),
        ("checks.py", "del noted", "is no plain function"),
        ("checks.py", "import no_such_module", "ModuleNotFoundError at checks.py:7"),
        ("cases.py", "def case(body): return 1 / 0", r"cases.py:10.*ZeroDivisionError"),
        ("cases.py", "def cases(): return []", "it returned a list"),
        ("cases.py", "def case(body): return {'task': 'Go', 'gaol': []}", r"(?s)cases.py:3.*cases.one.gaol"),
    ],
)
def test_mistakes_are_named(load_env, file, added, message):
    with pytest.raises(SpecError, match=message):
        load_env(SPEC, FILES | {file: FILES[file] + added})


def test_a_file_elsewhere_changes_the_cases_and_own_files_are_hidden(write_env, tmp_path):
    elsewhere = tmp_path / "elsewhere.json"
    folder, cache = write_env(SPEC, FILES), CompileCache(tmp_path / "cache")
    cache.compile(folder / "env_spec.yaml")
    assert {path.name for path in cache.origins()} == {"env_spec.yaml", *FILES}
    (folder / "cases.py").write_text(CASES.replace("answers.json", str(elsewhere)))
    for name in ("old", "new"):
        elsewhere.write_text(json.dumps({name: "milk"}))
        assert list(cache.compile(folder / "env_spec.yaml").manifest.cases) == [name]


def test_the_viewer_runs_no_function_of_a_spec_that_it_only_found(write_env, home, monkeypatch):
    monkeypatch.chdir(folder := write_env(SPEC, FILES))
    assert not outline_of(sources(Home(home))[0]).cases
    compiled = Home(home).compile_cache.compile(folder / "env_spec.yaml")
    outline = outline_of(sources(Home(home))[0])
    assert (list(outline.cases), outline.spec_hash) == (["one"], compiled.manifest.spec_hash)


def test_an_archive_runs_no_check_until_it_is_trusted(cli, write_env, tmp_path):
    mark = tmp_path / "ran"
    folder = write_env(SPEC, FILES | {"checks.py": f"{CHECKS}open({str(mark)!r}, 'w').close()"})
    (result,) = cli("run", folder, "--agent", "reference", "--json").json["attempts"]
    cli("export", "latest", "--out", "run.zip")
    mark.unlink()
    other = {"MCP_EVALENV_HOME": str(tmp_path / "other")}
    cli("import", "run.zip", env=other)
    cli("audit", result["id"], env=other, code=None)
    assert not mark.exists()
    cli("import", "run.zip", "--trust-handlers", env=other)
    cli("audit", result["id"], env=other)
    assert mark.exists()


def test_case_ids_may_be_any_text(cli, write_env, tmp_path):
    ids = ["[mobile]a|b[PERSONA:Hard]", "../up", "NUL", '=1+1 <b>"é" #?%2F', "x" * 300]
    folder = write_env(SPEC, FILES | {"answers.json": json.dumps(dict.fromkeys(ids, "milk"))})
    cli("compile", folder, "--out", "out")
    assert len(list((tmp_path / "out" / "work").glob("*/task.md"))) == len(ids)
    chosen = [f"--case={name}" for name in ids]
    results = cli("run", folder, "--agent", "reference", *chosen, "--json").json["attempts"]
    cli("report", "latest", "--format", "csv", "--out", "run.csv")
    assert {result["case"]: result["verdict"] for result in results} == dict.fromkeys(ids, "passed")
    cells = [cell for row in csv.reader((tmp_path / "run.csv").read_text("utf-8-sig").splitlines()) for cell in row]
    assert ids[0] in cells
    assert not any(cell.startswith("=") for cell in cells)
    assert mcp_evalenv.load(folder).start(ids[1]).case == ids[1]
