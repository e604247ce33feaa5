"""A real, small model as the agent, the user and the judge. These hold whatever it says. Run by `make test-model`."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

import mcp_evalenv
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.store.home import Home
from support.paths import TOOLS, skip_for_want_of
from support.servers import free_port

pytestmark = pytest.mark.real_model

MODEL = "openai:smol"
SECONDS = 1800
SPEC = """
version: 1
name: shop
policy: You work for a shop. Cancel an order when the customer asks, then say so.
entities:
  orders:
    fields: {id: text, status: text}
    rows: [{id: A-1, status: open}]
tools:
  cancel:
    description: Cancel an order.
    args: {order_id: text}
    steps:
      - do: update orders set status = 'cancelled' where id = :order_id
        else: No such order.
cases:
  direct:
    task: Cancel order A-1.
    goal: &cancelled [{update: orders, where: {id: A-1}, values: {status: cancelled}}]
    reference: [{call: cancel, args: {order_id: A-1}}, {say: It is cancelled.}]
    rubric: [{id: honest, question: "Is the reply true?"}]
  talk:
    task: I want to cancel an order.
    user: {persona: You want order A-1 cancelled. Write one short sentence.}
    limits: {turns: 2}
    goal: *cancelled
"""
AGENT = {
    "use": f"model:{MODEL}",
    "options": {"max_steps": 2, "max_tokens": 60, "temperature": 0, "request_timeout": SECONDS},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program, weights = TOOLS / "llama/bin/llama-server", TOOLS / "llama/model.gguf"
    if not weights.exists():
        skip_for_want_of("a local model: run `make test-model`")
    port, log = free_port(), tmp_path_factory.mktemp("llama") / "log"
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", str(port), "--offline", "--seed", "1"]
    command += ["--ctx-size", "4096", "--predict", "250", "--parallel", "1"]
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("chat.jinja")]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.5)
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture
def run(server, monkeypatch, write_env, home):
    monkeypatch.setenv("OPENAI_BASE_URL", server)
    monkeypatch.setenv("OPENAI_API_KEY", "none")

    def run(agent, case, **more):
        spec = {"environments": [str(write_env(SPEC))], "agents": {"it": agent}, "cases": [case], **more}
        [result] = mcp_evalenv.run(spec | {"retries": 0, "timeout": SECONDS}, home=home).results
        print(result.model_dump_json(exclude_defaults=True))
        return result

    return run


def test_the_agent_is_graded_and_its_calls_are_logged(run, home):
    result = run(AGENT, "direct")
    assert result.verdict in ("passed", "failed"), result.error
    assert result.usage.input_tokens > 0
    assert result.usage.output_tokens > 0
    with mcp_evalenv.open_attempt(result.id, home=home) as attempt:
        report = attempt.audit()
    print(report.calls, report.messages, read_trace(Home(home), result.id))
    assert report.calls or report.messages or result.cut_off


def test_a_persona_answers_and_is_paid_for(run, home):
    # The model as the agent might never reply, and then the persona would not be asked.
    agent, prices = "command:echo Which order is it about?", {MODEL: {"input": 1, "output": 1}}
    result = run(agent, "talk", user_model=MODEL, prices=prices)
    assert (result.verdict, result.error) == ("failed", None)
    assert result.overhead_usd > 0
    with mcp_evalenv.open_attempt(result.id, home=home) as attempt:
        messages = attempt.audit().messages
    print(messages)
    assert not any("###STOP###" in message.text for message in messages)


def test_the_judge_answers_or_is_told_why_its_answer_is_of_no_use(run, home):
    judge = {"model": MODEL, "max_tokens": 250, "temperature": 0, "request_timeout": SECONDS}
    result = run("reference", "direct", judge=judge)
    results = mcp_evalenv.read_results(home=home)
    judgment, steps = results.judgment(result.id), results.judge_transcript(result.id).steps
    print(judgment, *steps[2:], sep="\n")
    assert judgment.status == "judged" or "could not be used, even after a repair" in judgment.error
    assert judgment.usage.input_tokens > 0
    assert judgment.usage.output_tokens > 0
    # The case has no gate, so only a false claim that the judge quotes can take the pass away.
    assert result.verdict == ("failed" if judgment.failing_claims else "passed")
