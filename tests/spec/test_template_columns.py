import pytest

from mcp_evalenv import SpecError
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.runtime.scripts import NamedResults
from support.shop import SHOP

TEMPLATE = """
cases:
  it-{{id}}:
    for_each: select id, %s from orders where id = 'A-1'
    task: Refund %s.
    goal: [{insert: refunds}]
"""


@pytest.mark.parametrize(("column", "name"), [("count(*)", "count(*)"), ('total as "Order total"', "Order total")])
def test_a_column_that_no_placeholder_can_name_is_refused(load_env, column, name):
    with pytest.raises(SpecError, match="would not be filled"):
        load_env(SHOP + TEMPLATE % (column, f"{{{{{name}}}}}"))


def test_a_computed_number_has_no_binary_noise_and_other_braces_stay(load_env):
    env = load_env(SHOP + TEMPLATE % ("0.1 * 3 as part", "{{part}} {{a b}}"))
    assert env.start("it-A-1").task == "Refund 0.3 {{a b}}."


def test_a_template_that_a_function_returns_is_filled_inside_its_lists(load_env):
    cases = """
    def cases():
        rules = {"goal": [{"reply": "done"}], "forbid": [{"reply": "{{id}}"}]}
        return {"it-{{id}}": {"for_each": "select id from orders where id = 'A-1'", "task": "Name no id.", **rules}}
    """
    attempt = load_env(SHOP + "\ninclude: [cases.py:cases]", {"cases.py": cases}).start("it-A-1")
    attempt.finish("A-1 is done.")
    assert attempt.audit().verdict == "failed"


@pytest.mark.parametrize(
    "script", ["reference: %s", "examples: [{name: one, verdict: passed, script: %s}]"], ids=["reference", "example"]
)
def test_a_value_stays_data_in_args_from(write_env, script):
    steps = """[{call: refund, args_from: {order_id: '"{{word}}!"'}, args: {amount: 1}}]"""
    spec = SHOP + TEMPLATE % (r"""'6" \(1)' as word""", "it") + "    " + script % steps
    case = CompileCache.temporary().compile(write_env(spec) / "env_spec.yaml").case("it-A-1")
    (step,) = case.reference or case.examples[0].script
    assert NamedResults().filled(step).args["order_id"] == r'6" \(1)!'
