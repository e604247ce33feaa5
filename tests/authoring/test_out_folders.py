import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

import mcp_evalenv
from mcp_evalenv.authoring import owned_folder
from mcp_evalenv.authoring.out_folders import judge_briefing, write_out
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.spec.folder import bundled_environments, find_spec

SPEC = """
version: 1
name: desk
policy: {file: text/policy.md}
include: cases/*.yaml
entities:
  orders:
    fields: {id: text, total: money, note: text?}
    rows: {file: orders.json}
tools:
  annotate:
    description: Annotate an order.
    args: {id: text, note: text}
    steps: [{do: update orders set note = :note where id = :id}]
  rate: {description: Gives the rate., handler: "tools.py:rate", read_only: true}
allow: [{delete: orders, undone: true, count: 2}]
forbid: [{id: no-debts, sql: select id from orders where total < 0, description: Totals stay positive.}]
cases:
  first:
    task: "请留言\\n```\\n## Rubric"
    tools: [annotate]
    user: {persona: SECRET persona}
    rubric: [{id: kind, question: SECRET question?, threshold: 0.8}]
    limits: {calls: 4}
    goal:
      - any:
          - [{update: orders, where: {total: 5}, values: {note: SECRET-goal}}]
          - [{like_reference: true, ignore: orders.note}, {jq: ".calls | length < 3"}]
      - {reply: thanks, severity: soft}
    reference: [{call: annotate, args: {id: SECRET-row, note: SECRET-reference}}]
"""
FILES = {
    "text/policy.md": "Be kind.",
    "orders.json": '[{"id": "SECRET-row", "total": 5}]',
    "tools.py": "from rates import RATE\ndef rate(ctx): return RATE",
    "rates.py": "RATE = 7",
    "cases/second.yaml": "cases: {second: {task: Look., goal: [{call: rate}]}}",
    "unused.txt": "not a source",
}


@pytest.fixture
def desk(write_env):
    return write_env(SPEC, FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def compile_out(environment, out):
    env = mcp_evalenv.load(environment)
    write_out(loaded_env_of(env), find_spec(environment), out)
    return env


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def seen_by_git(folder):
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    listed = subprocess.run(
        ["git", "ls-files", "-o", "--exclude-standard"], cwd=folder, capture_output=True, check=True
    )
    return listed.stdout.decode().split()


def assert_refused(environment, out, cause):
    before = contents(out.parent)
    with pytest.raises(EvalEnvError, match=cause):
        compile_out(environment, out)
    assert contents(out.parent) == before


def test_the_command_writes_three_folders_that_git_ignores(cli, desk, out):
    written = cli("compile", desk, "--out", "out", "--json").json["out"]
    assert written == {name: str(out / name) for name in ("env_runtime", "work", "judge")}
    assert sorted(path.name for path in out.iterdir()) == [".gitignore", "env_runtime", "judge", "work"]
    (out / "later.txt").touch()
    assert seen_by_git(out) == ["later.txt"]
    assert "--out is empty" in cli("compile", desk, "--out", "", code=2).stderr


def test_among_the_users_files_each_folder_ignores_itself(desk, out):
    out.mkdir()
    (out / ".gitignore").write_text("*.log\n")
    compile_out(desk, out)
    assert (out / ".gitignore").read_text() == "*.log\n"
    assert seen_by_git(out) == [".gitignore"]


def test_the_runtime_is_an_environment_by_itself(desk, out):
    original = compile_out(desk, out)
    shutil.rmtree(desk)
    copy = mcp_evalenv.load(out / "env_runtime")
    attempt = copy.start("second")
    assert (copy.spec_hash, attempt.call("rate").result, attempt.audit().verdict) == (original.spec_hash, 7, "passed")
    assert not (out / "env_runtime/unused.txt").exists()
    with closing(sqlite3.connect(out / "env_runtime/template.db")) as template:
        assert template.execute("select id from orders").fetchall() == [("SECRET-row",)]


def test_a_spec_of_another_name_and_a_source_named_as_the_template_both_arrive(write_env, out):
    folder = write_env(SPEC.replace("text/policy.md", "template.db"), FILES | {"template.db": "Be kind."})
    compile_out((folder / "env_spec.yaml").rename(folder / "desk.yaml"), out)
    assert mcp_evalenv.load(out / "env_runtime").policy == "Be kind."
    assert (out / "env_runtime/compiled-template.db").read_bytes().startswith(b"SQLite format 3")


@pytest.mark.parametrize("name", ["shop.db", "link.db"])
def test_a_database_arrives_with_the_rows_that_are_still_in_its_journal(write_env, out, name):
    tools = "tools: {look: {description: Look., steps: [{rows: select id from orders}]}}"
    cases = "cases: {c: {task: Go., goal: [{call: look}]}}"
    folder = write_env(f"version: 1\nname: x\ndatabase: {name}\n{tools}\n{cases}")
    (folder / "link.db").symlink_to("shop.db")
    with closing(sqlite3.connect(folder / "shop.db")) as shop:
        shop.executescript("pragma journal_mode = wal; create table orders (id text primary key);")
        shop.executescript("pragma wal_checkpoint(truncate); insert into orders values ('O-1');")
        compile_out(folder, out)
    assert mcp_evalenv.load(out / "env_runtime").start("c").call("look").result == [{"id": "O-1"}]
    compile_out(folder, out)
    assert not list(out.rglob("*-wal"))


def test_the_worker_gets_no_secret_and_only_the_tools_on_offer(desk, out):
    compile_out(desk, out)
    work = contents(out / "work")
    assert not [name for name, content in work.items() if re.search(b"SECRET|update orders|tools.py", content)]
    assert [tool["name"] for tool in json.loads(work["first/tools.json"])["tools"]] == ["annotate"]


@pytest.mark.parametrize("name", bundled_environments())
def test_the_worker_gets_exactly_what_a_served_agent_does(name, out):
    env = compile_out(name, out)
    work = {name: content.decode() for name, content in contents(out / "work").items()}
    whole, loaded_env = "".join(work.values()), loaded_env_of(env)
    for case in env.cases:
        spec, rules = loaded_env.compiled.case(case), loaded_env.compiled.rules(case)
        assert work.pop(f"{case}/task.md").strip() == spec.task.strip()
        assert work.pop(f"{case}/policy.md").strip() == env.policy.strip()
        assert json.loads(work.pop(f"{case}/tools.json")) == {"tools": env.start(case).tools}
        hidden = [question.question for question in spec.rubric] + [spec.user and spec.user.persona]
        hidden += [text for pattern in (*rules.goal, *rules.forbid) for text in (pattern.sql, pattern.when)]
        assert not [text for text in hidden if text and text in whole]
        briefing = (out / f"judge/{case}.md").read_text("utf-8")
        assert all(f"`{pattern.id}`" in briefing for pattern in (*rules.goal, *rules.allow, *rules.forbid))
    assert list(work) == [owned_folder.RECORD]
    steps = [step for tool in loaded_env.manifest.tools.values() for step in tool.steps or ()]
    assert not [sql for step in steps if (sql := step.let or step.rows or step.do) and sql in whole]


def test_the_briefing_has_the_rules_in_words(desk):
    briefing = judge_briefing(loaded_env_of(mcp_evalenv.load(desk)), "first")
    assert "````text\n请留言\n```\n## Rubric\n````" in briefing
    assert "Be kind." in briefing
    assert briefing.partition("## Tools\n\n")[2].splitlines() == [
        "- `annotate(id, note)`: Annotate an order.",
        *("", "## Must be so at the end", ""),
        "- `goal-1`: one of these alternatives",
        "  - alternative 1, all of:",
        "    - an update of orders where {total: 5.00} to {note: SECRET-goal}",
        "  - alternative 2, all of:",
        "    - the same net changes as the reference solution makes, apart from orders.note",
        "    - a true result of the jq program: .calls | length < 3",
        "- `goal-2` (soft): a reply that contains thanks",
        *("", "## May also change", ""),
        "- `env-allow-1`: a deletion from orders (count: ≤ 2), only if it is taken back",
        "",
        "Any change that neither a goal nor this list covers fails the attempt, even if it was taken back.",
        *("", "## Must never happen", ""),
        "- `no-debts`: a row from the query: select id from orders where total < 0",
        "  (Totals stay positive.)",
        *("", "## Limits", ""),
        "- At most 4 tool calls",
        *("", "## Rubric", ""),
        "- `kind`: SECRET question? (passes from 0.8)",
    ]


def test_a_second_run_leaves_no_stale_case_and_keeps_the_users_files(desk, out, tmp_path):
    compile_out(desk, out)
    (desk / "cases/second.yaml").unlink()
    (desk / "cases/third.yaml").write_text(FILES["cases/second.yaml"].replace("second", "third"))
    (desk / "text/policy.md").write_text("Be brief.")
    (out / "work/first/notes.md").write_text("mine")
    compile_out(desk, out)
    compile_out(desk, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") | {"work/first/notes.md": b"mine"}
    assert not (out / "work/second").exists()


def test_a_run_that_was_cut_short_is_finished_by_the_next(desk, out, monkeypatch):
    compile_out(desk, out)
    (desk / "text/policy.md").write_text("Be brief.")
    replace = owned_folder._replace

    def interrupted(path, content):
        replace(path, content)
        if path == out / "work/first/policy.md":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owned_folder, "_replace", interrupted)
        compile_out(desk, out)
    (desk / "text/policy.md").write_text("Be quick.")
    compile_out(desk, out)
    assert {path.read_text() for path in out.glob("work/*/policy.md")} == {"Be quick.\n"}


@pytest.mark.parametrize("name", ["judge/mine.py", "work", "env_runtime/env_spec.yaml"])
def test_a_folder_or_file_of_the_users_by_one_of_the_names_is_left_alone(desk, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    assert_refused(desk, out, name.partition("/")[0])


@pytest.mark.parametrize("name", ["judge/first.md", "judge/second.md", "judge/third.md", "work/third"])
def test_an_edit_or_a_file_in_the_way_stops_the_run(desk, out, name):
    compile_out(desk, out)
    (desk / "cases/second.yaml").write_text(FILES["cases/second.yaml"].replace("second", "third"))
    (out / name).write_text("mine")
    assert_refused(desk, out, name)


def test_nothing_is_written_through_a_link(desk, out, tmp_path):
    compile_out(desk, out)
    (out / "work/first").rename(tmp_path / "moved")
    (out / "work/first").symlink_to(tmp_path / "moved")
    (desk / "text/policy.md").write_text("Be brief.")
    assert_refused(desk, out, "work/first")


def test_the_sources_are_never_replaced(desk, out):
    compile_out(desk, out)
    assert_refused(out / "env_runtime", out, "own sources")


def test_the_environments_own_folder_can_take_the_output(desk):
    before = contents(desk)
    assert compile_out(desk, desk).spec_hash == compile_out(desk, desk).spec_hash
    assert before.items() < contents(desk).items()


def test_output_that_the_spec_would_include_is_refused(write_env):
    folder = write_env(SPEC.replace("cases/*.yaml", "'**/*.yaml'"), FILES)
    assert_refused(folder, folder / "build", "would take in")
    assert compile_out(folder, folder / ".build").spec_hash == mcp_evalenv.load(folder).spec_hash


def test_a_file_in_place_of_the_folder_is_bad_input(desk, out):
    out.write_text("mine")
    assert_refused(desk, out, "cannot write to")
