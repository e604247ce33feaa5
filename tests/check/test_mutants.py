import pytest

import mcp_evalenv
from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.spec.models import ScriptStep
from support.paths import outside_data
from support.shop import shop

REFUND = """
task: Refund order A-1 in full.
reference:
  - {call: get_order, args: {order_id: A-1}}
  - {call: refund, args: {order_id: A-1, amount: 20, note: as asked}}
  - say: Refunded.
"""
TIGHT = "{insert: refunds, values: {order_id: A-1, amount: 20, way: card}}"


def survivors(proof):
    return [problem for problem in proof.problems if problem.kind == "mutant_survives"]


def test_a_tight_case_catches_every_mutant_and_has_no_problem(prove):
    proof = prove(f"{REFUND}goal: [{TIGHT}]", strict=True)
    assert (proof.ok, proof.problems, proof.mutants.survived) == (True, [], 0)
    assert proof.mutants.caught >= 15


@pytest.mark.parametrize(
    ("goal", "detail", "mend"),
    [
        ("{insert: refunds, values: {amount: 20, way: card}}", "order_id A-2 in place of A-1", "refunds.order_id"),
        ("{insert: refunds, values: {order_id: A-1, way: card}}", "amount 19.99 in place of 20.00", "refunds.amount"),
        ("{insert: refunds, values: {order_id: A-1, amount: {gte: 20}, way: card}}", "amount 20.01", "refunds.amount"),
        ("{insert: refunds, values: {order_id: A-1, amount: 20}}", "way voucher in place of card", "refunds.way"),
        (TIGHT[:-1] + ", count: {gte: 1}}", "made twice", "exact `count`"),
        (TIGHT[:-1] + ", count: {lte: 1}}, {call: get_order}", "left out", "`insert: refunds`"),
    ],
)
def test_each_kind_of_hole_is_found_and_its_mend_named(prove, goal, detail, mend):
    proof = prove(f"{REFUND}goal: [{goal}]")
    assert not proof.ok
    assert any(detail in problem.detail and mend in problem.mend for problem in survivors(proof)), proof.problems


def test_a_survivors_script_really_passes(load_env):
    env = load_env(shop(f"{REFUND}goal: [{{insert: refunds}}]"))
    problems = survivors(check(loaded_env_of(env)).cases[0])
    assert len(problems) >= 3
    for problem in problems:
        with env.start("it") as attempt:
            play(attempt, [ScriptStep(**step) for step in problem.script])
            assert attempt.audit().verdict == "passed"


def test_a_survivor_names_the_line_of_the_goal_that_let_it_through(prove):
    case = f"{REFUND}goal:\n  - call: get_order\n  - {{insert: refunds, values: {{amount: 20, way: card}}}}"
    problem = survivors(prove(case))[0]
    assert "insert: refunds" in shop(case).splitlines()[problem.line - 1]


def test_another_row_is_found_even_if_a_rule_demands_a_lookup_first(prove):
    goal = "goal: [{call: get_order, args: {order_id: A-1}}, {insert: refunds, values: {amount: 20, way: card}}]"
    forbid = "forbid: [{call: refund, unless_after: {call: get_order, same: [order_id]}}]"
    assert survivors(prove(f"{REFUND}{goal}\n{forbid}"))


def test_an_id_in_a_plain_text_field_is_not_free_text(prove):
    case = """
    task: Have order A-1 looked at.
    reference: [{call: open_ticket, args: {order_id: A-1, body: Please look.}}]
    goal: [{insert: tickets%s}]
    """
    assert "tickets.order_id" in survivors(prove(case % ""))[0].mend
    assert prove(case % ", values: {order_id: A-1}").problems == []


@pytest.mark.parametrize(
    ("goal", "detail"),
    [
        ("{update: orders, values: {ship_on: 2026-03-05}}", "order_id A-2"),
        ("{update: orders, where: {id: A-1}, fields: [ship_on]}", "day 2026-03-04"),
    ],
)
def test_an_update_of_another_row_or_by_a_day_is_found(prove, goal, detail):
    reference = "reference: [{call: ship, args: {order_id: A-1, day: 2026-03-05}}]"
    assert detail in survivors(prove(f"task: Ship A-1 on March 5.\n{reference}\ngoal: [{goal}]"))[0].detail


def test_a_loose_alternative_that_the_reference_does_not_take_is_found(prove):
    case = REFUND + "goal: [{any: [[%s], [{insert: tickets%s}]]}]"
    assert "open_ticket is called for A-2" in survivors(prove(case % (TIGHT, "")))[0].detail
    assert prove(case % (TIGHT, ", values: {order_id: A-1}")).problems == []


@pytest.mark.parametrize(
    "rules",
    [
        "goal: [{insert: refunds, values: {order_id: A-1, amount: 20, way: {in: [card, voucher]}}}]",
        f"goal: [{{any: [[{TIGHT}], [{TIGHT.replace('card', 'cash')}]]}}]",
        f"goal: [{{any: [[{TIGHT}], [{{call: get_order, args: {{order_id: A-3}}}}]]}}]",
        f"goal: [{TIGHT}]\nallow: [{{insert: tickets}}, {{update: orders, undone: true}}]",
        "goal: [{like_reference: true, ignore: [refunds.way, refunds.note]}]",
        """goal: [{insert: refunds, values: {order_id: A-1, amount: {gte: 15, lte: 20}, way: card}}]
examples: [{name: less is fine, verdict: passed, script: [{call: refund, args: {order_id: A-1, amount: 15}}]}]""",
    ],
    ids=["listed values", "another alternative", "an idle alternative", "allowed", "ignored", "varied by an example"],
)
def test_what_the_author_declared_right_is_no_problem(prove, rules):
    proof = prove(REFUND + rules)
    assert (proof.ok, survivors(proof)) == (True, [])


def test_leaving_out_what_one_alternative_does_not_need_is_no_problem(prove):
    ticket = "{insert: tickets, values: {order_id: A-1}}"
    case = REFUND.replace("  - say", "  - {call: open_ticket, args: {order_id: A-1, body: fyi}}\n  - say")
    assert prove(f"{case}goal: [{{any: [[{TIGHT}, {ticket}], [{TIGHT}]]}}]").problems == []
    assert prove(f"{case}goal: [{TIGHT}, {ticket[:-1]}, severity: soft}}]").problems == []


def test_a_stray_write_that_is_taken_back_is_among_the_mutants(prove):
    plain = prove(f"{REFUND}goal: [{TIGHT}]").mutants
    tolerant = prove(f"{REFUND}goal: [{TIGHT}]\nallow: [{{update: orders, undone: true}}]").mutants
    assert tolerant.equivalent > plain.equivalent
    assert tolerant.caught < plain.caught


def test_values_inside_lists_are_mutated(prove):
    tool = """
    refund_many:
      description: Pay several refunds.
      args: {lines: {type: list, items: {type: object, fields: {order_id: text, amount: money}}}}
      steps:
        - do: |
            insert into refunds (order_id, amount, way)
            select value ->> 'order_id', value ->> 'amount', 'card' from json_each(:lines)
    """
    case = """
    task: Refund 5 on A-1.
    reference: [{call: refund_many, args: {lines: [{order_id: A-1, amount: 5}]}}]
    goal: [{insert: refunds, values: {order_id: A-1, way: card}}]
    """
    assert "lines[0].amount 4.99" in survivors(prove(case, more_tools=tool))[0].detail


@pytest.mark.parametrize(
    ("tight", "loose", "case"),
    [
        ("escalations, values: {order_id: O-1003}}", "escalations}", "on-hold"),
        ("{order_id: O-1004, reason: too_late}}]", "{reason: too_late}}]", "too-late"),
        ("escalations, values: {order_id: O-1004}}", "escalations}", "too-late"),
    ],
)
def test_the_refund_desk_is_accepted_until_a_goal_forgets_its_order(write_env, tight, loose, case):
    spec = (outside_data("acceptance/refund-desk") / "env_spec.yaml").read_text(encoding="utf-8")
    assert check(loaded_env_of(mcp_evalenv.load(write_env(spec))), [case]).ok
    assert tight in spec
    assert survivors(check(loaded_env_of(mcp_evalenv.load(write_env(spec.replace(tight, loose)))), [case]).cases[0])


def test_listed_rows_do_not_excuse_paying_one_of_them_twice(prove):
    pay = "{call: refund, args: {order_id: %s, amount: 5}}"
    goal = "{insert: refunds, values: {order_id: {in: [A-1, A-2]}, amount: 5, way: card}, count: 2}"
    assert survivors(
        prove(f"task: Refund 5 on A-1 and A-2.\nreference: [{pay % 'A-1'}, {pay % 'A-2'}]\ngoal: [{goal}]")
    )


def test_a_number_that_the_task_dictates_is_not_free_text(prove):
    case = """
    task: Note the account DE8937 on order A-1.
    reference: [{call: open_ticket, args: {order_id: A-1, body: DE8937}}]
    goal: [{insert: tickets, values: {order_id: A-1%s}}]
    """
    assert "DE8938 in place of DE8937" in survivors(prove(case % ""))[0].detail
    assert prove(case % ", body: {contains: DE8937}").problems == []


CONTACTS = """
rename:
  description: Replace a ticket's text.
  args: {ticket_id: integer, body: text}
  steps: [{do: update tickets set body = :body where id = :ticket_id}]
get_ticket:
  description: Look a ticket up.
  args: {ticket_id: integer}
  steps: [{let: select * from tickets where id = :ticket_id}]
"""


@pytest.mark.parametrize(
    ("task", "stored", "body", "slip"),
    [
        ("Call ticket 1 Late parcel.", "Parcel", "Late parcel", '"Something else" in place of "Late parcel"'),
        ("Move ticket 1 to 2 pm.", "11:00", "14:00", "13:59 in place of 14:00"),
        ("Keep only the address in ticket 2, on ticket 1.", "Parcel", "ana@x.example", "bna@x.example"),
    ],
    ids=["dictated in place of stored text", "a time of day", "looked up"],
)
def test_text_that_has_one_right_value_is_not_free(prove, task, stored, body, slip):
    case = f"""
    task: {task}
    rows: {{tickets: [{{id: 1, order_id: A-1, body: "{stored}"}}, {{id: 2, order_id: A-2, body: ana@x.example}}]}}
    reference: [{{call: get_ticket, args: {{ticket_id: 2}}}}, {{call: rename, args: {{ticket_id: 1, body: "{body}"}}}}]
    tools: [get_ticket, rename]
    goal: [{{update: tickets, where: {{id: 1}}, %s}}]
    """
    assert slip in survivors(prove(case % "fields: [body]", more_tools=CONTACTS))[0].detail
    assert survivors(prove(case % f'values: {{body: "{body}"}}', more_tools=CONTACTS)) == []


def test_a_note_that_repeats_the_tasks_words_is_free_text(prove):
    assert prove(REFUND.replace("as asked", "in full") + f"goal: [{TIGHT}]").problems == []


@pytest.mark.parametrize(
    ("goal", "allow", "hidden"),
    [
        ("{call: refund}", "{call: refund}", True),
        ("{sql: select 1 from refunds where amount = 20 and way = 'card'}", "{insert: refunds}", True),
        ("{call: refund}", TIGHT, False),
        ("{call: refund, args: {order_id: A-1, amount: 20, way: card}}", "{insert: refunds}", False),
    ],
)
def test_an_allow_that_lets_any_write_meet_a_goal_is_a_warning(prove, goal, allow, hidden):
    proof = prove(f"{REFUND}goal: [{goal}]\nallow: [{allow}]")
    assert proof.ok
    assert {problem.kind for problem in proof.problems} == ({"allow_hides_mutant"} if hidden else set())


def test_a_write_that_no_goal_needs_may_be_anything_that_is_allowed(prove):
    case = REFUND.replace("  - say", "  - {call: open_ticket, args: {order_id: A-1, body: fyi}}\n  - say")
    assert prove(f"{case}goal: [{TIGHT}]\nallow: [{{insert: tickets}}]").problems == []


STOCK = """
version: 1
name: stock
entities:
  stock:
    key: [sku, site]
    fields: {sku: text, site: text, counted: {type: boolean, default: false}}
    rows: [{sku: bolt, site: north}, {sku: bolt, site: south}, {sku: nut, site: north}]
tools:
  count:
    description: Mark stock as counted.
    args: {item: text, place: text}
    steps: [do: update stock set counted = true where sku = :item and site = :place]
cases:
  it:
    task: The bolts in the north are counted.
    goal: [{update: stock, where: %s, values: {counted: true}}]
    reference: [{call: count, args: {item: bolt, place: north}}]
"""


@pytest.mark.parametrize(
    ("where", "slips"),
    [
        ("{sku: bolt}", ["place south in place of north"]),
        ("{site: north}", ["item nut in place of bolt"]),
        ("{sku: bolt, site: north}", []),
    ],
)
def test_each_part_of_a_key_is_aimed_elsewhere_whatever_its_argument_is_called(load_env, where, slips):
    (proof,) = check(loaded_env_of(load_env(STOCK % where))).cases
    assert [problem.detail.partition(" has ")[2] for problem in proof.problems] == slips
