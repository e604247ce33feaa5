"""A small shop. In a script, text is SQL for the tool `run`, so that a test can make any change."""

from textwrap import dedent, indent

import pytest

import mcp_evalenv

SHOP = """
version: 1
name: shop
entities:
  orders:
    fields:
      id: text
      status: {default: open}
      hold: {type: boolean, default: false}
      total: {type: money, default: 10}
      memo: text?
      touched: {type: integer, default: 0}
      data: json?
    ignore: [touched]
    rows: [{id: A}, {id: B, hold: true}, {id: C, data: {legs: [{seat: 1}, {seat: 2}]}}]
  payments:
    fields: {id: id, order_id: {references: orders}, amount: money, status: {default: paid}}
  boxes:
    fields: {id: id, label: {default: box}}
  items:
    fields: {id: id, box: {references: boxes}, name: {default: item}}
  tags:
    fields: {id: id, item: {references: items}}
tools:
  run: {description: Run SQL., args: {sql: text}, handler: "tools.py:run"}
  look:
    description: Look an order up.
    args: {order_id: text}
    steps: [{let: "select id, status, total from orders where id = :order_id", else: No such order.}]
  pay:
    description: Pay an order.
    args: {order_id: {references: orders}, amount: {type: money, default: 10}}
    steps:
      - {require: ":amount < 1000", else: Too much.}
      - do: insert into payments (order_id, amount) values (:order_id, :amount)
cases:
  case:
    task: Yes, do it.
"""
TOOLS = """
def run(ctx, sql):
    for statement in sql.split(";"):
        ctx.db.execute(statement)
    return {}
"""


class Result:
    def __init__(self, report):
        self.report, self.verdict, self.score = report, report.verdict, report.score
        self.checks = {check.id: check for check in report.checks}
        self.failing = [check.id for check in report.checks if not check.passed]

    def found(self, check="forbid-1"):
        return [(finding.call, finding.status) for finding in self.checks[check].findings]

    @property
    def unexpected(self):
        return self.found("no-unexpected-changes")


class Case:
    def __init__(self, folder):
        self.folder, self.env = folder, mcp_evalenv.load(folder)

    def play(self, *script, attempt=None):
        attempt = attempt or self.env.start("case")
        for step in script:
            match step:
                case str():
                    assert attempt.call("run", {"sql": step}).outcome == "ok", step
                case ("say" | "hear" | "aside" as verb, text):
                    getattr(attempt, verb)(text)
                case (tool, args):
                    attempt.call(tool, {"order_id": args} if isinstance(args, str) else args)
        return attempt

    def __call__(self, *script, strict=False, **ending):
        with self.play(*script) as attempt:
            attempt.finish(**ending)
            return Result(attempt.audit(strict=strict))


@pytest.fixture
def case(write_env):
    """Compiles a case of the shop. Without a goal it gets one that always holds."""

    def build(text, edit=("", "")):
        text = dedent(text).strip()
        if "goal:" not in text:
            text += "\ngoal: [{sql: select 1}]"
        return Case(write_env(SHOP.replace(*edit) + indent(text, "    "), {"tools.py": TOOLS}))

    return build
