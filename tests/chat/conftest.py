import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import pytest

from support.agent_runs import try_agent

DESK = """
version: 1
name: faq
policy: Returns are free for 30 days.
cases:
  ask:
    task: How long do I have?
    goal: [{reply: 30 days}]
  talk:
    task: How long do I have?
    user: {script: [And the cost?, And the cost?]}
    goal: [{reply: 30 days}]
  odd:
    task: "a \\"b\\" {c} {{token}} \\\\ &x=1#/../é\\r\\nX-Evil: 1"
    goal: [{reply: 30 days}]
  quick:
    task: How long do I have?
    limits: {reply_seconds: 2}
    goal: [{reply: 30 days}]
"""


class Heard(NamedTuple):
    method: str
    path: str
    headers: Any
    body: Any


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        heard = Heard(self.command, self.path, self.headers, json.loads(data) if data else None)
        self.server.heard.append(heard)
        answer = self.server.answer(heard)
        if answer is ConnectionError:
            return
        status, body, *headers = answer if isinstance(answer, tuple) else (200, answer)
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Bot(ThreadingHTTPServer):
    """`answer` gives JSON, (status, body, headers…), or ConnectionError to hang up."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.heard, self.url = answer, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def posts(self):
        return [heard for heard in self.heard if heard.method == "POST"]

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up on a flood."""


@pytest.fixture
def bot(monkeypatch):
    monkeypatch.delenv("EVALENV_CHAT_API_KEY", raising=False)
    started = []
    yield lambda answer: started.append(Bot(answer)) or started[-1]
    for one in started:
        one.stop()


@pytest.fixture
def desk(write_env):
    return write_env(DESK)


@pytest.fixture
def chat(desk, home):
    def run(url, case="ask", **options):
        return try_agent(desk, home, {"use": f"chat:{url}", "options": options, "timeout": 20}, case)

    return run
