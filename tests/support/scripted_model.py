"""A scripted model on loopback. It speaks Anthropic Messages, OpenAI Chat Completions and OpenAI Responses.

    with ScriptedModel([call("get_order", order_id="A-1"), Turn(status=429), "It has shipped."]) as model:
        subprocess.run([...], env=model.environment)      # or model.point_here(monkeypatch)
        assert model.requests[0].tool_names == ["get_order"]
        assert "shipped" in model.requests[-1].results[0].text

A script is a list of turns, or a function from a `Request` to a turn. Text stands for `Turn(text)`. `play` sets a new
script and forgets the requests, so that tests can share one server.

A request's place in a list is the number of turns that the model has taken in the request's own history. So any number
of conversations can run at once, and each starts at the top. A turn with `status`, `drop` or `hang` leaves nothing in
a history: it is served once for each distinct history, and the retry gets the next entry. If it is the last entry, it
is served for ever. A request past the end of the list gets a 400.
"""

import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

from support.model_wires import Call, Request, Turn, read_request, write_error, write_reply

__all__ = ["KEY", "Call", "Request", "ScriptedModel", "Turn", "broken_rules", "call"]

KEY = "dummy-key-of-the-scripted-model"
_WIRES = {"messages": "anthropic", "completions": "chat", "responses": "responses"}


def call(tool, /, **args):
    """A turn that is one tool call and nothing else."""
    return Turn(calls=[Call(tool, args)])


def broken_rules(request):
    """Why a real provider would refuse this request's history or its choice of tools."""
    broken, waiting = [], []
    for message in request.messages:
        if message.role == "tool":
            if not waiting or waiting.pop(0) != message.call_id:
                broken.append("a result is out of its calls' order")
            continue
        if waiting:
            broken.append("a call has no result straight after it")
        if not (message.text.strip() or message.calls):
            broken.append("a message is empty")
        waiting = [call.id for call in message.calls]
    if request.messages[0].role != "user" or request.messages[-1].role == "assistant" or waiting:
        broken.append("the user must have the first word and the last")
    if request.tool_choice and not request.tools:
        broken.append("tool_choice needs tools")
    if request.wire == "anthropic":
        sent = request.body["messages"]
        if request.results and not request.tools:
            broken.append("tool blocks need the tools' definitions")
        if request.tool_choice == "required" and request.body.get("thinking", {}).get("type", "disabled") != "disabled":
            broken.append("a model that thinks cannot be forced")
        if any(one["role"] == other["role"] for one, other in pairwise(sent)):
            broken.append("roles must alternate")
        for blocks in (message["content"] for message in sent if isinstance(message["content"], list)):
            if any(one["type"] != other["type"] == "tool_result" for one, other in pairwise(blocks)):
                broken.append("results must come before text")
    return broken


def _turn(entry):
    return Turn(entry) if isinstance(entry, str) else entry


@dataclass
class _Listed:
    turns: list[Turn]
    asked: Counter = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, request):
        places = [[]]
        for turn in self.turns:
            places[-1].append(turn)
            if not (turn.status or turn.drop or turn.hang):
                places.append([])
        if request.step >= len(places) or not places[request.step]:
            return Turn(f"the script has no turn {request.step + 1}", status=400)
        history = repr((request.model, request.system, request.messages))
        with self.lock:
            self.asked[history] += 1
            return places[request.step][: self.asked[history]][-1]


class ScriptedModel:
    def __init__(self, script=()):
        self.play(script)
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
        }

    def play(self, script):
        self.script = script if callable(script) else _Listed([_turn(entry) for entry in script])
        self.requests: list[Request] = []
        return self

    def point_here(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server.model
        content = self.rfile.read(int(self.headers["Content-Length"] or 0))
        wire = _WIRES.get(self.path.partition("?")[0].rpartition("/")[2])
        if wire is None:
            return self._send(404, json.dumps(write_error(404, "no such route")))
        request = read_request(wire, json.loads(content), {k.lower(): v for k, v in self.headers.items()})
        model.requests.append(request)
        turn = _turn(model.script(request))
        if turn.hang:
            model._closing.wait(None if turn.hang is True else turn.hang)
        if turn.hang or turn.drop:
            return None
        if turn.raw is not None:
            return self._send(turn.status or 200, turn.raw)
        if turn.status:
            error = write_error(turn.status, turn.text or "scripted failure", turn.code)
            return self._send(turn.status, json.dumps(error), {"retry-after-ms": "1"} | turn.headers)
        whole, events = write_reply(request, turn)
        if not request.body.get("stream"):
            return self._send(200, json.dumps(whole), turn.headers)
        if wire == "chat":
            stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        else:
            stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return self._send(200, stream, {"Content-Type": "text/event-stream"} | turn.headers)

    def do_GET(self):
        self._send(404, json.dumps(write_error(404, "no such route")))

    def _send(self, status, text, headers=None):
        content = text.encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(content))} | (headers or {})
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
