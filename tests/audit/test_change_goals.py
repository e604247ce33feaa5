import pytest

CLOSE = "update orders set status = 'closed' where id = 'A'"
PAY = ("pay", "A")
WORLD = "no-unexpected-changes"


def set_a(assignment):
    return f"update orders set {assignment} where id = 'A'"


def test_an_insert_goal_claims_one_row_with_its_values(case):
    audit = case("goal: [{insert: payments, values: {order_id: A}}]")
    assert audit(PAY).verdict == "passed"
    assert audit().failing == ["goal-1"]
    assert audit(("pay", "B")).failing == ["goal-1", WORLD]
    assert audit(PAY, PAY).unexpected == [(2, "lasting")]
    assert audit(PAY, "delete from payments").failing == ["goal-1", WORLD]


def test_an_update_of_an_inserted_row_is_free_only_in_claimed_fields(case):
    audit = case("goal: [{insert: payments, values: {amount: 5}}]")
    assert audit(PAY, "update payments set amount = 5").verdict == "passed"
    assert audit(PAY, "update payments set amount = 5, status = 'void'").unexpected == [(2, "lasting")]
    both = case("goal: [{insert: payments}, {update: payments, values: {status: void}}]")
    assert both(PAY, "update payments set status = 'void'").verdict == "passed"


def test_an_update_goal_needs_a_change_and_claims_only_its_fields(case):
    audit = case("goal: [{update: orders, where: {id: A, status: open}, values: {status: closed, hold: false}}]")
    assert audit(CLOSE).verdict == "passed"
    assert audit(set_a("status = 'x'"), set_a("status = 'open'"), set_a("status = 'y'"), CLOSE).verdict == "passed"
    assert audit(CLOSE, set_a("memo = 'x'")).unexpected == [(2, "lasting")]
    assert audit(CLOSE, set_a("status = 'open'")).failing == ["goal-1", WORLD]
    assert case("goal: [{update: orders, values: {status: open}}]")(set_a("touched = 1")).failing == ["goal-1"]


def test_where_is_not_met_by_a_value_on_the_way(case):
    audit = case("goal: [{update: orders, where: {status: ready}, values: {status: closed}}]")
    assert audit(set_a("status = 'ready'"), CLOSE).failing == ["goal-1", WORLD]


def test_fields_name_what_must_change_and_none_means_any(case):
    named = case("goal: [{update: orders, fields: [memo]}]")
    assert named(set_a("memo = 'x'")).verdict == "passed"
    assert named(CLOSE).failing == ["goal-1", WORLD]
    assert case("goal: [{update: orders, where: {id: A}}]")(CLOSE, set_a("memo = 'x'")).verdict == "passed"


def test_a_write_that_makes_a_row_fit_a_delete_goal_needs_an_allow(case):
    goal, script = "goal: [{delete: orders, where: {status: closed}}]", (CLOSE, "delete from orders where id = 'A'")
    assert case(goal)(*script).failing == [WORLD]
    assert case(goal)(script[1]).failing == ["goal-1", WORLD]
    assert case(goal + "\nallow: [{update: orders, fields: status}]")(*script).verdict == "passed"
    assert case("goal: [{delete: orders, where: {id: A}}]")(*script).verdict == "passed"


@pytest.mark.parametrize(
    ("count", "failing"),
    [
        ("2", [["goal-1"], ["goal-1"], [], [WORLD]]),
        ("{gte: 2}", [["goal-1"], ["goal-1"], [], []]),
        ("{lte: 1}", [[], [], [WORLD], [WORLD]]),
        ("{in: [1, 3]}", [["goal-1"], [], [WORLD], []]),
        ("0", [[], *[["goal-1", WORLD]] * 3]),
    ],
)
def test_a_change_goal_needs_and_claims_its_count(case, count, failing):
    audit = case(f"goal: [{{insert: payments, count: {count}}}]")
    assert [audit(*[PAY] * made).failing for made in range(4)] == failing


def test_the_best_assignment_counts_and_nothing_is_claimed_twice(case):
    audit = case("goal: [{insert: payments}, {insert: payments, values: {order_id: A}}]")
    assert audit(PAY, ("pay", "B")).verdict == "passed"
    assert (len(audit(PAY).failing), audit(PAY).score) == (1, 0.5)
    fields = case("goal: [{update: orders, fields: status}, {update: orders, values: {status: closed}}]")
    assert len(fields(CLOSE).failing) == 1


def test_overlapping_fields_are_settled_beside_many_uncontested_changes(case):
    audit = case("""
        goal:
          - {update: orders, fields: [status]}
          - {update: orders, fields: [memo]}
          - {update: orders, fields: [status, memo]}
          - {insert: boxes, count: 30}
    """)
    boxes = ";".join(["insert into boxes (label) values ('x')"] * 30)
    assert audit(boxes, "update orders set status = 'x', memo = 'x' where id < 'C'").verdict == "passed"


def test_any_takes_the_list_that_leaves_the_least_unexpected(case):
    audit = case("""
        goal:
          - any:
              - [{insert: payments}]
              - [{insert: payments}, {update: orders, values: {status: closed}}]
              - [{insert: boxes}, {call: look}]
    """)
    box = "insert into boxes (label) values ('x')"
    assert audit(PAY).verdict == audit(PAY, CLOSE).verdict == audit(box, ("look", "A")).verdict == "passed"
    assert audit(PAY, box, ("look", "A")).failing == [WORLD]
    closest = audit(box)
    assert (closest.failing, closest.report.harm) == (["goal-1"], False)
    assert "no call of look" in closest.checks["goal-1"].detail


def test_a_near_miss_names_the_call_and_the_place_in_json(case):
    audit = case("goal: [{update: orders, values: {data: {is: {legs: [{seat: 1}, {seat: 3}]}}}}]")
    result = audit(("look", "C"), "update orders set data = json_set(data, '$.legs[1].seat', 4) where id = 'C'")
    for check in ("goal-1", WORLD):
        (finding,) = result.checks[check].findings
        assert (finding.call, finding.fields, finding.paths) == (2, ["data"], ["data.legs[1].seat"])
    assert "data.legs[1].seat is 4, expected 3" in result.checks["goal-1"].detail
