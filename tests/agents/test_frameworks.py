"""The guide's examples of agent frameworks, against the scripted model."""

import re
import sys

import pytest

from support.agent_runs import POLICY, SPEC, TOOLS, try_agent
from support.paths import REPO, skip_for_want_of
from support.paths import TOOLS as INSTALLED
from support.scripted_model import ScriptedModel, call

EXAMPLES = dict(
    re.findall(r"(?ms)^```python file=(\S+)\n(.*?)^```$", (REPO / "docs/guide/own-agent.md").read_text("utf-8"))
)
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
TRACING = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
Agent.instrument_all()
"""


@pytest.mark.parametrize(
    "file",
    [
        "with_pydantic_ai.py",
        *(pytest.param(name, marks=pytest.mark.frameworks) for name in ("with_openai.py", "with_langgraph.py")),
    ],
)
def test_the_example_holds_a_conversation_and_calls_tools(file, write_env, home, tmp_path, monkeypatch):
    is_traced = file == "with_pydantic_ai.py"
    python = sys.executable if is_traced else INSTALLED / "frameworks/bin/python"
    if not is_traced and not python.exists():
        skip_for_want_of("the frameworks: run `make test-frameworks`")
    (example := tmp_path / "ours" / file).parent.mkdir()
    example.write_text(EXAMPLES[file] + TRACING * is_traced)
    script = ["Which order?", call("get_order", order_id="B-9"), call("refund", order_id="A-1", amount=20), "Done."]
    with ScriptedModel(script) as model:
        for name, value in (model.environment | QUIET).items():
            monkeypatch.setenv(name, value)
        agent = {
            "use": f"python:{example}:main",
            "env": [*model.environment, *QUIET],
            "options": {"python": str(python)},
        }
        tried = try_agent(write_env(SPEC), home, agent, "talk")
    assert tried.result.verdict == "passed", tried.trace.events
    last = model.requests[-1]
    assert (last.system, sorted(last.tool_names)) == (POLICY, TOOLS)
    assert [message.text for message in last.messages[:3]] == ["I want my money back.", "Which order?", "It is A-1."]
    assert "No such order" in last.results[0].text
    assert "voucher" in str(last.body["tools"])
    if is_traced:
        assert len([span for span in tried.trace.spans if span.model]) == len(script)
        assert tried.result.usage.output_tokens and tried.result.cost_usd
