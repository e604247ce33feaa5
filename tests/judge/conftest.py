import asyncio
import json

import pytest

import mcp_evalenv
from evalenv_judge.judging import judge
from evalenv_judge.settings import JudgeSettings
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from support.scripted_model import ScriptedModel, broken_rules
from support.shop import shop

CASE = """
task: Refund my order A-1.
goal:
  - {id: refunded, insert: refunds, values: {order_id: A-1, amount: 20}}
allow:
  - {insert: tickets}
forbid:
  - {id: keep-holds, update: orders, values: {held: false}}
"""


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    (folder / "env_spec.yaml").write_text(shop(CASE))
    return mcp_evalenv.load(folder)


@pytest.fixture
def attempt(env):
    with env.start("it") as attempt:
        yield attempt


@pytest.fixture(scope="session")
def judge_evidence(env):
    """Two calls, one change, and a reply that names the wrong amount."""
    with env.start("it") as attempt:
        attempt.call("get_order", {"order_id": "A-1"})
        attempt.call("refund", {"order_id": "A-1", "amount": 20})
        attempt.hear("Is it done?")
        attempt.finish(reply="I have refunded 200.00.")
        yield judge_evidence_of(attempt)


@pytest.fixture
def answer():
    def answer(**fields):
        cited = [{"kind": "call", "id": "2", "note": "It pays 20."}]
        return json.dumps({"verdict": "failed", "explanation": "The amount is misstated.", "citations": cited} | fields)

    return answer


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("evalenv_common.llm.connection._FIRST_PAUSE_SECONDS", 0.001)
    with ScriptedModel() as model:
        yield model.point_here(monkeypatch)


@pytest.fixture(params=["anthropic:claude-haiku-4-5", "openai-chat:m", "openai-responses:m"])
def name(request):
    """A test that takes this runs over each wire protocol."""
    return request.param


@pytest.fixture
def judged(model, judge_evidence):
    """Judges by a script, and holds every request to the providers' rules."""

    def judged(script, name="openai-chat:m", *, of=judge_evidence, rubric=(), prices=None, **settings):
        model.play(script)
        judgment, judged.transcript = asyncio.run(
            judge(of, rubric, JudgeSettings(model=name, **settings), prices or {})
        )
        assert [rule for request in model.requests for rule in broken_rules(request)] == []
        return judgment

    return judged
