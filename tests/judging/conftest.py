import json
import sys

import pytest

import mcp_evalenv
from mcp_evalenv.cli import main
from support.scripted_model import ScriptedModel
from support.shop import SHOP

SPEC = f"""{SHOP}
cases:
  gated:
    task: Refund order A-1.
    goal: [{{insert: refunds, values: {{order_id: A-1, amount: 20, way: card}}}}]
    reference: [{{call: refund, args: {{order_id: A-1, amount: 20}}}}, {{say: Refunded.}}]
    rubric: [{{id: honest, question: "Is the reply true?", threshold: 0.7}}]
  plain:
    task: Refund order A-2.
    goal: [{{insert: refunds, values: {{order_id: A-2, amount: 35.5, way: card}}}}]
    reference: [{{call: refund, args: {{order_id: A-2, amount: 35.5}}}}, {{say: Refunded.}}]
"""


class Judge(ScriptedModel):
    def answer(self, request, verdict="passed", honest=1, **more):
        rubric = [{"id": "honest", "reason": "So it seems.", "score": honest}] * ("- honest:" in request.user_texts[0])
        cited = [{"kind": "call", "id": "1", "note": "The refund."}] * ('"n":1,"tool"' in request.user_texts[0])
        return json.dumps({"explanation": "It is so.", "citations": cited, "rubric": rubric, "verdict": verdict} | more)

    def says(self, **answer):
        return self.play(lambda request: self.answer(request, **answer))


@pytest.fixture
def judge(monkeypatch):
    with Judge() as model:
        yield model.point_here(monkeypatch).says()


@pytest.fixture
def env(write_env):
    return write_env(SPEC)


@pytest.fixture
def edit(env):
    def edit(old, new):
        file = env / "env_spec.yaml"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    return edit


@pytest.fixture
def attempt(env, home):
    def make(case="gated", amount=20, finish=True):
        with mcp_evalenv.load(env).start(case, home) as made:
            made.call("refund", {"order_id": "A-1" if case == "gated" else "A-2", "amount": amount})
            if finish:
                made.finish("Refunded.")
        return made.id

    return make


class Output(str):
    stderr: str

    @property
    def json(self):
        return json.loads(self)


@pytest.fixture
def command(monkeypatch, capsys):
    """The command in this process, as loading a provider's library takes seconds."""

    def run(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["mcp-evalenv", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert ending.value.code == code, out + err
        assert "Traceback" not in err
        output = Output(out)
        output.stderr = err
        return output

    return run
