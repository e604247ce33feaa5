import jsonschema
import pytest

import mcp_evalenv

SPEC = """\
version: 1
name: handled
tools:
  f:
    description: Do it.
    args: {n: integer?}
    handler: tools.py:f
cases:
  one: {task: Go., goal: [{call: f}]}
"""


def result(env):
    call = env.start("one").call("f")
    assert call.outcome == "ok"
    return call.result


def test_an_offered_schema_repeats_in_words_what_clients_strip(load_env):
    args = """
      amount: {type: money, min: 0.01, description: What to pay}
      day: {type: date, max: 2026-12-31, optional: true}
      code: {type: text, min: 1, pattern: '^[A-Z]+$', default: A}
      any_list: list?
      legs: {type: list, items: {type: object, fields: {to: {enum: [x, y]}}}}"""
    spec = SPEC.replace(" {n: integer?}", args).replace("handler: tools.py:f", "steps: []\n    returns: .code")
    schema = load_env(spec).start("one").tools[0]["input_schema"]
    jsonschema.Draft202012Validator.check_schema(schema)
    assert (schema["required"], schema["additionalProperties"]) == (["amount", "legs"], False)
    assert {name: part.get("description") for name, part in schema["properties"].items()} == {
        "amount": "What to pay. An amount in major units, with at most 2 decimals. At least 0.01.",
        "day": "A date as YYYY-MM-DD. At most 2026-12-31.",
        "code": 'At least 1 character. Default: "A". Must match the regular expression ^[A-Z]+$',
        "any_list": None,
        "legs": None,
    }
    assert schema["properties"]["any_list"] == {"type": "array", "items": {}}
    assert schema["properties"]["legs"]["items"]["properties"] == {"to": {"type": "string", "enum": ["x", "y"]}}


def test_an_input_schema_is_offered_as_written(load_env):
    raw = "input_schema: {properties: {n: {$ref: '#/$defs/n'}}, $defs: {n: {type: integer, default: 4}}}"
    env = load_env(SPEC.replace("args: {n: integer?}", raw), {"tools.py": "def f(ctx, n): return n"})
    assert env.start("one").tools[0]["input_schema"]["properties"] == {"n": {"$ref": "#/$defs/n"}}
    assert result(env) == 4


def test_what_a_schema_allows_is_no_compile_error(load_env):
    raw = "input_schema: {properties: {n: {type: number, multipleOf: 0.01}}, additionalProperties: true}"
    spec = SPEC.replace("args: {n: integer?}", raw).replace("handler: tools.py:f", "steps: []\n    returns: .other")
    env = load_env(spec.replace("task: Go.", "task: Go., reference: [{call: f, args: {n: 19.99}}]"))
    assert env.start("one").call("f", {"n": 19.99, "other": 1}).result == 1


def test_a_chat_only_environment_is_audited_on_its_replies(load_env):
    attempt = load_env("{version: 1, name: chat, cases: {hi: {task: Hi., goal: [{reply: hello}]}}}").start("hi")
    assert (attempt.tools, attempt.audit().verdict) == ([], "failed")
    attempt.say("Hello!")
    assert attempt.audit().verdict == "passed"


def test_two_environments_keep_their_modules_apart(load_env):
    code = (
        "import helpers\nfrom lib.more import B\ndef f(ctx, n):\n  from . import late\n  return helpers.A + B + late.C"
    )
    envs = [
        load_env(SPEC, {"tools.py": code, "helpers.py": f"A = {n}", "lib/more.py": f"B = {n}", "late.py": f"C = {n}"})
        for n in (1, 10)
    ]
    assert [result(env) for env in envs] == [3, 30]


@pytest.mark.parametrize(
    "path",
    ["HERE / 'data/a.txt'", "HERE / 'data' / NAME", "HERE / f'data/{NAME}'", "Path(os.path.join(HERE, 'data', NAME))"],
)
def test_an_attempt_keeps_the_code_and_data_that_it_started_with(write_env, home, path):
    code = "import os\nfrom pathlib import Path\nHERE, NAME = Path(__file__).parent, 'a' + '.txt'\n"
    folder = write_env(SPEC, {"tools.py": f"{code}def f(ctx, n): return ({path}).read_text()", "data/a.txt": "old"})
    started = mcp_evalenv.load(folder, home).start("one", home)
    (folder / "data/a.txt").write_text("new")
    assert result(mcp_evalenv.load(folder, home)) == "new"
    (folder / "tools.py").unlink()
    assert mcp_evalenv.open_attempt(started.id, home).call("f").result == "old"


@pytest.mark.parametrize(
    ("handler", "files", "cause"),
    [
        ("§tools.f", {}, "not FILE.py:FUNCTION"),
        ("§tools.py:f", {}, "there is no file tools.py"),
        ("§my.tools.py:f", {"my.tools.py": ""}, "a dot in its path"),
        ("§tools.py:f", {"tools.py": "def g(ctx, n): ..."}, "has no function f"),
        ("§tools.py:f", {"tools.py": "def f(n): ..."}, "cannot take the tool's arguments"),
        ("§tools.py:f", {"tools.py": "def f(ctx, n, m): ..."}, "cannot take the tool's arguments"),
        ("§tools.py:f", {"tools.py": "async def f(ctx, n): ..."}, "plain function"),
        ("§tools.py:f", {"tools.py": "def f(ctx, n): yield n"}, "plain function"),
        ("tools.py:f", {"tools.py": "\n§def f(:"}, "not valid Python"),
        ("tools.py:f", {"tools.py": "import more", "more.py": "\n§x = = 1"}, "not valid Python"),
        ("tools.py:f", {"tools.py": "import more", "more.py": "\n§1 / 0"}, "ZeroDivisionError"),
        ("tools.py:f", {"tools.py": "\n§import not_installed"}, "No module named 'not_installed'"),
        ("tools.py:f", {"tools.py": "\n§raise SystemExit(3)"}, "SystemExit"),
    ],
)
def test_a_broken_handler_is_reported_beside_other_problems(problems, handler, files, cause):
    found = problems(SPEC.replace("tools.py:f", handler).replace("{call: f}", "§{call: g}"), files)
    assert any(cause in problem.cause for problem in found)


def test_a_python_default_that_never_applies_gets_a_warning(compiled):
    (warning,) = compiled(SPEC, {"tools.py": "def f(ctx, n=5): ..."}).manifest.warnings
    assert "default for n never applies" in warning[3]


def test_an_unknown_tool_lists_the_tools_in_their_written_order(edited, problems):
    more = "".join(f"  {name}: {{description: A., steps: [{{rows: select 1}}]}}\n" for name in "fedcba")
    (found,) = problems(edited("forbid:\n", f"{more}forbid:\n  - {{call: zzz}}§\n"))
    assert found.mend == "Tools: pay, list_orders, f, e, d, c, b, a"
