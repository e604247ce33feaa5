"""Spans from OpenTelemetry's real SDK and exporter, and requests that no exporter should send."""

import asyncio
import gzip
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import mcp_evalenv
from evalenv_common.llm.usage import Usage
from mcp_evalenv import AgentSettings, EvalEnvError
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.limits import OTLP_REQUEST_BYTES
from mcp_evalenv.results.exports.exporting import export_archive
from mcp_evalenv.results.exports.importing import import_archive
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.exports.trajectories import trajectory
from mcp_evalenv.results.stored_runs import read_trace
from mcp_evalenv.runner.plan import ReadyAgent
from mcp_evalenv.runner.runspec import OtlpSettings
from mcp_evalenv.runner.spans import SpanReceiver
from mcp_evalenv.store.home import Home
from support.agent_runs import SPEC, stored_bytes, try_agent
from support.browser import running_viewer

KEY = "a-dummy-key-of-ours-0123456789"
PRICES = {"acme/*": {"input": 1000, "output": 10000, "cache_read": 0}}
INSTRUMENTED = """
import os, threading
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracer = trace.get_tracer("ours")
if __name__ != "__main__":
    tracer.start_span("of no attempt").end()

def main(turn):
    usage = {"gen_ai.usage.input_tokens": 1200, "gen_ai.usage.output_tokens": 100}
    with tracer.start_as_current_span("invoke_agent", attributes=usage):
        model = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "acme", "gen_ai.request.model": "m"}
        secrets = {"said": f"{os.environ['OUR_KEY']} {os.environ['EVALENV_TOKEN']}", "http.authorization": "Basic abc"}
        cached = {"gen_ai.usage.cache_read.input_tokens": 200}
        tracer.start_span("chat m", attributes=model | usage | cached | secrets).end()
        claim = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}
        tracer.start_span("execute_tool refund", attributes=claim).end()
    thread = threading.Thread(target=lambda: tracer.start_span(os.environ["EVALENV_ATTEMPT"]).end())
    thread.start()
    thread.join()
    return "Refunded."

if __name__ == "__main__":
    print(main(None))
"""


@pytest.fixture
def shop(write_env, tmp_path, monkeypatch):
    (work := tmp_path / "ours").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv("OUR_KEY", KEY)
    Path("agent.py").write_text(INSTRUMENTED)
    return write_env(SPEC)


@pytest.mark.parametrize(
    "use", ["python:agent.py:main", f"command:{sys.executable} agent.py"], ids=["python", "command"]
)
def test_spans_reach_their_attempt_and_give_its_cost_but_no_evidence(shop, home, use):
    spec = {"environments": [str(shop)], "agents": {"it": {"use": use, "env": ["OUR_KEY"]}}, "cases": ["refund"]}
    results = mcp_evalenv.run(spec | {"runs": 2, "prices": PRICES}, home=home).results
    assert len(results) == 2
    for result in results:
        assert (result.verdict, result.cost_usd, result.cost_source) == ("failed", 2, "estimated")
        assert result.usage == Usage(input_tokens=1000, output_tokens=100, cache_read_tokens=200)
        spans = read_trace(Home(home), result.id).spans
        assert [span.name for span in spans] == ["invoke_agent", "chat m", "execute_tool refund", result.id]
        assert [span.model for span in spans] == [None, "acme:m", None, None]
        assert spans[1].parent == spans[0].id
        assert spans[1].attributes["said"] == "[OUR_KEY] [EVALENV_TOKEN]"
        assert spans[1].attributes["http.authorization"] == "[hidden]"
    assert KEY.encode() not in stored_bytes(Path(home))


def test_spans_show_in_the_viewer_and_in_exports(shop, home, tmp_path):
    tried = try_agent(shop, home, {"use": "python:agent.py:main", "env": ["OUR_KEY"]})
    with mcp_evalenv.open_attempt(tried.result.id, home=home) as attempt:
        exported = trajectory(Home(home), attempt, Scrubber(Path(home)), None)
    assert [span["name"] for span in exported["extra"]["spans"]] == [span.name for span in tried.trace.spans]
    export_archive(Home(home), mcp_evalenv.read_results(home=home).run(), tmp_path / "run.zip")
    import_archive(theirs := Home(tmp_path / "theirs"), tmp_path / "run.zip")
    assert read_trace(theirs, tried.result.id).spans == tried.trace.spans
    with running_viewer(home) as viewer:
        assert "acme:m, 1,200 tokens in, 100 out" in viewer.html(f"/attempts/{tried.result.id}")


def test_a_services_late_spans_are_matched_by_traceparent(shop, home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=60_000))

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            if parent := self.headers.get("traceparent"):
                tracer, usage = provider.get_tracer("service"), {"gen_ai.usage.input_tokens": 7}
                tracer.start_span("chat", extract({"traceparent": parent}), attributes=usage).end()
                tracer.start_span("another customer's", attributes=usage).end()
                threading.Timer(1, provider.force_flush).start()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "No."}}]}).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as service:
        threading.Thread(target=service.serve_forever, args=[0.02], daemon=True).start()
        agent = f"chat:http://127.0.0.1:{service.server_port}/v1"
        tried = try_agent(shop, home, agent, otlp={"port": port, "wait": 3})
        with pytest.raises(EvalEnvError, match="the port is in use"):
            try_agent(shop, home, agent, otlp={"port": service.server_port})
        service.shutdown()
    provider.shutdown()
    assert [span.name for span in tried.trace.spans] == ["chat"]
    assert tried.result.usage == Usage(input_tokens=7)


def span(number, parent=None, **attributes):
    values = {
        name: {"intValue" if isinstance(value, int) else "stringValue": str(value)}
        for name, value in attributes.items()
    }
    pairs = [{"key": f"gen_ai.{name.replace('_', '.', 1)}", "value": value} for name, value in values.items()]
    ids = {"traceId": "ab" * 16, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}" if parent else ""}
    return {**ids, "name": str(number), "kind": 3, "attributes": pairs, "aLaterField": 1}


def export(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def received(*bodies, trace=None, **headers):
    """The answers to these requests, and the trace of the attempt whose header they have."""
    trace, agent = trace or Trace(), ReadyAgent("it", AgentSettings(use="chat"), None, "", 1)

    async def send():
        receiver = SpanReceiver(OtlpSettings())
        async with receiver.listening(), httpx2.AsyncClient(trust_env=False) as http:
            with receiver.collecting(agent, trace, Redactor()) as spans:
                url = f"{trace.telemetry['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/traces"
                sent = {"authorization": f"Bearer {spans.trace_id}", "content-type": "application/json"}
                sent |= {name.replace("_", "-"): value for name, value in headers.items()}
                return [await http.post(url, content=body, headers=sent) for body in bodies]

    return asyncio.run(send()), trace


CALL = span(1, operation_name="chat", usage_input_tokens=5)


def test_gzipped_json_is_read_and_a_repeated_span_counts_once():
    answers, trace = received(*[gzip.compress(export(CALL))] * 2, content_encoding="gzip")
    assert [(answer.status_code, answer.json()) for answer in answers] == [(200, {})] * 2
    assert [(kept["trace_id"], kept["id"]) for kept in trace.spans] == [("ab" * 16, "0000000000000001")]
    assert trace.usage_by_model == {"unknown:unknown": Usage(input_tokens=5)}


@pytest.mark.parametrize(
    ("spans", "tokens"),
    [
        ([CALL, span(2, 1), span(3, 2, operation_name="chat", usage_prompt_tokens=5)], 5),
        ([CALL, span(2, 1, operation_name="chat")], 5),
        ([CALL, span(2, operation_name="chat", usage_input_tokens=6)], 11),
        ([CALL, span(2, operation_name="chat") | {"status": {"code": 2}}], 5),
        ([CALL, span(2, operation_name="chat")], None),
        ([CALL, span(2, operation_name="chat", usage_input_tokens=-1)], None),
        ([CALL, span(2, 3), span(3, 2)], 5),
    ],
)
def test_each_call_counts_once_and_a_part_is_not_taken_for_the_whole(spans, tokens):
    usage = received(export(*spans))[1].usage_by_model
    assert usage == ({"unknown:unknown": Usage(input_tokens=tokens)} if tokens else {})


def test_spans_add_nothing_to_the_usage_that_the_agent_reported():
    (trace := Trace()).add_usage("acme:m", input_tokens=5)
    assert received(export(CALL), trace=trace)[1].usage_by_model == {"acme:m": Usage(input_tokens=5)}


@pytest.mark.parametrize(
    ("body", "headers", "status", "said"),
    [
        (b"{", {}, 400, "in JSON"),
        (b'{"spans": []}', {}, 400, "no `resourceSpans`"),
        (export(CALL, CALL | {"spanId": "xyz"}), {}, 400, "the spanId xyz is not hex"),
        (export(CALL, span(2) | {"traceId": "ab"}), {}, 400, "needs a trace id of 16 bytes"),
        (export(CALL | {"kind": "\ud800"}), {}, 400, "in JSON"),
        (b"\xff\xff", {"content_type": "application/x-protobuf"}, 400, "in protobuf"),
        (export(CALL), {"content_type": "text/plain"}, 415, "Content-Type"),
        (gzip.compress(export(CALL))[:-9], {"content_encoding": "gzip"}, 400, "whole gzip"),
        (gzip.compress(bytes(OTLP_REQUEST_BYTES + 1), 1), {"content_encoding": "gzip"}, 413, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_export_is_refused_whole_and_noted(body, headers, status, said):
    [answer], trace = received(body, **headers)
    assert (answer.status_code, trace.spans) == (status, [])
    assert said.encode() in answer.content
    assert said in trace.events[0]["text"]


def test_spans_of_no_open_attempt_are_rejected():
    [answer], trace = received(export(CALL), authorization="Bearer wrong")
    assert (answer.json()["partialSuccess"]["rejectedSpans"], trace.spans) == ("1", [])


def test_the_limits_on_rate_count_and_size(monkeypatch):
    monkeypatch.setattr("mcp_evalenv.server.otlp.OTLP_REQUESTS_A_SECOND", 0.01)
    monkeypatch.setattr("mcp_evalenv.runner.spans.SPANS_PER_ATTEMPT", 2)
    monkeypatch.setattr("mcp_evalenv.runner.spans.SPAN_CHARACTERS_PER_ATTEMPT", 1000)
    answers, trace = received(*(export(span(n, usage_input_tokens=1, input_messages="x" * 600)) for n in range(1, 12)))
    assert [answer.status_code for answer in answers] == [200] * 10 + [429]
    assert "retry-after" in answers[-1].headers
    assert [len(kept["attributes"]) for kept in trace.spans] == [2, 1]
    assert (trace.usage_by_model, trace.events[0]["text"]) == ({}, "dropped 8 spans past the limit of 2")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"x-api-key": "0123456789", "max_tokens": 100000000}', '{"x-api-key": "[hidden]", "max_tokens": 100000000}'),
        (r'"{\"Authorization\": [\"Basic dXNlcjpwYXNz\"]}"', r'"{\"Authorization\": [\"[hidden]\"]}"'),
        (
            "Client(openaiApiKey='0123456789', turkey='0123456789')",
            "Client(openaiApiKey='[hidden]', turkey='0123456789')",
        ),
        ("bearer 0123456789abcdef, AIza0123456789abcdef", "bearer [hidden], [hidden]"),
        ('https://h/?key=0123456789&a=1 {"key": "T-1"}', 'https://h/?key=[hidden]&a=1 {"key": "T-1"}'),
    ],
)
def test_a_service_s_own_keys_are_hidden_within_text(text, kept):
    _, trace = received(export(span(1, said=text)))
    assert trace.spans[0]["attributes"] == {"gen_ai.said": kept}
