"""What `connect` prints, run as printed in the real Claude Code and Codex. Only the model is scripted."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.paths import outside_program, path_with_tools

ARGUMENTS = json.dumps({"id": "A", "amount": 30})
# No setting takes these from its default model.
CODEX_KEEPS = {"exec", "wait", "send_message_to_user_async"}


def anthropic_events(has_paid):
    call = {"type": "tool_use", "id": "toolu_1", "name": "mcp__env__pay", "input": {}}
    block, delta = (
        ({"type": "text", "text": ""}, {"type": "text_delta", "text": "Paid."})
        if has_paid
        else (call, {"type": "input_json_delta", "partial_json": ARGUMENTS})
    )
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": f"m{has_paid}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": usage,
    }
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn" if has_paid else "tool_use"}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai_events(has_paid):
    call = {"type": "function_call", "call_id": "c1", "namespace": "mcp__env", "name": "pay", "arguments": ARGUMENTS}
    reply = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Paid."}]}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": reply if has_paid else call},
        {"type": "response.completed", "response": {"id": "r", "usage": usage}},
    ]


class PaysOnce(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        script = openai_events if "responses" in self.path else anthropic_events
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in script(len(self.server.requests) > 1):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), PaysOnce) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def tool_names(request):
    offered = request.get("tools") or []
    offered += [tool for item in request.get("input", []) for tool in item.get("tools", [])]
    return {inner.get("name") or inner["type"] for tool in offered for inner in tool.get("tools", [tool])}


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("client", ["claude", "codex"])
def test_the_printed_configuration_and_command_solve_a_case(cli, bank, server, model, tmp_path, client, transport):
    outside_program(client)
    options = ["--client", client, "--home", bank.home, *(["--url", server.url] if transport == "http" else [])]
    made = cli("connect", bank.folder, "--case", "pay-thirty", "--json", *options).json
    (tmp_path / made["config_file"]).write_text(made["config"])
    url = f"http://127.0.0.1:{model.server_port}"
    provider = f'model_providers.lab={{name="lab",base_url="{url}/v1",env_key="MODEL_KEY",wire_api="responses"}}'
    scripted_codex = 'codex() { command codex "$@" --strict-config -c model_provider=lab -c "$PROVIDER"; }'
    quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
    environment = dict.fromkeys(quiet.split(), "1") | {
        "PATH": path_with_tools(),
        "HOME": str(tmp_path),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "MODEL_KEY": "dummy",
        "PROVIDER": provider,
    }
    script = f"{scripted_codex}\n{made['launch']}"
    ran = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert ran.returncode == 0, ran.stderr

    attempt = bank.harness.open(made["id"])
    assert (tmp_path / "reply.txt").read_text().strip() == "Paid."
    assert attempt.audit().verdict == "passed"
    assert made["token"] not in made["launch"]
    first = model.requests[0]
    assert made["policy"] in json.dumps(first)
    assert made["task"] in json.dumps(first)
    ours = {tool["name"] for tool in attempt.tools}
    offered = {name.removeprefix("mcp__env__") for name in tool_names(first)}
    assert ours <= offered
    assert offered - ours == (CODEX_KEEPS if client == "codex" else set())
