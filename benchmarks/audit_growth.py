"""How an audit's time grows with the calls, and with the changes."""

from collections.abc import Iterator
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import Figure, Rounds, timed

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


def figures(scratch: Path) -> Iterator[Figure]:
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
