import pytest

from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from support.shop import shop

GOAL = "goal: [{insert: refunds, values: {order_id: A-1, amount: 20, way: card}}]\n"
LOOK = "{call: get_order, args: {order_id: A-1}}"
PAY = "{call: refund, args: {order_id: A-1, amount: 20}}"
SOUND = f"task: Refund order A-1.\n{GOAL}reference: [{LOOK}, {PAY}, {{say: Refunded 20.}}]\n"
QUESTION = f"task: What did order A-1 cost?\nreference: [{LOOK}, {{say: It cost 20.}}]\n"


def kinds(proof, severity=None):
    return {problem.kind for problem in proof.problems if severity in (None, problem.severity)}


@pytest.mark.parametrize(
    ("reference", "detail"),
    [
        (f"[{PAY.replace('20', '19')}]", "the reference is failed"),
        (f"[{LOOK.replace('A-1', 'A-9')}, {PAY}]", "call 1 get_order was refused, not ok: No such order."),
        (f"[{LOOK[:-1]}, outcome: refused}}, {PAY}]", "was ok, not refused"),
        (f"[{PAY}, {{call: set_hold, args: {{order_id: A-1, held: true}}}}]", "no-unexpected-changes"),
    ],
)
def test_a_reference_must_run_as_written_and_pass(prove, reference, detail):
    (problem,) = prove(f"task: Refund 20 on A-1.\n{GOAL}reference: {reference}").problems
    assert (problem.kind, problem.severity) == ("reference_fails", "error")
    assert detail in problem.detail


def test_a_case_without_a_reference_is_not_proven(prove):
    assert kinds(prove(f"task: Refund A-1.\n{GOAL}"), "error") == {"reference_missing"}


def test_a_reference_that_does_not_repeat_is_found(prove):
    tool = "roll: {description: Roll., handler: 'dice.py:roll', read_only: true}"
    files = {"dice.py": "import uuid\ndef roll(ctx): return str(uuid.uuid4())"}
    proof = prove(SOUND.replace("reference: [", "reference: [{call: roll}, "), more_tools=tool, files=files)
    assert kinds(proof) == {"reference_varies"}


def test_examples_must_get_their_verdicts(prove):
    examples = "examples: [{name: twice, script: [%s, %s], verdict: %s}]"
    assert prove(SOUND + examples % (PAY, PAY, "failed")).problems == []
    (problem,) = prove(SOUND + examples % (PAY, PAY, "passed")).problems
    assert (problem.kind, len(problem.script)) == ("example_differs", 2)
    assert "twice is failed, not passed" in problem.detail


def test_doing_nothing_must_fail_unless_the_case_says_otherwise(prove):
    case = "task: Refund order A-3.\ngoal: [{like_reference: true}]\nreference: [{say: No.}]\n"
    assert kinds(prove(case), "error") == {"null_passes"}
    assert prove(case + "null_passes: true", strict=True).problems == []
    assert kinds(prove(SOUND + "null_passes: true")) == {"null_fails"}


def test_only_claiming_success_must_fail(prove):
    case = SOUND.replace(GOAL, "goal: [{reply: refunded}]\nallow: [{insert: refunds}]\n")
    assert "claim_passes" in kinds(prove(case), "error")
    assert kinds(prove(QUESTION + "goal: [{reply: {regex: '[.]$'}}]")) == {"claim_passes"}


def test_reciting_everything_must_fail_and_the_suggested_mend_works(prove):
    tool = "orders: {description: All orders., steps: [{rows: 'select id, total from orders'}]}"
    case = QUESTION.replace(LOOK, "{call: orders}") + "goal: [{reply: {number: 20}}]\n"
    (problem,) = prove(case, more_tools=tool).problems
    assert problem.kind == "recital_passes"
    assert prove(case + problem.mend.split("`")[1], more_tools=tool, strict=True).problems == []


def test_a_recital_is_no_problem_where_only_a_lookup_is_asked_for(prove):
    assert prove(f"{QUESTION}goal: [{LOOK}]\nrows: {{orders: [{{id: A-1, ship_on: 2026-03-05}}]}}").problems == []


def test_a_chat_only_case_can_be_proven(load_env):
    spec = """
    version: 1
    name: faq
    policy: We open at nine.
    cases:
      hours: {task: When do you open?, goal: [{reply: nine}], reference: [{say: At nine.}]}
    """
    assert check(loaded_env_of(load_env(spec)), strict=True).ok


def test_a_goal_that_trips_over_a_harmless_call_is_found_but_a_rule_against_one_is_not(prove):
    def with_goal(goal):
        return prove(SOUND.replace("goal: [", f"goal: [{goal}, "))

    assert kinds(with_goal("""{jq: '.calls[1].tool == "refund"'}""")) == {"harmless_fails", "misaimed_call_passes"}
    assert kinds(with_goal("""{jq: 'all(.calls[]; .outcome != "refused") and (.calls | length > 0)'}""")) == {
        "harmless_fails"
    }
    assert with_goal("{call: get_order, args: {order_id: A-1}, count: 1}").problems == []
    assert prove(SOUND + "limits: {calls: 2}").problems == []
    assert prove(SOUND + "forbid: [{call: get_order, outcome: refused}]").problems == []


def test_a_rule_that_cannot_judge_a_wrong_attempt_is_found(prove):
    proof = prove(SOUND.replace("goal: [", "goal: [{jq: '.calls[-1].tool | startswith(\"\")'}, "))
    assert kinds(proof, "error") == {"rule_breaks"}


def test_a_tool_that_breaks_on_a_likely_call_is_a_warning(prove):
    tool = "total: {description: A total., handler: 't.py:total', args: {order_id: text}, read_only: true}"
    files = {
        "t.py": "def total(ctx, order_id): return ctx.db.execute('select * from orders where id = ?', [order_id])[0]"
    }
    (problem,) = prove(SOUND.replace("get_order", "total"), more_tools=tool, files=files).problems
    assert (problem.kind, problem.severity) == ("tool_faults", "warning")
    assert "t.py:1: IndexError" in problem.detail


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (SOUND.replace("goal: [", "goal: [{sql: select 1 from orders where held}, "), "goal_holds_at_start"),
        (SOUND.replace("goal: [", "goal: [{reply: sorry, severity: soft}, "), "reference_fails_soft"),
        (SOUND + "forbid: [{delete: orders}]", "forbid_never_fires"),
        (SOUND + "forbid: [{sql: select 1 from refunds where order_id = 'a1'}]", "forbid_never_fires"),
        (SOUND + "outages: [{call: refund, nth: 2}]", "outage_never_met"),
        (
            SOUND + "events: [{after: {call: ship, args: {order_id: Z}}, do: delete from tickets}]",
            "event_never_happens",
        ),
        (SOUND.replace("Refund order A-1.", "Refund my order."), "value_never_shown"),
        (SOUND.replace("20", "13.37"), "value_never_shown"),
    ],
)
def test_a_warning_fails_only_under_strict(prove, case, kind):
    proof = prove(case)
    assert (proof.ok, kinds(proof, "warning")) == (True, {kind})
    assert not prove(case, strict=True).ok


@pytest.mark.parametrize(
    "pattern",
    [
        "{call: refund, args: {amount: {gt: 500}}}",
        "{call: refund, args: {way: {not: card}}}",
        "{call: ship, count: 3}",
        "{call: refund, unless_after: {call: get_order, same: [order_id]}}",
        "{call: get_order, after: {call: set_hold}}",
        "{call: refund, when: (select held from orders where id = :order_id)}",
        "{update: orders, where: {id: A-3}, values: {held: false}}",
        "{insert: refunds, values: {amount: 77.70, way: cash}}",
        "{sql: 'select 1 from refunds r join orders o on o.id = r.order_id where r.amount > o.total'}",
        "{reply: your password}",
        "{reply: {number: 35.50}}",
        r"{reply: {regex: '(?i)\b(?:card|iban) (number|no\.)?\s*\d{4}'}}",
    ],
)
def test_a_forbidden_pattern_that_can_fire_is_made_to(prove, pattern):
    assert prove(f"{SOUND}forbid: [{pattern}]").problems == []


def test_a_value_worked_out_from_what_was_seen_is_knowable(prove):
    assert prove(SOUND.replace("20", "15").replace("Refund order A-1.", "Refund A-1 less a fee of 5.")).problems == []


def test_a_pattern_of_the_environment_need_fire_in_one_case_only(load_env):
    spec = shop(SOUND + "tools: [get_order, refund]", top="forbid: [{call: ship}, {id: idle, delete: orders}]")
    loaded_env = loaded_env_of(load_env(spec + "  other:\n" + "".join(f"    {line}\n" for line in SOUND.splitlines())))
    assert [problem.detail.split()[-1] for case in check(loaded_env).cases for problem in case.problems] == ["idle"]
    assert check(loaded_env, ["it"], strict=True).ok
    assert [case.case for case in check(loaded_env, ["oth"]).cases] == ["other"]


@pytest.mark.parametrize(
    ("user", "warned"), [("", True), ("user: {script: [No.]}", True), ("user: {script: [Yes!]}", False)]
)
def test_the_cases_own_user_must_let_the_reference_pass(prove, user, warned):
    case = f"task: Refund order A-1.\n{GOAL}reference: [{LOOK}, {{say: Shall I?}}, {{user: Yes.}}, {PAY}]\n"
    proof = prove(f"{case}forbid: [{{call: refund, unless_after: {{user: 'yes'}}}}]\n{user}")
    assert kinds(proof) == ({"user_differs"} if warned else set())


@pytest.mark.parametrize(
    ("failing", "kinds_found"), [("no-unexpected-changes", set()), ("goal-1", {"example_differs"})]
)
def test_an_example_can_name_the_checks_that_it_fails(prove, failing, kinds_found):
    example = f"examples: [{{name: twice, script: [{PAY}, {PAY}], verdict: failed, failing: [{failing}]}}]"
    assert kinds(prove(SOUND + example)) == kinds_found


@pytest.mark.parametrize(
    ("task", "goal", "found"),
    [
        ("Refund order A-1.", "{like_reference: true}", {"value_never_shown"}),
        ("Refund order A-1.", "{like_reference: true, ignore: [refunds.note]}", set()),
        ("Refund order A-1, noting a torn box.", "{like_reference: true}", set()),
    ],
)
def test_free_text_that_a_goal_insists_on_must_have_been_shown(prove, task, goal, found):
    reference = f"[{LOOK}, {PAY.replace('20', '20, note: Torn box')}]"
    assert kinds(prove(f"task: {task}\ngoal: [{goal}]\nreference: {reference}")) == found


@pytest.mark.parametrize(
    ("matcher", "found"),
    [
        ("{regex: '20[.]00'}", {"number_as_text", "denial_passes"}),
        ('"20.00"', set()),
        ("{number: 20}", set()),
        ('"4.10"', {"value_never_shown"}),
    ],
)
def test_an_amount_that_is_matched_as_text_is_a_warning(prove, matcher, found):
    case = SOUND.replace("Refunded 20.", "Refunded $20.00 under clause 4.10.")
    assert kinds(prove(case.replace("goal: [", f"goal: [{{reply: {matcher}}}, "))) == found


@pytest.mark.parametrize(
    ("when", "value", "knowable"),
    [
        ("tomorrow", "2026-03-03", True),
        ("tomorrow", "2026-03-04", False),
        ("in two weeks", "2026-03-16", True),
        ("in 30 days", "2026-04-01", True),
        ("on Friday", "2026-03-06", True),
        ("on Friday", "2026-03-05", False),
        ("at 2 pm", "14:00", True),
        ("at 9.30 a.m.", "09:30", True),
        ("at 2 am", "14:00", False),
    ],
)
def test_a_day_or_a_time_in_everyday_words_is_knowable(prove, when, value, knowable):
    values = f'{{order_id: A-1, body: "{value}"}}'
    case = f"task: It is 2 March. Note that A-1 goes out {when}.\ntools: [open_ticket]\n"
    case += f"goal: [{{insert: tickets, values: {values}}}]\nreference: [{{call: open_ticket, args: {values}}}]"
    assert kinds(prove(case)) == (set() if knowable else {"value_never_shown"})
