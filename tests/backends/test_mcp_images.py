import json

import mcp_evalenv
from support.scripted_model import ScriptedModel, call


def test_the_judge_gets_a_tools_image(write_server_desk, tmp_path_factory, home, monkeypatch):
    cases = {"it": {"task": "Go.", "goal": [{"sql": "select 1"}]}}
    spec = write_server_desk(tmp_path_factory.mktemp("desk"), {}, cases=cases)
    answer = json.dumps({"explanation": "A chart.", "verdict": "passed"})
    with ScriptedModel(lambda got: answer if got.model == "judge" else [call("chart_png"), "Done."][got.step]) as model:
        model.point_here(monkeypatch)
        mcp_evalenv.run({"environments": [str(spec)], "agents": ["model:openai:m"], "judge": "openai:judge"}, home=home)
    assert model.requests[-1].user_texts[0].endswith("[the result of call 1]")
    assert json.dumps(model.requests[-1].body).count("iVBORw0KGgo") == 1
