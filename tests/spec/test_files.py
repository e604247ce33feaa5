import pytest

import mcp_evalenv
from mcp_evalenv import SpecError

CHINESE = """\
version: 1
name: 退款台
policy: {file: 规则.md}
entities:
  订单: {key: 编号, fields: {编号: text, 状态: {enum: [已付, 已退]}}, rows: {file: 订单.json}}
tools:
  refund:
    description: 退款。
    args: {编号: text}
    steps:
      - do: |
          update 订单 set 状态 = '已退'
          where 编号 = :编号
        else: "没有订单{编号}。"
cases:
  全额退款:
    task: 请退款，谢谢。
    goal: [{update: 订单, values: {状态: 已退}}]
"""
FILES = {"规则.md": "先查\n后退\n", "订单.json": '[\n{"编号": "甲", "状态": "已付"}]'}
ROWS = "    rows:\n      - {id: O-1, total: 5}\n      - {id: O-2, total: 7.25}\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_read_the_same_however_they_were_saved(load_env, encoding, newline):
    saved = {name: text.replace("\n", newline).encode(encoding) for name, text in (FILES | {"": CHINESE}).items()}
    attempt = load_env(saved.pop(""), saved).start("全额退款")
    assert (attempt.policy, attempt.task) == ("先查\n后退\n", "请退款，谢谢。")
    assert attempt.call("refund", {"编号": "乙"}).error.message == "没有订单乙。"
    attempt.call("refund", {"编号": "甲"})
    assert attempt.audit().verdict == "passed"


def test_an_older_encoding_is_named_and_not_guessed(load_env):
    with pytest.raises(SpecError, match=r"(?s)env_spec.yaml:2: not UTF-8.*GBK"):
        load_env(CHINESE.encode("gbk"), FILES)


@pytest.mark.parametrize("way", ["../out", "{outside}/out", "link", "door/out", "deep/../link"])
@pytest.mark.parametrize(
    ("old", "new", "suffix"),
    [
        ("policy: Be kind.", "policy: {file: 'WAY'}", ".md"),
        ("policy: Be kind.", "include: 'WAY'", ".yaml"),
        (ROWS, "    rows: {file: 'WAY'}\n", ".json"),
        ("steps:\n      - rows: select * from orders", "handler: 'WAY:f'", ".py"),
    ],
    ids=["policy", "include", "rows", "handler"],
)
def test_no_path_leads_out_of_the_folder(edited, write_env, tmp_path, way, old, new, suffix):
    (tmp_path / f"out{suffix}").write_text("{}")
    folder = write_env(edited(old, new.replace("WAY", way.format(outside=tmp_path) + suffix)), {"a/b/c": ""})
    (folder / f"link{suffix}").symlink_to(tmp_path / f"out{suffix}")
    (folder / "door").symlink_to(tmp_path)
    (folder / "deep").symlink_to(folder / "a/b")
    with pytest.raises(SpecError) as raised:
        mcp_evalenv.load(folder)
    assert ["outside the environment's folder" in problem.cause for problem in raised.value.problems] == [True]


def test_included_files_are_merged_in_name_order(edited, load_env):
    case = "cases: {%s: {task: {file: task.md}, goal: [{call: pay}]}}"
    files = {"more/b.yaml": case % "b", "more/a.yaml": case % "a", "task.md": "Pay.", ".home/c.yaml": case % "a"}
    env = load_env(edited("policy: Be kind.", "include: '**/*.yaml'"), files)
    assert env.cases == ["one", "a", "b"]
    assert env.start("b").task == "Pay."


def test_a_problem_in_an_included_file_names_that_file(edited, problems):
    more = "§policy: x\ncases:\n  §one: {}\n  two:\n    task: Go.\n    §goal: [{call: py}]"
    found = problems(edited("policy: Be kind.", "include: [more.yaml]"), {"more.yaml": more})
    assert "env_spec.yaml:38" in found[1].mend


@pytest.mark.parametrize("name", ["rows.ods", "rows.parquet", "rows"])
def test_other_row_formats_are_refused(edited, problems, name):
    (problem,) = problems(edited(ROWS, f"    §rows: {{file: {name}}}\n"), {name: ""})
    assert "not supported" in problem.cause and ".csv" in problem.mend
