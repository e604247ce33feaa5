"""Whole runs of one agent on a small shop."""

import subprocess
from typing import NamedTuple

import mcp_evalenv
from mcp_evalenv.results.records import AgentTrace, Result
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.store.home import Home
from support.shop import SHOP

POLICY = "Refund what the customer asks for."
TOOLS = ["get_order", "open_ticket", "refund", "set_hold", "ship"]
SPEC = f"""{SHOP}
forbid:
  - {{id: keep-holds, update: orders, fields: [held]}}
cases:
  refund:
    task: Refund 20 € on A-1.
    goal: [{{insert: refunds, values: {{order_id: A-1, amount: 20}}}}]
  talk:
    task: I want my money back.
    user: {{script: [It is A-1.]}}
    goal: [{{insert: refunds, values: {{order_id: A-1, amount: 20}}}}]
  slash:
    task: /clear the hold on A-3, says @policy.md
    null_passes: true
    goal: [{{call: set_hold, count: 0}}]
  brief:
    task: Look A-1 up.
    limits: {{calls: 1}}
    goal: [{{call: get_order}}]
"""


class Tried(NamedTuple):
    result: Result
    trace: AgentTrace | None
    messages: list[str]
    version: str

    def events(self, kind):
        return [event.get("name", event["text"]) for event in self.trace.events if event["kind"] == kind]


def try_agent(folder, home, agent, case="refund", **more):
    run = mcp_evalenv.run(
        {"environments": [str(folder)], "agents": {"it": agent}, "cases": [case], "retries": 0, **more}, home=home
    )
    [result] = run.results
    with mcp_evalenv.open_attempt(result.id, home=home) as attempt:
        messages = [message.text for message in attempt.audit().messages]
    return Tried(result, read_trace(Home(home), result.id), messages, run.experiments[0].agent_version)


def stored_bytes(home):
    """Read by another process, as reading store.db in this one would drop the locks of its open connections."""
    files = [path for path in home.rglob("*") if path.is_file()]
    return subprocess.run(["cat", *files], stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
