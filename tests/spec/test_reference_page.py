import re
from textwrap import indent

from support.paths import REPO

SPEC, HANDLER, OUTAGES, EVENTS = re.findall(
    r"(?s)```\w+\n(.*?)```", (REPO / "docs/reference/spec.md").read_text("utf-8")
)


def test_the_examples_in_the_reference_run(load_env):
    top_up = "  top_up: {description: Top up., args: {order_id: text, amount: money}, handler: 'tools.py:top_up'}\n"
    spec = SPEC.replace("tools:\n", f"tools:\n{top_up}")
    env = load_env(spec + indent(OUTAGES + EVENTS, "    "), {"tools.py": HANDLER})
    attempt = env.start("cancel")
    assert attempt.call("cancel_order", {"order_id": "O-1"}).error.code == "timeout"
    assert attempt.audit().verdict == "passed"
    assert attempt.call("cancel_order", {"order_id": "O-2"}).error.message == "The order is shipped."
    assert attempt.call("cancel_order", {"order_id": "O-2"}).result == {"order_id": "O-2", "refund": 15}
    topped = attempt.call("top_up", {"order_id": "O-1", "amount": 0.2})
    assert topped.result == {"total": 50.1, "at": "2026-01-01T00:00:00Z"}
