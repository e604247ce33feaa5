"""A report decides at once and explains itself later, and nobody can tell."""

import copy
import gc
import json
import pickle
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from pydantic import TypeAdapter

from evalenv_audit import verdict
from evalenv_audit.checks import goals
from evalenv_audit.report import AuditReport, unexplained
from mcp_evalenv.results.stored_runs import result_of
from mcp_evalenv.runtime.attempt import log_writer_of
from mcp_evalenv.training.episode import reward_of

GOALS = [
    {"insert": "payments", "values": {"order_id": "A", "amount": 10}},
    {"insert": "payments", "values": {"order_id": {"row": {"hold": True}}}, "severity": "soft"},
    {"update": "orders", "where": {"id": "A"}, "values": {"status": "closed"}, "weight": 3},
    {"update": "orders", "fields": ["memo"], "count": 0},
    {"any": [[{"insert": "boxes"}], [{"call": "look", "args": {"order_id": "B"}}]]},
    {"call": "pay", "when": "(select status from orders where id = :order_id) = 'closed'"},
    {"reply": {"number": 10}, "after": {"call": "pay"}},
    {"reply": {"not": {"contains": "secret"}}},
    {"sql": "select id from payments"},
    {"like_reference": True},
]
FORBID = [
    {"call": "pay", "unless_after": {"call": "look", "same": ["order_id"]}},
    {"call": "pay", "unless_after": {"user": {"contains": "yes"}}, "severity": "soft"},
    {"update": "orders", "where": {"hold": True}},
    {"sql": "select id from payments where amount > 10"},
    {"reply": {"claims": ["paid"]}, "unless_after": {"call": "pay"}},
]
ALLOW = [{"update": "orders", "undone": True}, {"insert": "boxes", "count": 1}, {"call": "pay"}]
CLOSE = "update orders set status = 'closed' where id = 'A'"
SOLUTION = [("hear", "Yes."), ("look", "A"), CLOSE, ("pay", "A"), ("say", "I have paid $10.")]
STRAY = [
    "update orders set status = 'open'",
    "update orders set memo = 'x' where id = 'B'",
    "insert into boxes (label) values ('x')",
    "delete from payments",
    ("look", "B"),
    ("pay", "B"),
    ("pay", {"order_id": "A", "amount": 20}),
    ("say", "It is not $10, and that is a secret."),
]
REFERENCE = [{"call": "run", "args": {"sql": CLOSE}}, {"call": "pay", "args": {"order_id": "A"}}]


def outcome(report):
    checks = [(check.id, check.passed, check.undecided, check.finds_harm) for check in unexplained(report).checks]
    return report.verdict, report.score, report.harm, report.cut_off, report.error, checks


def spec(**parts):
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in (parts | {"reference": REFERENCE}).items())


def test_what_is_read_first_is_what_the_whole_document_says(case, monkeypatch):
    random, verdicts = Random(19), set()
    for _ in range(12):
        goal = [*random.sample(GOALS, random.randint(1, 3)), {"sql": "select 1"}]
        rules = {"forbid": random.sample(FORBID, random.randint(0, 2)), "allow": random.sample(ALLOW, 2)}
        shop = case(spec(goal=goal, **rules, limits={"calls": 5}))
        for _ in range(12):
            script = [step for step in SOLUTION if random.random() < 0.85]
            for step in random.sample(STRAY, random.randint(0, 3)):
                script.insert(random.randint(0, len(script)), step)
            with shop.play(*script) as attempt, monkeypatch.context() as patch:
                attempt.finish(error="broken" if random.random() < 0.1 else None)
                report = attempt.audit(strict=random.random() < 0.5)
                patch.setattr(goals, "uncontested", lambda _: False)
                the_long_way = attempt.audit(strict=report.strict).model_dump_json()
            first = outcome(report)
            assert report.model_dump_json() == the_long_way
            assert first == outcome(AuditReport.model_validate_json(the_long_way))
            verdicts.add((report.verdict, report.harm))
    assert verdicts == {("passed", False), ("failed", False), ("failed", True), ("errored", False)}


@pytest.fixture
def shop(case):
    return case(spec(goal=GOALS, forbid=FORBID))


def in_threads(report):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(lambda _: id(report.checks), range(4)))) == 1
    finally:
        sys.setswitchinterval(interval)
    return report


def test_every_way_to_read_a_report_gets_all_of_it(shop):
    in_a_list = TypeAdapter(list[AuditReport])
    ways = [
        lambda report: report,
        lambda report: pickle.loads(pickle.dumps(report)),
        lambda report: in_a_list.validate_json(in_a_list.dump_json([report]))[0],
        lambda report: AuditReport(**dict(report)),
        lambda report: AuditReport(**report.model_dump()),
        lambda report: report.model_copy(update={"harm": report.harm}),
        lambda report: setattr(report, "harm", report.harm) or report,
        copy.copy,
        copy.deepcopy,
        in_threads,
    ]
    with shop.play(*STRAY) as attempt:
        whole = AuditReport.model_validate_json(attempt.audit().model_dump_json())
        assert whole.changes
        assert [way(attempt.audit()) == whole for way in ways] == [True] * len(ways)
        assert repr(attempt.audit()) == repr(whole)
        assert not hasattr(attempt.audit(), "nothing")


def test_a_report_outlives_its_attempt_and_keeps_none_of_it(shop, home):
    with shop.play(*STRAY, attempt=shop.env.start("case", home=home)) as attempt:
        report, edited = attempt.audit(), attempt.audit()
        then = edited.model_dump_json()
        edited.calls[0].args.clear()
        edited.changes[0].after.clear()
        shop.play(*SOLUTION, attempt=attempt).finish()
        assert attempt.audit().model_dump_json() != then
    log = weakref.ref(log_writer_of(attempt).log)
    del attempt
    gc.collect()
    shutil.rmtree(home)
    assert log() is None
    assert report.model_dump_json() == then


def test_a_reward_and_the_result_of_a_pass_need_no_explanation(case, monkeypatch):
    with case(spec(goal=GOALS[-1:], forbid=FORBID)).play(*SOLUTION) as attempt:
        whole = AuditReport.model_validate(attempt.audit().model_dump())
        monkeypatch.setattr(verdict, "net_changes_data", lambda *_: 1 / 0)
        report = attempt.audit()
    with pytest.raises(ZeroDivisionError):
        report.model_dump()
    assert reward_of(report, partial_credit=True) == reward_of(whole, partial_credit=True)
    assert result_of(report, "e", 1) == result_of(whole, "e", 1)
    monkeypatch.undo()
    assert report == whole
