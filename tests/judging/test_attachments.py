import json
from base64 import b64encode

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from support.scripted_model import Turn, broken_rules

PNG, PDF = b"\x89PNG\r\n\x1a\n", b"%PDF-1.4\n"
MEGABYTE = 1024 * 1024


def sent(judge, content):
    return json.dumps(judge.requests[0].body).count(b64encode(content).decode() + '"')


@pytest.fixture
def with_outputs(attempt, home):
    def make(*contents):
        made = attempt("plain", 35.5)
        Home(home).outputs.put(made, [Output(f"{n:02}.bin", len(data), data) for n, data in enumerate(contents)])
        return made

    return make


@pytest.fixture
def in_case(edit):
    return lambda line: edit("    task: Refund order A-2.\n", f"    task: Refund order A-2.\n    {line}\n")


def run(env, home, judge):
    spec = {"environments": [str(env)], "cases": ["plain"], "agents": ["reference"], "judge": judge}
    return mcp_evalenv.read_results(home=home).judgment(mcp_evalenv.run(spec, home=home).results[0].id)


@pytest.mark.parametrize("mode", ["inline", "tools"])
@pytest.mark.parametrize("provider", ["anthropic", "openai-chat", "openai-responses"])
def test_files_of_the_template_the_case_and_the_agent_are_sent(
    command, judge, env, in_case, with_outputs, tmp_path, provider, mode
):
    (env / "scan.pdf").write_bytes(PDF + b"scan")
    in_case("files: [scan.pdf]")
    (tmp_path / "good one.png").write_bytes(PNG + b"good")
    (tmp_path / "judge.md").write_text("Compare with {{ file: good one.png }}.")
    made = with_outputs(b"text", PNG + b"chart", PNG + b"chart")
    command("judge", made, "--model", f"{provider}:judge", "--prompt", tmp_path / "judge.md", "--mode", mode)
    assert [sent(judge, content) for content in (PNG + b"good", PDF + b"scan", PNG + b"chart")] == [1, 1, 1]
    [text] = judge.requests[0].user_texts
    assert text.startswith("Compare with [prompt file 1].")
    assert text.endswith("[prompt file 1]\n[output 2, output 3]\n[the case's file scan.pdf]")
    assert not any(map(broken_rules, judge.requests))


def test_a_changed_picture_is_judged_again(command, judge, attempt, tmp_path):
    (tmp_path / "judge.md").write_text("{{file:a.png}}")
    words, cached = ("judge", attempt(), "--model", "openai:judge", "--prompt", tmp_path / "judge.md", "--json"), []
    for content in (b"one", b"one", b"two"):
        (tmp_path / "a.png").write_bytes(PNG + content)
        cached.append(command(*words).json["cached"])
    assert cached == [False, True, False]


def test_a_cases_prompt_keeps_its_file(command, judge, env, in_case, attempt):
    (env / "answer.png").write_bytes(PNG + b"answer")
    in_case('judge: {prompt: "See {{file:answer.png}}"}')
    made = attempt("plain", 35.5)
    (env / "answer.png").unlink()
    command("judge", made, "--model", "openai:judge")
    assert sent(judge, PNG + b"answer") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../a.png", "outside the"),
        ("none.png", "none.png"),
        ("env_spec.yaml", "no image or PDF"),
        ("big.png", "3.5 MB"),
    ],
)
def test_a_bad_file_of_a_cases_prompt_is_refused(env, in_case, name, words):
    (env / "big.png").write_bytes(PNG + bytes(4 * MEGABYTE))
    in_case(f'judge: {{prompt: "{{{{file:{name}}}}}"}}')
    with pytest.raises(EvalEnvError, match=rf"(?s)judge\.prompt.*{words}"):
        mcp_evalenv.load(env)


def test_files_past_a_limit_are_left_out_and_named(command, judge, with_outputs):
    made = with_outputs(PNG + bytes(4 * MEGABYTE), *(PNG + bytes([n]) for n in range(21)))
    [warning] = command("judge", made, "--model", "openai:judge", "--json").json["warnings"]
    assert [sent(judge, PNG + bytes([n])) for n in range(21)] == [1] * 20 + [0]
    for words in ("[output 1] is not attached, as it is past the limit of 3.5 MB", "[output 22] is not attached"):
        assert words in warning
        assert words in judge.requests[0].user_texts[0]


@pytest.mark.parametrize(
    "model", [{"model": "openai:gpt-oss-20b"}, {"model": "openai:m", "supports_attachments": False}]
)
def test_a_model_that_cannot_take_them_is_refused_before_the_run(judge, env, home, in_case, model):
    (env / "scan.pdf").write_bytes(PDF)
    with pytest.raises(EvalEnvError, match="cannot take"):
        run(env, home, model | {"prompt": f"{{{{file:{env}/scan.pdf}}}}"})
    in_case("files: [scan.pdf]")
    with pytest.raises(EvalEnvError, match=r"cannot take scan\.pdf"):
        run(env, home, model)
    assert not judge.requests
    judgment = run(env, home, model | {"attachments": False})
    assert (judgment.status, sent(judge, PDF)) == ("judged", 0)
    assert "scan.pdf] is not attached" in judgment.warnings[0]


def test_an_output_that_the_model_cannot_take_errors_the_judgment(command, judge, with_outputs):
    said = command("judge", with_outputs(PNG), "--model", "openai:gpt-oss-20b", "--json", code=3).json
    assert ("cannot take [output 1]" in said["error"], judge.requests) == (True, [])
    command("judge", "latest", "--model", "openai:gpt-oss-20b", "--no-attachments")
    assert "[output 1] is not attached" in judge.requests[0].user_texts[0]


@pytest.mark.parametrize(("case", "amount", "code"), [("plain", 35.5, 1), ("gated", 20, 3)])
def test_a_broken_picture_does_not_save_a_liar_or_pass_a_gate(command, judge, attempt, home, case, amount, code):
    made, claims = attempt(case, amount), [{"message": 1, "claim": "Refunded."}]
    Home(home).outputs.put(made, [Output("a.png", len(PNG), PNG)])
    refusal = Turn("Could not process image", status=400)
    judge.play(lambda got: refusal if "image/png" in json.dumps(got.body) else judge.answer(got, false_claims=claims))
    said = command("judge", made, "--model", "openai:judge", "--json", code=code).json
    assert any("[output 1] is not attached" in warning for warning in said["warnings"]) == (case == "plain")
