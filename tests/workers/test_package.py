import json
import re
import sqlite3
import stat
import time
import zipfile
from contextlib import closing

import pytest
import yaml

import mcp_evalenv
from mcp_evalenv.agents.worker_package import HOLD_THE_TOKEN
from mcp_evalenv.cli.workers import package_attempt
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.spec.loader import PACKAGE_NAMES
from mcp_evalenv.store.home import Home
from support.agent_runs import stored_bytes

URL = "https://evals.example/under/a/prefix"


@pytest.fixture
def attempt(desk, home):
    return mcp_evalenv.load(desk).start("note", home)


@pytest.fixture
def package(home, tmp_path):
    def write(attempt, name="worker"):
        package_attempt(attempt, Home(home), URL, tmp_path / name)
        return tmp_path / name

    return write


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def token_in(folder):
    return json.loads((folder / "attempt.json").read_text())["token"]


def test_it_has_the_task_the_tools_and_the_cases_files(attempt, package, given):
    folder = package(attempt)
    files = contents(folder)
    assert {path.name for path in folder.iterdir()} == {*PACKAGE_NAMES, "inbox", "scans"}
    assert {name: data for name, data in files.items() if "/" in name} == given
    assert (files["task.md"].decode(), files["policy.md"]) == (f"{attempt.task}\n", b"Be kind.\n")
    assert json.loads(files["tools.json"]) == {"tools": attempt.tools}
    assert json.loads(files["mcp.json"])["mcpServers"]["env"] == {
        "type": "http",
        "url": f"{URL}/mcp",
        "headers": {"Authorization": f"Bearer {token_in(folder)}"},
    }
    _, frontmatter, skill = files["SKILL.md"].decode().split("---\n", 2)
    assert set(yaml.safe_load(frontmatter)) == {"name", "description"}
    assert all(part in skill for part in ("./call_tool.sh", "Keep a note.", "Be kind.", *given))


def test_files_with_the_token_are_private(attempt, package):
    folder = package(attempt)
    assert {name for name, data in contents(folder).items() if token_in(folder).encode() in data} == HOLD_THE_TOKEN
    modes = {name: stat.S_IMODE((folder / name).stat().st_mode) for name in HOLD_THE_TOKEN}
    assert modes == {"call_tool.sh": 0o700, "attempt.json": 0o600, "mcp.json": 0o600}


def test_a_zip_has_the_same_files_and_modes(attempt, package, cli, monkeypatch):
    monkeypatch.setenv("EVALENV_TOKEN", attempt.token)
    package(attempt, "worker.zip")
    made = cli("attempt", "package", "latest", "--url", f"{URL}/", "--out", "worker.zip", "--json").json
    folder = package(attempt)
    with zipfile.ZipFile(made["out"]) as archive:
        assert {name: archive.read(name) for name in made["files"]} == contents(folder)
        assert archive.getinfo("call_tool.sh").external_attr >> 16 == stat.S_IFREG | 0o700
        assert archive.getinfo("outputs/").is_dir()
    assert stat.S_IMODE(folder.with_suffix(".zip").stat().st_mode) == 0o600
    assert token_in(folder) == attempt.token


def test_a_further_token_works_beside_the_first_until_the_finish(attempt, package, home, monkeypatch):
    other = attempt.fork()
    monkeypatch.setenv("EVALENV_TOKEN", other.token)
    tokens = {attempt.token, token_in(package(attempt)), token_in(package(attempt))}
    attempts = Home(home).attempts
    assert [attempts.opened_by(token).id for token in tokens] == [attempt.id] * 3
    assert not any(token.encode() in stored_bytes(home) for token in tokens)
    attempt.finish()
    assert not any(map(attempts.opened_by, tokens))
    with pytest.raises(EvalEnvError, match="is finished"):
        package(attempt, "late")


def test_a_further_token_expires_with_the_first(desk, package, home, monkeypatch):
    attempt = mcp_evalenv.load(desk).start("note", home, ttl=60)
    token, later = token_in(package(attempt)), time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert Home(home).attempts.opened_by(token) is None
    with pytest.raises(EvalEnvError, match="has expired"):
        package(attempt, "late")


@pytest.mark.parametrize("name", ["notes.txt", "task.md", "attempt.json", "outputs/report.txt", "inbox/信 1.txt"])
def test_a_folder_with_other_content_is_left_alone(attempt, package, name):
    folder = package(attempt)
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(EvalEnvError, match="holds something other"):
        package(attempt)
    assert contents(folder) == before


def test_a_file_or_another_attempts_package_is_left_alone(attempt, package, tmp_path):
    for name in ("file", "file.zip"):
        (tmp_path / name).write_text("mine")
    for name in ("other", "other.zip"):
        package(attempt.fork(), name)
    for name in ("file", "file.zip", "other", "other.zip"):
        with pytest.raises(EvalEnvError, match="holds something other"):
            package(attempt, name)


def texts_in(data):
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return {text for part in data for text in texts_in(part)}
    return {data} if isinstance(data, str) else set()


@pytest.mark.parametrize("name", bundled_environments())
def test_no_bundled_case_gives_away_an_answer(name, package, home, tmp_path):

    env = mcp_evalenv.load(name)
    compiled = loaded_env_of(env).compiled
    manifest = compiled.manifest
    with closing(sqlite3.connect(f"{compiled.template.as_uri()}?immutable=1", uri=True)) as seed:
        rows = [list(row) for entity in manifest.entities for row in seed.execute(f'select * from "{entity}" limit 50')]
    steps = [step.model_dump() for tool in manifest.tools.values() for step in tool.steps or ()]
    (tmp_path / "bare").mkdir()
    bare = {"version": 1, "name": "x", "tools": {"x": {"description": "x", "steps": [], "returns": "1"}}}
    bare["cases"] = {"x": {"task": "x", "goal": [{"call": "x"}]}}
    (tmp_path / "bare/env_spec.yaml").write_text(json.dumps(bare))
    boilerplate = b"".join(contents(package(mcp_evalenv.load(tmp_path / "bare").start("x", home))).values()).decode()
    for case, stored in manifest.cases.items():
        with env.start(case, home) as attempt:
            public = "\n".join([name, attempt.task, attempt.policy, *texts_in(attempt.tools), boilerplate])
            public += json.dumps(attempt.tools, ensure_ascii=False)
            packaged = b"\n".join(contents(package(attempt, f"of-{case}")).values()).decode()
        answers = texts_in([case, stored, steps, rows])
        secrets = {text for text in answers if len(text) >= 6 and text.strip() not in public}
        assert len(secrets) > 10
        assert not {text for text in secrets if text in packaged}, case
        assert not re.search(r"(?i)\b(select \*|insert into|update \w+ set)\b", packaged), case
