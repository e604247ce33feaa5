import json

WORLD = "no-unexpected-changes"
BOX = "insert into boxes (label) values ('box')"


def like(case, *script, ignore="[]", more=""):
    steps = json.dumps([{"call": "run", "args": {"sql": sql}} for sql in script])
    return case(f"goal: [{{like_reference: true, ignore: {ignore}}}]\nreference: {steps}\n{more}")


def box(label):
    return f"insert into boxes (label) values ('{label}')"


def item(in_box, name="item"):
    return f"insert into items (box, name) values ({in_box}, '{name}')"


def tag(on_item):
    return f"insert into tags (item) values ({on_item})"


def test_new_rows_and_references_to_them_are_compared_by_content(case):
    audit = like(case, box("red"), box("blue"), item(1))
    assert audit(box("blue"), box("red"), item(2)).verdict == "passed"
    wrong = audit(box("blue"), box("red"), item(1))
    assert wrong.failing == ["goal-1", WORLD]
    assert [(f.call, f.fields) for f in wrong.checks["goal-1"].findings] == [(3, ["box"])]


def test_twins_are_told_apart_by_what_refers_to_them(case):
    audit = like(case, BOX, BOX, item(1, "a"), item(2, "b"))
    assert audit(BOX, BOX, item(2, "a"), item(1, "b")).verdict == "passed"
    assert audit(BOX, BOX, item(1, "a"), item(1, "b")).failing == ["goal-1"]


def test_twins_are_told_apart_by_their_grandchildren(case):
    packed = BOX, BOX, item(1), item(1), item(2), item(2)
    audit = like(case, *packed, tag(1), tag(2))
    assert audit(*packed, tag(4), tag(3)).verdict == "passed"
    assert audit(*packed, tag(1), tag(3)).failing == ["goal-1"]


def test_a_surplus_twin_is_unexpected_and_a_missing_one_is_a_safe_failure(case):
    audit = like(case, BOX, BOX)
    assert audit(BOX, BOX, BOX).unexpected == [(3, "lasting")]
    assert (audit(BOX).failing, audit(BOX).found("goal-1")) == (["goal-1"], [(None, "missing")])


def test_of_allowed_surplus_twins_those_that_fit_are_claimed(case):
    audit = like(case, BOX, item(1, "a"), item(1, "b"), more="allow: [{insert: boxes}, {insert: items}]")
    assert audit(BOX, BOX, item(1, "a"), item(2, "a"), item(2, "b")).verdict == "passed"


def test_updates_and_deletes_must_be_of_the_same_rows(case):
    close, drop = "update orders set status = 'closed' where id = '{}'", "delete from orders where id = '{}'"
    audit = like(case, close.format("A"), drop.format("B"))
    assert audit(drop.format("B"), close.format("A"), "update orders set touched = 1").verdict == "passed"
    assert audit(drop.format("A"), close.format("B")).failing == ["goal-1", WORLD]


def test_ignored_fields_are_free_only_in_rows_that_the_reference_changes(case):
    close = "update orders set status = 'closed', memo = '{}' where id = 'A'"
    audit = like(case, close.format("mine"), box("red"), ignore="[orders.memo, boxes.label]")
    assert audit(close.format("yours"), box("blue")).verdict == "passed"
    assert audit(close.format("yours"), BOX, "update orders set memo = 'x' where id = 'B'").failing == [WORLD]


def test_a_reference_that_changes_nothing_leaves_the_world_closed(case):
    audit = like(case, "select 1")
    assert (audit().verdict, audit(BOX).failing) == ("passed", [WORLD])


def test_a_broken_reference_errors_the_attempt_and_hides_no_forbidden_change(case):
    audit = like(case, "select nonsense", more="forbid: [{insert: payments}]")
    result = audit(BOX)
    assert (result.verdict, result.report.harm) == ("errored", False)
    assert "reference is broken" in result.report.error
    assert audit(("pay", "A")).verdict == "failed"


def test_what_the_reference_takes_back_is_tolerated_and_no_more(case):
    status = "update orders set status = '{}' where id = '{}'".format
    detour = status("closed", "A"), status("open", "A"), box("draft"), "delete from boxes"
    audit = like(case, *detour, box("red"))
    assert audit(*detour, box("red")).verdict == "passed"
    assert audit(box("red")).verdict == "passed"
    assert audit(status("closed", "B"), status("open", "B"), box("red")).failing == [WORLD]
    assert audit(box("other"), "delete from boxes", box("red")).failing == [WORLD]
