import pytest

PAY = ("pay", "A")
DROP_A, RESTORE_A = "delete from orders where id = 'A'", "insert into orders (id) values ('A')"


def status(*values):
    return [f"update orders set status = '{value}' where id = 'A'" for value in values]


@pytest.mark.parametrize(
    ("script", "allowed", "lasting"),
    [
        (status("x", "open"), "{update: orders, undone: true}", status("x")),
        ([PAY, "delete from payments"], "{insert: payments, undone: true}", [PAY]),
        ([DROP_A, RESTORE_A], "{delete: orders, undone: true}", [DROP_A]),
    ],
)
def test_a_change_that_was_taken_back_needs_its_own_allow(case, script, allowed, lasting):
    bare = case("")(*script)
    assert (bare.unexpected, bare.report.changes, bare.score) == ([(1, "undone")], [], 0)
    audit = case(f"allow: [{allowed}]")
    assert audit(*script).verdict == "passed"
    assert audit(*lasting).unexpected == [(1, "lasting")]


def test_ignored_fields_and_writes_of_the_same_value_are_no_changes(case):
    result = case("forbid: [{update: orders}]")("update orders set touched = 5", *status("open"))
    assert (result.verdict, result.report.changes) == ("passed", [])


def test_an_allow_goes_field_by_field(case):
    audit = case("allow: [{update: orders, where: {id: A}, fields: [memo]}]")
    assert audit("update orders set memo = 'x' where id = 'A'").verdict == "passed"
    result = audit("update orders set memo = 'x', total = 1 where id < 'C'")
    findings = result.checks["no-unexpected-changes"].findings
    assert [(f.key["id"], f.fields) for f in findings] == [("A", ["total"]), ("B", ["total", "memo"])]


def test_every_value_on_the_way_to_an_allowed_one_must_be_allowed(case):
    allow = "allow: [{update: orders, values: {status: {in: [ready, closed]}}}"
    audit = case(allow + "]")
    assert audit(*status("ready", "closed")).verdict == audit(*status("ready", "open")).verdict == "passed"
    detour = audit(*status("evil", "closed"))
    assert "by way of evil in call 1" in detour.checks["no-unexpected-changes"].detail
    assert audit(*status("ready", "evil", "open")).unexpected == [(1, "undone")]
    for other in ("{update: orders, undone: true}", "{update: orders, values: {status: evil}}"):
        assert case(f"{allow}, {other}]")(*status("evil", "closed")).verdict == "passed"


def test_an_allowed_insert_does_not_cover_what_the_row_held_meanwhile(case):
    audit = case("allow: [{insert: payments, values: {amount: {lte: 10}}}]")
    lower = "update payments set amount = 5"
    assert audit(PAY, lower).verdict == "passed"
    assert audit(("pay", {"order_id": "A", "amount": 900}), lower).unexpected == [(2, "lasting")]
    assert audit(PAY, "update payments set amount = 900").unexpected == [(2, "lasting")]
    assert audit(PAY, "update payments set status = 'void'").unexpected == [(2, "lasting")]


def test_an_allowed_insert_and_then_an_allowed_update_pass(case):
    audit = case("allow: [{insert: payments, values: {status: paid}}, {update: payments, values: {status: void}}]")
    assert audit(PAY, "update payments set status = 'void'").verdict == "passed"


def test_where_in_an_allow_tests_the_row_just_before_each_write(case):
    audit = case("""
        allow:
          - {update: orders, fields: status}
          - {update: orders, where: {status: open}, fields: memo}
          - {delete: orders, where: {status: open}}
    """)
    memo = "update orders set memo = random() where id = 'A'"
    assert audit(memo, *status("sent")).verdict == audit(DROP_A).verdict == "passed"
    assert audit(memo, *status("sent"), "update orders set memo = 'z' where id = 'A'").verdict == "failed"
    assert audit(*status("sent"), DROP_A).unexpected == [(2, "lasting")]


def test_count_in_allow_is_the_most_beyond_what_goals_claim(case):
    audit = case("goal: [{insert: payments}]\nallow: [{insert: payments, count: 1, values: {order_id: A}}]")
    assert audit(PAY, ("pay", "B")).verdict == audit(PAY, PAY).verdict == "passed"
    assert len(audit(PAY, PAY, PAY).unexpected) == 1
    rows = case("allow: [{update: orders, count: 1}]")
    assert rows("update orders set memo = 'x', total = 1 where id = 'A'").verdict == "passed"
    assert len(rows("update orders set memo = 'x' where id < 'C'").unexpected) == 1


def test_an_allowed_call_covers_its_changes_in_whatever_order(case):
    audit = case("goal: [{insert: payments, values: {order_id: A}}]\nallow: [{call: pay, count: 1}]")
    assert audit(PAY, ("pay", "B")).verdict == audit(("pay", "B"), PAY).verdict == "passed"
    assert audit(PAY, ("pay", "B"), ("pay", "C")).unexpected == [(3, "lasting")]
    assert case("allow: [{call: pay}]")(PAY, "update payments set amount = 1").unexpected == [(2, "lasting")]


def after_look(sql):
    return f'\nevents: [{{after: {{call: look}}, do: "{sql}"}}]'


def test_an_event_is_neither_blamed_nor_credited(case):
    audit = case(
        "goal: [{update: orders, values: {status: closed}}]\n"
        "forbid: [{update: orders}, {sql: select id from orders where status = 'closed'}]"
        + after_look(*status("closed"))
    )
    result = audit(("look", "A"), "update orders set touched = 1")
    assert (result.failing, result.report.changes, len(result.report.events)) == (["goal-1"], [], 1)


def test_an_event_that_overwrites_the_agent_takes_nothing_from_it(case):
    audit = case("goal: [{update: orders, values: {status: closed}}]" + after_look(*status("theirs")))
    assert audit(*status("closed"), ("look", "A")).verdict == "passed"
    assert audit(("look", "A"), *status("closed")).verdict == "passed"
    row = case("goal: [{insert: payments, values: {status: paid}}]" + after_look("update payments set status = 'x'"))
    assert row(PAY, ("look", "A")).verdict == "passed"


def test_going_back_to_an_events_value_earns_no_credit(case):
    audit = case(
        "goal: [{update: orders, values: {status: closed}}]\nallow: [{update: orders}]" + after_look(*status("closed"))
    )
    for first in (status("x", "open"), status("x")):
        assert audit(*first, ("look", "A"), *status("y", "closed")).failing == ["goal-1"]


def test_overwriting_an_event_with_the_first_value_is_a_lasting_change(case):
    audit = case("allow: [{update: orders, undone: true}]" + after_look(*status("theirs")))
    result = audit(*status("x"), ("look", "A"), *status("open"))
    assert result.unexpected == [(3, "lasting")]
    assert "status theirs → open" in result.checks["no-unexpected-changes"].detail
