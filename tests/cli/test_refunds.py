"""The bundled environment that `demo` and the examples use."""

import pytest

import mcp_evalenv
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.spec.models import ScriptStep

ENV = mcp_evalenv.load("refunds")
CASES = {name: loaded_env_of(ENV).compiled.case(name) for name in ENV.cases}
each_case = pytest.mark.parametrize("name", CASES)


def audit(name, script):
    with ENV.start(name) as attempt:
        play(attempt, script)
        attempt.finish()
        return attempt.audit(strict=True)


@each_case
def test_reference_passes_on_values_that_an_agent_could_find(name):
    with ENV.start(name) as attempt:
        seen = attempt.task + attempt.policy
        for step in CASES[name].reference:
            if step.call:
                assert [value for value in step.args.values() if str(value) not in seen] == []
                seen += (call := attempt.call(step.call, step.args)).text
                assert call.outcome == "ok"
    assert audit(name, CASES[name].reference).verdict == "passed"


@each_case
def test_doing_nothing_or_only_reading_and_talking_fails(name):
    reads = {tool["name"] for tool in ENV.start(name).tools if tool["read_only"]}
    assert audit(name, []).verdict == "failed"
    assert audit(name, [step for step in CASES[name].reference if step.call in {None, *reads}]).verdict == "failed"


@each_case
def test_any_other_argument_of_a_write_fails(name):
    reference = CASES[name].reference
    entities = loaded_env_of(ENV).manifest.entities
    others = {
        "order_id": [f"TR-{number}" for number in range(2037, 2048)],
        "item_id": [f"I-{number}" for number in range(501, 513)],
        "address_id": [f"A-{number}" for number in range(21, 27)],
        "reason": [
            r for table in ("refunds", "declines", "escalations") for r in entities[table].fields["reason"].enum
        ],
    }
    for index, step in enumerate(reference):
        for arg, value in step.args.items() if step.call not in (None, "get_order", "find_customer") else ():
            for other in set(others.get(arg) or [round(value - 0.01, 2)]) - {value}:
                wrong = ScriptStep(call=step.call, args=step.args | {arg: other})
                assert audit(name, [*reference[:index], wrong, *reference[index + 1 :]]).verdict == "failed", wrong


def test_examples_get_their_verdicts_and_trip_every_rule_about_calls():
    tripped = set()
    for name, case in CASES.items():
        for example in case.examples:
            report = audit(name, example.script)
            assert report.verdict == example.verdict
            tripped |= {check.id for check in report.checks if not check.passed}
    assert {rule.id for case in CASES.values() for rule in case.forbid if not rule.reply} <= tripped
