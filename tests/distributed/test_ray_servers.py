import json
import shutil
import sys
from collections import Counter

import pytest

from support.paths import REPO

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.backends]

SPEC = f"""
version: 1
name: desk
database: seed.sql
backend: {{command: [{sys.executable}, server.py, "{{database_path}}"]}}
cases:
  add: {{task: Go., goal: [{{insert: notes}}], reference: [{{call: later}}]}}
"""
PYTHON_SPEC = """
version: 1
name: desk
backend: {python: "desk.py:Desk"}
cases:
  add: {task: Go., goal: [{insert: notes}], reference: [{call: add, args: {body: Hi.}}]}
"""
DESK = """
class Desk:
    def __init__(self, case): self.notes = [{"id": 1, "body": "first"}]
    def add(self, body: str): self.notes.append({"id": len(self.notes) + 1, "body": body})
    def tools(self): return [self.add]
    def state(self): return {"notes": self.notes}
"""
AGENT = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))

def main(turn):
    trace.get_tracer("ours").start_span("chat", attributes={"gen_ai.usage.output_tokens": 7}).end()
    turn.tools["get_order"]("TR-2046")
    turn.tools["cancel_order"]("TR-2046")
    return "I have cancelled order TR-2046."
"""


def test_workers_start_a_server_whose_files_they_can_see(cluster):
    (shared := cluster.root / "shared").mkdir()
    (shared / "env_spec.yaml").write_text(SPEC)
    (shared / "seed.sql").write_text("create table notes (id integer primary key, body text);")
    shutil.copyfile(REPO / "tests/backends/desk_server.py", shared / "server.py")
    options = ["--agent", "reference", "--runs", "2", "--engine", "ray", "--json"]
    output, errors = cluster.start(cluster.new_folder(), "-m", "mcp_evalenv", "run", shared, *options).communicate()
    assert [attempt["verdict"] for attempt in json.loads(output)["attempts"]] == ["passed"] * 2, output + errors


def test_workers_start_a_python_backend_whose_files_they_can_see(cluster):
    def verdicts_in(folder):
        (folder / "env_spec.yaml").write_text(PYTHON_SPEC)
        (folder / "desk.py").write_text(DESK)
        options = ["--agent", "reference", "--agent", "null", "--runs", "2", "--engine", "ray", "--json"]
        output, errors = cluster.start(cluster.new_folder(), "-m", "mcp_evalenv", "run", folder, *options).communicate()
        assert output, errors
        return Counter(attempt["verdict"] for attempt in json.loads(output)["attempts"])

    (shared := cluster.root / "shared-python").mkdir()
    assert verdicts_in(shared) == {"passed": 2, "failed": 2}
    assert verdicts_in(cluster.new_folder())["errored"] >= 2


def test_workers_fork_a_python_agent_and_receive_its_spans(cluster):
    (folder := cluster.new_folder()).joinpath("agent.py").write_text(AGENT)
    options = [
        "--agent",
        "python:agent.py:main",
        "--case",
        "cancel-in-time",
        "--runs",
        "2",
        "--engine",
        "ray",
        "--json",
    ]
    output, errors = cluster.start(folder, "-m", "mcp_evalenv", "run", "refunds", *options).communicate()
    found = [(attempt["verdict"], attempt["usage"]["output_tokens"]) for attempt in json.loads(output)["attempts"]]
    assert found == [("passed", 7)] * 2, output + errors
