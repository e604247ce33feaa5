"""The verdict against brute force, on random goals and changes."""

import json
from itertools import combinations, product
from random import Random

import pytest

from evalenv_audit.checks import assignment

ORDERS = "ABC"
FIELDS = ("status", "memo")


def can_pass(goals, changes, spare):
    """Whether each goal can get its count of changes, none twice, with at most `spare` rows left over."""

    def choices(rows, fields, count):
        claims = [
            claim for row, changed in changes if (claim := {(row, f) for f in fields & changed}) and row[0] in rows
        ]
        return combinations(claims, count)

    for way in product(*(choices(*goal) for goal in goals)):
        taken = [unit for chosen in way for claim in chosen for unit in claim]
        left = {row for row, changed in changes for field in changed if (row, field) not in taken}
        if len(taken) == len(set(taken)) and len(left) <= spare:
            return True
    return False


def some(random, items):
    return set(random.sample(items, random.randint(1, len(items))))


def compare(case, random, pattern, change, spare):
    """Returns the verdicts that were seen."""
    goals = [
        (some(random, ORDERS), some(random, FIELDS), random.choice([1, 1, 2])) for _ in range(random.randint(1, 3))
    ]
    patterns = [pattern(sorted(rows), fields) | {"count": count} for rows, fields, count in goals]
    allow = [{kind: entity, "count": spare} for kind, entity in list(patterns[0].items())[:1] if spare]
    audit = case(f"goal: {json.dumps(patterns)}\nallow: {json.dumps(allow)}")
    verdicts = set()
    for _ in range(12):
        changes, script = change()
        if (
            (verdict := audit(*script).verdict) == "errored"
            and not assignment.MOST_WAYS_TRIED
            and "update" in patterns[0]
        ):
            continue
        passed = verdict == "passed"
        assert passed == can_pass(
            [(r, f if "update" in patterns[0] else {"row"}, c) for r, f, c in goals], changes, spare
        )
        verdicts.add(passed)
    return verdicts


@pytest.mark.parametrize("ways_tried", [0, assignment.MOST_WAYS_TRIED])
def test_inserts_pass_exactly_if_some_assignment_does(case, monkeypatch, ways_tried):
    monkeypatch.setattr(assignment, "MOST_WAYS_TRIED", ways_tried)
    random = Random(1)

    def pattern(rows, _):
        return {"insert": "payments", "values": {"order_id": {"in": rows}}}

    def change():
        orders = random.choices(ORDERS, k=random.randint(1, 5))
        return [((order, n), {"row"}) for n, order in enumerate(orders)], [("pay", order) for order in orders]

    assert set().union(*(compare(case, random, pattern, change, n % 2) for n in range(12))) == {True, False}


@pytest.mark.parametrize("ways_tried", [0, assignment.MOST_WAYS_TRIED])
def test_updates_pass_exactly_if_some_assignment_does(case, monkeypatch, ways_tried):
    """Where not all ways can be tried, it may be undecided, but it is never wrong."""
    monkeypatch.setattr(assignment, "MOST_WAYS_TRIED", ways_tried)
    random = Random(2)

    def pattern(rows, fields):
        return {"update": "orders", "where": {"id": {"in": rows}}, "fields": sorted(fields)}

    def change():
        changes = [(row, some(random, FIELDS)) for row in sorted(some(random, ORDERS))]
        return changes, [f"update orders set {f} = 'x' where id = '{row}'" for row, fs in changes for f in sorted(fs)]

    assert set().union(*(compare(case, random, pattern, change, n % 2) for n in range(20))) == {True, False}
