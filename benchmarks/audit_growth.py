"""How an audit's time grows with the calls, with the changes, and with the rows that a `sql` rule filters."""

from collections.abc import Callable, Iterator
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import ROUNDS, Figure, Rounds, timed

_SPEC = """
version: 1
name: ledger
entities:
  accounts:
    fields: {id: integer, frozen: {type: boolean, default: false}}
    rows: [{id: 1}, {id: 2}]
  entries:
    fields: {id: id, account: {references: accounts}, amount: money}
tools:
  look:
    description: Read an account.
    args: {account: integer}
    steps: [{let: "select * from accounts where id = :account"}]
  post:
    description: Post this many entries.
    args: {account: integer, entries: integer}
    steps:
      - do: |
          with recursive n(i) as (select 1 union all select i + 1 from n where i < :entries)
          insert into entries (account, amount) select :account, i from n
cases:
  post:
    task: Post to account 1.
    goal:
      - {insert: entries, values: {account: 1}, count: {gte: 1}}
      - {call: look}
    forbid:
      - {update: accounts}
      - {insert: entries, values: {amount: {lt: 0}}}
      - {call: post, unless_after: {call: look, same: [account]}}
      - {sql: select id from entries where account = 2}
"""

_TABLE = """
create table entries (id integer primary key, amount integer not null, memo text not null);
with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})
insert into entries select i, i % 500, 'Invoice ' || i from n;
"""
_FILTER_SPEC = """
version: 1
name: ledger
database: ledger.sql
tools:
  post:
    description: Post an entry.
    steps: [{do: "insert into entries (amount, memo) values (1, 'Posted')"}]
  correct:
    description: Correct an entry.
    args: {id: integer}
    steps: [{do: "update entries set amount = amount + 1, memo = memo || ', corrected' where id = :id"}]
forbid: [{sql: select id from entries where amount < 0}]
allow: [{update: entries}]
cases:
"""
# Cases that start alike share what a rule gives at their start. With a clock of its own, each has a first audit.
_FILTER_CASE = "  c{n}: {{task: Post., clock: 2026-01-{n:02}T00:00:00Z, goal: [{{insert: entries, count: 50}}]}}\n"


def figures(scratch: Path) -> Iterator[Figure]:
    yield from _calls_and_changes(scratch)
    audits = {name: _audits_of_a_filter(scratch / name, rows) for name, rows in (("small", 10_000), ("large", 100_000))}
    # The first must read the whole table once, so it has no target.
    for index, (which, target) in enumerate([("A case's first audit in a process", None), ("An audit", 2)]):
        rounds = Rounds({name: contenders[index] for name, contenders in audits.items()})
        detail = f"{rounds.median('large') * 1000:.1f} ms at 100,000, {rounds.median('small') * 1000:.1f} ms at 10,000"
        measure = f"{which} with a `sql` filter and 100 writes, at ten times the rows"
        yield Figure(measure, rounds.ratio("large", "small"), "x", detail, at_most=target)


def _audits_of_a_filter(folder: Path, rows: int) -> tuple[Callable[[], float], Callable[[], float]]:
    """Each audits a new attempt: of another case each time, and of the same."""
    folder.mkdir()
    numbers = range(1, ROUNDS + 2)
    (folder / "ledger.sql").write_text(_TABLE.format(rows=rows))
    (folder / "env_spec.yaml").write_text(_FILTER_SPEC + "".join(_FILTER_CASE.format(n=n) for n in numbers))
    ledger, unused = mcp_evalenv.load(folder), iter(numbers)

    def audit(number: int) -> float:
        with ledger.start(f"c{number}") as attempt:
            for entry in range(1, rows, rows // 50):
                attempt.call("correct", {"id": entry})
                attempt.call("post")
            seconds = timed(attempt.audit)()
            assert attempt.audit().verdict == "passed"
        return seconds

    return lambda: audit(next(unused)), lambda: audit(1)


def _calls_and_changes(scratch: Path) -> Iterator[Figure]:
    (scratch / "env_spec.yaml").write_text(_SPEC)
    ledger = mcp_evalenv.load(scratch)

    def attempt_of(writes: int, rows_each: int) -> mcp_evalenv.Attempt:
        attempt = ledger.start("post")
        for _ in range(writes):
            attempt.call("look", {"account": 1})
            attempt.call("post", {"account": 1, "entries": rows_each})
        assert attempt.audit().verdict == "passed"
        return attempt

    for noun, count, small, large in (
        ("calls", 500, attempt_of(250, 1), attempt_of(2500, 1)),
        ("changes", 1000, attempt_of(5, 200), attempt_of(5, 2000)),
    ):
        rounds = Rounds({"small": timed(small.audit, 10), "large": timed(large.audit)})
        detail = f"{rounds.median('large') * 1000:.0f} ms at {count * 10:,}"
        detail += f", {rounds.median('small') * 1000:.0f} ms at {count:,}"
        yield Figure(f"An audit at ten times the {noun}", rounds.ratio("large", "small"), "x", detail, at_most=12)
