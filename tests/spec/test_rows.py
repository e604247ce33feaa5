import json

import pytest

SPEC = """\
version: 1
name: rows
entities:
  t: %s
tools:
  read: {description: Read., steps: [{rows: select * from t}]}
cases:
  plain: {task: Go., goal: [{call: read}]}
  laid: {task: Go., goal: [{call: read}], rows: {t: %s}}
"""
IN_FILE = "{fields: {id: text, n: integer?, j: json?}, rows: {file: t.json}}"


@pytest.fixture
def rows(load_env):
    def read(entity, files=None, laid="[]", case="laid"):
        return load_env(SPEC % (entity, laid), files).start(case).call("read").result

    return read


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("kind", "written", "read"),
    [
        ("text", "1.10", "1.10"),
        ("text", "true", "true"),
        ("text?", "null", None),
        ("integer", '"007"', 7),
        ("integer", "3.0", 3),
        ("number", "1e-3", 0.001),
        ("money", "0.30000000000000004", 0.3),
        ("{type: money, scale: 3}", "1.005", 1.005),
        ("boolean", '"No"', False),
        ("date", "20260302", "2026-03-02"),
        ("datetime", '"2026-03-02T09:00+08:00"', "2026-03-02T01:00:00Z"),
        ("json", '{"b": [1.50, null], "a": "x"}', {"b": [1.5, None], "a": "x"}),
        ("json", '"[1]"', "[1]"),
        ("{type: list, items: date}", '["2026-W10-1"]', ["2026-03-02"]),
        ("{type: object, fields: {a: {type: integer, default: 1}}}", "{}", {"a": 1}),
        ("{type: boolean, default: false}", "null", False),
    ],
)
def test_a_value_is_read_by_its_fields_type(rows, in_file, kind, written, read):
    data = f'[{{"v": {written}}}]'
    entity = f"{{fields: {{id: id, v: {kind}}}, rows: {'{file: t.json}' if in_file else data}}}"
    assert json.dumps(rows(entity, {"t.json": data})) == json.dumps([{"id": 1, "v": read}])


@pytest.mark.parametrize(
    ("kind", "written", "cause"),
    [
        ("integer", "1.5", "whole number"),
        ("integer", "9223372036854775808", "too large"),
        ("money", "1e13", "15 digits"),
        ("money", "1e999999999", "range"),
        ("boolean", "2", "true or false"),
        ("date", '"01/02/2026"', "could be 2026-02-01 or 2026-01-02"),
        ("text", "null", "must not be null"),
        ("text", '"\\ud800"', "surrogate"),
        ("{type: text, max: 2}", '"abc"', "at most 2 characters"),
        ("{type: date, min: 2026-01-01}", '"2025-12-31"', "at least 2026-01-01"),
        ("{pattern: '^A'}", '"BA"', "does not match"),
        ("{type: list, items: integer}", '[1, "x"]', "whole number"),
        ("{references: t}", "9", "t has no row 9"),
        ("number?", "NaN", "NaN is no number"),
        ("json", '{"a": 1, "a": 2}', "duplicate key a"),
        ("text", "'x'", "not valid JSON"),
    ],
)
def test_a_bad_value_in_a_file_is_reported_at_its_own_line(problems, kind, written, cause):
    entity = f"{{fields: {{id: id, v: {kind}}}, rows: {{file: t.json}}}}"
    (problem,) = problems(SPEC % (entity, "[]"), {"t.json": f'[\n{{\n"id": 1,\n"v": §{written}\n}}\n]'})
    assert cause in problem.cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("§", "the file is empty"),
        ('§{"t": [{"id": "a"}]}', "a row under each key"),
        ('{"a": {\n§"id": "b"}}', "under the key a, but its id is b"),
        ('{"a": {},\n§"a": {}}', "duplicate id a"),
        ('[{"id": "a"}]\n§[]', "text after the end"),
        ('[{"id": "a"},\n§{"id": "b"', "not valid JSON"),
        ('§[{"id": "a", "j": ' + "[" * 900 + "]" * 900 + "}]", "nested"),
        ("[§" + ",\n".join(f'{{"id": "{n}", "m": 1}}' for n in range(99)) + "]", "unknown field m"),
    ],
    ids=lambda value: value[:25],
)
def test_a_misshapen_file_gives_one_problem(problems, text, cause):
    (problem,) = problems(SPEC % (IN_FILE, "[{id: z, n: 1}]"), {"t.json": text})
    assert cause in problem.cause


def test_rows_keyed_by_id_keep_their_order(rows):
    found = rows(IN_FILE, {"t.json": '{"z": {"n": 1}, "7": {"id": 7}, "a": {}}'})
    assert [(row["id"], row["n"]) for row in found] == [("z", 1), ("7", None), ("a", None)]


def test_a_cases_rows_change_only_what_they_name_and_only_in_that_case(rows):
    entity = "{key: [a, b], fields: {a: integer, b: date, x: text, y: text?}, rows: %s}"
    entity %= "[{a: 9, b: 2026-01-02, x: p, y: q}, {a: 1, b: 2026-01-02, x: r}]"
    laid = "[{a: 5, b: 2026-01-01, x: new}, {a: '9', b: 20260102, y: null}]"
    seen = {case: [(r["a"], r["x"], r["y"]) for r in rows(entity, None, laid, case)] for case in ("plain", "laid")}
    assert seen == {
        "plain": [(9, "p", "q"), (1, "r", None)],
        "laid": [(9, "p", None), (1, "r", None), (5, "new", None)],
    }


def test_a_reference_takes_the_type_of_a_generated_key_of_any_name_and_may_point_ahead(rows):
    entity = "{fields: {n: id, boss: {references: t, optional: true}}, rows: [{boss: 2}, {}]}"
    assert rows(entity, laid="[{boss: 1}]") == [{"n": 1, "boss": 2}, {"n": 2, "boss": None}, {"n": 3, "boss": 1}]


def test_a_unique_value_cannot_be_repeated_by_a_case(problems):
    (problem,) = problems(SPEC % ("{fields: {id: id, e: {unique: true}}, rows: [{e: a}]}", "[§{e: a}]"))
    assert "duplicate e a" in problem.cause
