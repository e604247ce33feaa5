import json
import re

import apsw
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evalenv_audit.patterns.jq_program import run_jq
from mcp_evalenv import SpecError
from mcp_evalenv.compiler.placeholders import Value, fill_jq, fill_regex, fill_sql
from mcp_evalenv.runtime.environment import loaded_env_of

NAMES = ["Ann", "O'Neil", 'x" or "1', "a.*", "{{name}}", "../up", "\\(1)", "名", "n" * 300]
ROWS = [{"id": n, "name": name, "owed": 1.5, "extra": {"not": n}} for n, name in enumerate(NAMES)]
WORLD = f"""\
version: 1
name: people
entities:
  people:
    fields: {{id: integer, name: text, owed: money, extra: json, note: text?}}
    rows: {json.dumps(ROWS, ensure_ascii=False)}
tools:
  note:
    description: Leave a note.
    args: {{id: integer, text: text, extra: json?}}
    steps: [do: "update people set note = :text where id = :id"]
cases:
"""
EVERYWHERE = """\
  note-{{name}}:
    for_each: select * from people order by id
    task: "{{name}} owes {{owed}}."
    rows: {people: [{id: "{{id}}", note: "was {{name}}"}]}
    user: {script: ["I am {{name}}."]}
    rubric: ["Polite to {{name}}?"]
    judge: {prompt: "Grade {{task}}."}
    metadata: {id: "{{id}}", note: "{{note}}"}
    goal:
      - {id: row, update: people, where: {id: "{{id}}"}, values: {note: {regex: "^{{name}}$"}}}
      - {id: sql, sql: "select 1 from people where note = {{name}} and note || '!' = '{{name}}!'"}
      - {id: jq, jq: '.calls[0].args.text | . == {{name}} and "<\\(.)" == "<{{name}}"'}
      - {id: object, call: note, args: {extra: "{{extra}}"}}
    reference: [{call: note, args: {id: "{{id}}", text: "{{name}}", extra: "{{extra}}"}}]
"""


def test_the_documented_template_expands_and_is_proven(documented, write_env, cli):
    proof = cli("check", write_env(documented("for_each")), "--strict", "--json").json
    assert [(case["case"], case["ok"]) for case in proof["cases"]] == [("cancel-O-1", True), ("cancel-O-3", True)]
    assert proof["mutants"]["caught"] > 0


def test_each_instance_passes_with_its_own_values_and_no_others(load_env):
    env = load_env(WORLD + EVERYWHERE)
    assert all(re.fullmatch(r"note-[\w-]{1,40}", case) for case in env.cases)
    for case_id, row in zip(env.cases, ROWS, strict=True):
        case, name = loaded_env_of(env).compiled.case(case_id), row["name"]
        assert (case.task, case.user.script) == (f"{name} owes 1.50.", [f"I am {name}."])
        assert (case.rubric[0].question, case.judge.prompt) == (f"Polite to {name}?", "Grade {{task}}.")
        assert case.metadata == {"id": row["id"], "note": None}
        right, wrong = env.start(case_id), env.start(case_id)
        right.call("note", case.reference[0].args)
        assert right.audit().verdict == "passed"
        assert right.audit().changes[0].before["note"] == f"was {name}"
        wrong.call("note", {"id": row["id"], "text": "abc", "extra": "other"})
        assert not any(check.passed for check in wrong.audit().checks if check.kind == "goal")


def test_an_id_depends_on_no_other_row(load_env):
    template = "  c-{{name}}: {for_each: 'select name from people where id %s', task: Hi, goal: [reply: hi]}\n"
    few, all_of_them = load_env(WORLD + template % "= 1").cases, load_env(WORLD + template % ">= 0").cases
    assert few == [all_of_them[1]] and few[0].startswith("c-O-Neil-") and all_of_them[0] == "c-Ann"


@given(st.text(st.sampled_from("'\"\\(){}[]#-*/.$^|\n é名😀a"), min_size=1) | st.integers(-9, 9))
@example("{{x}}")
def test_data_stays_data(value):
    values, text = {"x": Value(value, value)}, str(value)
    sql = fill_sql("select {{x}}, 'it''s {{x}}' -- {{x}}\n, 0-{{x}} is not null /* {{x}} */", values)
    assert apsw.Connection(":memory:").execute(sql).fetchall() == [(value, f"it's {text}", 1)]
    program = fill_jq('[{{x}}, # "{{x}}\n "\\"{{x}}\\(("<{{x}}") + ({{x}} | tostring))", {{x}}]', values)
    assert run_jq(program, None) == [value, f'"{text}<{text}{text}', value]
    pattern = fill_regex(r"[]a]\[{{x}}{2}", values)
    assert re.fullmatch(pattern, f"a[{text}{text}") and not re.fullmatch(pattern, f"a[{text}{'z' * len(text)}")


MANY = "with recursive n(id) as (select 1 union all select id + 1 from n limit %d) select id from n"


@pytest.mark.parametrize(
    ("change", "line", "words"),
    [
        ({"query": "select id from people where 0"}, 14, "selects no rows"),
        ({"query": MANY % 10_001}, 14, "the limit is 10,000"),
        ({"query": "select idd from people"}, 14, "no such column"),
        ({"query": "delete from people returning id"}, 14, "expected a select"),
        ({"query": "select json(name) as id from people"}, 14, "the query failed"),
        ({"query": "select id, name as id from people"}, 14, "two columns"),
        ({"query": "select x'00' as id"}, 14, "blob"),
        ({"id": "c-{{owed}}"}, 13, "duplicate case id"),
        ({"id": "c"}, 13, "needs a placeholder"),
        ({"id": "c\t{{id}}"}, 13, "printable text"),
        ({"id": "c-{{note}}"}, 13, "note is null"),
        ({"task": "Hi {{nmae}} {{nmae}}"}, 15, "unknown placeholder {{nmae}}"),
        ({"task": "Hi {{note}}"}, 15, "note is null, which cannot be written into text (in c-0)"),
        ({"goal": '{update: people, where: {id: "{{name}}"}}'}, 16, "(in c-0)"),
        ({"goal": '{reply: {regex: "[{{name}}]"}}'}, 16, "inside […]"),
        ({"goal": """{sql: 'select "{{name}}"'}"""}, 16, "cannot be a name"),
        ({"goal": "{call: nope}"}, 16, "unknown tool"),
    ],
)
def test_a_mistake_is_reported_once_at_its_line(load_env, change, line, words):
    parts = {"id": "c-{{id}}", "query": "select * from people", "task": "Hi", "goal": "reply: hi"} | change
    with pytest.raises(SpecError) as raised:
        load_env(WORLD + "  {id}:\n    for_each: {query}\n    task: {task}\n    goal: [{goal}]\n".format(**parts))
    (problem,) = raised.value.problems
    assert problem.line == line and words in problem.cause


def test_an_instance_may_not_replace_a_written_case(load_env):
    template = "  c-{{id}}: {for_each: select id from people, task: Hi, goal: [reply: hi]}\n"
    with pytest.raises(SpecError, match="duplicate case id"):
        load_env(WORLD + template + "  c-3: {task: Hi, goal: [reply: hi]}\n")


def test_a_warning_is_given_once_for_hundreds_of_cases(load_env):
    env = load_env(
        WORLD + f"  c-{{{{id}}}}: {{for_each: '{MANY % 200}', task: Hi, goal: [reply: hi], allow: [reply: x]}}"
    )
    assert len(env.cases) == 200 and len(loaded_env_of(env).manifest.warnings) == 1


def test_a_judges_prompt_is_checked_at_its_line(load_env):
    with pytest.raises(SpecError, match=r"(?s)env_spec.yaml:16: .*judge.prompt: .*unknown placeholder.*evidence"):
        load_env(WORLD + "  c:\n    task: Hi\n    goal: [reply: hi]\n    judge: {prompt: 'See {{evidenc}}'}\n")
