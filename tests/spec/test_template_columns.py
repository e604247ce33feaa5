import pytest

from mcp_evalenv import SpecError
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
