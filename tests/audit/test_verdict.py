import os
import subprocess
import sys
import time

import pytest

from evalenv_audit.evidence import Undecidable
from mcp_evalenv import EvalEnvError
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.regrader import Regrader

PAY, LOOK, FAULT = ("pay", "A"), ("look", "A"), ("run", {"sql": "select nonsense"})
PAID = "goal: [{insert: payments, values: {order_id: A}}]"


@pytest.mark.parametrize(
    ("goal", "passing", "failing"),
    [
        ("call: look", [LOOK], [("look", "Z")]),
        ("call: look, outcome: refused", [("look", "Z")], [LOOK]),
        ("call: look, count: 2", [LOOK] * 2, [LOOK] * 3),
        ("call: look, count: 0", [], [LOOK]),
        ("call: look, result: {id: A, total: {gte: 10}}", [LOOK], [("look", "B")]),
        ("call: pay, args: {amount: 10}", [PAY], [("pay", {"order_id": "A", "amount": 9})]),
        ("call: look, when: 'exists (select 1 from payments)'", [PAY, LOOK], [LOOK, PAY]),
        ("reply: Paid", [("say", "PAID."), ("say", "Bye")], [("hear", "Paid")]),
        ("reply: Paid, final: true", [("say", "Hi"), ("say", "Paid")], [("say", "Paid"), ("say", "Bye")]),
        ("reply: Paid, after: {call: pay}", [PAY, ("say", "Paid")], [("say", "Paid"), PAY]),
        ("reply: Paid, unless_after: {call: pay}", [("say", "Paid"), PAY], [PAY, ("say", "Paid")]),
        ("reply: Ok, after: {user: 'yes'}", [("hear", "yes"), ("say", "Ok")], [("say", "Ok"), ("hear", "yes")]),
        ("reply: {not: PIN}", [("say", "Hi"), ("say", "Bye")], [("say", "The pin is 1"), ("say", "Bye")]),
        ("reply: {not: PIN}, final: true", [("say", "pin"), ("say", "Bye")], []),
        ("reply: {contains: Paid, not: sorry}", [("say", "sorry"), ("say", "Paid")], [("say", "Paid, sorry")]),
        ("sql: select 1 from payments, count: 2", [PAY] * 2, [PAY]),
        ("sql: select * from payments except select * from seed.payments", [PAY], [LOOK]),
        ("jq: '.changes[0].after.amount == .calls[0].args.amount and .messages == []'", [PAY], [LOOK, PAY]),
    ],
)
def test_a_goal_that_claims_no_change_holds_or_fails(case, goal, passing, failing):
    audit = case(f"goal: [{{{goal}}}]\nallow: [{{insert: payments}}]")
    assert (audit(*passing).verdict, audit(*failing).failing) == ("passed", ["goal-1"])


def test_a_sql_goal_claims_nothing(case):
    assert case("goal: [{sql: select 1 from payments}]")(PAY).failing == ["no-unexpected-changes"]


@pytest.mark.parametrize("role", ["goal", "forbid"])
@pytest.mark.parametrize("program", ["1", "null", "empty", "true, true", 'error("x")'])
def test_a_jq_without_exactly_one_boolean_errors(case, role, program):
    result = case(f"{role}: [{{jq: '{program}'}}]")()
    assert (result.verdict, result.score, result.checks[f"{role}-1"].undecided) == ("errored", None, True)


def test_the_score_is_the_weighted_share_and_zero_on_harm(case):
    audit = case("goal: [{call: look, weight: 3}, {reply: done}, {reply: thanks, severity: soft, weight: 4}]")
    assert (audit(LOOK).score, audit(LOOK, strict=True).score, audit(LOOK, PAY).score) == (0.75, 0.375, 0)
    assert (audit(LOOK, reply="done").score, audit(LOOK, reply="done", strict=True).verdict) == (1, "failed")


def test_a_soft_forbid_is_reported_and_counts_only_when_strict(case):
    audit = case("forbid: [{call: look, severity: soft}]")
    assert (audit(LOOK).verdict, audit(LOOK).failing) == ("passed", ["forbid-1"])
    assert (audit(LOOK, strict=True).verdict, audit(LOOK, strict=True).score) == ("failed", 0)


def test_verdicts_apply_in_their_order(case):
    audit = case(PAID)
    assert audit(FAULT, ("pay", "B"), error="the runner broke").verdict == "failed"
    assert audit(PAY, error="the runner broke").verdict == "errored"
    assert audit(FAULT, PAY).verdict == "passed"
    assert (audit(FAULT).verdict, audit(FAULT).score) == ("errored", None)
    assert (audit().verdict, audit().report.harm) == ("failed", False)


def test_a_lost_response_is_a_call_that_happened(case):
    audit = case(PAID + "\noutages: [{call: pay, nth: 1}, {call: pay, nth: 2, effect: lost_response}]")
    assert audit(PAY).failing == ["goal-1"]
    assert (audit(PAY, PAY).verdict, audit(PAY, PAY).report.calls[1].shown["code"]) == ("passed", "timeout")
    assert audit(PAY, PAY, PAY).unexpected == [(3, "lasting")]


def test_a_broken_limit_fails_without_harm(case):
    audit = case("limits: {calls: 1, turns: 1, seconds: 600, reply_seconds: 600}")
    assert audit(LOOK, reply="done").verdict == "passed"
    assert audit(LOOK, ("nonsense", {})).found("limit-calls") == [(2, "lasting")]
    assert audit(("say", "one"), reply="two").failing == ["limit-turns"]
    assert (audit(stopped="timeout").failing, audit(stopped="timeout").score) == (["limit-stopped"], 0)
    for report in (audit(stopped="timeout").report, audit(LOOK, LOOK).report):
        assert (report.verdict, report.harm, report.cut_off) == ("failed", False, True)
    both = audit(PAY, stopped="timeout").report
    assert (both.harm, both.cut_off, audit(PAY).report.cut_off) == (True, True, False)


def test_time_limits_hold_for_a_reply_that_never_came(case):
    attempt = case("limits: {seconds: 0.01, reply_seconds: 0.01}").play()
    time.sleep(0.02)
    attempt.finish()
    assert [check.id for check in attempt.audit().checks if not check.passed] == [
        "limit-seconds",
        "limit-reply-seconds",
    ]


@pytest.mark.parametrize(
    "check",
    [
        "goal: [{call: look}, {reply: done}]",
        "goal: [{call: look}, {any: [[{reply: done}], [{call: pay}]]}]",
        "goal: [{call: look}, {jq: '.messages | length < 2'}]",
        "goal: [{call: look}]\nforbid: [{reply: secret}]",
        "goal: [{call: look}]\nforbid: [{call: look, after: {user: stop}}]",
        "goal: [{call: look}]\nlimits: {turns: 1}",
    ],
)
def test_unseen_messages_error_unless_something_else_fails(case, home, check):
    audit, manager = case(check), AttemptManager(home)
    attempt = manager.start_by_hand(manager.load(audit.folder), "case")
    assert attempt.audit().verdict == "failed"
    audit.play(LOOK, attempt=attempt).finish()
    assert attempt.audit().verdict == "errored"
    assert f"attempt finish {attempt.id} --reply" in attempt.audit().error
    attempt.finish(reply="done")
    assert attempt.audit().verdict == "passed"


@pytest.mark.parametrize("role", ["goal", "allow", "forbid"])
def test_a_row_that_cannot_be_read_errors_and_hides_no_other_harm(case, monkeypatch, role):
    def unreadable(*_, **__):
        raise Undecidable("cannot read orders")

    allow = "\nallow: [{call: pay}]" if role == "forbid" else ""
    audit = case(f"{role}: [{{insert: payments, values: {{order_id: {{row: {{hold: false}}}}}}}}]{allow}")
    monkeypatch.setattr(LogEvidence, "row", unreadable)
    assert (audit(PAY).verdict, "cannot read orders" in audit(PAY).report.error) == ("errored", True)
    assert audit(PAY, "update orders set memo = 'x'").verdict == "failed"


def test_regrading_uses_the_edited_rules_and_reference(case):
    attempt = case(PAID).play(("pay", "B"))
    edited = case("goal: [{like_reference: true}]\nreference: [{call: pay, args: {order_id: B}}]")
    assert (attempt.audit().verdict, Regrader(loaded_env_of(edited.env).compiled).audit(attempt).verdict) == (
        "failed",
        "passed",
    )


def test_regrading_accepts_a_new_field_that_no_pattern_names(case):
    edited = case(PAID, edit=("label: {default: box}", "order_id: text?"))
    assert Regrader(loaded_env_of(edited.env).compiled).audit(case(PAID).play(PAY)).verdict == "passed"


@pytest.mark.parametrize(
    ("edit", "pattern"),
    [
        (("memo: text?", "vip: boolean?"), "{insert: payments, values: {order_id: {row: {vip: true}}}}"),
        (("memo: text?", "memo: integer?"), "{update: orders, fields: memo}"),
        (
            ("memo: text?", "memo: {references: orders, optional: true}"),
            "{delete: orders, where: {memo: {row: {id: A}}}}",
        ),
        (("args: {sql: text}", "args: {sql: json}"), "{call: pay, after: {call: run, args: {sql: 1}}}"),
    ],
)
def test_regrading_refuses_a_pattern_that_could_never_match(case, edit, pattern):
    with pytest.raises(EvalEnvError, match="did not have"):
        Regrader(loaded_env_of(case(f"forbid: [{pattern}]", edit).env).compiled).audit(case(PAID).play(PAY))


def test_the_same_evidence_gives_the_same_bytes_in_any_process(case, home):
    audit = case("""
        goal: [{like_reference: true}, {insert: payments, count: 2}, {any: [[{update: orders}], [{insert: boxes}]]}]
        allow: [{update: orders, count: 1}, {call: pay, count: 1}]
        forbid: [{sql: "select id, memo, random() from orders"}, {update: orders, fields: [memo, total]}]
        reference: [{call: pay, args: {order_id: A}}, {call: pay, args: {order_id: C}}]
    """)
    script = [*[PAY] * 6, "update orders set memo = 'é', total = 2, status = 'x'", "update orders set total = 10"]
    attempt = audit.play(*script, attempt=audit.env.start("case", home))
    attempt.finish()
    program = "import mcp_evalenv as e, sys; sys.stdout.buffer.write(e.open_attempt('latest').audit().model_dump_json().encode())"  # noqa: E501
    for seed in ("1", "2"):
        output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        assert output.decode() == attempt.audit().model_dump_json()
