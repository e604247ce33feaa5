"""Other tools' transcripts. The files in `transcripts/` were written by langchain-core 1.9.8 and the AI SDK 7.1.5."""

import json
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import mcp_evalenv
from mcp_evalenv import SpecError
from mcp_evalenv.runtime.attempt import log_writer_of
from mcp_evalenv.runtime.log_writer import LogWriter
from mcp_evalenv.runtime.transcripts import read_transcript
from support.agent_runs import SPEC, TOOLS
from support.paths import outside_program, path_with_tools
from support.scripted_model import Call, ScriptedModel, Turn, call

FILES = Path(__file__).with_name("transcripts")
TASK, REFUND = "Refund A-1.", {"order_id": "A-1", "amount": 20}
STEPS = [
    {"aside": "One moment."},
    {"call": "get_order", "args": {"order_id": "A-9"}, "is_error": True},
    {"call": "refund", "args": REFUND},
    {"say": "Refunded."},
]
TURNS = [Turn("One moment.", [Call("get_order", {"order_id": "A-9"})]), call("refund", **REFUND), Turn("Refunded.")]


def read(path, chat=None):
    task, steps = read_transcript(path, TOOLS, chat)
    return task, [step.model_dump(exclude_defaults=True, exclude={"answer"}) for step in steps]


@pytest.fixture
def write(tmp_path):
    def write(*lines):
        (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return path

    return write


@pytest.fixture
def shop(write_env):
    return write_env(SPEC)


@pytest.mark.parametrize("file", sorted(FILES.iterdir()), ids=lambda file: file.stem)
def test_a_librarys_messages_give_each_call_once(file):
    assert read(file) == (TASK, STEPS)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("langchain-dict", '"id": "c2", "type": "function"', '"id": "c3", "type": "function"', "may hold a tool call"),
        ("langchain-dict", '"human"', '"remove"', "expected a message with a role"),
        ("vercel-ui", "output-available", "output-denied", "refund never ran"),
        ("vercel-ui", '"type": "tool-refund"', '"type": "custom"', "unknown type of content custom"),
        ("vercel-model", "error-text", "execution-denied", "never ran"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, name, old, new, words):
    (path := tmp_path / "chat.json").write_text((FILES / f"{name}.json").read_text().replace(old, new))
    with pytest.raises(SpecError, match=words):
        read(path)


def test_langchains_invalid_calls_are_made_too(write):
    broken = {"name": "refund", "args": '{"order', "id": "c", "error": "bad JSON", "type": "invalid_tool_call"}
    [step] = read_transcript(write({"type": "ai", "content": "", "invalid_tool_calls": [broken]}, {"role": "system"}))[
        1
    ]
    assert step.call == "refund"


def test_each_of_many_chats_is_an_attempt(run, shop, write):
    good = json.loads((FILES / "vercel-ui.json").read_text())
    path = write({"messages": good}, good[:1], {"messages": good})
    printed = run("replay", shop, path, "--case", "refund", "--json", code=1).stdout
    assert [json.loads(line)["verdict"] for line in printed.splitlines()] == ["passed", "failed", "passed"]
    assert "Chat 2 of 3" in run("replay", shop, path, "--case", "refund", code=1).stdout
    assert run("replay", shop, path, "--case", "refund", "--chat", 3, "--json").json["verdict"] == "passed"
    assert "from 1 to 3" in run("replay", shop, path, "--case", "refund", "--chat", 0, code=2).stderr


def test_one_unreadable_chat_stops_all_unless_another_is_chosen(run, shop, write):
    path = write(json.loads((FILES / "vercel-ui.json").read_text()), [{"role": "robot"}])
    refused = run("replay", shop, path, "--case", "refund", code=2)
    assert (refused.stdout, "chat.jsonl:2" in refused.stderr) == ("", True)
    run("replay", shop, path, "--case", "refund", "--chat", 1)


def test_our_own_atif_export_replays_as_it_ran(run, shop, tmp_path, write):
    made = run("replay", shop, FILES / "vercel-model.json", "--case", "refund", "--json").json
    run("export", made["attempt"], "--format", "atif", "--out", tmp_path / "out")
    [path] = [file for file in (tmp_path / "out", *(tmp_path / "out").rglob("*")) if file.is_file()]
    assert read(path)[1] == STEPS
    trajectory = json.loads(path.read_text())
    for change, words in [
        ({"continued_trajectory_ref": "next.json"}, "goes on in another file"),
        ({"subagent_trajectories": [trajectory]}, "a subagent"),
        ({"schema_version": "ATIF-v2.0"}, "unknown version"),
        ({"steps": [{"source": "agent", "observation": {"results": [{"content": "ok"}]}}]}, "answers no call"),
        ({"steps": [{"source": "user", "extra": {"user_acts": [{"wait": 5}]}}]}, "time passed"),
    ]:
        with pytest.raises(SpecError, match=words):
            read(write(trajectory | change))


TIMED = """
version: 1
name: timed
tools: {look: {description: Look., steps: [], returns: "{}"}}
cases:
  plain: {task: Look., goal: [{call: look}], forbid: [{reply: secret}]}
  seconds: {task: Look., goal: [{call: look}], limits: {seconds: 60}}
  reply: {task: Look., goal: [{call: look}], limits: {reply_seconds: 60}}
"""


@pytest.mark.parametrize(
    ("case", "ending", "verdict", "cause"),
    [
        ("plain", {}, "passed", ""),
        ("plain", {"stopped": "it crashed: exit code 1"}, "failed", "crashed: exit code 1"),
        ("plain", {"error": "the proxy broke"}, "errored", "the proxy broke"),
        ("seconds", {}, "failed", "limit-seconds"),
        ("reply", {}, "failed", "limit-reply-seconds"),
        ("plain", None, "errored", "never reached the harness"),
    ],
)
def test_our_own_atif_export_ends_as_its_attempt_did(run, write_env, write, home, case, ending, verdict, cause):
    folder = write_env(TIMED)
    with mcp_evalenv.load(folder).start(case, home=home) as attempt, pytest.MonkeyPatch.context() as patch:
        patch.setattr(LogWriter, "elapsed", lambda _: 100)
        attempt.call("look")
        if ending is None:
            log_writer_of(attempt).hand_over()
            attempt.finish()
        else:
            attempt.finish("Done.", **ending)
        assert attempt.audit().verdict == verdict
    exported = run("export", attempt.id, "--format", "atif", "--home", home).json
    released = {key: value for key, value in exported["extra"].items() if key not in ("stopped", "error")}
    code = {"passed": 0, "failed": 1, "errored": 3}[verdict]
    assert cause in run("replay", folder, write(exported), "--case", case, "--json", code=code).stdout
    run("replay", folder, write(exported | {"extra": released}), "--case", case, code=code)
    recorded = mcp_evalenv.record_run(folder, "old", [mcp_evalenv.Recording(case, 1, write(exported))], home=home)
    assert recorded.results[0].verdict == verdict


def test_a_trajectory_that_was_cut_off_is_no_script_and_no_silent_reference(run, shop, write):
    steps = [{"source": "user", "message": "Say done."}, {"source": "agent", "message": "done"}]
    extra = {"failed_checks": ["limit-stopped"], "stopped": "it ran past the timeout of 5 s"}
    path = write({"schema_version": "ATIF-v1.7", "steps": steps, "extra": extra})
    assert "past the timeout" in run("run", shop, "--case", "talk", "--agent", f"script:{path}", code=2).stderr
    assert "past the timeout" in run("draft", path, "--into", shop, "--id", "new", code=1).stderr


def traced(*, include_content=True, tasks=(TASK,), remember=False):
    """The spans of a real pydantic-ai agent."""
    from pydantic_ai import Agent, messages
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.instrumented import InstrumentationSettings

    def model(history, _):
        turn = TURNS[min(len(history) // 2, 2)]
        calls = [messages.ToolCallPart(made.name, made.args) for made in turn.calls]
        return messages.ModelResponse([*[messages.TextPart(turn.text)] * bool(turn.text), *calls])

    def get_order(order_id: str):
        return "Error: No such order."

    def refund(order_id: str, amount: float):
        return {"ok": True}

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider, include_content=include_content))
    agent, history = Agent(FunctionModel(model), tools=[get_order, refund], capabilities=[tracing]), None
    for task in tasks:
        done = agent.run_sync(task, message_history=history)
        history = done.all_messages() if remember else None
    return list(exporter.get_finished_spans())


def as_json(spans):
    """OTLP's JSON is protobuf's, with the ids in hex."""

    def in_hex(node):
        return node | {key: b64decode(node[key]).hex() for key in node.keys() & {"traceId", "spanId", "parentSpanId"}}

    return json.loads(json.dumps(MessageToDict(encode_spans(spans))), object_hook=in_hex)


# The conventions do not mark a result as an error.
UNMARKED = [{key: value for key, value in step.items() if key != "is_error"} for step in STEPS]


def test_an_otlp_export_reads_in_each_encoding(run, shop, tmp_path, write):
    spans = traced()
    (binary := tmp_path / "trace.pb").write_bytes(encode_spans(spans).SerializeToString())
    assert read(binary) == (TASK, UNMARKED)
    assert read(write(as_json(spans))) == (TASK, UNMARKED)
    assert read(write(*(as_json([span]) for span in reversed(spans * 2)))) == (TASK, UNMARKED)
    last = [span for span in spans if "gen_ai.output.messages" in span.attributes][-1].attributes
    chat = [message for way in ("input", "output") for message in json.loads(last[f"gen_ai.{way}.messages"])]
    assert read(write(chat)) == (TASK, UNMARKED)
    run("replay", shop, binary, "--case", "refund")


def test_traces_are_one_chat_only_if_they_share_a_conversation(write):
    assert read(write(as_json(traced(tasks=[TASK, "Again."]))), 2) == ("Again.", UNMARKED)
    together = read(write(as_json(traced(tasks=[TASK, "Sure?"], remember=True))))
    assert together == (TASK, [*UNMARKED, {"user": "Sure?"}, {"say": "Refunded."}])


def test_spans_that_do_not_tell_the_whole_chat_are_refused(write, tmp_path):
    spans = traced()
    chats = [span for span in spans if span.name.startswith("chat")]
    forgetful = json.dumps(as_json(spans)).replace(json.dumps(chats[-1].attributes["gen_ai.input.messages"]), '"[]"')
    for export, words in [
        (json.loads(forgetful), "its call refund is not in the model's last request"),
        (as_json([span for span in spans if span not in chats[1:]]), "it ran refund, but no message"),
        (as_json(traced(include_content=False)), r"span \w{16} .chat"),
        ({"resourceSpans": []}, "no span that follows the GenAI conventions"),
        ({"resourceSpans": 5}, "not an ExportTraceServiceRequest"),
        ({"resourceSpans": float("nan")}, "not an ExportTraceServiceRequest"),
    ]:
        with pytest.raises(SpecError, match=words):
            read(write(export))
    (cut := tmp_path / "cut.pb").write_bytes(encode_spans(spans).SerializeToString()[:-9])
    with pytest.raises(SpecError, match="not an ExportTraceServiceRequest"):
        read(cut)


def test_a_session_of_the_real_claude_code(shop, home, tmp_path, write):
    attempt = mcp_evalenv.load(shop).start("refund", home)
    server = {
        "command": sys.executable,
        "args": ["-m", "mcp_evalenv", "serve", f"--attempt={attempt.id}", f"--home={home}"],
    }
    command = [outside_program("claude"), "-p", TASK, "--mcp-config", json.dumps({"mcpServers": {"shop": server}})]
    command += ["--strict-mcp-config", "--permission-mode", "dontAsk", "--allowedTools", "mcp__shop"]
    search = call("ToolSearch", query="select:mcp__shop__get_order,mcp__shop__refund")
    with ScriptedModel([search, *TURNS]) as model:
        env = model.environment | {"PATH": path_with_tools(), "HOME": str(tmp_path), "HTTPS_PROXY": model.url}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "ENABLE_TOOL_SEARCH": "true"}
        subprocess.run(command, env=env, cwd=tmp_path, input="", capture_output=True, check=True, timeout=120)
    [path] = (tmp_path / ".claude/projects").rglob("*.jsonl")
    assert read(path) == (TASK, STEPS)

    lines = [json.loads(line) for line in path.read_text().splitlines()]
    summary = {"type": "user", "isCompactSummary": True, "message": {"role": "user", "content": "So far: nothing."}}
    assert read(write(*lines, summary, *lines)) == (TASK, STEPS)
    use = {"type": "tool_use", "id": "other", "name": "Agent", "input": {}}
    with pytest.raises(SpecError, match="a subagent's calls"):
        read(write(*lines, {"type": "assistant", "message": {"content": [use]}}))
    with pytest.raises(SpecError, match="that no message has"):
        read(write(*lines, {"type": "progress", "data": [use]}))
