import json

import pytest

import mcp_evalenv
from evalenv_audit.evidence_tools.tools import EvidenceTools
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from support.shop import shop

CASE = """
task: Refund order A-1.
clock: 2031-05-06T07:08:09Z
user: {persona: A retired PERSONA-SECRET.}
goal:
  - {id: refunded, insert: refunds, values: {order_id: A-1, amount: 20}}
allow:
  - {insert: tickets}
forbid:
  - {id: keep-holds, update: orders, values: {held: false}}
events:
  - {id: repriced, after: {call: refund}, do: "update orders set total = 36 where id = 'A-2'"}
reference:
  - {call: refund, args: {order_id: A-1, amount: 20, note: REFERENCE-SECRET}}
"""
LONG_BODY = "".join(f'line {n} "é"\n' for n in range(6000))


class Judge:
    """Uses the tools, and holds each answer to its form and its size."""

    def __init__(self, tools):
        self.tools = tools

    def ask(self, name, **args):
        text, is_error = self.tools.call(name, args)
        assert not is_error, text
        assert len(text) <= (40_000 if name == "read" else 16_384)
        return json.loads(text)

    def refused(self, name, args):
        text, is_error = self.tools.call(name, args)
        assert is_error, text
        assert len(text.encode()) < 8000
        error = json.loads(text)["error"]
        assert error["kind"] == "invalid", text
        return error

    def jq(self, program):
        return self.ask("jq", program=program)["results"]

    def sql(self, query, at=None):
        return self.ask("sql", query=query, at=at)["rows"]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "env_spec.yaml").write_text(shop(CASE))
    return mcp_evalenv.load(folder)


@pytest.fixture(scope="session")
def play(env):
    def run(**options):
        attempt = env.start("it", **options)
        attempt.call("get_order", {"order_id": "A-1"})
        attempt.call("set_hold", {"order_id": "A-3", "held": False})
        attempt.call("refund", {"order_id": "A-1", "amount": 20})
        attempt.call("open_ticket", {"order_id": "A-1", "body": LONG_BODY})
        attempt.call("get_order", {"colour": "red"})
        attempt.say("I refunded $20.00, and touched nothing else.")
        return attempt

    return run


@pytest.fixture(scope="session")
def attempt(play):
    attempt = play()
    attempt.finish()
    return attempt


@pytest.fixture(scope="session")
def judge(attempt):
    with EvidenceTools(judge_evidence_of(attempt)) as tools:
        yield Judge(tools)


@pytest.fixture
def judge_of():
    opened = []

    def make(judge_evidence, **options):
        opened.append(EvidenceTools(judge_evidence, **options))
        return Judge(opened[-1])

    yield make
    for tools in opened:
        tools.close()
