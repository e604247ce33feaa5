import json

import pytest

from mcp_evalenv.authoring.spec_edits import add_example, set_reference
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.spec.models import ScriptStep

HEAD = "# 顶部 🙂\nversion: 1\nname: chat\ncases:\n"
CASE = "  a:\n    task: Hi.  # kept\n    goal: [{reply: hi}]\n"
OLD = "{name: old, verdict: passed, script: []}"
SCRIPT = [ScriptStep(say="no: #1,\n{really} \u2028🙂"), ScriptStep(user="true")]
LAYOUTS = [
    CASE,
    CASE.rstrip(),
    CASE + "\n  # kept too\n" + CASE.replace("a:", "b:"),
    CASE + "    description: |\n      Long.\n" + CASE.replace("a:", "b:"),
    CASE + "    examples: []  # kept too\n    reference: []\n",
    CASE + "    examples:\n    reference:\n      - say: |\n          hi\n    tags: [x]\n",
    CASE + f"    examples: [{OLD},]\n",
    CASE + f"    examples:\n    - {OLD}  # kept too\n    tags: [x]\n",
    CASE + "    examples: &all\n      - name: old\n        verdict: passed\n        script:\n          - say: hi\n",
    "  a: {task: Hi., goal: [{reply: hi}], reference: [{say: hi}]}  # kept\n",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_edit_keeps_comments_encoding_and_line_ends(write_env, layout, encoding, line_end):
    folder, manager = write_env((HEAD + layout).replace("\n", line_end).encode(encoding)), AttemptManager()
    add_example(manager, folder, "a", "new", "failed", SCRIPT)
    text = set_reference(manager, folder, "a", SCRIPT).read_bytes().decode(encoding)
    case = manager.load(folder).compiled.case("a")
    assert [example.name for example in case.examples] == ["old"] * ("old" in layout) + ["new"]
    assert case.examples[-1].script == case.reference == SCRIPT
    assert text.startswith(HEAD.replace("\n", line_end))
    assert (text.count("# kept"), text.count("\n")) == (layout.count("# kept"), text.count(line_end))


def test_a_json_spec_stays_json(write_env):
    spec = {"version": 1, "name": "chat", "cases": {"a": {"task": "🙂", "goal": [{"reply": "hi"}]}}}
    path = set_reference(AttemptManager(), write_env(json.dumps(spec)), "a", SCRIPT[1:])
    assert json.loads(path.read_text())["cases"]["a"]["reference"] == [{"user": "true"}]


@pytest.mark.parametrize(
    ("cases", "script", "message"),
    [
        (CASE + f"    examples: &all [{OLD}]\n" + CASE.replace("a:", "b:") + "    examples: *all\n", [], "alias"),
        (CASE.replace("a:", "b: &b") + "  a: *b\n", [], "alias"),
        (CASE, [ScriptStep(call="gone")], "would not compile"),
        (CASE.replace("a:", "'{{x}}':") + "    for_each: select 'a' as x\n", [], "template"),
    ],
)
def test_an_edit_that_would_do_more_or_break_the_spec_is_refused(write_env, cases, script, message):
    folder = write_env(HEAD + cases)
    with pytest.raises(EvalEnvError, match=message):
        add_example(AttemptManager(), folder, "a", "new", "failed", script)
    assert (folder / "env_spec.yaml").read_text() == HEAD + cases
